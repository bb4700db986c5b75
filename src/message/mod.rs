//! A message as it is stored, and its changes of state as pure functions. Nothing here touches a store.

mod change;
mod id;
mod label;
mod record;
mod tally;
pub(crate) mod transition;

pub(crate) use self::change::{Append, Change};
pub use self::id::MessageId;
pub(crate) use self::label::{KindHash, Label};
pub use self::record::MAX_PAYLOAD_BYTES;
pub(crate) use self::record::{Draft, Lock, Pointer, Record, Slot, Stored};
pub(crate) use self::tally::Tally;
