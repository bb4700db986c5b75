//! Each command runs in a process group of its own, which is ended whole: by SIGTERM, and then by SIGKILL.

use std::collections::HashMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use coordq::{Job, Raw};
use tokio::process::{Child, Command};

use crate::signal::{LOOK_AGAIN, Signal, signal};
use crate::watchdog::Watchdog;

/// When claims are in doubt, the library leaves 250 ms before others may take them.
const IN_HASTE: Duration = Duration::from_millis(100);

pub struct Groups {
    watchdog: Watchdog,
    /// Each that is running, and when it is to be killed, once they are all being ended in haste.
    running: Mutex<HashMap<i32, Option<Instant>>>,
}

/// Dropping it ends it in haste. Unless its message is cancelled, all the others end too, since a worker's claims are lost
/// together. That blocks the thread, so that the commands are gone before their messages are released.
pub struct Group<'a> {
    groups: &'a Groups,
    job: &'a Job<Raw>,
    id: i32,
    pub leader: Child,
    is_running: bool,
}

impl Groups {
    pub fn new() -> io::Result<Self> {
        Ok(Self { watchdog: Watchdog::start()?, running: Mutex::default() })
    }

    pub fn spawn<'a>(&'a self, command: &mut Command, job: &'a Job<Raw>) -> io::Result<Group<'a>> {
        // It also keeps from the command the Ctrl-C that asks the worker to let it finish.
        #[cfg(unix)]
        command.process_group(0);
        // No other run has both in its environment.
        self.watchdog.expect(&[format!("COORDQ_ID={}", job.id()), format!("COORDQ_TOKEN={}", job.token())]);
        let leader = command.kill_on_drop(true).spawn()?;
        let id = leader.id().and_then(|id| id.try_into().ok()).unwrap_or(0);
        self.watchdog.started(id);
        self.running().insert(id, None);
        Ok(Group { groups: self, job, id, leader, is_running: true })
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
                let (deadline, is_cancelled) = (Instant::now() + IN_HASTE, self.job.is_cancelled());
                for (&id, end) in
                    running.iter_mut().filter(|(id, end)| end.is_none() && (**id == self.id || !is_cancelled))
                {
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
        self.groups.watchdog.ended(self.id);
    }
}
