//! Finding and reading messages without claiming them, and finding out that a message was removed.

mod messages;
mod tombstones;

pub(crate) use self::messages::{Located, held_locks, locate, locate_moved, lock_names, logs_of, read_messages};
pub(crate) use self::tombstones::Tombstones;
