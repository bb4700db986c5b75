//! Duties that any client takes on, so that no special process is needed. Each is safe for many to do at once.

pub(crate) mod budget;
mod cancels;
mod completed;
mod cron;
mod digests;
mod due;
mod expiry;
mod lookout;
mod marks;
mod orphans;
mod pins;
mod purge;
mod recovery;
pub(crate) mod room;
mod setbacks;
mod suspects;
mod sweeper;
mod tombstones;
mod trimmer;
mod waiting;

pub(crate) use self::cancels::without_lapsed;
pub(crate) use self::completed::evict;
pub(crate) use self::cron::{Ticker, schedules};
pub use self::digests::{ReapLimits, Reaped};
pub(crate) use self::digests::{Reaper, reap, sorted_names};
pub(crate) use self::due::Timetable;
pub(crate) use self::expiry::{Expirer, free_if_expired};
pub(crate) use self::orphans::Observer;
pub(crate) use self::pins::Reservation;
pub(crate) use self::purge::{destroyed_queues, empty_trash};
pub(crate) use self::recovery::{Locks, dissolve};
pub(crate) use self::setbacks::Setbacks;
pub(crate) use self::suspects::recover_stamped;
pub(crate) use self::sweeper::sweep;
pub(crate) use self::tombstones::forget_all;
pub(crate) use self::trimmer::Trimmer;
pub(crate) use self::waiting::{Usher, awaited_parent, key_holder};
use crate::context::Context;
use crate::owner::Presence;
use crate::token::Generation;

/// What a duty that writes through the lanes works with, in one queue.
#[derive(Clone, Copy)]
pub(crate) struct Helper<'a> {
    pub ctx: &'a Context,
    pub presence: &'a Presence,
    pub trimmer: &'a Trimmer,
    pub queue: Generation,
}
