//! One attempt of a user's command at a message: its environment, its time limit, and what its exit means.

use super::blame::Blame;
use super::launch::{Event, Exited, Launch};
use super::pool::Pool;
use super::stderr::Stderr;
use super::trace::TRACE_CONTEXT;
use crate::input::parse;
use crate::input::transaction;
use crate::output::exit::{Code, Exit, Result};
use crate::output::log;
use crate::output::stdout::is_reader_gone;
use crate::process::shutdown::{self, Limits, Shutdown};
use coordq::{Client, Job, MAX_PAYLOAD_BYTES, Raw};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::path::Path;
use std::pin::pin;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use tokio::time::sleep;

/// The exit code `EX_DATAERR`: the input is wrong, so running the command again would not help.
const REJECT_EXIT_CODE: i32 = 65;
/// How many times CMD runs in one attempt while its transaction's check fails. So many failures in a row are not just
/// lost races.
const MAX_TRANSACTION_TRIES: u64 = 10;
const DEFAULT_KILL_AFTER: Duration = Duration::from_secs(2);
/// The flags of a command that is run on messages.
#[derive(clap::Args)]
pub struct Terms {
    /// End CMD if it runs for longer than this, which counts as a failed attempt
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, requires = "command", value_parser = parse::positive_duration)]
    timeout: Option<Duration>,
    /// How long CMD has between SIGTERM and SIGKILL; a shutdown may take this much longer. After a cancel or a lost
    /// claim, CMD always has 0.1s [default: 2s, or 1s in a shutdown]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, requires = "command", value_parser = parse::duration)]
    kill_after: Option<Duration>,
    /// Store CMD's stdout as the message's result; output of over 512 KiB makes the message dead
    #[arg(long, requires = "command")]
    pub result: bool,
    /// Ack the message in the transaction that CMD prints (see `coordq transact`); if a check fails, CMD runs again, up
    /// to 10 times per attempt
    #[arg(long, requires = "command", conflicts_with = "result")]
    transact: bool,
}

impl Terms {
    pub fn takes_stdout(&self) -> bool {
        self.result || self.transact
    }

    /// The limits of a shutdown that gives running commands `timeout` to finish.
    pub fn shutdown_limits(&self, timeout: Duration) -> Limits {
        Limits { timeout, kill_after: self.kill_after }
    }
}

/// The user's command, ready to be run on any number of messages at once.
pub struct Program {
    /// Never empty.
    command: Vec<OsString>,
    terms: Terms,
    client: Client,
    url: String,
    shutdown: Shutdown,
    pool: Pool,
    blame: Blame,
}

/// The reason that a run did not complete its message.
pub enum Failed {
    /// The message is not at fault, and any other message would fail too, as when the command cannot start.
    Blameless(Exit),
    /// A shutdown ended the command, or nothing reads its stdout any more.
    Stopped,
    /// The attempt failed with this error, and the message may be retried.
    Attempt(String),
    /// The attempt failed with this error, and the message becomes dead.
    Permanently(String),
}

impl Program {
    pub fn new(command: Vec<OsString>, terms: Terms, client: &Client, url: &str, shutdown: &Shutdown) -> Result<Self> {
        let pool = Pool::new(shutdown).map_err(|error| Exit::io("cannot watch child processes", error))?;
        let (client, url, shutdown) = (client.clone(), url.to_owned(), shutdown.clone());
        Ok(Self { command, terms, client, url, shutdown, pool, blame: Blame::default() })
    }

    /// How many commands are running.
    pub fn running(&self) -> usize {
        self.pool.running()
    }

    /// Makes one attempt, and returns the command's stdout if that is to be the message's result. When the future
    /// completes or is dropped, the command and its descendants are gone.
    pub async fn run(&self, job: &Job<Raw>) -> Result<Raw, Failed> {
        let mut tries = 0;
        loop {
            let stdout = self.run_once(job).await?;
            if !self.terms.transact {
                return Ok(stdout);
            }
            tries += 1;
            match transaction::ack_in(&self.client, job, &stdout).await {
                Ok(()) => return Ok(Raw::default()),
                Err(Exit { code: Code::NothingToDo, .. }) if tries < MAX_TRANSACTION_TRIES => {}
                // A command that traps the signal may exit with 0 before it has printed all of its transaction.
                Err(_) if self.shutdown.begun.is_cancelled() => return Err(Failed::Stopped),
                Err(Exit { code: Code::Usage, message }) => return Err(Failed::Permanently(message)),
                Err(Exit { message, .. }) => return Err(Failed::Attempt(message)),
            }
            // The delay is random, so that competing workers stop colliding.
            sleep(Duration::from_millis(getrandom::u64().unwrap_or(0) % (4 * tries * tries))).await;
        }
    }

    async fn run_once(&self, job: &Job<Raw>) -> Result<Raw, Failed> {
        if self.shutdown.timed_out.is_cancelled() {
            return Err(Failed::Stopped);
        }
        let (since, mut stderr) = (Instant::now(), Stderr::default());
        let (status, stdout) = self.run_to_exit(job, &mut stderr).await?;
        match status.code() {
            _ if stdout.len() > MAX_PAYLOAD_BYTES => {
                Err(Failed::Permanently("its output is over the limit of 512 KiB".into()))
            }
            Some(0) => Ok(stdout.into()),
            // The command shares the worker's stdout, whose reader has gone. The message is not at fault.
            _ if !self.terms.takes_stdout() && is_reader_gone() => Err(Failed::Stopped),
            _ if self.blame.is_on_shutdown(&self.shutdown, Some(status), since.elapsed()).await => Err(Failed::Stopped),
            Some(REJECT_EXIT_CODE) => Err(Failed::Permanently(stderr.explain(status))),
            _ => Err(Failed::Attempt(stderr.explain(status))),
        }
    }

    /// Returns the status and stdout of a command that exits by itself, before its own timeout or the shutdown timeout.
    async fn run_to_exit(&self, job: &Job<Raw>, stderr: &mut Stderr) -> Result<(ExitStatus, Vec<u8>), Failed> {
        let launch = self.launch(job);
        let mut run = match self.pool.start(&launch).await {
            Ok(run) => run,
            Err(_) if self.blame.is_on_shutdown(&self.shutdown, None, Duration::MAX).await => {
                return Err(Failed::Stopped);
            }
            Err(error) => return Err(self.unstartable(error, "")),
        };
        let limit = self.terms.timeout.unwrap_or(Duration::MAX);
        let (mut time_limit, mut has_timed_out, mut is_stopping) = (pin!(sleep(limit)), false, false);
        loop {
            let is_ending = has_timed_out || is_stopping;
            let next_event = async {
                // A slow reader of stderr slows the command down, but must not delay ending it.
                if !is_ending {
                    log::room().await;
                }
                run.next().await
            };
            tokio::select! {
                biased;
                () = self.shutdown.timed_out.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    run.end(self.terms.kill_after.unwrap_or(shutdown::DEFAULT_KILL_AFTER));
                }
                () = &mut time_limit, if self.terms.timeout.is_some() && !is_ending => {
                    has_timed_out = true;
                    run.end(launch.kill_after);
                }
                event = next_event => match event {
                    Event::Stderr(chunk) => stderr.take_in(job, &chunk),
                    Event::Unstartable(cause) => return Err(self.unstartable(cause, hint(&self.command[0]))),
                    Event::Exited(Exited { status: Some(status), stdout }) => return Ok((status, stdout)),
                    Event::Exited(_) if has_timed_out => {
                        let cause = format!("timed out after {}", humantime::format_duration(limit));
                        return Err(Failed::Attempt(stderr.explain(cause)));
                    }
                    Event::Exited(_) => return Err(Failed::Stopped),
                },
            }
        }
    }

    fn unstartable(&self, cause: impl Display, hint: &str) -> Failed {
        Failed::Blameless(Exit::failed(format_args!("cannot run {:?}{hint}: {cause}", self.command[0])))
    }

    fn launch<'a>(&'a self, job: &'a Job<Raw>) -> Launch<'a> {
        let variables = [
            ("COORDQ_URL", self.url.clone()),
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
        // An environment variable cannot hold a NUL, and a title or other value that has one must not stop the worker.
        let variables = variables.map(|(name, value)| (name, Some(value.replace('\0', "\u{fffd}"))));
        let trace_context = TRACE_CONTEXT
            .map(|(header, name)| (name, job.headers().get(header).filter(|value| !value.contains('\0')).cloned()));
        Launch {
            job,
            command: &self.command,
            variables: variables.into_iter().chain(trace_context).collect(),
            takes_stdout: self.terms.takes_stdout(),
            kill_after: self.terms.kill_after.unwrap_or(DEFAULT_KILL_AFTER),
        }
    }
}

fn hint(name: &OsStr) -> &'static str {
    let path = Path::new(name);
    if path.is_file() && path.file_name() == Some(name) {
        " (a bare name is looked for in PATH; for the file in this directory, put ./ before its name)"
    } else if path.is_file() {
        " (it must be executable, and a script must begin with a #! line that does not end in CRLF)"
    } else if name.to_string_lossy().contains(' ') {
        " (there is no shell; use sh -c for one)"
    } else {
        ""
    }
}
