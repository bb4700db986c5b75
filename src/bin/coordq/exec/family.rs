//! This process's children and their descendants, read from Linux's /proc. On other systems the lists are empty.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::io::Errno;
use rustix::process::{Pid, WaitOptions, WaitStatus};

/// The interval between checks on processes that are ending.
pub const LOOK_AGAIN: std::time::Duration = std::time::Duration::from_millis(5);

/// How many PID namespaces this process is below the namespace whose ids /proc shows, as after `unshare --pid`.
static NAMESPACE_DEPTH: LazyLock<usize> =
    LazyLock::new(|| ids_by_namespace(Path::new("/proc/self")).len().saturating_sub(1));
/// Whether /proc lists each thread's children. Not every kernel is built with those lists.
static LISTS_CHILDREN: LazyLock<bool> = LazyLock::new(|| Path::new("/proc/thread-self/children").exists());

/// A process, by its id in /proc.
#[derive(Clone, Copy, PartialEq)]
pub struct Process(i32);

/// Makes this process a child subreaper: orphaned descendants become its children, so none can escape.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
}

/// Reaps the children that have exited, and returns whether any child is left.
pub fn reap(mut exited: impl FnMut(Pid, WaitStatus)) -> bool {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some((child, status))) => exited(child, status),
            Ok(None) => return true,
            Err(Errno::INTR) => {}
            Err(_) => return false,
        }
    }
}

pub fn children() -> Vec<Process> {
    let own_id = fs::read_link("/proc/self").ok().and_then(|id| id.to_str()?.parse().ok());
    own_id.map(|id| Process(id).children()).unwrap_or_default()
}

/// Returns `processes` and all their descendants, parents first.
pub fn with_descendants(mut processes: Vec<Process>) -> Vec<Process> {
    let mut visited = 0;
    while let Some(process) = processes.get(visited) {
        processes.extend(process.children());
        visited += 1;
    }
    processes
}

impl Process {
    /// The process's id in the caller's PID namespace, which is the id to send signals to.
    pub fn pid(self) -> Option<Pid> {
        Pid::from_raw(match *NAMESPACE_DEPTH {
            0 => self.0,
            depth => *ids_by_namespace(&self.folder()).get(depth)?,
        })
    }

    /// Whether any of its threads is running, or waiting for a processor or a disk.
    pub fn is_busy(self) -> bool {
        self.threads().any(|thread| status_field(&thread, "State:").is_some_and(|state| state.starts_with(['R', 'D'])))
    }

    fn children(self) -> Vec<Self> {
        if !*LISTS_CHILDREN {
            return self.children_by_search();
        }
        let lists: String =
            self.threads().filter_map(|thread| fs::read_to_string(thread.join("children")).ok()).collect();
        numbers(&lists).map(Self).collect()
    }

    fn children_by_search(self) -> Vec<Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self));
        processes.filter(|process| status_field(&process.folder(), "PPid:") == Some(self.0.to_string())).collect()
    }

    fn threads(self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(self.folder().join("task")).into_iter().flatten().flatten().map(|entry| entry.path())
    }

    fn folder(self) -> PathBuf {
        format!("/proc/{}", self.0).into()
    }
}

/// The process's id in each PID namespace, from the namespace of /proc down to the process's own.
fn ids_by_namespace(process: &Path) -> Vec<i32> {
    numbers(&status_field(process, "NSpid:").unwrap_or_default()).collect()
}

fn status_field(process: &Path, name: &str) -> Option<String> {
    let status = fs::read(process.join("status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}

fn numbers(text: &str) -> impl Iterator<Item = i32> {
    text.split_whitespace().filter_map(|number| number.parse().ok())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn children_are_found_on_a_kernel_that_does_not_list_them() {
        let mut child = std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        let found = Process(std::process::id() as i32).children_by_search();
        child.wait().unwrap();
        assert!(found.contains(&Process(child.id() as i32)));
    }
}
