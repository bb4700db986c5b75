//! Background work that any client takes on, so that no special process is needed. Many clients can safely do the same
//! work at once.

pub(crate) mod budget;
mod cancels;
mod chores;
mod completed;
mod digests;
mod due;
mod duty;
mod expiry;
mod janitor;
mod orphans;
mod purge;
mod result_refs;
mod retry;
mod tombstones;
mod waiting;

pub(crate) use self::cancels::without_lapsed;
pub(crate) use self::chores::{Chore, Chores, FollowUp};
#[cfg(test)]
pub(crate) use self::completed::evict;
pub use self::digests::{ReapLimits, Reaped};
pub(crate) use self::digests::{Reaper, reap, sorted_names};
pub(crate) use self::due::DueScheduler;
pub(crate) use self::duty::{Duty, DutyPass, QueueContext, Rank};
pub(crate) use self::expiry::{DigestStatus, Expirer, free_if_expired};
pub(crate) use self::janitor::Janitor;
pub(crate) use self::orphans::{Locks, OrphanMonitor, dissolve, recover_stamped, sweep};
pub(crate) use self::purge::{destroyed_queues, empty_trash};
pub(crate) use self::result_refs::ResultReservation;
pub(crate) use self::retry::Retrier;
pub(crate) use self::tombstones::forget_all;
pub(crate) use self::waiting::{WaitScheduler, awaited_parent, key_holder};
