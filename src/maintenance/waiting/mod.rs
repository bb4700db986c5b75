//! The wait scheduler and its wait lists, for messages that have a key or parents.

mod arrivals;
mod children;
mod lists;
mod round;
mod scheduler;
mod turns;

pub(crate) use self::lists::{awaited_parent, key_holder};
pub(crate) use self::scheduler::WaitScheduler;
