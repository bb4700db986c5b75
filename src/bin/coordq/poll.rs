//! `coordq poll`.

use std::ffi::OsString;
use std::time::Duration;

use coordq::{Client, Delivery, Raw};

use crate::child::{Failed, Program};
use crate::exit::{Code, Exit, Result};
use crate::output::Output;

/// Take one message, write its exact bytes to stdout, and ack it; exit with 3 if there is none
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// Wait this long for a message, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    wait: Option<Duration>,
    /// Take only this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    /// Run this on the message instead, as `work` does, and exit with 1 if it fails
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        tokio::select! {
            biased;
            () = coordq::shutdown_signal() => Err(Exit::failed("interrupted")),
            delivery = self.take(client, output) => Ok(delivery?.ack().await?),
        }
    }

    /// Gives the delivery once it has been dealt with. On any error it is dropped, and so released.
    async fn take(self, client: &Client, output: &mut Output) -> Result<Delivery<Raw>> {
        let queue = client.raw_queue(&self.queue)?.only_kinds(&self.kind)?;
        let delivery = match self.wait {
            Some(wait) => queue.poll_timeout(wait).await?,
            None => queue.poll().await?,
        };
        let delivery = delivery.ok_or_else(|| Exit::quiet(Code::NothingToDo))?;
        if self.command.is_empty() {
            output.delivery(&delivery, b"");
            output.commit().await.map_err(|error| Exit::io("cannot write to stdout, so the message stays", error))?;
            return Ok(delivery);
        }
        let program = Program::new(self.command)?;
        let outcome = tokio::select! {
            biased;
            () = delivery.lost() => Err(Failed::Message("stopped the command, because its claim is in doubt".into())),
            outcome = program.run(&delivery) => outcome,
        };
        match outcome {
            Ok(()) => Ok(delivery),
            Err(Failed::ToStart(exit)) => Err(exit),
            Err(Failed::Message(cause)) => Err(Exit::failed(cause)),
        }
    }
}
