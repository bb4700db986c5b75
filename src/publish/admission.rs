//! Admitting a publish: keeps each queue within its limits, and the root within its budget.
//!
//! Counting a queue for every message would be slow. So a publisher counts once, takes a share of what is free as its
//! *room*, and counts again when it has used that room.

use std::time::Duration;

use tokio::time::Instant;

use crate::audit::reseal;
use crate::base::{BoundedCache, Error, ErrorKind, Result};
use crate::context::Context;
use crate::counts::QueueCounts;
use crate::maintenance::budget::{Account, AllowanceShare, evict_some};
use crate::maintenance::{ReapLimits, reap};
use crate::message::transition::Supersedes;
use crate::message::{Draft, NODE_BYTES, Row, Tally, Unique};
use crate::schema::layout::Log;
use crate::schema::{Name, QueueControl, QueueId, Uid};

/// For this long after a count, a publisher may use its whole room. After that, the room shrinks to at most one batch.
const FRESH: Duration = Duration::from_secs(1);
const BATCH_MESSAGES: u64 = 1000;
const BATCH_FOOTPRINT: u64 = 32 << 10;
/// For this long after a count, a publisher may use some of its share of the root's budget.
const FOOTPRINT_LASTS: Duration = Duration::from_secs(60);
const BATCH_BYTES: u64 = 1 << 20;

/// The room that a publisher has in each queue, by the queue's name.
pub(super) type Rooms = BoundedCache<Name, Room>;

/// How much one publisher may add to a queue before it must count again.
pub(crate) struct Room {
    pub queue: QueueId,
    /// The control that the limits came from.
    pub control: QueueControl,
    /// Whether the queue may have had messages from an earlier release of coordq.
    pub has_unchecked_ids: bool,
    left: Need,
    has_budget: bool,
    counted: Instant,
}

/// How much some messages take of a queue's limits and of the root's budget.
#[derive(Clone, Copy, Default)]
pub(crate) struct Need {
    messages: u64,
    bytes: u64,
    /// How many of the messages are unique for a period. Their digests are counted separately, against the same
    /// `max_messages`.
    lasting_digests: u64,
    /// How many bytes the messages take of the root's budget.
    footprint: u64,
}

impl Need {
    pub(crate) fn is_nothing(&self) -> bool {
        self.messages == 0
    }

    pub(crate) fn of(draft: &Draft) -> Self {
        Self {
            messages: 1,
            bytes: draft.bytes() as u64,
            lasting_digests: matches!(draft.options.unique, Some(Unique::For(_))).into(),
            footprint: draft.footprint(),
        }
    }

    /// The need of messages whose records are already known, as in an import.
    pub(crate) fn of_tally(tally: &Tally) -> Self {
        let ((messages, bytes), lasting_digests) = (tally.total(), tally.count(Row::LastingDigests).max(0) as u64);
        Self { messages, bytes, lasting_digests, footprint: tally.footprint() }
    }

    /// The need of a list of `count` parents.
    pub(crate) fn for_parents(count: usize) -> Self {
        let bytes = (count * Uid::BYTES) as u64;
        Self { bytes, footprint: bytes, ..Self::default() }
    }

    /// What is still needed once the message or digest that `old` supersedes has given up its room.
    pub(crate) fn in_place_of(self, old: &Supersedes) -> Self {
        let replaced = old.replaced.as_ref().map(|message| message.record.bytes() as u64);
        Self {
            messages: self.messages.saturating_sub(replaced.is_some().into()),
            bytes: self.bytes.saturating_sub(replaced.unwrap_or(0)),
            lasting_digests: self.lasting_digests.saturating_sub(old.was_for_a_period.into()),
            footprint: self
                .footprint
                .saturating_sub(old.replaced.as_ref().map_or(0, |message| message.record.footprint())),
        }
    }
}

impl std::ops::AddAssign for Need {
    fn add_assign(&mut self, other: Self) {
        (self.messages, self.bytes) = (self.messages + other.messages, self.bytes + other.bytes);
        self.lasting_digests += other.lasting_digests;
        self.footprint += other.footprint;
    }
}

impl std::iter::Sum for Need {
    fn sum<I: Iterator<Item = Self>>(needs: I) -> Self {
        let mut sum = Self::default();
        needs.for_each(|need| sum += need);
        sum
    }
}

/// The answer to a request for room.
pub(crate) enum Admission {
    Granted(Box<Room>),
    /// Whether there is room depends on what becomes of the messages in flight.
    Undecided,
    QueueGone,
}

/// What to do if the queue's counts are wrong, because messages were cleared under etcd's alarm.
#[derive(Clone, Copy)]
pub(crate) enum IfUnsealed<'a> {
    /// Repair the queue of this name first.
    Repair(&'a Name),
    /// Admit the messages uncounted, because a repair could take too long.
    Admit,
}

/// The result of one count of the queue.
enum RoomCount {
    Done(Admission),
    /// Some room has been freed, or another client has changed the budget's allowances.
    CountAgain,
    Unsealed(Box<QueueControl>),
}

/// Finds room for `need`, evicting kept completions and expired digests if that helps. `pending` is the need of the
/// messages that this publisher has in flight, which a count may not include. Fails with `QueueFull` or `StoreFull`.
pub(crate) async fn admit(
    ctx: &Context,
    queue: QueueId,
    need: Need,
    pending: Need,
    if_unsealed: IfUnsealed<'_>,
) -> Result<Admission> {
    loop {
        match (ctx.retry_transient(|| count(ctx, queue, need, pending)).await?, if_unsealed) {
            (RoomCount::Done(admission), _) => return Ok(admission),
            (RoomCount::CountAgain, _) => {}
            (RoomCount::Unsealed(_), IfUnsealed::Repair(name)) => reseal(ctx, name, queue).await?,
            (RoomCount::Unsealed(control), IfUnsealed::Admit) => {
                let room = Room {
                    queue,
                    control: *control,
                    has_unchecked_ids: true,
                    left: need,
                    has_budget: false,
                    counted: Instant::now(),
                };
                return Ok(Admission::Granted(Box::new(room)));
            }
        }
    }
}

async fn count(ctx: &Context, queue: QueueId, need: Need, pending: Need) -> Result<RoomCount> {
    let Some((queue_counts, account)) = Account::with_queue_counts(ctx, queue).await? else {
        return Ok(RoomCount::Done(Admission::QueueGone));
    };
    if queue_counts.is_unsealed {
        return Ok(RoomCount::Unsealed(Box::new(queue_counts.control)));
    }
    if let Err(full) = check_limits(&queue_counts, need, pending) {
        if !pending.is_nothing() {
            return Ok(RoomCount::Done(Admission::Undecided));
        }
        return if free_some(ctx, queue, &queue_counts, need).await? > 0 {
            Ok(RoomCount::CountAgain)
        } else {
            Err(full)
        };
    }
    // Each kept completion has an index node too.
    let (kept, kept_bytes) = queue_counts.tally.of(Log::Completed);
    let could_free = kept.saturating_mul(2 * NODE_BYTES).saturating_add(kept_bytes);
    let footprint = match account.draw(ctx, &queue_counts, need.footprint, pending.footprint).await? {
        AllowanceShare::Granted(bytes) => Some(bytes),
        AllowanceShare::Unlimited => None,
        AllowanceShare::Outdated => return Ok(RoomCount::CountAgain),
        // A publish that takes no more room, such as a replacement, goes ahead even if the root is over its budget.
        AllowanceShare::Refused { .. } if need.footprint == 0 => Some(0),
        AllowanceShare::Refused { .. } if !pending.is_nothing() => return Ok(RoomCount::Done(Admission::Undecided)),
        AllowanceShare::Refused { shortfall, .. }
            if shortfall <= could_free && evict_some(ctx, queue, &queue_counts).await? > 0 =>
        {
            return Ok(RoomCount::CountAgain);
        }
        AllowanceShare::Refused { error, .. } => return Err(error),
    };
    Ok(RoomCount::Done(Admission::Granted(Box::new(Room::share_of(queue, queue_counts, need, pending, footprint)))))
}

/// The room that the queue's own limits leave. The root's budget is not considered.
fn free_in(queue_counts: &QueueCounts, pending: Need) -> Need {
    let (limits, used) = (&queue_counts.control.settings, Need::of_tally(&queue_counts.tally));
    Need {
        messages: limits.max_messages.saturating_sub(used.messages.saturating_add(pending.messages)),
        bytes: limits.max_bytes.saturating_sub(used.bytes.saturating_add(pending.bytes)),
        lasting_digests: limits.max_messages.saturating_sub(used.lasting_digests.saturating_add(pending.messages)),
        footprint: 0,
    }
}

/// Fails with `QueueFull` unless the queue's own limits leave room for `need`.
pub(crate) fn check_limits(queue_counts: &QueueCounts, need: Need, pending: Need) -> Result<()> {
    let free = free_in(queue_counts, pending);
    if free.lasting_digests < need.lasting_digests {
        Err(remembers_too_many(queue_counts))
    } else if free.messages < need.messages || free.bytes < need.bytes {
        Err(full(queue_counts, free.messages < need.messages))
    } else {
        Ok(())
    }
}

/// Removes expired digests, or kept completions if that can make room for `need`. Returns how many it removed.
async fn free_some(ctx: &Context, queue: QueueId, queue_counts: &QueueCounts, need: Need) -> Result<u64> {
    if free_in(queue_counts, Need::default()).lasting_digests < need.lasting_digests {
        // The pass is brief, because the client's other publishes wait meanwhile.
        let limits = ReapLimits { max_time: Duration::from_millis(50), ..ReapLimits::default() };
        return Ok(reap(ctx, queue, &limits).await?.expired);
    }
    let (limits, (messages, bytes), (kept, kept_bytes)) =
        (&queue_counts.control.settings, queue_counts.tally.total(), queue_counts.tally.of(Log::Completed));
    let would_help = messages.saturating_sub(kept) + need.messages <= limits.max_messages
        && bytes.saturating_sub(kept_bytes) + need.bytes <= limits.max_bytes;
    if would_help { evict_some(ctx, queue, queue_counts).await } else { Ok(0) }
}

impl Room {
    /// `footprint` is what the root's budget allows, if the root has a budget.
    fn share_of(queue: QueueId, queue_counts: QueueCounts, need: Need, pending: Need, footprint: Option<u64>) -> Self {
        // Every other writer may be taking a share at the same time.
        let (free, shares) = (free_in(&queue_counts, pending), 2 * queue_counts.writers as u64);
        let left = Need {
            messages: (free.messages / shares).max(need.messages),
            bytes: (free.bytes / shares).max(need.bytes),
            lasting_digests: (free.lasting_digests / shares).max(need.lasting_digests),
            footprint: footprint.unwrap_or(0),
        };
        let (has_unchecked_ids, has_budget) = (queue_counts.tally.has_unchecked_ids(), footprint.is_some());
        Self { queue, control: queue_counts.control, has_unchecked_ids, left, has_budget, counted: Instant::now() }
    }

    pub(crate) fn fits(&mut self, need: Need, now: Instant) -> bool {
        let left = &mut self.left;
        if now > self.counted + FRESH {
            (left.messages, left.bytes) = (left.messages.min(BATCH_MESSAGES), left.bytes.min(BATCH_BYTES));
            // The publishers of all queues share the budget, and an old share may since have been given to another queue.
            left.footprint = left.footprint.min(if now > self.counted + FOOTPRINT_LASTS { 0 } else { BATCH_FOOTPRINT });
        }
        left.messages >= need.messages
            && left.bytes >= need.bytes
            && left.lasting_digests >= need.lasting_digests
            && (!self.has_budget || left.footprint >= need.footprint)
    }

    /// `need` must [fit](Self::fits).
    pub(crate) fn take(&mut self, need: Need) {
        let left = &mut self.left;
        (left.messages, left.bytes) = (left.messages - need.messages, left.bytes - need.bytes);
        left.lasting_digests -= need.lasting_digests;
        left.footprint = left.footprint.saturating_sub(need.footprint);
    }
}

fn remembers_too_many(queue_counts: &QueueCounts) -> Error {
    let (limit, count) = (queue_counts.control.settings.max_messages, queue_counts.tally.count(Row::LastingDigests));
    let cause = format!("max_messages is {limit}, and it remembers {count} messages that are unique for a period");
    Error::new(ErrorKind::QueueFull, format_args!("the queue is full: {cause}"))
}

fn full(queue_counts: &QueueCounts, by_count: bool) -> Error {
    let describe = |log: Log| {
        let (messages, bytes) = queue_counts.tally.of(log);
        let state = if log.is_ready() { "ready or running" } else { log.state() };
        (messages > 0).then(|| format!("{messages} {state} ({bytes} bytes)"))
    };
    let held: Vec<String> = [Log::any_ready()].into_iter().chain(Log::NOT_READY).filter_map(describe).collect();
    let limit = match by_count {
        true => format!("max_messages is {}", queue_counts.control.settings.max_messages),
        false => format!("max_bytes is {}", queue_counts.control.settings.max_bytes),
    };
    let held = if held.is_empty() { "nothing".to_owned() } else { held.join(", ") };
    Error::new(ErrorKind::QueueFull, format_args!("the queue is full: {limit}, and it holds {held}"))
}
