//! Each command runs in a process group of its own, which is ended whole: by SIGTERM, and then by SIGKILL.

use std::collections::HashMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::process::{Child, Command};

use crate::reaper::Reaper;

/// When claims are in doubt, the library leaves 250 ms before others may take them.
const IN_HASTE: Duration = Duration::from_millis(100);
pub const LOOK_AGAIN: Duration = Duration::from_millis(5);

pub struct Groups {
    reaper: Reaper,
    /// Each that is running, and when it is to be killed, once they are all being ended in haste.
    running: Mutex<HashMap<i32, Option<Instant>>>,
}

/// Dropping it ends it in haste, and with it all the others, since a worker's claims are lost together. That blocks the
/// thread, so that the commands are gone before their messages are released.
pub struct Group<'a> {
    groups: &'a Groups,
    id: i32,
    pub leader: Child,
    is_running: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Signal {
    /// Only finds out whether any process is left.
    None,
    Terminate,
    Kill,
}

impl Groups {
    pub fn new() -> io::Result<Self> {
        Ok(Self { reaper: Reaper::start()?, running: Mutex::default() })
    }

    /// `marks` are variables of its environment, as `NAME=VALUE`, that no other run has together.
    pub fn spawn(&self, command: &mut Command, marks: &[String]) -> io::Result<Group<'_>> {
        // It also keeps from the command the Ctrl-C that asks the worker to let it finish.
        #[cfg(unix)]
        command.process_group(0);
        self.reaper.expect(marks);
        let leader = command.kill_on_drop(true).spawn()?;
        let id = leader.id().and_then(|id| id.try_into().ok()).unwrap_or(0);
        self.reaper.started(id);
        self.running().insert(id, None);
        Ok(Group { groups: self, id, leader, is_running: true })
    }

    pub fn count(&self) -> usize {
        self.running().len()
    }

    fn running(&self) -> MutexGuard<'_, HashMap<i32, Option<Instant>>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Group<'_> {
    /// The command has succeeded. Whatever it has left running is its own affair.
    pub fn forget(&mut self) {
        self.is_running = false;
    }

    pub async fn end(&mut self, patience: Duration) {
        for (sent, patience) in [(Signal::Terminate, patience), (Signal::Kill, IN_HASTE)] {
            let since = Instant::now();
            if !self.is_gone() {
                signal(self.id, sent);
            }
            while !self.is_gone() && since.elapsed() < patience {
                tokio::time::sleep(LOOK_AGAIN).await;
            }
        }
        self.forget();
    }

    fn is_gone(&mut self) -> bool {
        !matches!(self.leader.try_wait(), Ok(None)) && !signal(self.id, Signal::None)
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        let mut running = self.groups.running();
        if self.is_running {
            let deadline = running.get(&self.id).copied().flatten().unwrap_or_else(|| {
                let deadline = Instant::now() + IN_HASTE;
                for (&id, end) in running.iter_mut().filter(|(_, end)| end.is_none()) {
                    signal(id, Signal::Terminate);
                    *end = Some(deadline);
                }
                deadline
            });
            while !self.is_gone() && Instant::now() < deadline {
                std::thread::sleep(LOOK_AGAIN);
            }
            if !self.is_gone() {
                signal(self.id, Signal::Kill);
            }
        }
        running.remove(&self.id);
        self.groups.reaper.ended(self.id);
    }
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
