//! A message as it is stored, and its changes of state as pure functions. Nothing here touches a store.

mod change;
mod cron_rules;
mod draft;
mod ends;
pub(crate) mod fields;
mod id;
pub(crate) mod json_text;
mod kinds;
mod label;
pub(crate) mod parents;
pub(crate) mod portable;
mod record;
mod schedule;
mod stored;
mod tally;
pub(crate) mod tombstone;
pub(crate) mod transition;

pub(crate) use self::change::{Appends, Change};
pub(crate) use self::draft::{Draft, Options, When};
pub use self::draft::{MAX_PAYLOAD_BYTES, Unique};
pub(crate) use self::ends::{End, KeyHash, LineId, Note, Waiter};
pub use self::id::MessageId;
pub(crate) use self::kinds::Kinds;
pub(crate) use self::label::{KindHash, Label};
pub use self::parents::MAX_PARENTS;
pub(crate) use self::record::{ErrorRecord, Lock, NODE_BYTES, Pointer, Record, RunLock, RunRecord, Uniqueness};
pub(crate) use self::schedule::Schedule;
pub(crate) use self::stored::{Slot, Stored};
pub(crate) use self::tally::{Row, Tally, TallyRecord};
