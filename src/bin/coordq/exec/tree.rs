//! A command and all its descendants, in a supervisor that has no other children.
//!
//! On Linux the supervisor adopts orphaned descendants, so the tree is gone exactly when the supervisor has no child
//! left. Elsewhere the tree is the command's process group.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitStatus, getpgid, kill_process, kill_process_group};
use rustix::process::{test_kill_process, test_kill_process_group};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{sleep, timeout};

use super::family::{self, LOOK_AGAIN, Process};

const SEES_DESCENDANTS: bool = cfg!(target_os = "linux");
/// How many checks in a row must find the descendants idle. One is not enough, because two processes can both look idle
/// while data is passing between them.
const IDLE_CHECKS_NEEDED: u32 = 3;
/// How long the descendants of a command that has exited may stay busy before they get SIGTERM.
const LAST_WORK: Duration = Duration::from_secs(1);

pub struct Tree {
    /// The command, whose id is also that of its process group.
    leader: Pid,
    status: Option<WaitStatus>,
    child_exits: unix::Signal,
}

impl Tree {
    /// Consumes `command`, so that this process does not keep the command's ends of the pipes open.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let child_exits = unix::signal(SignalKind::child())?;
        // In its own process group, the command does not receive the Ctrl-C that asks the worker to shut down
        // gracefully.
        let leader = Pid::from_child(&command.process_group(0).spawn()?);
        Ok(Self { leader, status: None, child_exits })
    }

    /// The command's exit status, or `None` while the command itself is running.
    pub fn status(&mut self) -> Option<WaitStatus> {
        self.is_gone();
        self.status
    }

    pub async fn command_exit(&mut self) {
        while self.status().is_none() {
            self.child_exits.recv().await;
        }
    }

    /// Waits for the descendants to exit or to fall idle. A filter such as the `tee` of `exec > >(tee log)` is still
    /// passing on the command's last output when the command exits, and ending it then would cut the result short.
    pub async fn last_work(&mut self) {
        let until_idle = async {
            let mut idle_checks = 0;
            while !self.is_gone() && idle_checks < IDLE_CHECKS_NEEDED {
                let is_busy = !SEES_DESCENDANTS || descendants().into_iter().any(Process::is_busy);
                idle_checks = if is_busy { 0 } else { idle_checks + 1 };
                sleep(LOOK_AGAIN).await;
            }
        };
        let _ = timeout(LAST_WORK, until_idle).await;
    }

    pub fn terminate(&mut self) {
        if !self.is_gone() {
            // A process that is stopped would not act on SIGTERM.
            self.signal(&[Signal::TERM, Signal::CONT]);
        }
    }

    pub async fn gone(&mut self) {
        while !self.is_gone() {
            self.next_change().await;
        }
    }

    /// Kills the tree, and returns whether it is gone. Any processes that are left belong to another user, as after
    /// `sudo`.
    pub async fn kill(&mut self) -> bool {
        // Repeated, because a process may have started another just before it was killed.
        while !self.is_gone() {
            self.signal(&[Signal::KILL]);
            if !self.can_be_signalled() {
                return self.is_gone();
            }
            self.next_change().await;
        }
        true
    }

    async fn next_change(&mut self) {
        let _ = timeout(LOOK_AGAIN, self.child_exits.recv()).await;
    }

    fn is_gone(&mut self) -> bool {
        let has_children = family::reap(|child, status| {
            if child == self.leader {
                self.status.get_or_insert(status);
            }
        });
        !has_children && (SEES_DESCENDANTS || test_kill_process_group(self.leader).is_err())
    }

    fn can_be_signalled(&self) -> bool {
        match SEES_DESCENDANTS {
            true => family::children().into_iter().filter_map(Process::pid).any(|pid| test_kill_process(pid).is_ok()),
            // Only the leader is checked, because zombies that nobody reaps would keep the group in existence.
            false => self.status.is_none() && test_kill_process(self.leader).is_ok(),
        }
    }

    /// Sends each signal once to each process. The command's group is signalled as a whole, so a process that is being
    /// forked is not missed.
    fn signal(&self, signals: &[Signal]) {
        let pids = descendants().into_iter().filter_map(Process::pid);
        let (in_group, others): (Vec<_>, Vec<_>) = pids.partition(|&pid| getpgid(Some(pid)) == Ok(self.leader));
        // Once a group is empty, its id may be reused by an unrelated process.
        let has_group = !SEES_DESCENDANTS || self.status.is_none() || !in_group.is_empty();
        for &signal in signals {
            if has_group {
                let _ = kill_process_group(self.leader, signal);
            }
            others.iter().for_each(|&pid| _ = kill_process(pid, signal));
        }
    }
}

fn descendants() -> Vec<Process> {
    family::with_descendants(family::children())
}
