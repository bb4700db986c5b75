//! Runs command lines as a user would type them, in a folder and under a root of their own.

use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::common::proxy::Proxy;
use crate::common::{Counts, eventually, fresh_root, hosts, soon};

/// A temporary folder and a URL, with which a test runs command lines through `sh`.
pub struct Shell {
    url: String,
    dir: TempDir,
}

/// The outcome of a command line that has ended.
#[derive(Debug)]
pub struct Ran {
    /// The exit code, or -1 if a signal ended the process.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A process in the background, which is killed when this is dropped.
pub struct Running(Child);

impl Shell {
    pub fn on(scheme: &str) -> Self {
        Self::with_url(&format!("{scheme}://{}/{}", hosts(scheme).join(","), fresh_root()))
    }

    pub fn with_url(url: &str) -> Self {
        Self { url: url.to_owned(), dir: TempDir::new().unwrap() }
    }

    /// A proxy in front of the store, and the URL of this shell's root through that proxy.
    pub async fn proxy(&self) -> (Proxy, String) {
        let hosts = hosts(self.scheme());
        let proxy = Proxy::to(hosts[0].clone()).await;
        let url = self.url.replace(&hosts.join(","), &proxy.address);
        (proxy, url)
    }

    pub fn scheme(&self) -> &str {
        self.url.split(':').next().unwrap()
    }

    /// Starts one program, which takes the place of the shell and so gets the signals.
    pub fn start(&self, line: &str) -> Running {
        self.spawn(&format!("exec {line}"))
    }

    fn spawn(&self, line: &str) -> Running {
        let programs = Path::new(env!("CARGO_BIN_EXE_coordq")).parent().unwrap().display();
        let mut command = Command::new("sh");
        command.args(["-c", line]).current_dir(&self.dir).kill_on_drop(true);
        command.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap())).env("COORDQ_URL", &self.url);
        Running(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
    }

    pub async fn run(&self, line: &str) -> Ran {
        self.spawn(line).finish().await
    }

    /// The stdout of a line that must succeed.
    pub async fn ok(&self, line: &str) -> String {
        let ran = self.run(line).await;
        assert_eq!(ran.code, 0, "{line}: {ran:?}");
        ran.stdout
    }

    /// Runs a line that must exit with `code`, and whose stderr must contain `cause`.
    pub async fn fails(&self, line: &str, code: i32, cause: &str) {
        let ran = self.run(line).await;
        assert_eq!(ran.code, code, "{line}: {ran:?}");
        assert!(ran.stderr.contains(cause), "{line}: {ran:?}");
    }

    /// Runs a line that must succeed, and parses each line of its stdout as JSON.
    pub async fn json(&self, line: &str) -> Vec<Value> {
        self.ok(line).await.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The counts of the queue `q`.
    pub async fn counts(&self) -> Counts {
        let stats = self.json("coordq stats q --json").await.remove(0);
        let count = |field: &str| stats[field].as_u64().unwrap();
        Counts { ready: count("ready"), running: count("running"), completed: count("completed") }
    }

    /// The contents of `file`, which are empty if there is no such file.
    pub fn read(&self, file: &str) -> Vec<u8> {
        std::fs::read(self.dir.path().join(file)).unwrap_or_default()
    }

    pub fn lines(&self, file: &str) -> Vec<String> {
        String::from_utf8(self.read(file)).unwrap().lines().map(str::to_owned).collect()
    }

    pub async fn await_lines(&self, file: &str, count: usize) -> Vec<String> {
        eventually(&format!("{file} has {count} lines"), async || self.lines(file).len() >= count).await;
        self.lines(file)
    }

    pub async fn await_text(&self, file: &str, text: &str) {
        let has_text = async || String::from_utf8_lossy(&self.read(file)).contains(text);
        eventually(&format!("{file} says {text:?}"), has_text).await;
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.dir.path().join(file), contents).unwrap();
    }

    /// Waits until the process whose id is in `file` has ended.
    pub async fn await_end_of(&self, file: &str) {
        let state = format!("ps -o stat= -p \"$(head -n 1 {file})\"");
        // A zombie counts as ended, because in a container there may be no process that reaps it.
        eventually("the process ends", async || {
            matches!(self.run(&state).await.stdout.trim().chars().next(), None | Some('Z'))
        })
        .await;
    }
}

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.0.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    pub async fn finish(self) -> Ran {
        let output = soon(self.0.wait_with_output()).await.unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Ran { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}
