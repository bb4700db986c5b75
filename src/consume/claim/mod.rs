//! A claim: a message that this client has locked, from the lock's creation to its removal.
//!
//! `acquire` takes the locks. `state` decides what each event means for a claim, and `handle` carries out those decisions.

mod acquire;
mod grant;
mod handle;
mod start;
mod state;

pub(crate) use self::acquire::{Acquired, ClaimAttempt};
pub(crate) use self::grant::{ClaimCounter, ClaimValidity};
pub(crate) use self::handle::{Claim, ClaimGuard, TransactionalAck};
pub(crate) use self::start::{Start, Starting};
