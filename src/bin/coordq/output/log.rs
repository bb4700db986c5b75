//! Logs and errors on stderr. A separate thread writes them, so a stalled reader never makes a worker lose its session.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use tracing_subscriber::EnvFilter;

use crate::output::text::{has_colour, json_line, printable, without_passwords};

/// How long a command that is told to stop waits for the reader of its output.
pub const STALLED_READER: std::time::Duration = std::time::Duration::from_secs(1);
const BACKLOG_LINES: usize = 8192;
/// Two limits on the unwritten output of users' commands. Above the first the commands wait, and above the second their
/// output is dropped.
const BACKLOG_BYTES: [usize; 2] = [128 << 10, 4 << 20];
/// A pause between writes, so that a busy worker's lines are written in batches.
const GATHER: Duration = Duration::from_millis(5);

/// The style of logging, which depends on the subcommand.
#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    /// For short commands: only warnings are logged, and none is ever dropped.
    Brief,
    /// For long-running commands: information is logged too, and lines are dropped if stderr is not being read.
    Lasting,
    /// Like `Lasting`, but `work` logs its own line for each message, so the library's lines are left out.
    Worker { is_json: bool },
}

enum Entry {
    Line(Vec<u8>),
    /// Output that a user's command wrote to its stderr.
    Output(Vec<u8>),
    Flush(SyncSender<()>),
}

static LOG: OnceLock<(SyncSender<Entry>, Manner)> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);
static OUTPUT_BYTES: AtomicUsize = AtomicUsize::new(0);
static WRITING_SINCE: Mutex<Option<Instant>> = Mutex::new(None);

pub fn start(manner: Manner) {
    let (sender, entries) = sync_channel(BACKLOG_LINES);
    LOG.get_or_init(|| (sender, manner));
    std::thread::spawn(move || write_all(&entries, manner));
    let filter = EnvFilter::try_from_env("COORDQ_LOG").unwrap_or_else(|_| {
        EnvFilter::new(match manner {
            Manner::Brief => "coordq=warn",
            Manner::Lasting => "coordq=info",
            Manner::Worker { .. } => "coordq=info,coordq::worker=error,coordq::consume::claim::handle=error",
        })
    });
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(|| Sink);
    match manner {
        Manner::Worker { is_json: true } => logs.json().flatten_event(true).init(),
        _ => logs.with_ansi(has_colour(&io::stderr())).init(),
    }
}

pub fn say(message: impl Display) {
    let message = without_passwords(&message.to_string());
    send(
        match LOG.get() {
            Some((_, Manner::Worker { is_json: true })) => {
                serde_json::json!({ "level": "ERROR", "message": message }).to_string() + "\n"
            }
            _ => format!("coordq: {}\n", printable(message.as_bytes(), "")),
        }
        .into_bytes(),
    );
}

/// Completes when stderr has caught up with the commands' output, or has stalled.
pub async fn room() {
    let has_stalled = || writing_since().is_some_and(|since| since.elapsed() > STALLED_READER * 5);
    while OUTPUT_BYTES.load(Relaxed) > BACKLOG_BYTES[0] && !has_stalled() {
        tokio::time::sleep(GATHER).await;
    }
}

pub fn pass_on(output: &[u8]) {
    let has_room = OUTPUT_BYTES.fetch_add(output.len(), Relaxed) < BACKLOG_BYTES[1];
    if !(has_room && LOG.get().is_some_and(|(log, _)| log.try_send(Entry::Output(output.to_vec())).is_ok())) {
        OUTPUT_BYTES.fetch_sub(output.len(), Relaxed);
        DROPPED.fetch_add(1, Relaxed);
    }
}

fn writing_since() -> MutexGuard<'static, Option<Instant>> {
    WRITING_SINCE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until everything is written. A long-running command must exit on time, so it waits at most [`STALLED_READER`].
pub fn flush() {
    let (done, is_done) = sync_channel(1);
    match LOG.get() {
        Some((log, Manner::Brief)) => drop((log.send(Entry::Flush(done)), is_done.recv())),
        Some((log, _)) => drop((log.try_send(Entry::Flush(done)).is_ok(), is_done.recv_timeout(STALLED_READER))),
        None => {}
    }
}

fn send(line: Vec<u8>) {
    let is_sent = LOG.get().is_some_and(|(log, manner)| match manner {
        Manner::Brief => log.send(Entry::Line(line)).is_ok(),
        _ => log.try_send(Entry::Line(line)).is_ok(),
    });
    DROPPED.fetch_add((!is_sent).into(), Relaxed);
}

fn write_all(entries: &Receiver<Entry>, manner: Manner) {
    while let Ok(first) = entries.recv() {
        let (mut text, mut waiting, mut output_bytes) = (Vec::new(), Vec::new(), 0);
        for entry in [first].into_iter().chain(entries.try_iter().take(BACKLOG_LINES)) {
            match entry {
                Entry::Line(line) if manner == (Manner::Worker { is_json: true }) => {
                    let _ = writeln!(text, "{}", json_line(String::from_utf8_lossy(&line).trim_end()));
                }
                Entry::Line(line) => text.extend(line),
                Entry::Output(output) => {
                    output_bytes += output.len();
                    text.extend(output);
                }
                Entry::Flush(done) => waiting.push(done),
            }
        }
        // Write in pieces, so that a slow reader is not mistaken for a stalled one.
        for piece in text.chunks(4096) {
            *writing_since() = Some(Instant::now());
            crate::output::progress::suspended(|| drop(io::stderr().write_all(piece)));
        }
        *writing_since() = None;
        OUTPUT_BYTES.fetch_sub(output_bytes, Relaxed);
        drop(waiting);
        if DROPPED.swap(0, Relaxed) > 0 && manner != Manner::Brief {
            tracing::warn!("some of the log was dropped, because stderr was not being read");
        }
        if manner != Manner::Brief {
            std::thread::sleep(GATHER);
        }
    }
}

/// The writer that `tracing` logs to. Each write is one whole event.
struct Sink;

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        send(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
