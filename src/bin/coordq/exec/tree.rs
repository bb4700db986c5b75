//! A command and all its descendants, in a supervisor that has no other children.
//!
//! On Linux the supervisor adopts their orphans, so the tree is gone exactly when the supervisor has no child left.
//! Elsewhere the tree is the command's process group.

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
/// Data on its way from one process to the next can make both look idle once.
const LOOKS_TO_BE_IDLE: u32 = 3;
/// How long the descendants of a command that has exited may stay busy before they get SIGTERM.
const LAST_WORK: Duration = Duration::from_secs(1);

pub struct Tree {
    /// The command, whose id is also that of its process group.
    leader: Pid,
    status: Option<WaitStatus>,
    child_exits: unix::Signal,
}

impl Tree {
    /// Takes `command`, so that this process does not keep the command's ends of its pipes open.
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let child_exits = unix::signal(SignalKind::child())?;
        // A group of its own keeps from the command the Ctrl-C that asks the worker to let it finish.
        let leader = Pid::from_child(&command.process_group(0).spawn()?);
        Ok(Self { leader, status: None, child_exits })
    }

    /// `None` while the command itself runs.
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
            let mut idle_looks = 0;
            while !self.is_gone() && idle_looks < LOOKS_TO_BE_IDLE {
                let is_busy = !SEES_DESCENDANTS || descendants().into_iter().any(Process::is_busy);
                idle_looks = if is_busy { 0 } else { idle_looks + 1 };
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

    /// Returns whether the tree is gone. If not, what is left belongs to another user, as after `sudo`.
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
            // Nobody may ever collect the group's zombies, and they would keep the group in being.
            false => self.status.is_none() && test_kill_process(self.leader).is_ok(),
        }
    }

    /// Each process gets each signal once. The command's group is signalled as a whole, which no fork can outrun.
    fn signal(&self, signals: &[Signal]) {
        let pids = descendants().into_iter().filter_map(Process::pid);
        let (in_group, others): (Vec<_>, Vec<_>) = pids.partition(|&pid| getpgid(Some(pid)) == Ok(self.leader));
        // The id of a group that has emptied may have gone to a stranger.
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
