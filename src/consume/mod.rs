//! Finding messages, claiming them, and handing them to whoever consumes.
//!
//! A `consumer` has a `feed` for each of its queues. A feed lists ready messages and makes a `claim` on each. The claims
//! wait in the consumer's `inbox` until a handler or a subscriber takes them.

mod claim;
mod consumer;
mod control_cache;
mod drained;
pub(crate) mod duties;
mod features;
mod feed;
mod gate;
mod inbox;
mod prefetch;
mod source;

pub(crate) use self::claim::{Claim, ClaimGuard, ClaimValidity, Start, Starting, TransactionalAck};
pub(crate) use self::consumer::{Consumer, Ending};
pub(crate) use self::drained::Until;
pub(crate) use self::feed::ConsumerMode;
pub(crate) use self::source::{Selection, SetAside};
