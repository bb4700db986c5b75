//! `coordq get` and `coordq await`, and how a message is shown.

use std::future::ready;
use std::time::Duration;

use coordq::{Client, MessageId, MessageInfo, Outcome, Queue, Raw, State};
use futures::TryStreamExt;
use serde_json::{Value, json};

use crate::exit::{Code, Exit, Result};
use crate::output::{Output, printable, timestamp, with_bytes};
use crate::parse;

/// Show one message; exit with 3 if it is not there
#[derive(clap::Args)]
pub struct Get {
    /// The queue
    queue: String,
    /// The message's id
    #[arg(required_unless_present = "title")]
    id: Option<MessageId>,
    /// The message that has this title
    #[arg(long, conflicts_with = "id")]
    title: Option<String>,
}

/// Wait until a message ends, and print its result; exit with 1 if it is dead, and with 3 if it is not there
#[derive(clap::Args)]
#[command(
    after_help = "A message with no result is not there once it is completed, unless it was published with --keep."
)]
pub struct Await {
    /// The queue
    queue: String,
    /// The message's id
    id: MessageId,
    /// Give up after this long, and exit with 4
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    timeout: Option<Duration>,
}

impl Get {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?;
        let missing = || Exit::new(Code::NothingToDo, format_args!("there is no such message in {:?}", self.queue));
        if !queue.exists().await? {
            return Err(Exit::no_queue(Code::Failed, &self.queue));
        }
        let id = match &self.title {
            Some(title) => titled(&queue, title).await?,
            None => self.id,
        };
        let message = object(&queue.get(id.ok_or_else(missing)?).await?.ok_or_else(missing)?);
        if output.is_json {
            output.json(&message);
        }
        let has_value = |value: &Value| !value.is_null() && *value != json!({}) && *value != json!([]);
        for (key, value) in message
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !output.is_json && has_value(value))
            .collect::<Vec<_>>()
        {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            output.line(format_args!("{key:14} {}", printable(text.as_bytes(), "")));
        }
        output.flush().await
    }
}

impl Await {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?;
        if !queue.exists().await? {
            return Err(Exit::no_queue(Code::Failed, &self.queue));
        }
        print_outcome(&queue, self.id, self.timeout, output).await
    }
}

/// The message that has this title now or, failing that, the last that is dead or else completed and had it.
pub async fn titled(queue: &Queue<Raw>, title: &str) -> Result<Option<MessageId>> {
    let mut found = queue.id_of(title).await?;
    for state in [State::Dead, State::Completed] {
        if found.is_none() {
            let last = |last, message: MessageInfo| {
                ready(Ok(if message.title.as_deref() == Some(title) { Some(message.id) } else { last }))
            };
            found = queue.list().state(state).stream().try_fold(None, last).await?;
        }
    }
    Ok(found)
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
