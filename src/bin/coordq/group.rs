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
    running: Mutex<HashMap<i32, Run>>,
}

struct Run {
    job: Job<Raw>,
    /// When it is to be killed, once it is being ended in haste.
    deadline: Option<Instant>,
}

/// Dropping it ends it in haste, and with it all that are cancelled too or, if it is not, all the others, since a worker's
/// claims are lost together. That blocks the thread, so that the commands are gone before their messages are released.
pub struct Group<'a> {
    groups: &'a Groups,
    id: i32,
    pub leader: Child,
    is_running: bool,
}

impl Groups {
    pub fn new() -> io::Result<Self> {
        Ok(Self { watchdog: Watchdog::start()?, running: Mutex::default() })
    }

    pub fn spawn(&self, command: &mut Command, job: &Job<Raw>) -> io::Result<Group<'_>> {
        // It also keeps from the command the Ctrl-C that asks the worker to let it finish.
        #[cfg(unix)]
        command.process_group(0);
        // No other run has both in its environment.
        self.watchdog.expect(&[format!("COORDQ_ID={}", job.id()), format!("COORDQ_TOKEN={}", job.token())]);
        let leader = command.kill_on_drop(true).spawn()?;
        let id = leader.id().and_then(|id| id.try_into().ok()).unwrap_or(0);
        self.watchdog.started(id);
        self.running().insert(id, Run { job: job.clone(), deadline: None });
        Ok(Group { groups: self, id, leader, is_running: true })
    }

    pub fn count(&self) -> usize {
        self.running().len()
    }

    fn running(&self) -> MutexGuard<'_, HashMap<i32, Run>> {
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
        if let Some(own) = running.get(&self.id).filter(|_| self.is_running) {
            let (is_ending, is_cancelled) = (own.deadline.is_some(), own.job.is_cancelled());
            let deadline = own.deadline.unwrap_or_else(|| Instant::now() + IN_HASTE);
            for (&id, run) in running.iter_mut().filter(|(_, run)| !is_ending && run.deadline.is_none()) {
                if !is_cancelled || id == self.id || run.job.is_cancelled() {
                    signal(id, Signal::Terminate);
                    run.deadline = Some(deadline);
                }
            }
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
