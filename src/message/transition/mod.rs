//! Transitions: every change of a message's state, each as a pure function that returns a
//! [`Change`](super::change::Change).

mod amending;
mod claiming;
mod parts;
mod publishing;
mod settling;

pub(crate) use self::amending::{
    admit, bury_waiting, delete, free_key, hold, merge, promote, retry, unblock_expired, unhold,
};
pub(crate) use self::claiming::{claim, crash, free_digest, release, rewrite_lock};
pub(crate) use self::parts::{Authority, unlock};
pub(crate) use self::publishing::{Supersedes, publish, restore, restore_digest};
pub(crate) use self::settling::{EXPIRED, SettleContext, Verdict, settle};
