//! `coordq get`, `coordq await` and `coordq results`.

use std::time::Duration;

use coordq::{Client, MessageId, Outcome, Queue, Raw, State};
use futures::TryStreamExt;
use serde_json::json;

use crate::input::existing;
use crate::input::parse;
use crate::output::exit::{Code, Exit, Result};
use crate::output::message::{describe_wait, last_error, object, show};
use crate::output::stdout::{Output, with_bytes};

/// Show one message with its errors and payload; exit with 3 if it is not found
#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    one: One,
}

/// Wait until a message ends, and print its result; exit with 1 if it is dead, or with 3 if it is not found
#[derive(clap::Args)]
#[command(after_help = "A message that completes with no result is removed, unless it was published with --keep.")]
pub struct Await {
    #[command(flatten)]
    one: One,
    /// Give up after this long, and exit with 4
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    timeout: Option<Duration>,
}

/// Print the results of a message's parents, one per line; --json also lists parents with no result. Exit with 1 if a
/// result is no longer kept
#[derive(clap::Args)]
pub struct Results {
    #[command(flatten)]
    one: One,
}

#[derive(clap::Args)]
struct One {
    /// The queue
    queue: String,
    /// The message's id
    #[arg(required_unless_present = "title")]
    id: Option<MessageId>,
    /// Select the message by its title instead of its id
    #[arg(long, conflicts_with = "id")]
    title: Option<String>,
}

impl One {
    async fn find(&self, client: &Client) -> Result<(Queue<Raw>, MessageId)> {
        let queue = existing::queue(client, &self.queue, Code::Failed).await?;
        let id = match self.id {
            Some(id) => id,
            None => existing::titled(&queue, self.title.as_deref().unwrap_or_default()).await?,
        };
        Ok((queue, id))
    }
}

impl Get {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let (queue, id) = self.one.find(client).await?;
        let message = queue.get(id).await?.ok_or_else(|| missing(&queue))?;
        let awaited = if message.state == State::Waiting { queue.waits_for(id).await? } else { Vec::new() };
        if output.is_json {
            let mut object = object(&message);
            object["waits_for"] =
                awaited.iter().map(|(id, state)| json!({ "id": id, "state": state.as_str() })).collect();
            output.json(&object)
        } else {
            show(message, awaited, output)
        }
        output.flush().await
    }
}

impl Results {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let (queue, id) = self.one.find(client).await?;
        if let Some(awaited) = describe_wait(queue.waits_for(id).await?) {
            return Err(Exit::failed(format_args!("{id} still waits for {awaited}")));
        }
        if queue.get(id).await?.is_none() {
            return Err(missing(&queue));
        }
        let (mut results, mut parents, mut without) = (queue.parent_results(id), 0, 0);
        while let Some((id, result)) = results.try_next().await? {
            (parents, without) = (parents + 1, without + u64::from(result.is_none()));
            match output.is_json {
                true => {
                    output.json(&result.iter().fold(json!({ "id": id, "result": null }), |object, result| {
                        with_bytes(object, "result", result)
                    }))
                }
                false => {
                    result.iter().for_each(|result| output.bytes(result.strip_suffix(b"\n").unwrap_or(result), b"\n"))
                }
            }
            if output.is_full() {
                output.flush().await?;
            }
        }
        if without > 0 {
            crate::output::log::say(format_args!("{without} of {parents} parents completed with no result"));
        }
        output.flush().await
    }
}

fn missing(queue: &Queue<Raw>) -> Exit {
    Exit::new(Code::NothingToDo, format_args!("there is no such message in {:?}", queue.name()))
}

impl Await {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let (queue, id) = self.one.find(client).await?;
        print_outcome(&queue, id, self.timeout, output).await
    }
}

pub async fn print_outcome(
    queue: &Queue<Raw>,
    id: MessageId,
    timeout: Option<Duration>,
    output: &mut Output,
) -> Result {
    let unfinished = |why| Exit::new(Code::OutcomeUnknown, format_args!("{why} before {id} had ended"));
    let outcome = tokio::select! {
        outcome = queue.outcome(id) => outcome?,
        () = tokio::time::sleep(timeout.unwrap_or(Duration::MAX)) => return Err(unfinished("the time was up")),
        () = crate::process::signal::shutdown_signal() => return Err(unfinished("interrupted")),
    };
    match &outcome {
        Outcome::Completed(message) | Outcome::Dead(message) if output.is_json => output.json(&object(message)),
        Outcome::Completed(message) => message.result.iter().for_each(|result| output.bytes(result, b"")),
        _ => {}
    }
    output.flush().await?;
    match outcome {
        Outcome::Completed(_) => Ok(()),
        Outcome::Dead(message) => {
            Err(Exit::failed(format_args!("{id} is dead: {}", last_error(&message).unwrap_or_default())))
        }
        _ => Err(Exit::new(Code::NothingToDo, format_args!("{id} is not there: completed and not kept, or removed"))),
    }
}
