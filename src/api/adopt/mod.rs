//! Moving in from a queue of the old recipes on the same cluster.

mod recipes;
mod source;

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::time::{sleep, timeout};

pub use self::recipes::Recipe;
use self::source::{Found, Listing, Source};
use super::{Client, Queue, Receipt};
use crate::context::LOOK_ANYWAY;
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Draft, MessageId};
use crate::name::Name;
use crate::store::{Op, Target, Watch};

/// Each takes two of etcd's 128 conditions.
const ITEMS_AT_ONCE: usize = 48;
/// Nothing tells of a lock that is given up, or of room that comes free.
const TRY_AGAIN: Duration = Duration::from_secs(1);

/// A move about to begin: add options, then read its [`stream`](Self::stream).
#[must_use = "nothing is moved until this is streamed"]
#[derive(Debug)]
pub struct Adopt {
    queue: Queue<()>,
    recipe: Recipe,
    path: String,
    locks: Option<String>,
    follows: bool,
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
    pub fn adopt(&self, recipe: Recipe, path: &str) -> Adopt {
        Adopt { queue: self.untyped(), recipe, path: path.to_owned(), locks: None, follows: false }
    }
}

impl Adopt {
    /// Where the old consumers keep their locks: Curator's `lockPath`, or the zk gem's root for locks if that is not the
    /// usual one. Without it, an item that a Curator consumer with a `lockPath` is working on is moved, and so runs twice.
    pub fn locks(self, path: &str) -> Self {
        Self { locks: Some(path.to_owned()), ..self }
    }

    /// Never ends: moves new items as they come, and waits out locks, outages and a full queue.
    pub fn follow(self) -> Self {
        Self { follows: true, ..self }
    }

    /// Moves items as it is read. One that stays is reported once. An error is the last item: `InvalidArgument` if
    /// ZooKeeper has no such path, or as for publishing.
    pub fn stream(self) -> BoxStream<'static, Result<Adopted>> {
        let begin = async move {
            let source = Source::new(self.queue.client.context()?, self.recipe, &self.path, self.locks.as_deref())?;
            let (listing, reported, watch, is_retrying, is_held_up) = Default::default();
            let mover =
                Mover { plan: self, source, listing, next: 0, most: 1, reported, watch, is_retrying, is_held_up };
            Ok(stream::try_unfold(mover, Mover::step)) as Result<_>
        };
        stream::once(begin).try_flatten().map_ok(|news| stream::iter(news).map(Ok)).try_flatten().boxed()
    }
}

struct Mover {
    plan: Adopt,
    source: Source,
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
            Some(_) if !self.plan.follows => return Ok(None),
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
                if self.plan.follows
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
        let listing = ctx.patiently(|| self.source.list(ctx)).await?;
        // Only a store that has directories can tell an empty queue from a mistyped one.
        if !listing.exists && !self.plan.follows && ctx.store.has_directories() {
            return Err(Error::invalid(format_args!("there is nothing at {:?}", self.plan.path)));
        }
        watch.take_if(|_| self.listing.as_ref().is_some_and(|last| last.dir != listing.dir));
        let names: BTreeSet<&String> = listing.items.iter().map(|item| &item.name).chain(&listing.strangers).collect();
        self.reported.retain(|name| names.contains(name));
        let stranger = |name: &String| Adopted::Left {
            item: name.clone(),
            reason: "the recipe makes no item of that name".into(),
        };
        let news = listing.strangers.iter().map(stranger).collect();
        (self.listing, self.next, self.is_retrying) = (Some(listing), 0, false);
        Ok(news)
    }

    async fn move_some(&mut self) -> Result<Vec<Adopted>> {
        let Some(listing) = &self.listing else { return Ok(Vec::new()) };
        let (queue, ctx) = (&self.plan.queue, self.plan.queue.client.context()?);
        let items = &listing.items[self.next..listing.items.len().min(self.next + self.most)];
        let (mut news, mut moving, mut publishes, mut ops) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (item, found) in items.iter().zip(ctx.patiently(|| self.source.read(ctx, listing, items)).await?) {
            match found {
                Found::Gone => {}
                Found::Locked => news.push(Adopted::Locked { item: item.name.clone() }),
                Found::Free(data, steps) => match item.drafts(data) {
                    Err(error) => news.push(Adopted::Left { item: item.name.clone(), reason: error.to_string() }),
                    Ok(drafts) => {
                        moving.push((&item.name, drafts.len()));
                        publishes.extend(drafts.into_iter().map(|draft| (queue.name.clone(), draft)));
                        ops.extend(steps);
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
                self.most = (2 * self.most).min(ITEMS_AT_ONCE);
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
