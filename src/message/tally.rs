//! Counts of a queue's messages, or a change in them. Sums wrap, because stored data may hold any number.

use super::record::{MessageRecord, NODE_BYTES};
use crate::schema::layout::Log;

const LOGS: usize = 7;
const ROWS: usize = LOGS + 3;

/// One of the counters in a [`Tally`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Row {
    /// The messages in this log's state. All priorities share one row, which counts ready messages whether or not they
    /// are locked.
    Log(Log),
    Locks,
    /// Digests that last for a period, and so may outlast their messages.
    LastingDigests,
    /// Dead messages that have their key's turn.
    BlockedKeys,
}

/// The counts of a queue, or what a change adds to them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    counts: [i64; ROWS],
    bytes: [i64; LOGS],
    /// How many items have ever entered each row. A recount uses this to allow for what changed while it ran.
    arrivals: [u32; ROWS],
    /// How many messages were ever published and, in the next field, ever completed, whether or not they were kept.
    pub published: i64,
    pub completed: i64,
    /// How many published messages have an id with the check of this queue, or of a queue whose export was imported here.
    /// A release that does not know this field drops it.
    pub checked: i64,
    /// The sum of the messages' [overheads](MessageRecord::overhead). A release that does not know this field leaves it
    /// wrong.
    overhead: i64,
}

/// A tally as it is stored.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TallyRecord {
    #[prost(sint64, repeated, tag = "1")]
    messages: Vec<i64>,
    #[prost(sint64, repeated, tag = "2")]
    bytes: Vec<i64>,
    #[prost(sint64, tag = "3")]
    locks: i64,
    #[prost(sint64, tag = "4")]
    completed: i64,
    #[prost(sint64, tag = "5")]
    lasting_digests: i64,
    #[prost(uint32, repeated, tag = "6")]
    arrivals: Vec<u32>,
    #[prost(sint64, tag = "7")]
    published: i64,
    #[prost(sint64, tag = "8")]
    blocked_keys: i64,
    #[prost(sint64, tag = "9")]
    checked: i64,
    #[prost(sint64, tag = "10")]
    overhead: i64,
}

impl Row {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let logs = [Log::any_ready()].into_iter().chain(Log::NOT_READY);
        logs.map(Self::Log).chain([Self::Locks, Self::LastingDigests, Self::BlockedKeys])
    }

    fn index(self) -> usize {
        match self {
            Self::Log(Log::Ready(_)) => 0,
            Self::Log(Log::Scheduled) => 1,
            Self::Log(Log::Retrying) => 2,
            Self::Log(Log::Held) => 3,
            Self::Log(Log::Dead) => 4,
            Self::Log(Log::Completed) => 5,
            Self::Log(Log::Waiting) => 6,
            Self::Locks => LOGS,
            Self::LastingDigests => LOGS + 1,
            Self::BlockedKeys => LOGS + 2,
        }
    }
}

impl Tally {
    /// Records that `count` items enter the row, or leave the row if `count` is negative.
    pub(crate) fn add(&mut self, row: Row, count: i64) {
        let index = row.index();
        self.counts[index] = self.counts[index].wrapping_add(count);
        self.arrivals[index] = self.arrivals[index].wrapping_add(count.max(0) as u32);
    }

    /// Records that `count` messages like `record` enter `log`, with their bytes and overhead. A negative `count` means
    /// that they leave.
    pub(crate) fn count_messages(&mut self, log: Log, count: i64, record: &MessageRecord) {
        if log == Log::Dead && record.turn.is_some() {
            self.add(Row::BlockedKeys, count);
        }
        self.add(Row::Log(log), count);
        self.bytes[Row::Log(log).index()] += count * record.bytes() as i64;
        self.overhead += count * record.overhead() as i64;
    }

    /// Records the change in overhead of a message that is rewritten in place, and whose counted bytes stay the same.
    pub(crate) fn count_rewrite(&mut self, before: &MessageRecord, after: &MessageRecord) {
        self.overhead += after.overhead() as i64 - before.overhead() as i64;
    }

    /// How much a change adds to the [footprint](Self::footprint) of the messages that it keeps.
    pub(crate) fn growth(&self) -> u64 {
        self.bytes.into_iter().fold(self.overhead, i64::wrapping_add).max(0) as u64
    }

    /// An estimate of the bytes that the store needs for everything in the tally. This figure counts against the root's
    /// budget.
    pub(crate) fn footprint(&self) -> u64 {
        let (messages, bytes) = self.total();
        let nodes = messages.saturating_add(self.count(Row::LastingDigests).max(0) as u64);
        let overhead = if messages > 0 { self.overhead.max(0) as u64 } else { 0 };
        nodes.saturating_mul(NODE_BYTES).saturating_add(bytes).saturating_add(overhead)
    }

    /// The correction for an empty queue whose overhead is not 0, which happens after an earlier release has worked on
    /// the queue.
    pub(crate) fn stray_overhead(&self) -> Option<Self> {
        (self.total().0 == 0 && self.overhead != 0).then(|| self.overhead_correction(&Self::default()))
    }

    /// What must be added for the overhead to be that of `recount`.
    pub(crate) fn overhead_correction(&self, recount: &Self) -> Self {
        Self { overhead: recount.overhead.wrapping_sub(self.overhead), ..Self::default() }
    }

    pub(crate) fn count(&self, row: Row) -> i64 {
        self.counts[row.index()]
    }

    /// Whether the queue may ever have had a message whose id cannot be checked.
    pub(crate) fn has_unchecked_ids(&self) -> bool {
        self.checked != self.published
    }

    /// The number of messages in this log's state, and their bytes. All priorities are counted together.
    pub(crate) fn of(&self, log: Log) -> (u64, u64) {
        let index = Row::Log(log).index();
        (self.counts[index].max(0) as u64, self.bytes[index].max(0) as u64)
    }

    /// The number of messages in all states, and their bytes.
    pub(crate) fn total(&self) -> (u64, u64) {
        let sum = |counts: &[i64]| counts.iter().copied().fold(0, i64::wrapping_add).max(0) as u64;
        (sum(&self.counts[..LOGS]), sum(&self.bytes))
    }

    /// What must be added to a row, given a `recount` that was made between this tally and a `later` one.
    ///
    /// The recount saw an item that stayed throughout exactly once, and an item that came or went at most once. So on a
    /// busy queue, the correction is the least that the row can be off by. On a quiet queue the correction is exact, and
    /// also covers the bytes if `bytes_are_known`.
    pub(crate) fn correction(&self, later: &Self, recount: &Self, row: Row, bytes_are_known: bool) -> Self {
        let (index, mut correction) = (row.index(), Self::default());
        let arrived = i64::from(later.arrivals[index].wrapping_sub(self.arrivals[index]));
        let (least, most) = (later.counts[index].saturating_sub(arrived), self.counts[index].saturating_add(arrived));
        let found = recount.counts[index];
        correction.add(row, found.saturating_sub(found.clamp(least.min(most), most)));
        if index < LOGS && bytes_are_known && arrived == 0 && least == most && self.bytes[index] == later.bytes[index] {
            correction.bytes[index] = recount.bytes[index].wrapping_sub(self.bytes[index]);
        }
        correction
    }

    /// Whether all counts, all bytes and the overhead are 0.
    pub(crate) fn is_empty(&self) -> bool {
        self.counts == [0; ROWS] && self.bytes == [0; LOGS] && self.overhead == 0
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.counts = std::array::from_fn(|row| self.counts[row].wrapping_add(other.counts[row]));
        self.bytes = std::array::from_fn(|row| self.bytes[row].wrapping_add(other.bytes[row]));
        self.arrivals = std::array::from_fn(|row| self.arrivals[row].wrapping_add(other.arrivals[row]));
        self.published = self.published.wrapping_add(other.published);
        self.completed = self.completed.wrapping_add(other.completed);
        self.checked = self.checked.wrapping_add(other.checked);
        self.overhead = self.overhead.wrapping_add(other.overhead);
    }
}

impl From<Tally> for TallyRecord {
    fn from(Tally { counts, bytes, arrivals, published, completed, checked, overhead }: Tally) -> Self {
        let [messages @ .., locks, lasting_digests, blocked_keys] = counts;
        Self {
            messages: messages.into(),
            bytes: bytes.into(),
            locks,
            completed,
            lasting_digests,
            arrivals: arrivals.into(),
            published,
            blocked_keys,
            checked,
            overhead,
        }
    }
}

impl From<TallyRecord> for Tally {
    fn from(
        TallyRecord {
            messages,
            bytes,
            locks,
            completed,
            lasting_digests,
            arrivals,
            published,
            blocked_keys,
            checked,
            overhead,
        }: TallyRecord,
    ) -> Self {
        fn rows<T: Copy + Default, const N: usize>(stored: &[T]) -> [T; N] {
            std::array::from_fn(|row| stored.get(row).copied().unwrap_or_default())
        }
        let mut counts = rows(&messages);
        counts[LOGS..].copy_from_slice(&[locks, lasting_digests, blocked_keys]);
        Self { counts, bytes: rows(&bytes), arrivals: rows(&arrivals), published, completed, checked, overhead }
    }
}
