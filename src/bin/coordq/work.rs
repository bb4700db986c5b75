//! `coordq work`.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use coordq::{Client, Job, Raw, shutdown_signal};
use tokio::sync::watch;

use crate::child::{Failed, Program};
use crate::exit::{Exit, Result};

const ABOUT_THE_COMMAND: &str = "\
CMD runs with no shell. The payload is its stdin, and COORDQ_ID, COORDQ_ATTEMPT and COORDQ_TOKEN are set. Exit code 0 \
acks the message; after any other it runs again a second later. CMD is killed if its claim is in doubt or the worker dies.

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
    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Stop when no message is ready or running, here or elsewhere
    #[arg(long)]
    until_empty: bool,
    /// Stop when there is nothing to do right now
    #[arg(long, conflicts_with = "until_empty")]
    until_idle: bool,
    /// How long running commands get to finish after a signal
    #[arg(long, value_name = "DURATION", default_value = "25s", value_parser = humantime::parse_duration)]
    shutdown_timeout: Duration,
    /// The command and its arguments
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub async fn run(self, client: &Client) -> Result {
        let queue = client.raw_queue(&self.queue)?.only_kinds(&self.kind)?;
        let program = Arc::new(Program::new(self.command)?);
        let (fatal, mut fatal_seen) = watch::channel(None);
        let handler = move |job: Job<Raw>| {
            let (program, fatal) = (program.clone(), fatal.clone());
            async move {
                program.run(&job).await.map_err(|failed| match failed {
                    Failed::Message(cause) => cause.into(),
                    Failed::ToStart(exit) => {
                        fatal.send_replace(Some(exit.clone()));
                        exit.message.into()
                    }
                })
            }
        };
        let mut worker = client.worker().handle(&queue, handler);
        worker = worker.concurrency(self.concurrency.into()).shutdown_timeout(self.shutdown_timeout);
        if let Some(count) = self.count {
            worker = worker.limit(count);
        }
        if self.until_empty {
            worker = worker.stop_when_empty();
        } else if self.until_idle {
            worker = worker.stop_when_idle();
        }

        let shutdown = async {
            tokio::select! {
                () = shutdown_signal() => tracing::info!("stopping once the running commands finish; signal again to kill them"),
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
