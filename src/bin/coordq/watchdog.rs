//! Ends the commands of a worker that is killed outright. Their messages will run again elsewhere.
//!
//! The worker tells a helper process of each command's process group, through a pipe. When the pipe closes, which it
//! does however the worker ends, the helper ends the groups that are left.

use std::collections::HashSet;
use std::io::{self, BufRead, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use crate::signal::{LOOK_AGAIN, Signal, signal};

pub const COMMAND: &str = "reap-children";
/// Within any session timeout that a server grants, so before the messages can run again.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Watchdog(Child);

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // It must outlast a signal to the worker's group, or to all that bear its name.
        #[cfg(unix)]
        {
            use std::os::unix::process::CommandExt;
            command.process_group(0).arg0(COMMAND);
        }
        command.spawn().map(Self)
    }

    /// The worker may be killed after starting a command and before saying so. Its environment then gives it away.
    pub fn expect(&self, marks: &[String]) {
        self.tell(format_args!("? {}", marks.join(" ")));
    }

    pub fn started(&self, group: i32) {
        self.tell(format_args!("+ {group}"));
    }

    pub fn ended(&self, group: i32) {
        self.tell(format_args!("- {group}"));
    }

    fn tell(&self, news: std::fmt::Arguments<'_>) {
        if let Some(mut pipe) = self.0.stdin.as_ref() {
            let _ = pipe.write_all(format!("{news}\n").as_bytes());
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // This closes the pipe first.
        let _ = self.0.wait();
    }
}

/// The helper's side.
pub fn serve() -> ExitCode {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_name(c"reap-children");
    let (mut running, mut expected, mut pipe) =
        (HashSet::new(), None, io::BufReader::with_capacity(1 << 16, io::stdin()));
    let mut line = String::new();
    while pipe.read_line(&mut line).is_ok_and(|read| read > 0) {
        match line.trim_end().split_once(' ').map(|(news, rest)| (news, rest, rest.parse::<i32>())) {
            Some(("?", marks, _)) => expected = Some(marks.to_owned()),
            Some(("+", _, Ok(group))) => {
                running.insert(group);
                expected = None;
            }
            Some(("-", _, Ok(group))) => _ = running.remove(&group),
            _ => {}
        }
        line.clear();
        if pipe.buffer().is_empty() {
            doze();
        }
    }
    running.extend(expected.iter().flat_map(|marks| marked(marks)));
    running.retain(|&group| signal(group, Signal::Terminate));
    let since = Instant::now();
    while !running.is_empty() && since.elapsed() < PATIENCE {
        std::thread::sleep(LOOK_AGAIN);
        running.retain(|&group| signal(group, Signal::None));
    }
    running.into_iter().for_each(|group| _ = signal(group, Signal::Kill));
    ExitCode::SUCCESS
}

/// Until the pipe closes, or for a moment. Waking for every line would slow a worker whose commands are short.
fn doze() {
    #[cfg(unix)]
    {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let _ = poll(
            &mut [PollFd::new(&io::stdin(), PollFlags::empty())],
            Some(&Timespec { tv_sec: 0, tv_nsec: 20_000_000 }),
        );
    }
}

/// The processes that have all of these variables, where there is a /proc to tell.
fn marked(marks: &str) -> Vec<i32> {
    let has_marks = |id: &i32| {
        let environment = std::fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
        marks.split(' ').all(|mark| environment.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes()))
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(has_marks).collect()
}
