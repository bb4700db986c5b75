//! `coordq poll`.

use std::ffi::OsString;
use std::time::Duration;

use coordq::{Client, Delivery, Raw};

use crate::child::{Failed, Program};
use crate::exit::{Code, Exit, Result};
use crate::output::Output;
use crate::parse;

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
    /// Kill CMD if it runs for longer, which spends an attempt
    #[arg(long, value_name = "DURATION", requires = "command", value_parser = parse::duration)]
    timeout: Option<Duration>,
    /// Store CMD's stdout as the message's result
    #[arg(long, requires = "command")]
    result: bool,
    /// Run this on the message instead, and exit with 1 if it fails; see `work`. A signal kills it at once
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
            delivery = take => delivery?.ok_or_else(|| Exit::quiet(Code::NothingToDo))?,
        };
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let outcome = tokio::select! {
            biased;
            () = shutdown => Err(Failed::Blameless(interrupted())),
            () = delivery.lost() => Err(Failed::Blameless(Exit::failed("stopped, because the claim is in doubt"))),
            outcome = deal_with(&delivery, self.command, self.result, output) => outcome,
            () = tokio::time::sleep(limit) => Err(Failed::Attempt(format!("timed out after {}", humantime::format_duration(limit)))),
        };
        match outcome {
            Ok(stdout) if self.result => Ok(delivery.ack_with(stdout).await?),
            Ok(_) => Ok(delivery.ack().await?),
            Err(Failed::Blameless(exit)) => {
                // Closing the client waits for it, and says so if it fails.
                drop(delivery.release());
                Err(exit)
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
    delivery: &Delivery<Raw>,
    command: Vec<OsString>,
    has_result: bool,
    output: &mut Output,
) -> Result<Raw, Failed> {
    if command.is_empty() {
        output.delivery(delivery, b"");
        let unwritten = |error| Failed::Blameless(Exit::io("cannot write to stdout, so the message stays", error));
        return output.commit().await.map(|()| Raw::default()).map_err(unwritten);
    }
    Program::new(command, has_result).map_err(Failed::Blameless)?.run(delivery).await
}
