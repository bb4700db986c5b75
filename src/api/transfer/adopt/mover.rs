//! Moving in from a queue of the old recipes on the same cluster.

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

/// Removing an item, checking that it has no lock, and publishing it.
const ONE_ITEM: Load = Load::of_steps(4, 2);
/// Nothing tells of a lock that is given up, or of room that comes free.
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// A move about to begin: add options, then read its [`stream`](Self::stream).
#[must_use = "nothing is moved until this is streamed"]
#[derive(Debug)]
pub struct Adopt {
    queue: Queue<()>,
    options: AdoptOptions,
}

/// What a move would take, by the names that the store has now.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdoptPreview {
    /// The items that it takes, unless they are locked or cannot be moved.
    pub items: Vec<String>,
    /// The nodes that it takes only if it is [forced](Adopt::force).
    pub doubtful: Vec<String>,
}

/// What became of one item of the old queue, which is named as the store names it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Adopted {
    /// It is gone from there, and is these messages. Only Curator puts more than one in an item.
    Moved {
        /// Its name.
        item: String,
        /// In their order.
        ids: Vec<MessageId>,
    },
    /// An old consumer has its lock, so it stays.
    Locked {
        /// Its name.
        item: String,
    },
    /// It cannot be moved, so it stays.
    Left {
        /// Its name.
        item: String,
        /// Why not.
        reason: String,
    },
}

impl<T> Queue<T> {
    /// Drains the queue that `recipe` keeps at `path` into this one, while its producers and consumers go on.
    ///
    /// Each item is removed and published in one transaction, in the old order and byte for byte, with its old name in
    /// the header `coordq-source`. So it is safe to stop at any time, to run again, and to run twice at once.
    ///
    /// It takes only what is plainly an item of that recipe, unless it is [forced](Adopt::force), and creates nothing
    /// outside the root. Curator's recipes need [`locks`](Adopt::locks) or [`no_locks`](Adopt::no_locks).
    pub fn adopt(&self, recipe: Recipe, path: &str) -> Adopt {
        let (queue, path) = (self.untyped(), path.to_owned());
        Adopt {
            queue,
            options: AdoptOptions { recipe, path, locks: LockOption::Nothing, follows: false, is_forced: false },
        }
    }
}

impl Adopt {
    /// Where the old consumers keep their locks: Curator's `lockPath`, or the zk gem's root for locks if that is not the
    /// usual one. It must exist. An item that is locked there stays.
    pub fn locks(mut self, path: &str) -> Self {
        self.options.locks = LockOption::At(path.to_owned());
        self
    }

    /// Says that the old consumers have no lock path, as Curator's have none without a `lockPath`.
    pub fn no_locks(mut self) -> Self {
        self.options.locks = LockOption::NoLocks;
        self
    }

    /// Says that the paths are right, and so also takes the nodes that may be something other than items: the zk gem's
    /// titled items outside `/_zkqueues`, and the numbered keys of etcd's recipe where other keys stand beside them.
    pub fn force(mut self) -> Self {
        self.options.is_forced = true;
        self
    }

    /// Looks at the old queue, and changes nothing.
    ///
    /// # Errors
    /// `InvalidArgument`, as for [`stream`](Self::stream).
    pub async fn preview(&self) -> Result<AdoptPreview> {
        let ctx = self.queue.client.context()?;
        let source = ctx.retry_transient(|| OldQueue::open(ctx, &self.options)).await?;
        let Listing { items, doubtful, .. } = ctx.retry_transient(|| source.list(ctx)).await?;
        Ok(AdoptPreview { items: items.into_iter().map(|item| item.name).collect(), doubtful })
    }

    /// Never ends: moves new items as they come, and waits out locks, outages and a full queue.
    pub fn follow(mut self) -> Self {
        self.options.follows = true;
        self
    }

    /// Moves items as it is read. One that stays is reported once. An error is the last item: `InvalidArgument` if
    /// ZooKeeper has no such path, or the lock path is needed and is not given, missing or plainly wrong; or as for
    /// publishing.
    pub fn stream(self) -> BoxStream<'static, Result<Adopted>> {
        let (source, listing, reported, watch, is_retrying, is_held_up) = Default::default();
        let mover = Mover { plan: self, source, listing, next: 0, most: 1, reported, watch, is_retrying, is_held_up };
        stream::try_unfold(mover, Mover::step).map_ok(|news| stream::iter(news).map(Ok)).try_flatten().boxed()
    }
}

struct Mover {
    plan: Adopt,
    source: Option<OldQueue>,
    listing: Option<Listing>,
    /// The first of its items that has not been dealt with.
    next: usize,
    /// How many to try at once.
    most: usize,
    reported: BTreeSet<String>,
    /// Armed before the listing was made. The mutex only makes this `Sync`.
    watch: std::sync::Mutex<Option<Watch>>,
    /// Whether the listing had items that stayed, and may not next time.
    is_retrying: bool,
    is_held_up: bool,
}

impl Mover {
    async fn step(mut self) -> Result<Option<(Vec<Adopted>, Self)>> {
        let news = match &self.listing {
            Some(listing) if self.next < listing.items.len() => self.move_some().await,
            Some(_) if !self.plan.options.follows => return Ok(None),
            _ => self.list().await,
        };
        match news {
            Ok(mut news) => {
                news.retain(|news| match news {
                    Adopted::Moved { .. } => true,
                    Adopted::Locked { item: name } | Adopted::Left { item: name, .. } => {
                        self.reported.insert(name.clone())
                    }
                });
                self.is_held_up = false;
                Ok(Some((news, self)))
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
        let doubt = "it is not plainly an item of that recipe, so it is taken only if the move is forced";
        let others = listing.others.iter().map(|(name, reason)| (name, *reason));
        let staying = listing.doubtful.iter().map(|name| (name, doubt)).chain(others);
        let names: BTreeSet<&String> =
            listing.items.iter().map(|item| &item.name).chain(staying.clone().map(|(name, _)| name)).collect();
        self.reported.retain(|name| names.contains(name));
        let news = staying.map(|(name, reason)| Adopted::Left { item: name.clone(), reason: reason.into() }).collect();
        (self.listing, self.next, self.is_retrying) = (Some(listing), 0, false);
        Ok(news)
    }

    async fn move_some(&mut self) -> Result<Vec<Adopted>> {
        let Some(listing) = &self.listing else { return Ok(Vec::new()) };
        let (queue, ctx) = (&self.plan.queue, self.plan.queue.client.context()?);
        let items = &listing.items[self.next..listing.items.len().min(self.next + self.most)];
        let (mut news, mut moving, mut publishes, mut ops) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut named = BTreeSet::new();
        for (item, found) in items.iter().zip(ctx.retry_transient(|| listing.read(ctx, items)).await?) {
            match found {
                Found::Gone => {}
                Found::Locked => news.push(Adopted::Locked { item: item.name.clone() }),
                Found::HasChildren => {
                    news.push(Adopted::Left { item: item.name.clone(), reason: "it has nodes under it".into() });
                }
                Found::Free(data, steps) => match item.drafts(data) {
                    Err(error) => news.push(Adopted::Left { item: item.name.clone(), reason: error.to_string() }),
                    Ok(drafts) => {
                        moving.push((&item.name, drafts.len()));
                        publishes.extend(drafts.into_iter().map(|draft| (queue.name.clone(), draft)));
                        // A transaction may name a node only once.
                        ops.extend(steps.into_iter().filter(|step| named.insert(step.path().clone())));
                    }
                },
            }
        }
        let is_retrying = !news.is_empty();
        let committed = match moving.is_empty() {
            true => Ok(Some(Vec::new())),
            false => commit(&queue.client, &publishes, ops).await,
        };
        match committed {
            Ok(Some(receipts)) => {
                let mut ids = receipts.iter().map(Receipt::id);
                news.extend(moving.iter().map(|&(name, count)| Adopted::Moved {
                    item: name.clone(),
                    ids: ids.by_ref().take(count).collect(),
                }));
                self.most = (2 * self.most).min(sizing::items_at_once(&*ctx.store, ONE_ITEM));
            }
            Err(error)
                if items.len() == 1
                    && matches!(error.kind(), ErrorKind::TooLarge | ErrorKind::Duplicate | ErrorKind::Unreadable) =>
            {
                news.push(Adopted::Left { item: items[0].name.clone(), reason: error.to_string() });
            }
            Err(error) if items.len() == 1 || error.is_transient() || error.kind() == ErrorKind::OutcomeUnknown => {
                return Err(error);
            }
            // An old consumer came first, or fewer may fit.
            Ok(None) | Err(_) => {
                self.most = items.len().div_ceil(2);
                return Ok(Vec::new());
            }
        }
        self.next += items.len();
        self.is_retrying |= is_retrying || news.iter().any(|news| matches!(news, Adopted::Left { .. }));
        Ok(news)
    }
}

/// An item whose title is taken is not dropped as a duplicate, since its payload may differ.
async fn commit(client: &Client, publishes: &[(Name, Draft)], ops: Vec<Op>) -> Result<Option<Vec<Receipt>>> {
    let bundle = client.bundler.plan(&client.engine, publishes, None).await?;
    if bundle.has_duplicates() {
        return Err(Error::new(ErrorKind::Duplicate, "a message in the queue has that title"));
    }
    client.bundler.commit(&client.engine, bundle, ops).await
}
