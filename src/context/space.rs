//! Space limits, which keep a client from filling the store. Publishing stops well short of the quota, and claiming a
//! little short.
//!
//! The usage that the store reports lags behind its writes. So a client takes a share of the free space, spends the share
//! by a generous estimate, and asks again only once the reported usage can have caught up. The more the store grows from
//! other clients' writes, the smaller the share, so that many clients together take no more than one would.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::{Instant, sleep_until};

use crate::base::{Error, ErrorKind, MutexExt, Result};
use crate::store::{Freshness, Space, Store};

/// How long the reported usage takes to catch up. etcd commits to its file every 100 ms.
const FIGURE_LAGS: Duration = Duration::from_millis(200);
/// How long a share or a refusal is valid. Other clients write too, so a share lapses even if it is not used up.
const SHARE_LASTS: Duration = Duration::from_secs(1);
/// A client that writes alone takes `1 / SHARES` of the free space.
const SHARES: u64 = 8;
/// How many writers a client assumes before it has seen the store grow, and the most that it ever assumes.
const WRITERS_AT_FIRST: u64 = 8;
const MOST_WRITERS: u64 = 32;
/// The estimated overhead of a message beyond its data, including what settling it will write.
const BYTES_PER_MESSAGE: u64 = 512;
/// What a new client may publish without measuring a store that is far from full. Measuring costs etcd more the more clients
/// it has, and many clients publish only one message.
const ADVANCE_BYTES: u64 = 8 << 10;
/// A client that has spent this much of one share publishes heavily, and waits for a store that has fallen behind.
const HEAVY_BYTES: u64 = 512 << 10;

/// The size above which a value is large. A large value needs adjacent pages in etcd's file, and a settle that stores one
/// takes more space than its claim allowed for.
pub(crate) const LARGE_BYTES: usize = 2048;

/// A limit on how full the store may be for one kind of write, with this client's current share of the space below that
/// limit.
pub(crate) struct SpaceLimit {
    limit_percent: u64,
    /// Picks the usage figure that the limit applies to.
    figure: fn(Space) -> u64,
    refusal: fn(Space, u64) -> Error,
    share: Mutex<GrantedSpace>,
    is_for_publishing: bool,
    /// Whether an [advance](ADVANCE_BYTES) can still be had in place of the first share.
    offers_advance: AtomicBool,
}

/// One share of the free space, or a refusal.
#[derive(Clone)]
struct GrantedSpace {
    bytes: u64,
    spent: u64,
    /// When the store was last measured.
    taken: Option<Instant>,
    lapses: Option<Instant>,
    /// The store's usage when the share was taken.
    used: u64,
    /// Among how many writers the free space was divided, assuming that each writes as much as this client.
    writers: u64,
    refusal: Option<Error>,
}

impl SpaceLimit {
    fn up_to(limit_percent: u64) -> Self {
        let share = GrantedSpace {
            bytes: 0,
            spent: 0,
            taken: None,
            lapses: None,
            used: 0,
            writers: WRITERS_AT_FIRST,
            refusal: None,
        };
        Self {
            limit_percent,
            figure: |space| space.used,
            refusal: nearly_full,
            share: Mutex::new(share),
            is_for_publishing: false,
            offers_advance: false.into(),
        }
    }

    pub(crate) fn for_publishing() -> Self {
        Self { is_for_publishing: true, offers_advance: true.into(), ..Self::up_to(Space::MOST_USED_PERCENT) }
    }

    /// Kept results take new space, and the results of running messages must still fit after publishing has stopped.
    pub(crate) fn for_large_settles() -> Self {
        Self::up_to(85)
    }

    /// The space above this limit is left for settling the running messages, and for the store's other users.
    pub(crate) fn for_claiming() -> Self {
        Self::up_to(90)
    }

    /// etcd's alarm depends on the size of its file. A large value makes the file grow if the free pages are scattered.
    pub(crate) fn for_large_values() -> Self {
        Self { figure: |space| space.allocated, refusal: fragmented, ..Self::up_to(Space::MOST_ALLOCATED_PERCENT) }
    }

    /// Limits how far results may take the root over its budget, since results that children wait for cannot be evicted.
    /// This limit applies to the root's budget and its use, and not to the store's figures.
    pub(crate) fn for_kept_results() -> Self {
        Self { refusal: far_over_budget, ..Self::up_to(125) }
    }

    pub(crate) fn is_open(&self, now: Instant) -> bool {
        let GrantedSpace { bytes, spent, lapses, .. } = *self.share.locked();
        spent < bytes && lapses.is_some_and(|lapses| now < lapses)
    }

    pub(crate) fn is_spent(&self) -> bool {
        let GrantedSpace { bytes, spent, .. } = *self.share.locked();
        spent >= bytes
    }

    /// Returns once this client has a share to spend, or fails with `StoreFull`. Safe to cancel.
    pub(crate) async fn open(&self, store: &dyn Store) -> Result<()> {
        if self.offers_advance.swap(false, Relaxed) && store.is_far_from_full().await? {
            let mut share = self.share.locked();
            if share.taken.is_none() {
                (share.bytes, share.lapses) = (ADVANCE_BYTES, Some(Instant::now() + SHARE_LASTS));
                return Ok(());
            }
        }
        let is_heavy = self.is_for_publishing && self.share.locked().spent >= HEAVY_BYTES;
        if is_heavy && !self.is_open(Instant::now()) {
            store.let_catch_up().await;
        }
        self.open_by(|freshness| store.space(freshness)).await
    }

    /// Like [`open`](Self::open), but takes the figures from `measure` instead of the store.
    pub(crate) async fn open_by<F>(&self, measure: impl Fn(Freshness) -> F) -> Result<()>
    where
        F: Future<Output = Result<Option<Space>>>,
    {
        if self.is_open(Instant::now()) {
            return Ok(());
        }
        let last = self.share.locked().clone();
        match (last.taken, &last.refusal) {
            (Some(taken), Some(refusal)) if taken.elapsed() < SHARE_LASTS => return Err(refusal.clone()),
            (Some(taken), _) if taken.elapsed() < FIGURE_LAGS => sleep_until(taken + FIGURE_LAGS).await,
            _ => {}
        }
        let mut next = last.next(measure(Freshness::Monotonic).await?, self);
        if next.refusal.is_some() {
            next = last.next(measure(Freshness::Latest).await?, self);
        }
        let refusal = next.refusal.clone();
        *self.share.locked() = next;
        refusal.map_or(Ok(()), Err)
    }

    /// Charges the share for messages that are published, claimed or moved, with `bytes` to be written in all.
    pub(crate) fn spend(&self, messages: usize, bytes: usize) {
        // The bytes count twice, because pages are never full, and a large value wastes part of its last page.
        self.share.locked().spent += messages as u64 * BYTES_PER_MESSAGE + 2 * bytes as u64;
    }
}

impl GrantedSpace {
    fn next(&self, space: Option<Space>, limit: &SpaceLimit) -> Self {
        let now = Instant::now();
        let mut next = Self {
            bytes: u64::MAX,
            spent: 0,
            taken: Some(now),
            lapses: Some(now + SHARE_LASTS),
            refusal: None,
            ..*self
        };
        let Some(space) = space else { return next };
        let (used, quota, limit_percent) = ((limit.figure)(space), space.quota, limit.limit_percent);
        if self.taken.is_some() {
            let growth = used.saturating_sub(self.used);
            // The estimate falls by at most half, because a compaction hides what other clients have written.
            next.writers = growth.div_ceil(self.spent.max(1)).max(self.writers / 2).clamp(1, MOST_WRITERS);
        }
        next.used = used;
        match (quota / 100).saturating_mul(limit_percent).checked_sub(used) {
            _ if space.is_alarmed => (next.bytes, next.refusal) = (0, Some(Space::alarm())),
            // The share has a floor, or the usage would only approach the limit and never reach it.
            Some(free) => next.bytes = ((free / SHARES).max(quota / 64) / next.writers).max(1),
            None => (next.bytes, next.refusal) = (0, Some((limit.refusal)(space, limit_percent))),
        }
        next
    }
}

fn fragmented(space: Space, limit_percent: u64) -> Error {
    let (file, quota) = (ByteSize(space.allocated), ByteSize(space.quota));
    let cause = format!(
        "etcd's file has grown to {file}, over {limit_percent}% of its quota of {quota}, and a value of over 2 KiB could make \
         it grow further. Compact etcd, and then run `etcdctl defrag --cluster`"
    );
    Error::new(ErrorKind::StoreFull, cause)
}

fn far_over_budget(space: Space, limit_percent: u64) -> Error {
    let (used, budget) = (ByteSize(space.used), ByteSize(space.quota));
    let cause = format!(
        "the root's queues take {used}, over {limit_percent}% of its budget of {budget}, and results that children wait for \
         cannot be evicted. Clear some messages, or raise the budget with `coordq config max_bytes=SIZE`"
    );
    Error::new(ErrorKind::StoreFull, cause)
}

fn nearly_full(space: Space, limit_percent: u64) -> Error {
    let (used, quota) = (ByteSize(space.used), ByteSize(space.quota));
    let doubt = space.doubt().map(|doubt| format!(". {doubt}")).unwrap_or_default();
    Error::new(
        ErrorKind::StoreFull,
        format_args!(
            "the store has {used} in use, over {limit_percent}% of its quota of {quota}. Compact it: run etcd with \
             --auto-compaction-retention, or add compact=5m to the URL. If it is the backlog that fills it, consume or \
             clear some first{doubt}"
        ),
    )
}
