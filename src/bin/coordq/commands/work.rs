//! `coordq work`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use coordq::{Client, Connect, Failure, Job, Raw, Worker};
use futures::TryFutureExt;
use tokio_util::sync::CancellationToken;

use crate::commands::outcomes::Outcomes;
use crate::exec::{Failed, Program, Terms};
use crate::input::existing;
use crate::input::maybe::Maybe;
use crate::input::parse;
use crate::output::exit::{Exit, Result};
use crate::output::stdout::reader_gone;
use crate::process::shutdown::{Limits, SAME_REQUEST, Shutdown};
use crate::process::telemetry;

const ABOUT_THE_COMMAND: &str = "\
CMD runs with no shell, and gets the payload on stdin. Its environment has COORDQ_URL, COORDQ_ID, COORDQ_ATTEMPT, \
COORDQ_TOKEN, COORDQ_QUEUE, COORDQ_KIND, COORDQ_KEY, COORDQ_TITLE, COORDQ_HEADERS and COORDQ_FIELDS, and also TRACEPARENT \
if the message was published in a trace.

Exit code 0 completes the message, and 65 makes it dead. Any other code is a failed attempt, with the end of CMD's stderr \
as the error. A line of stderr that begins with `coordq-progress:` is shown by `coordq get`.

CMD and every process that it started get SIGTERM and then SIGKILL when CMD exits or times out, when the message is \
cancelled, when the worker may have lost its claim on the message, or when the worker dies.

The worker logs a line for each message to stderr, as JSON with --json. On SIGTERM, SIGHUP or Ctrl-C, it lets running \
commands finish, and releases the messages of any that fail. A second SIGTERM or Ctrl-C ends the commands at once.";

/// Run a command for each message
#[derive(clap::Args)]
#[command(after_help = ABOUT_THE_COMMAND)]
pub struct Args {
    /// The queue, which is created if needed
    queue: String,
    /// How many commands to run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: u16,
    /// Take only messages of this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    /// A name for this worker, which `ls` shows beside its messages
    #[arg(long)]
    name: Option<String>,
    /// Serve Prometheus metrics at /metrics and a health check at /health, on this address or loopback port
    #[arg(long, visible_alias = "metrics", value_name = "ADDR", value_parser = parse::address)]
    listen: Option<SocketAddr>,
    /// Stop after this many runs, including failed runs
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Stop when no message is ready, running (in any worker) or retrying, or waiting for such a message
    #[arg(long)]
    until_empty: bool,
    /// Stop when this worker has nothing to do right now, even if other workers are busy
    #[arg(long, conflicts_with = "until_empty")]
    until_idle: bool,
    #[command(flatten)]
    terms: Terms,
    /// Wait this long before each retry, instead of the queue's exponential back-off
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    backoff: Option<Duration>,
    /// Pause this long after each command
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    pause: Option<Duration>,
    /// How long running commands get to finish after a shutdown signal; the worker exits at most 2s later
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, default_value = "25s", value_parser = parse::duration)]
    shutdown_timeout: Duration,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub fn prepare(&self, connect: Connect) -> Result<Connect> {
        if self.listen.is_some() {
            telemetry::record()?;
        }
        Ok(connect.maybe(self.name.as_deref(), Connect::name))
    }

    pub fn shutdown_limits(&self) -> Limits {
        self.terms.shutdown_limits(self.shutdown_timeout)
    }

    pub async fn run(self, client: &Client, url: &str, shutdown: &Shutdown) -> Result {
        if let Some(address) = self.listen {
            telemetry::serve(address, client.clone()).await?;
        }
        let Some(queue) = shutdown.begun.run_until_cancelled(existing::or_new(client, &self.queue)).await else {
            return Ok(());
        };
        let queue = queue?.only_kinds(&self.kind)?;
        let (takes_stdout, has_result) = (self.terms.takes_stdout(), self.terms.result);
        let longest_shutdown = self.shutdown_limits().longest_shutdown();
        let state = Arc::new(WorkerState {
            program: Program::new(self.command, self.terms, client, url, shutdown)?,
            outcomes: Outcomes::default(),
            shutdown: shutdown.clone(),
            fatal: OnceLock::new(),
        });
        let run = {
            let state = state.clone();
            move |job| state.clone().run(job)
        };
        let mut worker = match has_result {
            true => client.worker().handle(&queue, run),
            false => client.worker().handle(&queue, move |job| run(job).map_ok(drop)),
        };
        // The library drops a handler at its time limit, which would leave a command no time after SIGTERM. So
        // `Program` enforces the limits, and the library gets only the outermost one.
        worker = worker.concurrency(self.concurrency.into()).shutdown_timeout(longest_shutdown);
        worker = worker
            .maybe(self.count, Worker::limit)
            .maybe(self.backoff, Worker::backoff)
            .maybe(self.pause, Worker::pause_between);
        if self.until_empty {
            worker = worker.stop_when_empty();
        } else if self.until_idle {
            worker = worker.stop_when_idle();
        }
        state.work(worker, takes_stdout).await
    }
}

/// The state that all runs of one worker share.
struct WorkerState {
    program: Program,
    outcomes: Outcomes,
    shutdown: Shutdown,
    /// The error that makes the worker stop, such as a command that cannot start.
    fatal: OnceLock<Exit>,
}

impl WorkerState {
    async fn work(&self, worker: Worker, takes_stdout: bool) -> Result {
        let (shutdown, worker) = (&self.shutdown, worker.run_until(self.shutdown.begun.cancelled()));
        let has_stopped = CancellationToken::new();
        let work = async {
            let _stopped_on_return = has_stopped.drop_guard_ref();
            tokio::select! {
                biased;
                outcome = shutdown.bound(worker.map_err(Exit::from)) => outcome.map(drop),
                () = shutdown.forced.cancelled() => Err(Exit::failed("stopped at once, because a second signal came")),
            }
        };
        let announce_stop = async {
            let why = tokio::select! {
                biased;
                () = shutdown.begun.cancelled() => match self.fatal.get() {
                    Some(_) => "stopping, because the command cannot start",
                    None => "stopping; running commands may finish, unless you signal again",
                },
                () = reader_gone(), if !takes_stdout => "stopping, because nothing reads stdout any more",
                () = has_stopped.cancelled() => return,
            };
            let running = self.program.running();
            shutdown.begun.cancel();
            // Delay the log line, so that a signal sent in answer to it is not mistaken for a duplicate of the first
            // signal.
            tokio::time::sleep(SAME_REQUEST).await;
            tracing::info!(running, "{why}");
        };
        let (outcome, ()) = tokio::join!(work, announce_stop);
        self.outcomes.finish(shutdown).await;
        outcome.and(self.fatal.get().cloned().map_or(Ok(()), Err))
    }

    async fn run(self: Arc<Self>, job: Job<Raw>) -> Result<Raw, Failure> {
        let run_end = self.outcomes.follow(&job, &self.shutdown);
        let (error, returned) = match self.program.run(&job).await {
            Ok(stdout) => (None, Ok(stdout)),
            Err(Failed::Attempt(error)) => (Some(error.clone()), Err(error.into())),
            Err(Failed::Permanently(error)) => (Some(error.clone()), Err(Failure::permanent(error))),
            Err(Failed::Stopped) => (Some("the worker is stopping".into()), Err(Failure::release())),
            Err(Failed::Blameless(exit)) => {
                self.fatal.get_or_init(|| exit.clone());
                self.shutdown.begun.cancel();
                (Some(exit.message), Err(Failure::release()))
            }
        };
        let _ = run_end.send(error);
        returned
    }
}
