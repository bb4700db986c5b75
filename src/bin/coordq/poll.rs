//! `coordq poll`.

use std::ffi::OsString;
use std::time::Duration;

use coordq::{Client, Delivery, Raw};

use crate::child::{Failed, Program, Terms};
use crate::exit::{Code, Exit, Result};
use crate::output::Output;
use crate::{existing, parse};

/// Take one message, write its exact bytes to stdout, and ack it; exit with 3 if there is none
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// Wait this long for a message, such as 30s, making the queue if need be
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    wait: Option<Duration>,
    /// Take only this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    #[command(flatten)]
    terms: Terms,
    /// Run this on the message instead, and exit with 1 if it fails; see `work`. A signal ends it
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?.only_kinds(&self.kind)?;
        let mut shutdown = std::pin::pin!(coordq::shutdown_signal());
        let interrupted = || Exit::failed("interrupted");
        let take =
            async { if let Some(wait) = self.wait { queue.poll_timeout(wait).await } else { queue.poll().await } };
        let delivery = tokio::select! {
            biased;
            () = &mut shutdown => return Err(interrupted()),
            delivery = take => delivery?,
        };
        let Some(delivery) = delivery else {
            let is_paused = existing::queue(client, &self.queue, Code::NothingToDo).await?.settings().await?.paused;
            return Err(Exit::new(Code::NothingToDo, if is_paused { "the queue is paused" } else { "" }));
        };
        let has_result = self.terms.result;
        let outcome = tokio::select! {
            biased;
            () = delivery.lost() => Err(Failed::Blameless(Exit::failed(match delivery.is_cancelled() {
                true => "stopped, because the message was cancelled",
                false => "stopped, because the claim is in doubt",
            }))),
            outcome = deal_with(client, &delivery, self.command, self.terms, shutdown, output) => outcome,
        };
        match outcome {
            Ok(stdout) if has_result => Ok(delivery.ack_with(stdout).await?),
            Ok(_) => Ok(delivery.ack().await?),
            Err(failed @ (Failed::Blameless(_) | Failed::Stopped)) => {
                // Closing the client waits for it, and says so if it fails.
                drop(delivery.release());
                Err(if let Failed::Blameless(exit) = failed { exit } else { interrupted() })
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

async fn deal_with(
    client: &Client,
    delivery: &Delivery<Raw>,
    command: Vec<OsString>,
    terms: Terms,
    stop: impl Future<Output = ()>,
    output: &mut Output,
) -> Result<Raw, Failed> {
    if command.is_empty() {
        output.delivery(delivery, b"");
        let unwritten = |error| Failed::Blameless(Exit::io("cannot write to stdout, so the message stays", error));
        return tokio::select! {
            biased;
            () = stop => Err(Failed::Stopped),
            written = output.commit() => written.map(|()| Raw::default()).map_err(unwritten),
        };
    }
    Program::new(client, command, terms).map_err(Failed::Blameless)?.run(delivery, stop).await
}
