//! Finding the clients that have died, and releasing what they held.

mod absent;
mod grace;
mod lookout;
mod marks;
mod monitor;
mod recovery;
mod sweeper;

pub(crate) use self::absent::recover_stamped;
pub(crate) use self::monitor::OrphanMonitor;
pub(crate) use self::recovery::{Locks, dissolve};
pub(crate) use self::sweeper::sweep;
