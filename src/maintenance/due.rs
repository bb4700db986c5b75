//! The due scheduler, which makes scheduled and retrying messages ready when they are due.
//!
//! These messages are stored in the order of their arrival, with the due time in their names. The scheduler remembers the
//! earliest few names in each bucket, and reads no message before it is due. A closed bucket only loses messages, so its
//! node can record that nothing in it is due before some time. That record stays true, and spares other consumers the
//! listing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, select_all};
use prost::Message as _;
use tokio::time::{sleep, timeout};

use super::chores::Chores;
use super::duty::{Duty, DutyPass, QueueContext, Rank};
use crate::base::{ErrorKind, Result};
use crate::commit::Rejection;
use crate::commit::sizing::TxnSize;
use crate::context::{Context, LOOK_ANYWAY};
use crate::log::open_bucket;
use crate::message::{Address, Change, Stored, transition};
use crate::owner::Presence;
use crate::schema::layout::{Bucket, Log, Place, parse_bucket};
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Node, Op, Path, Target, Watch};

/// How many names that are not yet due are remembered of each bucket.
const NAMES_AHEAD: usize = 32;
const MESSAGES_AT_ONCE: usize = 1000;
/// With this many overdue names in memory, no further bucket is listed. Messages that fell due at scattered times may
/// then be promoted out of order, which is the price of bounding memory.
const MAX_NAMES_IN_MEMORY: usize = 32_000;
const BYTES_AT_ONCE: usize = 4 << 20;
/// How much longer each consumer waits than the consumer ranked before it, for at most three ranks.
const RANK_LAG: Duration = Duration::from_millis(50);
/// A short pause, so that messages which arrive or fall due close together share a listing and a transaction.
const BATCHING_PAUSE: Duration = Duration::from_millis(10);
const PAUSE_AFTER_LOSING: Duration = Duration::from_millis(100);
/// A `poll` needs only one message, so it does not promote all that are due.
const ROUNDS_PER_POLL: usize = 4;

/// What a closed bucket's own node may hold.
#[derive(Clone, PartialEq, prost::Message)]
struct BucketRecord {
    #[prost(uint64, tag = "1")]
    nothing_due_before_ms: u64,
}

/// Promotes the due messages of one queue, which means moving them to a ready log.
pub(crate) struct DueScheduler<'a> {
    ctx: &'a Context,
    presence: &'a Presence,
    chores: &'a Chores,
    queue: QueueId,
    buckets: BTreeMap<Place, KnownBucket>,
    /// Due messages that this scheduler skips, because they or their ready log cannot be read.
    pub unreadable: BTreeSet<Uid>,
}

/// What is known of one bucket.
struct KnownBucket {
    bucket: Arc<Bucket>,
    /// The bucket's earliest messages, in the order of their due times.
    next: VecDeque<Address>,
    /// No message of the bucket outside `next` is due before this time. `None` if there is no such message.
    rest_ms: Option<u64>,
    /// Whether `next` and `rest_ms` were learnt after the bucket was closed, so that no new message can make them wrong.
    is_final: bool,
}

#[derive(PartialEq)]
enum DueRound {
    NothingDue,
    Promoted,
    /// Another client changed a bucket first.
    Lost,
}

fn due_ms(address: &Address) -> u64 {
    address.label.due_ms.unwrap_or(0)
}

impl Duty for DueScheduler<'_> {
    const WHAT: &'static str = "make due messages ready";

    async fn work_and_wait(&mut self, rank: &Rank) -> Result<()> {
        self.watch_and_promote(rank).await.inspect_err(|_| self.buckets.clear())
    }
}

impl<'a> DueScheduler<'a> {
    pub(crate) fn new(QueueContext { ctx, presence, chores, queue }: QueueContext<'a>) -> Self {
        Self { ctx, presence, chores, queue, buckets: BTreeMap::new(), unreadable: BTreeSet::new() }
    }

    /// Promotes what is due now, up to a limit. `FoundWork` means that it stopped at the limit.
    pub(crate) async fn run_once(&mut self) -> Result<DutyPass> {
        self.survey().await?;
        for _ in 0..ROUNDS_PER_POLL {
            if self.round(0).await? == DueRound::NothingDue {
                return Ok(DutyPass::Idle);
            }
        }
        Ok(DutyPass::FoundWork)
    }

    /// Promotes the messages that are in the logs as they fall due. Returns when something is added to the logs, or after
    /// [`LOOK_ANYWAY`].
    async fn watch_and_promote(&mut self, rank: &Rank) -> Result<()> {
        let mut watches: Vec<Watch> = Vec::new();
        for log in Log::TIMED {
            watches.push(self.ctx.store.watch(Target::Node(self.queue.log(log))).await?);
        }
        for open in self.survey().await? {
            watches.push(self.ctx.store.watch(Target::Additions(open)).await?);
        }
        let mut changed = std::pin::pin!(timeout(LOOK_ANYWAY, select_all(watches)));
        loop {
            let lag_ms = rank.lag(RANK_LAG).as_millis() as u64;
            let wait = match self.round(lag_ms).await? {
                DueRound::Lost if lag_ms > 0 => PAUSE_AFTER_LOSING,
                DueRound::Promoted | DueRound::Lost => Duration::ZERO,
                DueRound::NothingDue => {
                    let next = self
                        .buckets
                        .values()
                        .filter_map(|known| known.next.front().map(due_ms).or(known.rest_ms))
                        .min();
                    let left = next.map(|due| due.saturating_add(lag_ms).saturating_sub(self.ctx.env.now_ms()));
                    left.map_or(LOOK_ANYWAY, Duration::from_millis).clamp(BATCHING_PAUSE, LOOK_ANYWAY)
                }
            };
            tokio::select! {
                biased;
                _ = &mut changed => break,
                () = sleep(wait), if !wait.is_zero() => {}
                () = std::future::ready(()), if wait.is_zero() => {}
            }
        }
        sleep(BATCHING_PAUSE).await;
        Ok(())
    }

    /// Brings the set of known buckets up to date, and returns the paths of the open buckets.
    async fn survey(&mut self) -> Result<Vec<Path>> {
        let (store, logs) = (&self.ctx.store, Log::TIMED.map(|log| self.queue.log(log)));
        let (heads, listings) = store.view(logs.clone(), logs.clone(), Freshness::Monotonic).await?;
        let (mut earlier, mut open, mut unknown) = (std::mem::take(&mut self.buckets), Vec::new(), Vec::new());
        for (index, log) in Log::TIMED.into_iter().enumerate() {
            let Some(head) = &heads[index] else { continue };
            let buckets = codec::parse_names(&logs[index], &listings[index], parse_bucket);
            let last = codec::or_report(open_bucket(&logs[index], head)).or(buckets.iter().max().copied()).unwrap_or(0);
            for place in buckets.into_iter().map(|bucket| Place { log, bucket }) {
                let known = earlier.remove(&place).filter(|known| known.is_final).unwrap_or_else(|| {
                    let bucket = Arc::new(self.queue.bucket(place));
                    if place.bucket < last {
                        unknown.push(bucket.clone())
                    } else {
                        open.push(bucket.messages.clone())
                    }
                    KnownBucket { bucket, next: VecDeque::new(), rest_ms: Some(0), is_final: false }
                });
                self.buckets.insert(place, known);
            }
        }
        for buckets in unknown.chunks(MESSAGES_AT_ONCE) {
            let paths: Vec<Path> = buckets.iter().map(|bucket| bucket.messages.clone()).collect();
            for (bucket, node) in buckets.iter().zip(store.read_all(&paths, Freshness::Monotonic).await?) {
                if let Some((known, recorded_ms)) =
                    self.buckets.get_mut(&bucket.place).zip(node.and_then(|node| recorded_due_ms(bucket, &node)))
                {
                    (known.rest_ms, known.is_final) = (Some(recorded_ms), true);
                }
            }
        }
        Ok(open)
    }

    /// Promotes the earliest of the messages that have been due for `lag_ms`.
    async fn round(&mut self, lag_ms: u64) -> Result<DueRound> {
        let cutoff = self.ctx.env.now_ms().saturating_sub(lag_ms);
        // The due time and place up to which every message's name is in memory. Later names wait, so that they do not
        // overtake.
        let mut horizon;
        loop {
            let unlisted = self.buckets.iter().filter_map(|(&place, known)| Some((known.rest_ms?, place))).min();
            horizon = unlisted.filter(|&(rest_ms, _)| rest_ms <= cutoff);
            let Some((_, place)) = horizon.filter(|_| self.due(cutoff, horizon).count() < MESSAGES_AT_ONCE) else {
                break;
            };
            if self.due(cutoff, None).count() >= MAX_NAMES_IN_MEMORY {
                horizon = None;
                break;
            }
            self.list(place, cutoff).await?;
        }

        let mut addresses: Vec<&Address> = self.due(cutoff, horizon).collect();
        if addresses.is_empty() {
            return Ok(DueRound::NothingDue);
        }
        addresses.sort_by_key(|address| due_ms(address));
        addresses.truncate(Address::within(addresses.iter().copied().take(MESSAGES_AT_ONCE), BYTES_AT_ONCE));
        addresses.sort_by_key(|address| address.bucket.place);
        let addresses: Vec<Address> = addresses.into_iter().cloned().collect();
        self.promote(&addresses).await
    }

    /// The known messages that are due by `cutoff` and are not beyond `horizon`.
    fn due(&self, cutoff: u64, horizon: Option<(u64, Place)>) -> impl Iterator<Item = &Address> {
        let is_due = move |address: &&Address| {
            due_ms(address) <= cutoff
                && horizon.is_none_or(|horizon| (due_ms(address), address.bucket.place) <= horizon)
        };
        self.buckets.values().flat_map(move |known| known.next.iter().take_while(is_due))
    }

    /// Lists one bucket, and remembers the names that are due by `cutoff` and the next few.
    async fn list(&mut self, place: Place, cutoff: u64) -> Result<()> {
        let Some(known) = self.buckets.get_mut(&place) else { return Ok(()) };
        let (log, dir) = (self.queue.log(place.log), known.bucket.messages.clone());
        let ([head, node], [listing]) =
            self.ctx.store.view([log.clone(), dir.clone()], [dir.clone()], Freshness::Monotonic).await?;
        let mut addresses = codec::parse_names(&dir, &listing, |name| Address::new(&known.bucket, name));
        addresses.retain(|address| !self.unreadable.contains(&address.label.uid));
        addresses.sort_by_key(due_ms);
        let kept = addresses.len().min(addresses.partition_point(|address| due_ms(address) <= cutoff) + NAMES_AHEAD);
        known.is_final = head.is_none_or(|head| open_bucket(&log, &head).is_ok_and(|open| open > place.bucket));
        known.rest_ms = addresses.get(kept).map(due_ms);
        known.next = addresses.drain(..kept).collect();

        let Some(node) = node.filter(|_| known.is_final) else { return Ok(()) };
        match known.next.front().map(due_ms) {
            None => self.chores.note_vacated(&known.bucket),
            // A time that is about to pass is not worth recording, since the write would make another client's promotion
            // conflict.
            Some(first)
                if first > cutoff + 1000
                    && self.unreadable.is_empty()
                    && recorded_due_ms(&known.bucket, &node) != Some(first) =>
            {
                let data = codec::encode(&BucketRecord { nothing_due_before_ms: first });
                self.ctx.store.try_commit(&[Op::Update { path: dir, data, version: Some(node.version) }]).await?;
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Makes the messages ready. `addresses` must be grouped by bucket. Each bucket gets one change, with as many
    /// messages as can move together.
    async fn promote(&mut self, addresses: &[Address]) -> Result<DueRound> {
        let groups: Vec<&[Address]> = addresses.chunk_by(|a, b| a.bucket == b.bucket).collect();
        let paths = groups
            .iter()
            .flat_map(|group| [&group[0].bucket.messages].into_iter().chain(group.iter().map(|address| &address.path)));
        let mut nodes =
            self.ctx.store.read_all(&paths.cloned().collect::<Vec<_>>(), Freshness::Monotonic).await?.into_iter();
        let mut changes = Vec::new();
        for group in groups {
            let bucket = nodes.next().flatten();
            let read = |(address, node): (&Address, Option<Node>)| {
                let message = codec::or_report(Stored::decode(address.clone(), &node?));
                self.unreadable.extend(message.is_none().then_some(address.label.uid));
                message
            };
            let mut messages: Vec<Stored> = group.iter().zip(nodes.by_ref()).filter_map(read).collect();
            // Messages that are gone or unreadable are forgotten. The others stay in `next` until they have moved.
            let Some(known) = self.buckets.get_mut(&group[0].bucket.place) else { continue };
            known.next.drain(..group.len());
            messages.iter().rev().for_each(|message| known.next.push_front(message.address.clone()));
            if known.next.is_empty() {
                self.chores.note_vacated(&known.bucket);
            }
            let highest = messages.iter().map(|message| message.record.priority()).max();
            messages.retain(|message| Some(message.record.priority()) == highest);
            let wanted = messages.len();
            changes.extend(bucket.and_then(|bucket| self.largest_change(messages, &bucket)));
            // The next bucket's messages must not overtake those that did not fit in this change.
            if changes.last().is_some_and(|(_, moved)| moved.len() < wanted) {
                break;
            }
        }
        if changes.is_empty() {
            return Ok(DueRound::Lost);
        }

        let moved = changes.iter().flat_map(|(_, moved)| moved);
        let (count, bytes) = (moved.clone().count(), moved.map(|message| message.record.encoded_len()).sum());
        self.ctx.take_space_to_move(count, bytes).await?;
        let owner = self.presence.owner().await?;
        let send = |(change, moved): (Change, Vec<Stored>)| {
            let mut ticket = owner.publish(change, None);
            async move { (ticket.outcome().await, moved) }
        };
        let mut round = DueRound::Promoted;
        for (outcome, moved) in join_all(changes.into_iter().map(send)).await {
            match (outcome, self.buckets.get_mut(&moved[0].address.bucket.place)) {
                (Ok(_), Some(known)) => {
                    let mut moved = moved.iter().peekable();
                    known
                        .next
                        .retain(|address| moved.next_if(|message| message.address.path == address.path).is_none());
                    if known.next.is_empty() {
                        self.chores.note_vacated(&known.bucket);
                    }
                }
                // A damaged log of one priority must not hold up the other priorities.
                (Err(Rejection::Failed(error)), Some(known)) if error.kind() == ErrorKind::Unreadable => {
                    self.unreadable.extend(moved.iter().map(|message| message.address.label.uid));
                    known.next.retain(|address| !self.unreadable.contains(&address.label.uid));
                }
                (Err(Rejection::Failed(error)), _) => return Err(error),
                _ => round = DueRound::Lost,
            }
        }
        Ok(round)
    }

    /// The change that promotes as many of the first `messages` as fit in a transaction, found by halving, and those
    /// messages.
    fn largest_change(&self, mut messages: Vec<Stored>, bucket: &Node) -> Option<(Change, Vec<Stored>)> {
        loop {
            let (first, more) = messages.split_first()?;
            let change = transition::promote(first, more, bucket, self.ctx.env.now_ms());
            let mut size = TxnSize::new(&*self.ctx.store);
            size.add_change(&change);
            if size.fits() || more.is_empty() {
                return Some((change, messages));
            }
            messages.truncate(messages.len().div_ceil(2));
        }
    }
}

fn recorded_due_ms(bucket: &Bucket, node: &Node) -> Option<u64> {
    codec::decode::<BucketRecord>(&bucket.messages, node).ok().map(|record| record.nothing_due_before_ms)
}
