//! `coordq publish`.

use std::ffi::{OsStr, OsString};
use std::future::IntoFuture;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coordq::{Client, MAX_PARENTS, MessageId, Publish, Queue, Raw, Receipt};
use serde_json::json;

use crate::commands::get::print_outcome;
use crate::commands::publishing::{Input, flush_ids, publish_lines, stdin_lines};
use crate::input::existing;
use crate::input::lines::Lines;
use crate::input::maybe::Maybe;
use crate::input::options::{Options, with_options};
use crate::input::parse;
use crate::output::exit::{Code, Exit, Result};
use crate::output::log::say;
use crate::output::stdout::Output;
use crate::process::signal::shutdown_signal;

/// Publish a message, or one for each line of stdin, and print its id once it is stored
#[derive(clap::Args)]
pub struct Args {
    /// The queue, which is created if needed
    queue: String,
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    options: Options,
    /// Run the new message only after this message of the same queue has completed; can be given more than once
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<MessageId>,
    /// Like --after, for each id in this file, one per line
    #[arg(long, value_name = "FILE")]
    after_file: Option<PathBuf>,
    /// Also publish this payload as a child message, which runs after the message (or all the lines) and can read their
    /// results; the child's id is printed last
    #[arg(long, value_name = "PAYLOAD", conflicts_with = "title")]
    then: Option<OsString>,
    /// The kind of the child that --then publishes
    #[arg(long, value_name = "KIND", requires = "then")]
    then_kind: Option<String>,
    /// Wait until the message ends (with --then, the child), and print its result instead of any id
    #[arg(long)]
    wait: bool,
    /// Give up waiting after this long, and exit with 4; the message stays in the queue
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, requires = "wait", value_parser = parse::duration)]
    timeout: Option<Duration>,
}

impl Args {
    pub async fn run(mut self, client: &Client, output: &mut Output) -> Result {
        if self.wait && self.input.lines && self.then.is_none() {
            return Err(Exit::usage("--wait waits for one message, so with --lines it needs --then"));
        }
        if let Some(path) = &self.after_file {
            self.after.extend(read_ids(path).await?);
        }
        let (queue, parents) = (existing::or_new(client, &self.queue).await?, self.after.iter().copied());
        if let Some(child) = &self.then {
            return self.publish_family(&queue, child, output).await;
        }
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

    async fn publish_family(&self, queue: &Queue<Raw>, child: &OsStr, output: &mut Output) -> Result {
        let parts = match self.input.payload().await? {
            Some(payload) => vec![payload],
            None => read_parts(queue.settings().await?.max_bytes).await?,
        };
        let mut child = queue.publish(child.as_encoded_bytes()).maybe(self.then_kind.as_deref(), Publish::kind);
        if self.wait {
            child = child.keep();
        }
        let publish =
            with_options!(self.options, queue.publish_all(parts)).after(self.after.iter().copied()).then(child);
        let two_signals = async {
            shutdown_signal().await;
            say("finishing, so that no part is left without its child, unless you signal again");
            shutdown_signal().await;
        };
        let family = tokio::select! {
        biased;
        () = two_signals => return Err(Exit::new(Code::OutcomeUnknown, "interrupted; some parts may be stored with no child")),
        family = publish => family?,
        };
        if self.wait {
            return print_outcome(queue, family.child.id(), self.timeout, output).await;
        }
        family.parts.iter().chain([&family.child]).for_each(|receipt| print(output, receipt));
        flush_ids(output).await;
        Ok(())
    }
}

/// All of stdin is read first, so that a bad line leaves nothing stored.
async fn read_parts(max_bytes: u64) -> Result<Vec<Vec<u8>>> {
    let (mut lines, mut parts, mut bytes) = (stdin_lines(), Vec::new(), 0);
    loop {
        let batch = lines.next_batch().await.map_err(|error| error.and("nothing is stored"))?;
        if batch.is_empty() && parts.is_empty() {
            // Empty input most likely means that the command which should have written the lines has failed.
            return Err(Exit::failed("there are no lines for the child to wait for; nothing is stored"));
        } else if batch.is_empty() {
            return Ok(parts);
        }
        bytes += batch.iter().map(|line| line.payload.len() as u64).sum::<u64>();
        parts.extend(batch.into_iter().map(|line| line.payload));
        if parts.len() > MAX_PARENTS {
            return Err(Exit::failed(format_args!(
                "a child can wait for {MAX_PARENTS} lines, and there are more; nothing is stored"
            )));
        } else if bytes > max_bytes {
            return Err(Exit::failed(format_args!(
                "the lines are over the queue's max_bytes, {max_bytes}; nothing is stored"
            )));
        }
    }
}

async fn read_ids(path: &Path) -> Result<Vec<MessageId>> {
    let file = tokio::fs::File::open(path).await.map_err(|error| Exit::io(&format!("cannot read {path:?}"), error))?;
    let (mut lines, mut ids) = (Lines::new(file, 200, "the length of an id"), Vec::new());
    // This bound only limits memory. The library's limit on parents is far lower.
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
    // An empty file most likely means that the command which should have published the parents has failed.
    if ids.is_empty() {
        return Err(Exit::usage(format_args!("{path:?} has no ids; to wait for nothing, leave out --after-file")));
    }
    Ok(ids)
}

fn print(output: &mut Output, receipt: &Receipt) {
    output.result(receipt.id(), || json!({ "id": receipt.id(), "duplicate": receipt.is_duplicate() }));
}
