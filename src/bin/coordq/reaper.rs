//! Ends the commands of a worker that is killed outright. Their messages will run again elsewhere.
//!
//! The worker tells a helper process of each command's process group, through a pipe. When the pipe closes, which it
//! does however the worker ends, the helper kills the groups that are left.

use std::collections::HashSet;
use std::io::{self, Write};
use std::process::{Child, Command, ExitCode, Stdio};

pub const COMMAND: &str = "reap-children";

pub struct Reaper(Child);

/// A running command's process group, which is killed if this is dropped.
pub struct Group<'a> {
    reaper: &'a Reaper,
    id: i32,
    is_running: bool,
}

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // It must outlast a signal to the worker's group.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.spawn().map(Self)
    }

    pub fn watch(&self, leader: Option<u32>) -> Group<'_> {
        let id = leader.and_then(|id| id.try_into().ok()).unwrap_or(0);
        self.tell(id);
        Group { reaper: self, id, is_running: true }
    }

    /// A group that has started, or, negated, one that has ended.
    fn tell(&self, group: i32) {
        if let Some(mut pipe) = self.0.stdin.as_ref() {
            let _ = pipe.write_all(format!("{group}\n").as_bytes());
        }
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.0.wait();
    }
}

impl Group<'_> {
    pub fn forget(mut self) {
        self.is_running = false;
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        if self.is_running {
            kill_group(self.id);
        }
        self.reaper.tell(-self.id);
    }
}

/// The helper's side.
pub fn serve() -> ExitCode {
    let mut running = HashSet::new();
    for group in io::stdin().lines().map_while(|line| line.ok()?.parse::<i32>().ok()) {
        let _ = if group > 0 { running.insert(group) } else { running.remove(&group.saturating_neg()) };
    }
    running.into_iter().for_each(kill_group);
    ExitCode::SUCCESS
}

#[cfg(unix)]
fn kill_group(group: i32) {
    // Group 1 would mean every process.
    if let Some(group) = rustix::process::Pid::from_raw(group).filter(|_| group > 1) {
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
    }
}

#[cfg(not(unix))]
fn kill_group(_: i32) {}
