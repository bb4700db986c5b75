//! `coordq get`, `coordq await` and `coordq results`, and how a message is shown.

use std::future::ready;
use std::time::Duration;

use coordq::{Client, MessageId, MessageInfo, Outcome, Queue, Raw, State};
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::exit::{Code, Exit, Result};
use crate::output::{Output, with_bytes};
use crate::text::{BOLD, moment, painted, printable, timestamp};
use crate::{existing, parse};

/// Show one message with its errors and payload; exit with 3 if it is not there
#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    one: One,
}

/// Wait until a message ends, and print its result; exit with 1 if it is dead, and with 3 if it is not there
#[derive(clap::Args)]
#[command(
    after_help = "A message with no result is not there once it is completed, unless it was published with --keep."
)]
pub struct Await {
    #[command(flatten)]
    one: One,
    /// Give up after this long, and exit with 4
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    timeout: Option<Duration>,
}

/// Print the results of the messages that one has waited for, a line each; with --json, also of those that have none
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
    /// The message that has this title
    #[arg(long, conflicts_with = "id")]
    title: Option<String>,
}

impl One {
    async fn find(&self, client: &Client) -> Result<(Queue<Raw>, MessageId)> {
        let queue = existing::queue(client, &self.queue, Code::Failed).await?;
        let id = match self.id {
            Some(id) => id,
            None => titled(&queue, self.title.as_deref().unwrap_or_default()).await?,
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
            crate::log::say(format_args!(
                "{without} of {parents} parents gave no result, or it was evicted before the child was published"
            ));
        } else if parents == 0 && queue.get(id).await?.is_none() {
            return Err(missing(&queue));
        }
        output.flush().await
    }
}

fn missing(queue: &Queue<Raw>) -> Exit {
    Exit::new(Code::NothingToDo, format_args!("there is no such message in {:?}", queue.name()))
}

/// The first few, with any that are dead ahead of the rest.
fn describe_wait(mut awaited: Vec<(MessageId, State)>) -> Option<String> {
    const SHOWN: usize = 3;
    awaited.sort_by_key(|&(_, state)| state != State::Dead);
    let more = awaited.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    let shown = Vec::from_iter(awaited.iter().take(SHOWN).map(|(id, state)| format!("{id} ({state})")).chain(more));
    (!shown.is_empty()).then(|| shown.join(", "))
}

/// Text without its quotes, and anything else as JSON.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// With a warning if it is blocked by this message.
pub fn key_of(message: &MessageInfo) -> Option<String> {
    message.key.as_ref().map(|key| format!("{key}{}", if message.blocks_key { " (blocked)" } else { "" }))
}

impl Await {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let (queue, id) = self.one.find(client).await?;
        print_outcome(&queue, id, self.timeout, output).await
    }
}

fn show(message: MessageInfo, awaited: Vec<(MessageId, State)>, output: &mut Output) {
    let count = |count: u32| (count > 0).then(|| count.to_string());
    let facts = [
        ("cancelled", message.is_cancelled.then(|| "yes".to_owned())),
        ("progress", message.progress.as_ref().map(plain)),
        ("waits for", describe_wait(awaited)),
        ("parents", count(message.parents.len() as u32)),
        ("key", key_of(&message)),
        ("title", message.title),
        ("kind", message.kind),
        ("priority", Some(message.priority.to_string())),
        ("attempts", Some(message.attempts.to_string())),
        ("crashes", count(message.crashes)),
        ("published", Some(moment(message.published_at))),
        ("due", message.due_at.map(moment)),
        ("expires", message.expires_at.map(moment)),
        ("started", message.started_at.map(moment)),
        ("ended", message.ended_at.map(moment)),
        ("host", message.host),
        ("worker", message.worker),
        ("fields", (!message.fields.is_empty()).then(|| Value::from(message.fields).to_string())),
    ];
    let headers = message.headers.iter().map(|(name, value)| ("header", Some(format!("{name}={value}"))));
    output.line(format_args!("{:10} {}", "id", message.id));
    output.line(format_args!("{:10} {}", "state", painted(message.state, crate::ls::style(message.state))));
    for (name, value) in facts.into_iter().chain(headers).filter_map(|(name, value)| Some((name, value?))) {
        output.line(format_args!("{name:10} {}", printable(value.as_bytes(), "")));
    }
    let mut section = |heading: String, bytes: &[u8]| {
        output.line(format_args!("\n{}", painted(printable(heading.as_bytes(), ""), BOLD)));
        output.bytes(bytes, b"\n");
    };
    for error in &message.errors {
        section(format!("error at {} on {}:", moment(error.at), error.host), error.text.as_bytes());
    }
    for (name, bytes) in message.result.iter().map(|result| ("result", result)).chain([("payload", &message.payload)]) {
        section(format!("{name}, {} bytes:", bytes.len()), bytes);
    }
}

/// The message that has this title now or, failing that, the last that is dead or else completed and had it.
pub async fn titled(queue: &Queue<Raw>, title: &str) -> Result<MessageId> {
    let mut found = queue.id_of(title).await?;
    for state in [State::Dead, State::Completed] {
        if found.is_none() {
            let last = |last, message: MessageInfo| {
                ready(Ok(if message.title.as_deref() == Some(title) { Some(message.id) } else { last }))
            };
            found = queue.list().state(state).stream().try_fold(None, last).await?;
        }
    }
    found.ok_or_else(|| {
        Exit::new(Code::NothingToDo, format_args!("no message in {:?} has the title {title:?}", queue.name()))
    })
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
        () = coordq::shutdown_signal() => return Err(unfinished("interrupted")),
    };
    match &outcome {
        Outcome::Completed(message) | Outcome::Dead(message) if output.is_json => output.json(&object(message)),
        Outcome::Completed(message) => message.result.iter().for_each(|result| output.bytes(result, b"")),
        Outcome::Dead(_) | Outcome::Gone => {}
    }
    output.flush().await?;
    match outcome {
        Outcome::Completed(_) => Ok(()),
        Outcome::Dead(message) => {
            Err(Exit::failed(format_args!("{id} is dead: {}", last_error(&message).unwrap_or_default())))
        }
        Outcome::Gone => {
            Err(Exit::new(Code::NothingToDo, format_args!("{id} is not there: completed and not kept, or removed")))
        }
    }
}

pub fn last_error(message: &MessageInfo) -> Option<&str> {
    message.errors.last().map(|error| error.text.as_str())
}

pub fn object(message: &MessageInfo) -> Value {
    let errors = message.errors.iter().map(|e| json!({ "at": timestamp(e.at), "host": e.host, "error": e.text }));
    let object = json!({
        "queue": message.queue,
        "id": message.id,
        "state": message.state.as_str(),
        "title": message.title,
        "kind": message.kind,
        "key": message.key,
        "blocks_key": message.blocks_key,
        "after": message.parents,
        "cancelled": message.is_cancelled,
        "progress": message.progress,
        "priority": message.priority,
        "headers": message.headers,
        "attempts": message.attempts,
        "crashes": message.crashes,
        "error": last_error(message),
        "errors": errors.collect::<Vec<_>>(),
        "published_at": timestamp(message.published_at),
        "due_at": message.due_at.map(timestamp),
        "expires_at": message.expires_at.map(timestamp),
        "started_at": message.started_at.map(timestamp),
        "ended_at": message.ended_at.map(timestamp),
        "host": message.host,
        "worker": message.worker,
        "fields": message.fields,
        "result": null,
    });
    let object = message.result.iter().fold(object, |object, result| with_bytes(object, "result", result));
    with_bytes(object, "payload", &message.payload)
}
