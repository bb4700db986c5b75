//! Counts of a queue's messages, or a change in them.

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub(crate) struct Tally {
    /// Messages in the ready logs, whether or not they are locked.
    #[prost(sint64, tag = "1")]
    pub queued: i64,
    /// The bytes of their payloads.
    #[prost(sint64, tag = "2")]
    pub queued_bytes: i64,
    #[prost(sint64, tag = "3")]
    pub locks: i64,
    #[prost(sint64, tag = "4")]
    pub completed: i64,
}

impl std::ops::AddAssign for Tally {
    /// Wraps, because stored data may hold any number.
    fn add_assign(&mut self, other: Self) {
        self.queued = self.queued.wrapping_add(other.queued);
        self.queued_bytes = self.queued_bytes.wrapping_add(other.queued_bytes);
        self.locks = self.locks.wrapping_add(other.locks);
        self.completed = self.completed.wrapping_add(other.completed);
    }
}
