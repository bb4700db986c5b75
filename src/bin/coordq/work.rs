//! `coordq work`.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use coordq::{Client, Failure, Job, Raw, Worker, shutdown_signal};
use futures::TryFutureExt;
use tokio::sync::watch;

use crate::child::{Failed, Program};
use crate::exit::{Exit, Result};
use crate::output::reader_gone;
use crate::parse;

const ABOUT_THE_COMMAND: &str = "\
CMD runs with no shell. The payload is its stdin, and COORDQ_ID, COORDQ_ATTEMPT and COORDQ_TOKEN are set. Exit code 0 \
completes the message, 65 makes it dead, and any other spends an attempt, with the end of its stderr as the error. CMD \
gets SIGKILL if its time is up, its claim is in doubt or the worker dies.

A first SIGTERM or Ctrl-C lets running commands finish, and a second kills them.";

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
    pub name: Option<String>,
    /// Stop after this many runs, failed ones included
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Stop when no message is ready, running or retrying, here or elsewhere
    #[arg(long)]
    until_empty: bool,
    /// Stop when there is nothing to do right now
    #[arg(long, conflicts_with = "until_empty")]
    until_idle: bool,
    /// Kill a command that runs for longer, which spends an attempt
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Wait this long before each retry, in place of the queue's growing back-off
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    backoff: Option<Duration>,
    /// Rest this long after each command
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    pause: Option<Duration>,
    /// Store the command's stdout, of at most 512 KiB, as the message's result
    #[arg(long)]
    result: bool,
    /// How long running commands get to finish after a signal
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = parse::duration)]
    shutdown_timeout: Duration,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub async fn run(self, client: &Client) -> Result {
        let queue = client.raw_queue(&self.queue)?.only_kinds(&self.kind)?;
        let program = Arc::new(Program::new(self.command, self.result)?);
        let (fatal, mut fatal_seen) = watch::channel(None);
        let run = move |job: Job<Raw>| {
            let (program, fatal) = (program.clone(), fatal.clone());
            async move {
                match program.run(&job).await {
                    Ok(stdout) => Ok(stdout),
                    Err(Failed::Attempt(error)) => Err(error.into()),
                    Err(Failed::Permanently(error)) => Err(Failure::permanent(error)),
                    Err(Failed::Blameless(exit)) => {
                        fatal.send_replace(Some(exit));
                        Err(Failure::release())
                    }
                }
            }
        };
        let mut worker = match self.result {
            true => client.worker().handle(&queue, run),
            false => client.worker().handle(&queue, move |job| run(job).map_ok(drop)),
        };
        worker = worker.concurrency(self.concurrency.into()).shutdown_timeout(self.shutdown_timeout);
        worker = self.count.into_iter().fold(worker, Worker::limit);
        worker = self.timeout.into_iter().fold(worker, Worker::timeout);
        worker = self.backoff.into_iter().fold(worker, Worker::backoff);
        worker = self.pause.into_iter().fold(worker, Worker::pause_between);
        if self.until_empty {
            worker = worker.stop_when_empty();
        } else if self.until_idle {
            worker = worker.stop_when_idle();
        }

        let shutdown = async {
            tokio::select! {
                () = shutdown_signal() => tracing::info!("stopping; running commands may finish, unless you signal again"),
                () = reader_gone(), if !self.result => tracing::info!("stopping, because nothing reads stdout any more"),
                Ok(()) = fatal_seen.changed() => {}
            }
        };
        let second_signal = async {
            shutdown_signal().await;
            shutdown_signal().await;
        };
        let log = tokio::select! {
            log = worker.run_until(shutdown) => log?,
            () = second_signal => return Err(Exit::failed("killed the running commands; their messages will run again")),
        };
        tracing::info!(processed = log.processed, failed = log.failed, cancelled = log.cancelled, "stopped");
        fatal_seen.borrow().clone().map_or(Ok(()), Err)
    }
}
