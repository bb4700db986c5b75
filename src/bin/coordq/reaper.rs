//! Ends the commands of a worker that is killed outright. Their messages will run again elsewhere.
//!
//! The worker tells a helper process of each command's process group, through a pipe. When the pipe closes, which it
//! does however the worker ends, the helper ends the groups that are left.

use std::collections::HashSet;
use std::io::{self, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use crate::group::{LOOK_AGAIN, Signal, signal};

pub const COMMAND: &str = "reap-children";
/// Within any session timeout that a server grants, so before the messages can run again.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Reaper(Child);

impl Reaper {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // It must outlast a signal to the worker's group.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.spawn().map(Self)
    }

    /// A group that has started, or, negated, one that has ended.
    pub fn tell(&self, group: i32) {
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

/// The helper's side.
pub fn serve() -> ExitCode {
    let mut running = HashSet::new();
    for group in io::stdin().lines().map_while(|line| line.ok()?.parse::<i32>().ok()) {
        let _ = if group > 0 { running.insert(group) } else { running.remove(&group.saturating_neg()) };
    }
    running.retain(|&group| signal(group, Signal::Terminate));
    let since = Instant::now();
    while !running.is_empty() && since.elapsed() < PATIENCE {
        std::thread::sleep(LOOK_AGAIN);
        running.retain(|&group| signal(group, Signal::None));
    }
    running.into_iter().for_each(|group| _ = signal(group, Signal::Kill));
    ExitCode::SUCCESS
}
