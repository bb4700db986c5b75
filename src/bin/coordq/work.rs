//! `coordq work`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coordq::{Client, Connect, Failure, Job, Raw, Worker, shutdown_signal};
use futures::TryFutureExt;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::child::{Failed, Program, Terms};
use crate::exit::{Exit, Result};
use crate::maybe::Maybe;
use crate::output::reader_gone;
use crate::{existing, parse, telemetry};

/// For a command to be seen to have died of SIGKILL.
const LAST_GASP: Duration = Duration::from_millis(400);

const ABOUT_THE_COMMAND: &str = "\
CMD runs with no shell. The payload is its stdin, and COORDQ_ID, COORDQ_ATTEMPT, COORDQ_TOKEN, COORDQ_QUEUE, COORDQ_KIND, \
COORDQ_KEY, COORDQ_TITLE, COORDQ_HEADERS and COORDQ_FIELDS are set, and TRACEPARENT if it was published in a trace. Exit code 0 completes the message, 65 makes it dead, and any other \
spends an attempt, with the end of its stderr as the error. Its process group gets SIGTERM and then SIGKILL if its time is \
up, its message is cancelled, its claim is in doubt or the worker dies. A line of stderr that begins with `coordq-progress:` \
is shown by `coordq get`.

A line for each message goes to stderr, as JSON with --json. A first SIGTERM or Ctrl-C lets running commands finish, and a \
second ends them at once.";

/// Run a command for each message
#[derive(clap::Args)]
#[command(after_help = ABOUT_THE_COMMAND)]
pub struct Args {
    /// The queue, which is made if need be
    queue: String,
    /// How many commands to run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    concurrency: u16,
    /// Take only this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    /// A name for this worker, which `ls` shows beside its messages
    #[arg(long)]
    name: Option<String>,
    /// Serve Prometheus metrics at /metrics and a check at /health, on this address or loopback port
    #[arg(long, visible_alias = "metrics", value_name = "ADDR", value_parser = parse::address)]
    listen: Option<SocketAddr>,
    /// Stop after this many runs, failed ones included
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Stop when no message is ready, running, retrying or waiting behind one of those, here or elsewhere
    #[arg(long)]
    until_empty: bool,
    /// Stop when there is nothing to do right now
    #[arg(long, conflicts_with = "until_empty")]
    until_idle: bool,
    #[command(flatten)]
    terms: Terms,
    /// Wait this long before each retry, in place of the queue's growing back-off
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    backoff: Option<Duration>,
    /// Rest this long after each command
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pause: Option<Duration>,
    /// How long running commands get to finish after a signal
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = parse::duration)]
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

    pub async fn run(self, client: &Client) -> Result {
        if let Some(address) = self.listen {
            telemetry::serve(address, client.clone()).await?;
        }
        let queue = existing::or_new(client, &self.queue).await?.only_kinds(&self.kind)?;
        let takes_stdout = self.terms.takes_stdout();
        let (has_result, ending) = (self.terms.result, self.terms.kill_after.saturating_add(LAST_GASP));
        let (fatal, mut fatal_seen) = watch::channel(None);
        let shift = Arc::new(Shift {
            program: Program::new(client, self.command, self.terms)?,
            fatal,
            time_is_up: CancellationToken::new(),
        });
        let run = {
            let shift = shift.clone();
            move |job| shift.clone().run(job)
        };
        let mut worker = match has_result {
            true => client.worker().handle(&queue, run),
            false => client.worker().handle(&queue, move |job| run(job).map_ok(drop)),
        };
        // The library would drop a handler at its time limits, which leaves a command no time after SIGTERM.
        worker =
            worker.concurrency(self.concurrency.into()).shutdown_timeout(self.shutdown_timeout.saturating_add(ending));
        worker = worker
            .maybe(self.count, Worker::limit)
            .maybe(self.backoff, Worker::backoff)
            .maybe(self.pause, Worker::pause_between);
        if self.until_empty {
            worker = worker.stop_when_empty();
        } else if self.until_idle {
            worker = worker.stop_when_idle();
        }

        let stopping = CancellationToken::new();
        let wind_down = async {
            let why = tokio::select! {
                () = shutdown_signal() => "stopping; running commands may finish, unless you signal again",
                () = reader_gone(), if !takes_stdout => "stopping, because nothing reads stdout any more",
                Ok(()) = fatal_seen.changed() => "stopping, because the command cannot start",
            };
            tracing::info!(running = shift.program.groups.count(), "{why}");
            stopping.cancel();
            tokio::time::sleep(self.shutdown_timeout).await;
            shift.time_is_up.cancel();
            std::future::pending().await
        };
        let second_signal = async {
            shutdown_signal().await;
            shutdown_signal().await;
            shift.program.groups.count()
        };
        let log = tokio::select! {
            log = worker.run_until(stopping.cancelled()) => log?,
            never = wind_down => never,
            running = second_signal => return Err(Exit::failed(format_args!("stopped at once, and released the messages that were running ({running})"))),
        };
        tracing::info!(
            completed = log.processed - log.failed,
            failed = log.failed,
            released = log.cancelled,
            "stopped"
        );
        shift.fatal.borrow().clone().map_or(Ok(()), Err)
    }
}

/// What the runs of one worker share.
struct Shift {
    program: Program,
    /// Why the worker must stop.
    fatal: watch::Sender<Option<Exit>>,
    time_is_up: CancellationToken,
}

impl Shift {
    async fn run(self: Arc<Self>, job: Job<Raw>) -> Result<Raw, Failure> {
        let mut line = LogLine {
            job: &job,
            since: Instant::now(),
            outcome: "released",
            error: Some("its claim is in doubt, or a second signal came".into()),
        };
        let returned;
        (line.outcome, line.error, returned) = match self.program.run(&job, self.time_is_up.cancelled()).await {
            Ok(stdout) => ("completed", None, Ok(stdout)),
            Err(Failed::Attempt(error)) => (
                if job.attempt() < job.max_attempts() { "retrying" } else { "dead" },
                Some(error.clone()),
                Err(error.into()),
            ),
            Err(Failed::Permanently(error)) => ("dead", Some(error.clone()), Err(Failure::permanent(error))),
            Err(Failed::Stopped) => ("released", Some("the worker is stopping".into()), Err(Failure::release())),
            Err(Failed::Blameless(exit)) => {
                self.fatal.send_replace(Some(exit.clone()));
                ("released", Some(exit.message), Err(Failure::release()))
            }
        };
        returned
    }
}

/// Is written when it is dropped, so a run that is cancelled has one too.
struct LogLine<'a> {
    job: &'a Job<Raw>,
    since: Instant,
    outcome: &'static str,
    error: Option<String>,
}

impl Drop for LogLine<'_> {
    fn drop(&mut self) {
        if self.job.is_cancelled() {
            (self.outcome, self.error) = ("dead", Some("it was cancelled".into()));
        }
        let (job, outcome, took_ms) = (self.job, self.outcome, self.since.elapsed().as_millis() as u64);
        let (queue, id, kind, title, attempt) = (job.queue(), job.id(), job.kind(), job.title(), job.attempt());
        match self.error.as_deref() {
            None => tracing::info!(queue, %id, kind, title, attempt, took_ms, "{outcome}"),
            Some(error) => {
                tracing::warn!(queue, %id, kind, title, attempt, max_attempts = job.max_attempts(), took_ms, error, "{outcome}")
            }
        }
    }
}
