//! `coordq publish`.

use std::future::IntoFuture;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coordq::{Client, MessageId, Receipt};
use serde_json::json;

use crate::exit::{Code, Exit, Result};
use crate::get::print_outcome;
use crate::lines::Lines;
use crate::log::say;
use crate::options::{Options, with_options};
use crate::output::Output;
use crate::publishing::{Input, flush_ids, publish_lines};
use crate::{existing, parse};

/// Publish a message, or one for each line of stdin, and print its id once it is stored
#[derive(clap::Args)]
pub struct Args {
    /// The queue, which is made if need be
    queue: String,
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    options: Options,
    /// Make it wait until this message of the same queue has completed; can be given more than once
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<MessageId>,
    /// The same for each id in this file, one a line
    #[arg(long, value_name = "FILE")]
    after_file: Option<PathBuf>,
    /// Wait until it ends and print its result instead of its id, as `coordq await` does
    #[arg(long, conflicts_with = "lines")]
    wait: bool,
    /// Give up waiting after this long, and exit with 4; the message stays
    #[arg(long, value_name = "DURATION", requires = "wait", value_parser = parse::duration)]
    timeout: Option<Duration>,
}

impl Args {
    pub async fn run(mut self, client: &Client, output: &mut Output) -> Result {
        if let Some(path) = &self.after_file {
            self.after.extend(read_ids(path).await?);
        }
        let (queue, parents) = (existing::or_new(client, &self.queue).await?, self.after.iter().copied());
        self.options.traits.keep |= self.wait;
        let Some(payload) = self.input.payload().await? else {
            let publish = |lines: Vec<&[u8]>| {
                with_options!(self.options, queue.publish_all(lines)).after(parents.clone()).into_future()
            };
            return publish_lines(publish, print, &self.options, output).await;
        };
        let publish = with_options!(self.options, queue.publish(payload)).after(parents);
        let receipt = self.input.title.iter().fold(publish, |publish, title| publish.title(title)).await?;
        if self.wait {
            if receipt.is_duplicate() {
                say(format_args!("an equal message was published first; waiting for that one, {}", receipt.id()));
            }
            return print_outcome(&queue, receipt.id(), self.timeout, output).await;
        }
        print(output, &receipt);
        flush_ids(output).await;
        if receipt.is_duplicate() {
            return Err(Exit::new(Code::NothingToDo, "an equal message was published first"));
        }
        Ok(())
    }
}

async fn read_ids(path: &Path) -> Result<Vec<MessageId>> {
    let file = tokio::fs::File::open(path).await.map_err(|error| Exit::io(&format!("cannot read {path:?}"), error))?;
    let (mut lines, mut ids) = (Lines::new(file, 200, "the length of an id"), Vec::new());
    // The library refuses far fewer.
    while ids.len() < 100_000 {
        let batch = lines.next_batch().await?;
        if batch.is_empty() {
            break;
        }
        for line in batch.iter().filter(|line| !line.payload.trim_ascii().is_empty()) {
            let wrong = |error| Exit::usage(format_args!("line {} of {path:?}: {error}", line.number));
            ids.push(String::from_utf8_lossy(&line.payload).parse().map_err(wrong)?);
        }
    }
    if ids.is_empty() {
        say(format_args!("{path:?} has no ids, so there is nothing in it to wait for"));
    }
    Ok(ids)
}

fn print(output: &mut Output, receipt: &Receipt) {
    output.result(receipt.id(), || json!({ "id": receipt.id(), "duplicate": receipt.is_duplicate() }));
}
