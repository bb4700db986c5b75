//! The states of a message.

use std::fmt;

use crate::schema::layout::Log;

/// Where a message is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Waiting for a consumer.
    Ready,
    /// Claimed by a consumer.
    Running,
    /// Due later.
    Scheduled,
    /// Failed, and due again later.
    Retrying,
    /// Not delivered until a person or a program lets it go.
    Held,
    /// A dead letter: the queue has given up on the message, and keeps it until it is retried or removed.
    Dead,
    /// Finished successfully, and kept in the queue.
    Completed,
    /// Waiting for its turn on its key, or for its parents.
    Waiting,
}

impl State {
    /// Every state, in the order in which they are listed.
    pub const ALL: &[Self] = &[
        Self::Ready,
        Self::Running,
        Self::Scheduled,
        Self::Retrying,
        Self::Held,
        Self::Dead,
        Self::Completed,
        Self::Waiting,
    ];

    pub(crate) fn of(log: Log, is_locked: bool) -> Self {
        match log {
            Log::Ready(_) if is_locked => Self::Running,
            Log::Ready(_) => Self::Ready,
            Log::Scheduled => Self::Scheduled,
            Log::Retrying => Self::Retrying,
            Log::Held => Self::Held,
            Log::Dead => Self::Dead,
            Log::Completed => Self::Completed,
            Log::Waiting => Self::Waiting,
        }
    }

    /// The state's name, in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ready => Log::any_ready().state(),
            Self::Running => "running",
            Self::Scheduled => Log::Scheduled.state(),
            Self::Retrying => Log::Retrying.state(),
            Self::Held => Log::Held.state(),
            Self::Dead => Log::Dead.state(),
            Self::Completed => Log::Completed.state(),
            Self::Waiting => Log::Waiting.state(),
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
