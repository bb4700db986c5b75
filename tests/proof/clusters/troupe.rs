//! Actors as real processes. Each process runs the test program again on the same test, with an environment variable that
//! gives it a role to play.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

use crate::proof::actors::{Actor, Role, Script};
use crate::proof::history::{Event, Process, What};
use crate::{Client, ErrorKind};

const PART: &str = "COORDQ_TEST_PART";

/// What all the processes of a run share.
#[derive(Clone, Serialize, Deserialize)]
pub struct Stage {
    pub script: Script,
    pub start: SystemTime,
    /// A file of JSON lines, to which every process appends.
    pub journal: PathBuf,
}

/// What a child process is told to do.
#[derive(Serialize, Deserialize)]
struct Part {
    stage: Stage,
    process: Process,
    role: Role,
    url: String,
}

/// A child process that runs one actor.
pub struct Player {
    pub process: Process,
    pub role: Role,
    url: String,
    child: Child,
}

impl Stage {
    pub fn now(&self) -> Duration {
        self.start.elapsed().unwrap_or_default()
    }

    /// Appends an event to the journal with a single write, so that a kill leaves only whole lines.
    pub fn record(&self, at: Duration, process: Process, what: What) {
        let line = serde_json::to_string(&Event { at, process, what }).unwrap() + "\n";
        let mut journal = std::fs::File::options().create(true).append(true).open(&self.journal).unwrap();
        journal.write_all(line.as_bytes()).unwrap();
    }

    pub fn history(&self) -> Vec<Event> {
        let journal = std::fs::read_to_string(&self.journal).unwrap();
        let mut events: Vec<Event> = journal.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        events.sort_by_key(|event| event.at);
        events
    }

    /// Starts a player. This must be called on the test's own thread, because the thread's name is the name of the test to
    /// run.
    pub fn cast(&self, role: Role, url: &str) -> Player {
        static PROCESSES: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(1);
        let process = PROCESSES.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let part = Part { stage: self.clone(), process, role, url: url.to_owned() };
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--ignored", "--nocapture"]);
        command.env(PART, serde_json::to_string(&part).unwrap()).stdin(Stdio::piped()).stdout(Stdio::null());
        Player { process, role, url: part.url, child: command.kill_on_drop(true).spawn().unwrap() }
    }
}

impl Player {
    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.child.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            kill_process(pid, signal).unwrap();
        }
    }

    pub async fn kill(&mut self, stage: &Stage) {
        self.child.kill().await.unwrap();
        stage.record(stage.now(), self.process, What::Killed);
    }

    /// Starts the player again if it has ended.
    pub fn revive(&mut self, stage: &Stage) {
        if let Some(status) = self.child.try_wait().unwrap() {
            assert!(status.code().is_none_or(|code| code == 0), "a {:?} failed", self.role);
            *self = stage.cast(self.role, &self.url);
        }
    }

    pub async fn finish(mut self) {
        let _stays_open = self.child.stdin.take();
        assert!(self.child.wait().await.unwrap().success(), "a {:?} failed", self.role);
    }

    pub async fn stop(mut self) {
        self.child.stdin = None;
        self.finish().await;
    }
}

/// If this process was started as a player, plays the role until stdin closes, and returns `true`.
pub async fn plays_a_part() -> bool {
    let Ok(part) = std::env::var(PART) else { return false };
    let Part { stage, process, role, url } = serde_json::from_str(&part).unwrap();
    let (script, stop) = (stage.script, CancellationToken::new());
    let record = Arc::new(move |what| stage.record(stage.now(), process, what));
    let (on_close, on_panic) = (stop.clone().drop_guard(), record.clone());
    std::thread::spawn(move || (std::io::stdin().read(&mut [0]).ok(), drop(on_close)));
    std::panic::set_hook(Box::new(move |panic| on_panic(What::Surprised { error: panic.to_string() })));
    match Client::connect(url).await {
        Ok(client) => {
            let dice = Mutex::new(fastrand::Rng::new());
            Actor { client, process, script, record, dice, stop, long_jobs: 0.into(), parents: Default::default() }
                .play(role)
                .await;
        }
        Err(error) => assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}"),
    }
    true
}
