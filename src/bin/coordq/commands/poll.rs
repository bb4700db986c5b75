//! `coordq poll`.

use std::ffi::OsString;
use std::time::Duration;

use coordq::{Client, Delivery, Raw};

use crate::exec::{Failed, Program, Terms};
use crate::input::existing;
use crate::input::parse;
use crate::output::exit::{Code, Exit, Result};
use crate::output::stdout::Output;
use crate::process::shutdown::{Limits, Shutdown};

/// Take one message, write its exact bytes to stdout, and ack it; exit with 3 if there is none
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// Wait up to this long for a message, such as 30s; this creates the queue if needed
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    wait: Option<Duration>,
    /// Take only messages of this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    #[command(flatten)]
    terms: Terms,
    /// Run this command on the message instead, and exit with 1 if it fails; see `work`. A shutdown signal ends the
    /// command
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub fn shutdown_limits(&self) -> Limits {
        self.terms.shutdown_limits(Duration::ZERO)
    }

    pub async fn run(self, client: &Client, url: &str, shutdown: &Shutdown, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?.only_kinds(&self.kind)?;
        let take =
            async { if let Some(wait) = self.wait { queue.poll_timeout(wait).await } else { queue.poll().await } };
        let delivery = tokio::select! {
            biased;
            () = shutdown.begun.cancelled() => return Err(Exit::interrupted()),
            delivery = take => delivery?,
        };
        let Some(delivery) = delivery else {
            let is_paused = existing::queue(client, &self.queue, Code::NothingToDo).await?.settings().await?.paused;
            return Err(Exit::new(Code::NothingToDo, if is_paused { "the queue is paused" } else { "" }));
        };
        let has_result = self.terms.result;
        let process = async {
            if self.command.is_empty() {
                return write_out(&delivery, shutdown, output).await;
            }
            let program = Program::new(self.command, self.terms, client, url, shutdown).map_err(Failed::Blameless)?;
            program.run(&delivery).await
        };
        let outcome = tokio::select! {
            biased;
            () = delivery.lost() => Err(Failed::Blameless(Exit::failed(match delivery.is_cancelled() {
                true => "stopped, because the message was cancelled",
                false => "stopped, because the claim is in doubt",
            }))),
            outcome = process => outcome,
            () = shutdown.forced.cancelled() => Err(Failed::Stopped),
        };
        match outcome {
            Ok(stdout) if has_result => Ok(delivery.ack_with(stdout).await?),
            Ok(_) => Ok(delivery.ack().await?),
            Err(failed @ (Failed::Blameless(_) | Failed::Stopped)) => {
                // Closing the client waits for the release, and warns if the release fails.
                drop(delivery.release());
                Err(if let Failed::Blameless(exit) = failed { exit } else { Exit::interrupted() })
            }
            Err(Failed::Attempt(error)) => {
                Err(delivery.fail(&error).await.map_or_else(Exit::from, |()| Exit::failed(error)))
            }
            Err(Failed::Permanently(error)) => {
                Err(delivery.reject(&error).await.map_or_else(Exit::from, |()| Exit::failed(error)))
            }
        }
    }
}

async fn write_out(delivery: &Delivery<Raw>, shutdown: &Shutdown, output: &mut Output) -> Result<Raw, Failed> {
    output.delivery(delivery, b"");
    let unwritten = |error| Failed::Blameless(Exit::io("cannot write to stdout, so the message stays", error));
    tokio::select! {
        biased;
        () = shutdown.begun.cancelled() => Err(Failed::Stopped),
        written = output.commit() => written.map(|()| Raw::default()).map_err(unwritten),
    }
}
