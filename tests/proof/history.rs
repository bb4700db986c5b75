//! The history of a test run: what each process saw, and which faults were injected.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::MessageId;

/// The id of a process. A restarted program gets a new id. [`EVERYONE`] stands for the store and the harness.
pub type Process = u32;
pub const EVERYONE: Process = 0;

/// The number in a message's payload, which identifies the message. The high 32 bits are the publishing process, and the
/// low 32 bits are that process's counter.
pub type Number = u64;

pub type Recorder = Arc<dyn Fn(What) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// The time since the start of the run.
    pub at: Duration,
    pub process: Process,
    pub what: What,
}

/// The kinds of event: first what actors see, then faults, then what the harness and the inspector find.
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
    /// The store has confirmed the settle of that run. A worker does not record this event, since its handler is not told.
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
    /// A child has read its parents' results without an error. `are_there` says whether each parent had a result.
    ReadResults {
        message: Number,
        are_there: Vec<bool>,
    },
    /// The inspector has found a dead message, and the cause of its death.
    Died {
        message: Number,
        of: Cause,
        blocks_key: bool,
    },
    /// The library has reported whether a tag was stored. `is_kept` is `None` if the outcome was unknown.
    Promised {
        tag: String,
        copies: usize,
        is_kept: Option<bool>,
    },
    /// The final value of the counter that the transactions increment.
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
    /// The store has gone down, and will come back without any commit after `last_commit`.
    Restored {
        last_commit: u64,
    },
    /// From now until `Storm`, the store is stable and a consumer has free slots.
    Calm,
    Storm,

    /// The store has appended the message for the first time. Only the simulation records this event and the next five.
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

    /// A transaction, recorded only for people who read the history.
    Wrote {
        steps: String,
        has_committed: bool,
    },

    /// The message was still in its queue after the queue had every chance to finish.
    Found {
        message: Number,
        id: MessageId,
        is_finished: bool,
        is_completed: bool,
    },
    /// The queue's count of each state at the final inspection, each paired with a recount.
    Counted {
        queue: usize,
        counts: Vec<(u64, u64)>,
        completed: u64,
    },
    /// The node still existed after all messages were removed and all clients had closed.
    LeftBehind {
        path: String,
    },
}

impl What {
    /// The message that the event is about.
    pub fn message(&self) -> Option<Number> {
        serde_json::to_value(self).unwrap().as_object()?.values().next()?.get("message")?.as_u64()
    }
}

/// The options with which a message is published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Style {
    Plain {
        priority: u8,
    },
    Delayed,
    Held,
    /// Unique until the message ends.
    Titled(u8),
    /// Unique for a shorter time, and may replace an equal message.
    Contested(u8),
    /// Never runs at the same time as an equal message.
    Exclusive(u8),
    Keyed(u8),
    Dependent,
}

/// Why a message is dead.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// The message was claimed during this many crashes.
    Crashes(u32),
    Expiry,
    RemovedParent,
}

/// Whether the message is to be completed with a result. This depends only on its number, so all consumers agree.
pub fn has_result(message: Number) -> bool {
    message.is_multiple_of(4)
}

/// What a publish reported to its caller.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Stored(MessageId),
    NotStored,
    Unknown,
}

/// How a handler's run ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Acked,
    /// Failed, rejected, snoozed or released.
    PutBack,
    Cancelled,
}
