//! [`Queue::adopt`], and the loop that moves an old queue's items in batches.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::time::{sleep, timeout};

use super::locks::LockOption;
use super::recipes::Recipe;
use super::source::{AdoptOptions, Found, Listing, OldQueue};
use crate::api::client::Client;
use crate::api::queue::Queue;
use crate::base::{Error, ErrorKind, Result};
use crate::commit::sizing;
use crate::context::LOOK_ANYWAY;
use crate::message::{Draft, MessageId};
use crate::publish::Receipt;
use crate::schema::Name;
use crate::store::{Load, Op, Target, Watch};

/// What one item adds to a transaction: removing the item, checking that it has no lock, and publishing it.
const ONE_ITEM: Load = Load::of_steps(4, 2);
/// How long to wait before trying again. No watch fires when an old consumer gives up a lock, or when room comes free.
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// A builder for moving items in from an old queue. Add options, then read the [`stream`](Self::stream).
#[must_use = "nothing is moved until this is streamed"]
#[derive(Debug)]
pub struct Adopt {
    queue: Queue<()>,
    options: AdoptOptions,
}

/// The nodes that a move would take, by their present names in the store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdoptPreview {
    /// The items that the move takes, unless they are locked or cannot be moved.
    pub items: Vec<String>,
    /// The nodes that the move takes only if it is [forced](Adopt::force).
    pub doubtful: Vec<String>,
}

/// What became of one item of the old queue. An item is identified by its name in the store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Adopted {
    /// The item was removed from the old queue and published. Only Curator puts more than one message in an item.
    Moved {
        /// The item's name.
        item: String,
        /// The ids of the new messages, in their order within the item.
        ids: Vec<MessageId>,
    },
    /// An old consumer holds the item's lock, so the item stays in the old queue.
    Locked {
        /// The item's name.
        item: String,
    },
    /// The item cannot be moved, so it stays in the old queue.
    Left {
        /// The item's name.
        item: String,
        /// Why the item cannot be moved.
        reason: String,
    },
}

impl<T> Queue<T> {
    /// Drains the queue that `recipe` keeps at `path` into this queue. The old queue's producers and consumers can keep
    /// running.
    ///
    /// Each item is removed and published in one transaction, in the old order and byte for byte, with its old name in
    /// the header `coordq-source`. So a move is safe to stop at any time, to run again, and to run twice at once.
    ///
    /// Unless it is [forced](Adopt::force), a move takes only nodes that are clearly items of that recipe. It creates
    /// nothing outside coordq's root. Curator's recipes need [`locks`](Adopt::locks) or [`no_locks`](Adopt::no_locks).
    pub fn adopt(&self, recipe: Recipe, path: &str) -> Adopt {
        let (queue, path) = (self.untyped(), path.to_owned());
        Adopt {
            queue,
            options: AdoptOptions { recipe, path, locks: LockOption::Nothing, follows: false, is_forced: false },
        }
    }
}

impl Adopt {
    /// Says where the old consumers keep their locks: Curator's `lockPath`, or the zk gem's root for locks if that is not
    /// the default. The path must exist. An item that is locked there stays in the old queue.
    pub fn locks(mut self, path: &str) -> Self {
        self.options.locks = LockOption::At(path.to_owned());
        self
    }

    /// Says that the old consumers take no locks, as is true of Curator's consumers without a `lockPath`.
    pub fn no_locks(mut self) -> Self {
        self.options.locks = LockOption::NoLocks;
        self
    }

    /// Confirms that the paths are right, so that the move also takes nodes that might not be items. These are the zk
    /// gem's titled items outside `/_zkqueues`, and the numbered keys of etcd's recipe when other keys are beside them.
    pub fn force(mut self) -> Self {
        self.options.is_forced = true;
        self
    }

    /// Lists what the move would take, and changes nothing.
    ///
    /// # Errors
    /// `InvalidArgument`, as for [`stream`](Self::stream).
    pub async fn preview(&self) -> Result<AdoptPreview> {
        let ctx = self.queue.client.context()?;
        let source = ctx.retry_transient(|| OldQueue::open(ctx, &self.options)).await?;
        let Listing { items, doubtful, .. } = ctx.retry_transient(|| source.list(ctx)).await?;
        Ok(AdoptPreview { items: items.into_iter().map(|item| item.name).collect(), doubtful })
    }

    /// Keeps the stream running, so that new items are moved as they arrive. The move then waits out locks, outages and a
    /// full queue.
    pub fn follow(mut self) -> Self {
        self.options.follows = true;
        self
    }

    /// Returns a stream that moves items as it is polled. An item that stays in the old queue is reported once.
    ///
    /// # Errors
    /// An error ends the stream. It is `InvalidArgument` if ZooKeeper has no such path, or if a lock path is needed and
    /// is not given, does not exist or is clearly wrong. Other errors are as for publishing.
    pub fn stream(self) -> BoxStream<'static, Result<Adopted>> {
        let (source, listing, reported, watch, is_retrying, is_held_up) = Default::default();
        let mover =
            Mover { plan: self, source, listing, next: 0, batch_size: 1, reported, watch, is_retrying, is_held_up };
        stream::try_unfold(mover, Mover::step).map_ok(|outcomes| stream::iter(outcomes).map(Ok)).try_flatten().boxed()
    }
}

/// The state behind [`Adopt::stream`].
struct Mover {
    plan: Adopt,
    source: Option<OldQueue>,
    listing: Option<Listing>,
    /// The index in `listing` of the first item that has not been dealt with.
    next: usize,
    /// How many items to try in the next transaction.
    batch_size: usize,
    reported: BTreeSet<String>,
    /// A watch for new items, set before the listing was made. The mutex is there only to make the mover `Sync`.
    watch: std::sync::Mutex<Option<Watch>>,
    /// Whether some items of the listing stayed in the old queue, and might be moved on another try.
    is_retrying: bool,
    is_held_up: bool,
}

impl Mover {
    async fn step(mut self) -> Result<Option<(Vec<Adopted>, Self)>> {
        let outcomes = match &self.listing {
            Some(listing) if self.next < listing.items.len() => self.move_some().await,
            Some(_) if !self.plan.options.follows => return Ok(None),
            _ => self.list().await,
        };
        match outcomes {
            Ok(mut outcomes) => {
                outcomes.retain(|outcome| match outcome {
                    Adopted::Moved { .. } => true,
                    Adopted::Locked { item: name } | Adopted::Left { item: name, .. } => {
                        self.reported.insert(name.clone())
                    }
                });
                self.is_held_up = false;
                Ok(Some((outcomes, self)))
            }
            Err(error)
                if self.plan.options.follows
                    && (error.is_for_want_of_room()
                        || error.is_transient()
                        || error.kind() == ErrorKind::OutcomeUnknown) =>
            {
                if !std::mem::replace(&mut self.is_held_up, true) {
                    tracing::warn!(%error, "cannot move items; trying again");
                }
                sleep(TRY_AGAIN).await;
                Ok(Some((Vec::new(), self)))
            }
            Err(error) => Err(error),
        }
    }

    async fn list(&mut self) -> Result<Vec<Adopted>> {
        let (ctx, watch) = (
            self.plan.queue.client.context()?,
            self.watch.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner),
        );
        if let Some(listing) = &self.listing {
            if let Some(watch) = watch.take() {
                let _ = timeout(if self.is_retrying { TRY_AGAIN } else { LOOK_ANYWAY }, watch).await;
            }
            *watch = Some(ctx.store.watch(Target::Additions(listing.dir.clone())).await?);
        }
        let source = match &self.source {
            Some(source) => source,
            None => self.source.insert(ctx.retry_transient(|| OldQueue::open(ctx, &self.plan.options)).await?),
        };
        let listing = ctx.retry_transient(|| source.list(ctx)).await?;
        watch.take_if(|_| self.listing.as_ref().is_some_and(|last| last.dir != listing.dir));
        let doubt = "it may not be an item of that recipe, so it is taken only if the move is forced";
        let others = listing.others.iter().map(|(name, reason)| (name, *reason));
        let staying = listing.doubtful.iter().map(|name| (name, doubt)).chain(others);
        let names: BTreeSet<&String> =
            listing.items.iter().map(|item| &item.name).chain(staying.clone().map(|(name, _)| name)).collect();
        self.reported.retain(|name| names.contains(name));
        let outcomes =
            staying.map(|(name, reason)| Adopted::Left { item: name.clone(), reason: reason.into() }).collect();
        (self.listing, self.next, self.is_retrying) = (Some(listing), 0, false);
        Ok(outcomes)
    }

    async fn move_some(&mut self) -> Result<Vec<Adopted>> {
        let Some(listing) = &self.listing else { return Ok(Vec::new()) };
        let (queue, ctx) = (&self.plan.queue, self.plan.queue.client.context()?);
        let items = &listing.items[self.next..listing.items.len().min(self.next + self.batch_size)];
        let (mut outcomes, mut moving, mut publishes, mut ops) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut named = BTreeSet::new();
        for (item, found) in items.iter().zip(ctx.retry_transient(|| listing.read(ctx, items)).await?) {
            match found {
                Found::Gone => {}
                Found::Locked => outcomes.push(Adopted::Locked { item: item.name.clone() }),
                Found::HasChildren => {
                    outcomes.push(Adopted::Left { item: item.name.clone(), reason: "it has nodes under it".into() });
                }
                Found::Free(data, steps) => match item.drafts(data) {
                    Err(error) => outcomes.push(Adopted::Left { item: item.name.clone(), reason: error.to_string() }),
                    Ok(drafts) => {
                        moving.push((&item.name, drafts.len()));
                        publishes.extend(drafts.into_iter().map(|draft| (queue.name.clone(), draft)));
                        // A transaction may name a node only once.
                        ops.extend(steps.into_iter().filter(|step| named.insert(step.path().clone())));
                    }
                },
            }
        }
        let is_retrying = !outcomes.is_empty();
        let committed = match moving.is_empty() {
            true => Ok(Some(Vec::new())),
            false => commit(&queue.client, &publishes, ops).await,
        };
        match committed {
            Ok(Some(receipts)) => {
                let mut ids = receipts.iter().map(Receipt::id);
                outcomes.extend(moving.iter().map(|&(name, count)| Adopted::Moved {
                    item: name.clone(),
                    ids: ids.by_ref().take(count).collect(),
                }));
                self.batch_size = (2 * self.batch_size).min(sizing::items_at_once(&*ctx.store, ONE_ITEM));
            }
            Err(error)
                if items.len() == 1
                    && matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Duplicate | ErrorKind::Unreadable) =>
            {
                outcomes.push(Adopted::Left { item: items[0].name.clone(), reason: error.to_string() });
            }
            Err(error) if items.len() == 1 || error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown => {
                return Err(error);
            }
            // An old consumer took an item first, or a smaller batch may fit.
            Ok(None) | Err(_) => {
                self.batch_size = items.len().div_ceil(2);
                return Ok(Vec::new());
            }
        }
        self.next += items.len();
        self.is_retrying |= is_retrying || outcomes.iter().any(|outcome| matches!(outcome, Adopted::Left { .. }));
        Ok(outcomes)
    }
}

/// Commits `publishes` and `ops` in one transaction. Fails if an item's title is taken: the item is not dropped as a
/// duplicate, since its payload may differ.
async fn commit(client: &Client, publishes: &[(Name, Draft)], ops: Vec<Op>) -> Result<Option<Vec<Receipt>>> {
    let bundle = client.bundler.plan(&client.engine, publishes, None).await?;
    if bundle.has_duplicates() {
        return Err(Error::new(ErrorKind::Duplicate, "a message in the queue has that title"));
    }
    client.bundler.commit(&client.engine, bundle, ops).await
}
