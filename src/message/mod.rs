//! A message as it is stored, and its changes of state as pure functions. Nothing here touches a store.

mod change;
mod cron_rules;
mod draft;
pub(crate) mod fields;
mod id;
mod json;
pub(crate) mod json_text;
mod kinds;
mod label;
pub(crate) mod parents;
pub(crate) mod portable;
mod record;
mod schedule;
mod state;
mod stored;
mod tally;
pub(crate) mod tombstone;
pub(crate) mod transition;
mod wait_events;

pub(crate) use self::change::{Appends, Change, Signals};
pub(crate) use self::draft::{Draft, Options, When};
pub use self::draft::{MAX_PAYLOAD_BYTES, Unique};
pub use self::id::MessageId;
pub(crate) use self::json::{ErrorJson, MessageJson, ParentJson};
pub(crate) use self::kinds::Kinds;
#[cfg(test)]
pub(crate) use self::label::KindHash;
pub(crate) use self::label::Label;
pub(crate) use self::record::{ErrorRecord, LockRecord, MessageRecord, NODE_BYTES, Pointer, RunLock, shorten};
pub(crate) use self::schedule::Schedule;
pub use self::state::State;
pub(crate) use self::stored::{Address, Stored};
pub(crate) use self::tally::{Row, Tally, TallyRecord};
pub(crate) use self::wait_events::{FinishedEvent, FinishedEvents, KeyHash, WaitListId, Waiter};
