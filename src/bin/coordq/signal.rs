//! Signals to a process group.

use std::time::Duration;

pub const LOOK_AGAIN: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    /// Only finds out whether any process is left.
    None,
    Terminate,
    Kill,
}

/// Returns whether the group has any process.
#[cfg(unix)]
pub fn signal(group: i32, signal: Signal) -> bool {
    use rustix::process::{self as system, Pid, kill_process_group, test_kill_process_group};
    // Group 1 would mean every process.
    let Some(group) = Pid::from_raw(group).filter(|_| group > 1) else { return false };
    match signal {
        Signal::None => test_kill_process_group(group),
        // One that is stopped would not get it.
        Signal::Terminate => {
            kill_process_group(group, system::Signal::TERM).and(kill_process_group(group, system::Signal::CONT))
        }
        Signal::Kill => kill_process_group(group, system::Signal::KILL),
    }
    .is_ok()
}

/// There are no groups, and the command itself is killed when it is dropped.
#[cfg(not(unix))]
pub fn signal(_: i32, _: Signal) -> bool {
    false
}
