//! Counts of a queue's messages, or a change in them. Sums wrap, because stored data may hold any number.

use crate::layout::Log;

const ROWS: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    /// For each kind of log. Ready messages count whether or not they are locked.
    messages: [i64; ROWS],
    bytes: [i64; ROWS],
    pub locks: i64,
    /// Messages ever completed, kept or not.
    pub completed: i64,
    /// Digests that last for a period, and so may outlast their messages.
    pub lasting: i64,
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
    lasting: i64,
}

fn row(log: Log) -> usize {
    match log {
        Log::Ready(_) => 0,
        Log::Scheduled => 1,
        Log::Retrying => 2,
        Log::Held => 3,
        Log::Dead => 4,
        Log::Completed => 5,
    }
}

impl Tally {
    pub(crate) fn of_lasting_digests(lasting: i64) -> Self {
        Self { lasting, ..Self::default() }
    }

    /// Notes that `count` messages of `bytes` each enter the log, or leave it if that is negative.
    pub(super) fn note(&mut self, log: Log, count: i64, bytes: usize) {
        self.messages[row(log)] += count;
        self.bytes[row(log)] += count * bytes as i64;
    }

    /// The messages in all logs like this one, and their bytes.
    pub(crate) fn of(&self, log: Log) -> (u64, u64) {
        (self.messages[row(log)].max(0) as u64, self.bytes[row(log)].max(0) as u64)
    }

    /// The messages in every state, and their bytes.
    pub(crate) fn total(&self) -> (u64, u64) {
        let sum = |counts: [i64; ROWS]| counts.into_iter().fold(0, i64::wrapping_add).max(0) as u64;
        (sum(self.messages), sum(self.bytes))
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        for row in 0..ROWS {
            self.messages[row] = self.messages[row].wrapping_add(other.messages[row]);
            self.bytes[row] = self.bytes[row].wrapping_add(other.bytes[row]);
        }
        self.locks = self.locks.wrapping_add(other.locks);
        self.lasting = self.lasting.wrapping_add(other.lasting);
        self.completed = self.completed.wrapping_add(other.completed);
    }
}

impl From<Tally> for TallyRecord {
    fn from(Tally { messages, bytes, locks, completed, lasting }: Tally) -> Self {
        Self { messages: messages.into(), bytes: bytes.into(), locks, completed, lasting }
    }
}

impl From<TallyRecord> for Tally {
    fn from(TallyRecord { messages, bytes, locks, completed, lasting }: TallyRecord) -> Self {
        let rows = |stored: Vec<i64>| std::array::from_fn(|row| stored.get(row).copied().unwrap_or(0));
        Self { messages: rows(messages), bytes: rows(bytes), locks, completed, lasting }
    }
}
