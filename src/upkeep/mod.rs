//! Duties that any client takes on, so that no special process is needed. Each is safe for many to do at once.

mod buckets;
mod completed;
mod digests;
mod due;
mod orphans;
mod purge;
mod recovery;

pub(crate) use self::buckets::Trimmer;
pub(crate) use self::completed::evict;
pub use self::digests::{ReapLimits, Reaped};
pub(crate) use self::digests::{Reaper, reap, sorted_names};
pub(crate) use self::due::Timetable;
pub(crate) use self::orphans::{Observer, Roster, recover_stamped};
pub(crate) use self::purge::empty_trash;
pub(crate) use self::recovery::{Locks, dissolve};
