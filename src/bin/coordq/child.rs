//! Running a user's command on a message.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use coordq::{Client, Job, MAX_PAYLOAD_BYTES, Raw};
use futures::future::maybe_done;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::exit::{Code, Exit, Result};
use crate::group::Groups;
use crate::output::is_reader_gone;
use crate::{log, parse, transact};

/// `EX_DATAERR`: the input is wrong, so running it again would not help.
const REJECTS: i32 = 65;
/// Begins a line of stderr that reports progress.
const PROGRESS: &str = "coordq-progress:";
/// A check that fails this often in a row has not just lost races.
const TRIES_AT_A_CHECK: u64 = 10;
const KEPT_STDERR_BYTES: usize = 900;
/// Something that the command left running may keep its pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

/// The flags of a command that is run on messages.
#[derive(clap::Args)]
pub struct Terms {
    /// End CMD if it runs for longer, which spends an attempt
    #[arg(long, value_name = "DURATION", requires = "command", value_parser = parse::positive_duration)]
    timeout: Option<Duration>,
    /// How long CMD has between SIGTERM and SIGKILL, but 0.1s after a cancel or a lost claim
    #[arg(long, value_name = "DURATION", default_value = "2s", requires = "command", value_parser = parse::duration)]
    pub kill_after: Duration,
    /// Store CMD's stdout as the message's result; one of over 512 KiB makes the message dead
    #[arg(long, requires = "command")]
    pub result: bool,
    /// Ack in the transaction that CMD prints, as for `coordq transact`; if a check fails, CMD runs again, up to 10 times an attempt
    #[arg(long, requires = "command", conflicts_with = "result")]
    transact: bool,
}

impl Terms {
    pub fn takes_stdout(&self) -> bool {
        self.result || self.transact
    }
}

pub struct Program {
    /// Never empty.
    command: Vec<OsString>,
    client: Client,
    terms: Terms,
    pub groups: Groups,
}

pub enum Failed {
    /// The message is not at fault and no other would fare better, as when the command cannot start.
    Blameless(Exit),
    /// It was told to stop, or has nowhere to write.
    Stopped,
    Attempt(String),
    Permanently(String),
}

impl Program {
    pub fn new(client: &Client, command: Vec<OsString>, terms: Terms) -> Result<Self> {
        let groups = Groups::new().map_err(|error| Exit::io("cannot start a helper process", error))?;
        Ok(Self { client: client.clone(), command, terms, groups })
    }

    /// Gives its stdout, if that is the result. When `stop` completes, or sooner if the future is dropped, the command is
    /// ended with whatever it has started.
    pub async fn run(&self, job: &Job<Raw>, stop: impl Future<Output = ()>) -> Result<Raw, Failed> {
        let (mut stop, mut tries) = (pin!(stop), 0);
        loop {
            let stdout = self.run_once(job, stop.as_mut()).await?;
            if !self.terms.transact {
                return Ok(stdout);
            }
            tries += 1;
            match transact::ack_in(&self.client, job, &stdout).await {
                Ok(()) => return Ok(Raw::default()),
                Err(Exit { code: Code::NothingToDo, .. }) if tries < TRIES_AT_A_CHECK => {}
                Err(Exit { code: Code::Usage, message }) => return Err(Failed::Permanently(message)),
                Err(Exit { message, .. }) => return Err(Failed::Attempt(message)),
            }
            // At random, so that rivals fall out of step.
            sleep(Duration::from_millis(getrandom::u64().unwrap_or(0) % (4 * tries * tries))).await;
        }
    }

    async fn run_once(&self, job: &Job<Raw>, stop: impl Future<Output = ()>) -> Result<Raw, Failed> {
        let name = &self.command[0];
        let unstartable = |error| Failed::Blameless(Exit::io(&format!("cannot run {name:?}{}", hint(name)), error));
        let mut group = self.groups.spawn(&mut self.command_for(job), job).map_err(unstartable)?;

        let (stdin, stdout, stderr) =
            (group.leader.stdin.take(), group.leader.stdout.take(), group.leader.stderr.take());
        let (mut result, mut complaint, has_ended) = (Vec::new(), Vec::new(), CancellationToken::new());
        let ended = {
            let feed = async {
                if let Some(mut stdin) = stdin {
                    // A command is free not to read its input.
                    let _ = stdin.write_all(job.payload()).await;
                }
            };
            let supervise = async {
                let finish = async {
                    let mut read_result = pin!(maybe_done(keep_start(stdout, &mut result)));
                    let status = beside(read_result.as_mut(), group.leader.wait()).await;
                    if status.as_ref().is_ok_and(|status| status.success()) {
                        // A result is never cut short, so this waits for whoever still has that pipe.
                        read_result.await;
                    }
                    status.map_err(|error| Some(format!("cannot wait for {name:?}: {error}")))
                };
                let limit = self.terms.timeout.unwrap_or(Duration::MAX);
                let ended = tokio::select! {
                    biased;
                    ended = finish => ended,
                    () = stop => Err(None),
                    () = sleep(limit), if self.terms.timeout.is_some() => Err(Some(format!("timed out after {}", humantime::format_duration(limit)))),
                };
                // What a failed command leaves running would run beside the next attempt.
                if ended.as_ref().is_ok_and(|status| status.success()) {
                    group.forget()
                } else {
                    group.end(self.terms.kill_after).await
                }
                has_ended.cancel();
                ended
            };
            let mut read_complaint = pin!(maybe_done(pass_on_and_keep_end(job, stderr, &mut complaint, &has_ended)));
            let ended = beside(async { _ = tokio::join!(feed, read_complaint.as_mut()) }, supervise).await;
            let _ = timeout(LAST_OUTPUT, read_complaint).await;
            ended
        };

        let complaint = String::from_utf8_lossy(&complaint);
        let complaint: String = complaint.split_inclusive('\n').filter(|line| !line.starts_with(PROGRESS)).collect();
        let error = |cause: String| format!("{cause}: {}", complaint.trim()).trim_end_matches(": ").to_owned();
        let status = ended.map_err(|cause| cause.map_or(Failed::Stopped, |cause| Failed::Attempt(error(cause))))?;
        match status.code() {
            _ if result.len() > MAX_PAYLOAD_BYTES => {
                Err(Failed::Permanently("its output is over the limit of 512 KiB".into()))
            }
            Some(0) => Ok(result.into()),
            // Its stdout is the worker's, and no fault of the message.
            _ if !self.terms.takes_stdout() && is_reader_gone() => Err(Failed::Stopped),
            Some(REJECTS) => Err(Failed::Permanently(error(status.to_string()))),
            _ => Err(Failed::Attempt(error(status.to_string()))),
        }
    }

    fn command_for(&self, job: &Job<Raw>) -> Command {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).stdin(Stdio::piped()).stderr(Stdio::piped());
        command.stdout(if self.terms.takes_stdout() { Stdio::piped() } else { Stdio::inherit() });
        let variables = [
            ("COORDQ_ID", job.id().to_string()),
            ("COORDQ_ATTEMPT", job.attempt().to_string()),
            ("COORDQ_TOKEN", job.token().to_string()),
            ("COORDQ_QUEUE", job.queue().to_owned()),
            ("COORDQ_KIND", job.kind().unwrap_or_default().to_owned()),
            ("COORDQ_KEY", job.key().unwrap_or_default().to_owned()),
            ("COORDQ_TITLE", job.title().unwrap_or_default().to_owned()),
            ("COORDQ_HEADERS", serde_json::json!(job.headers()).to_string()),
            ("COORDQ_FIELDS", serde_json::Value::from(job.fields()).to_string()),
        ];
        // The environment cannot hold a NUL, and a name that has one must not stop the worker.
        command.envs(variables.map(|(name, value)| (name, value.replace('\0', "\u{fffd}"))));
        for (header, variable) in crate::trace::TRACE_CONTEXT {
            match job.headers().get(header).filter(|value| !value.contains('\0')) {
                Some(value) => command.env(variable, value),
                None => command.env_remove(variable),
            };
        }
        command
    }
}

/// Runs `chore` for as long as `main` takes.
async fn beside<T>(chore: impl Future<Output = ()>, main: impl Future<Output = T>) -> T {
    let mut main = pin!(main);
    tokio::select! {
        biased;
        () = chore => main.await,
        output = &mut main => output,
    }
}

fn hint(name: &OsStr) -> &'static str {
    if Path::new(name).is_file() {
        " (it must be executable, and a script must begin with a #! line that does not end in CRLF)"
    } else if name.to_string_lossy().contains(' ') {
        " (there is no shell; use sh -c for one)"
    } else {
        ""
    }
}

/// Keeps just enough to tell that a result is too large, and then closes the pipe, which stops one that has no end.
async fn keep_start(pipe: Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>) {
    if let Some(pipe) = pipe {
        let _ = pipe.take(MAX_PAYLOAD_BYTES as u64 + 1).read_to_end(kept).await;
    }
}

/// A slow reader of stderr slows the command, but not the reading of its last words.
async fn pass_on_and_keep_end(
    job: &Job<Raw>,
    pipe: Option<impl AsyncRead + Unpin>,
    kept: &mut Vec<u8>,
    has_ended: &CancellationToken,
) {
    let (Some(mut pipe), mut chunk) = (pipe, Vec::with_capacity(16 * 1024)) else { return };
    while pipe.read_buf(&mut chunk).await.is_ok_and(|read| read > 0) {
        kept.extend_from_slice(&chunk);
        report_progress(job, kept, chunk.len());
        kept.drain(..kept.len().saturating_sub(KEPT_STDERR_BYTES));
        has_ended.run_until_cancelled(log::room()).await;
        log::pass_on(&chunk);
        chunk.clear();
    }
}

/// From the last line of that kind which ends in the `new` bytes of `stderr`.
fn report_progress(job: &Job<Raw>, stderr: &[u8], new: usize) {
    let start = stderr[..stderr.len() - new].iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
    let lines = stderr[start..].split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    if let Some(text) = lines.rev().find_map(|line| line.strip_prefix(PROGRESS.as_bytes())).map(<[u8]>::trim_ascii) {
        let progress =
            serde_json::from_slice(text).unwrap_or_else(|_| serde_json::Value::from(String::from_utf8_lossy(text)));
        if let Err(error) = job.report(&progress) {
            tracing::warn!(id = %job.id(), "{error}");
        }
    }
}
