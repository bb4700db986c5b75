//! Keeps parents' results and tombstones for their children. A *result reference* does so for a child that is in the
//! queue, and a *reservation* for a child that will be published after its parents.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::base::Result;
use crate::context::Context;
use crate::log::Tail;
use crate::message::Stored;
use crate::schema::layout::{Log, Place};
use crate::schema::{QueueId, Token};
use crate::store::{Freshness, Op, Path};

/// A reservation whose publisher has died lapses after this long.
const RESERVATION_LIFE: Duration = Duration::from_secs(60);
const RENEW_EVERY: Duration = Duration::from_secs(15);
/// Allows for the publisher's clock being set back a little.
const CLOCK_MARGIN_MS: u64 = 1000;

/// A cached view of a queue's result references and reservations.
pub(super) struct ResultRefs {
    queue: QueueId,
    /// For each bucket that has been looked up, whether it has a result reference.
    known: BTreeMap<Place, bool>,
    /// The shards that exist, and the earliest time that a reservation covers. `None` until first needed.
    directory: Option<(BTreeSet<Path>, Option<u64>)>,
}

impl ResultRefs {
    pub(super) fn new(queue: QueueId) -> Self {
        Self { queue, known: BTreeMap::new(), directory: None }
    }

    /// Drops the cached answers that a new child could have changed, so that later answers allow for every child
    /// published so far.
    pub(super) fn refresh(&mut self) {
        self.known.retain(|_, is_referred_to| *is_referred_to);
        self.directory = None;
    }

    /// Whether a child has a parent whose id names this bucket.
    pub(super) async fn has(&mut self, ctx: &Context, place: Place) -> Result<bool> {
        if let Some(&is_referred_to) = self.known.get(&place) {
            return Ok(is_referred_to);
        }
        // The reservations are read first, because a reservation is removed only after its child's result references
        // exist.
        let (shard, prefix) = (self.queue.result_refs_of(place), format!("{place}-"));
        let is_referred_to = self.directory(ctx).await?.0.contains(&shard)
            && ctx
                .store
                .list(&shard, Freshness::Monotonic)
                .await?
                .iter()
                .any(|result_ref| result_ref.name.starts_with(&prefix));
        Ok(*self.known.entry(place).or_insert(is_referred_to))
    }

    /// Whether a reservation or a result reference protects this message's result from eviction.
    pub(super) async fn keep_result_of(&mut self, ctx: &Context, message: &Stored) -> Result<bool> {
        let is_reserved =
            self.directory(ctx).await?.1.is_some_and(|since_ms| since_ms <= message.record.published_at_ms);
        Ok(is_reserved || self.has(ctx, message.id().origin).await?)
    }

    pub(super) async fn remove_lapsed_reservations(mut self, ctx: &Context) -> Result<()> {
        self.directory(ctx).await.map(drop)
    }

    /// Lists the directory of result references unless it is cached, and deletes any lapsed reservations in it.
    async fn directory(&mut self, ctx: &Context) -> Result<&(BTreeSet<Path>, Option<u64>)> {
        let directory = match self.directory.take() {
            Some(directory) => directory,
            None => {
                let (dir, mut shards, mut earliest) = (self.queue.result_refs(), BTreeSet::new(), None);
                for child in ctx.store.list(&dir, Freshness::Monotonic).await? {
                    let path = dir.join(&child.name);
                    match ResultReservation::parse(&child.name) {
                        None => _ = shards.insert(path),
                        Some((_, until_ms)) if until_ms < ctx.env.now_ms() => {
                            ctx.store.try_commit(&[Op::Delete { path, version: None }]).await?;
                        }
                        Some((since_ms, _)) => earliest = Some(since_ms.min(earliest.unwrap_or(since_ms))),
                    }
                }
                (shards, earliest)
            }
        };
        Ok(self.directory.insert(directory))
    }
}

/// A reservation, which keeps from eviction the results of all messages published since a given time. Its node is empty,
/// and is named `reserved-SINCE-UNTIL-RANDOM`.
pub(crate) struct ResultReservation {
    queue: QueueId,
    since_ms: u64,
    node: Option<Path>,
    renewed: Instant,
}

impl ResultReservation {
    pub(crate) async fn from_now(ctx: &Context, queue: QueueId) -> Result<Self> {
        Self::make(ctx, queue, ctx.env.now_ms().saturating_sub(CLOCK_MARGIN_MS)).await
    }

    /// Reserves every result. An import needs this, because imported messages keep the times at which they were first
    /// published.
    pub(crate) async fn for_all(ctx: &Context, queue: QueueId) -> Result<Self> {
        Self::make(ctx, queue, 0).await
    }

    async fn make(ctx: &Context, queue: QueueId, since_ms: u64) -> Result<Self> {
        // The directory of result references is created with the waiting log.
        ctx.retry_transient(|| Tail::open(&*ctx.store, queue, Log::Waiting)).await?;
        let mut reservation = Self { queue, since_ms, node: None, renewed: Instant::now() };
        reservation.renew(ctx).await.map(|()| reservation)
    }

    fn parse(name: &str) -> Option<(u64, u64)> {
        let ["reserved", since, until, _] = Vec::from_iter(name.split('-'))[..] else { return None };
        since.parse().ok().zip(until.parse().ok())
    }

    async fn renew(&mut self, ctx: &Context) -> Result<()> {
        let until_ms = ctx.env.now_ms() + RESERVATION_LIFE.as_millis() as u64;
        let name = format!("reserved-{}-{until_ms}-{}", self.since_ms, Token::<10>::random(&*ctx.env));
        let path = self.queue.result_refs().join(&name);
        // A conflict means that an earlier try has made the node, or that the queue is gone.
        let create = [Op::exists(self.queue.wake()), Op::create_dir(path.clone())];
        ctx.retry_transient(|| ctx.store.try_commit(&create)).await?;
        self.renewed = Instant::now();
        remove(ctx, self.node.replace(path)).await;
        Ok(())
    }

    pub(crate) async fn renew_if_due(&mut self, ctx: &Context) -> Result<()> {
        if self.renewed.elapsed() < RENEW_EVERY { Ok(()) } else { self.renew(ctx).await }
    }

    pub(crate) async fn end(self, ctx: &Context) {
        remove(ctx, self.node).await;
    }

    /// Keeps the reservation for as long as `work` takes. If the future is dropped, the reservation lapses.
    pub(crate) async fn during<T>(mut self, ctx: &Context, work: impl Future<Output = T>) -> T {
        let keep_renewing = async {
            loop {
                tokio::time::sleep(RENEW_EVERY).await;
                if let Err(error) = self.renew(ctx).await {
                    tracing::warn!(%error, "could not keep parents' results reserved for their child; some may be evicted");
                }
            }
        };
        let output = tokio::select! {
            biased;
            output = work => output,
            never = keep_renewing => never,
        };
        self.end(ctx).await;
        output
    }
}

/// Errors are ignored, because a reservation that is not removed lapses by itself.
async fn remove(ctx: &Context, node: Option<Path>) {
    if let Some(path) = node {
        let _ = ctx.store.try_commit(&[Op::Delete { path, version: None }]).await;
    }
}
