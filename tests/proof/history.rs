//! What happened in a run: what each process saw, and what was done to it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::MessageId;

/// One life of a program. [`EVERYONE`] stands for the store and the harness.
pub type Process = u32;
pub const EVERYONE: Process = 0;

/// The number in a message's payload: its publisher, and then a count of that publisher's calls.
pub type Number = u64;

pub type Recorder = Arc<dyn Fn(What) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Since the start of the run.
    pub at: Duration,
    pub process: Process,
    pub what: What,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum What {
    Publishing {
        message: Number,
        queue: usize,
        style: Style,
    },
    Published {
        message: Number,
        answer: Answer,
    },
    Started {
        message: Number,
        id: MessageId,
        token: u64,
        crashes: u32,
    },
    Stopped {
        message: Number,
        token: u64,
        ending: Ending,
    },
    Settling {
        message: Number,
        token: u64,
    },
    /// The store has confirmed the settle of that run. A worker does not tell.
    Settled {
        message: Number,
        token: u64,
    },
    /// An operator is about to change the message.
    Amending {
        message: Number,
        deletes: bool,
    },
    Cancelling {
        message: Number,
    },
    Cancelled {
        message: Number,
    },
    Retrying {
        message: Number,
    },
    Depends {
        message: Number,
        parents: Vec<Number>,
    },
    /// The message is about to be published with an expiry.
    Expires {
        message: Number,
    },
    /// A run has begun this long after the expiry, by its own process's clock.
    StartedLate {
        message: Number,
        by: Duration,
    },
    /// Whether each parent had a result, as a child was told without an error.
    ReadResults {
        message: Number,
        are_there: Vec<bool>,
    },
    /// What the inspector has found a message to be dead of.
    Died {
        message: Number,
        of: Cause,
        blocks_key: bool,
    },
    /// The library has said whether a tag is stored, unless it could not tell.
    Promised {
        tag: String,
        copies: usize,
        is_kept: Option<bool>,
    },
    /// What the transactions' counter came to.
    Counter {
        count: usize,
    },
    /// The process has begun to shut down, which may cancel its handlers.
    Leaving,
    /// The library gave an error that no fault accounts for.
    Surprised {
        error: String,
    },

    Killed,
    Frozen {
        until: Duration,
    },
    /// The process may be out of touch with the store.
    Disturbed {
        until: Duration,
    },
    /// The store has gone down, and will come back with nothing after that commit.
    Restored {
        last_commit: u64,
    },
    /// From now until `Storm`, the store is stable and a consumer has free slots.
    Calm,
    Storm,

    /// The store has appended the message for the first time. Only the simulation sees this and the next five.
    Committed {
        message: Number,
    },
    Tagged {
        tag: String,
        copies: usize,
    },
    OverLimit {
        claims: String,
    },
    /// After some commit, the message was in this many places, or was back after having been in none.
    Misplaced {
        uid: String,
        places: i32,
    },
    LongestListing {
        names: usize,
        allowed: usize,
    },
    WroteWhileIdle {
        path: String,
    },

    /// For people who read a history.
    Wrote {
        steps: String,
        has_committed: bool,
    },

    /// Still there once the queue has had every chance to finish.
    Found {
        message: Number,
        id: MessageId,
        is_finished: bool,
        is_completed: bool,
    },
    /// The counts at that time, and a recount, of each state.
    Counted {
        queue: usize,
        counts: Vec<(u64, u64)>,
        completed: u64,
    },
    /// Still there once all messages are removed and all clients closed.
    LeftBehind {
        path: String,
    },
}

impl What {
    /// The message that it is about.
    pub fn message(&self) -> Option<Number> {
        serde_json::to_value(self).unwrap().as_object()?.values().next()?.get("message")?.as_u64()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Style {
    Plain {
        priority: u8,
    },
    Delayed,
    Held,
    /// Unique until it ends.
    Titled(u8),
    /// Unique for a shorter time, and perhaps replacing its equal.
    Contested(u8),
    /// Never runs beside its equals.
    Exclusive(u8),
    Keyed(u8),
    Dependent,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// It was held through so many.
    Crashes(u32),
    Expiry,
    RemovedParent,
}

/// Whether the message is completed with a result, whoever completes it.
pub fn has_result(message: Number) -> bool {
    message.is_multiple_of(4)
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Stored(MessageId),
    NotStored,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Acked,
    /// Failed, rejected, snoozed or released.
    PutBack,
    Cancelled,
}
