//! `coordq ls`.

use coordq::{Client, MessageInfo, State, StreamExt};
use serde_json::json;

use crate::exit::{Code, Exit, Result};
use crate::output::{Output, age, printable, table, with_payload};

/// A table must be held whole to align it, so a long listing is a series of them.
const TABLE_ROWS: usize = 1000;
const SHOWN_CHARS: usize = 60;

/// List a queue's messages, in the order of delivery
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// Only messages in this state
    #[arg(long, ignore_case = true)]
    state: Option<StateName>,
    /// Only this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    /// At most this many
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum StateName {
    Ready,
    Running,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?.only_kinds(&self.kind)?;
        if !queue.exists().await? {
            return Err(Exit::no_queue(Code::Failed, &self.queue));
        }
        let list = match self.state {
            Some(StateName::Ready) => queue.list().state(State::Ready),
            Some(StateName::Running) => queue.list().state(State::Running),
            None => queue.list(),
        };
        let mut messages = list.stream().take(self.limit.unwrap_or(usize::MAX));
        let mut rows = Vec::new();
        while let Some(message) = messages.next().await.transpose()? {
            if output.is_json {
                output.json(&object(&message))
            } else {
                rows.push(row(message))
            }
            if rows.len() == TABLE_ROWS {
                print_table(output, &mut rows);
            }
            if output.is_full() {
                output.flush().await?;
            }
        }
        print_table(output, &mut rows);
        output.flush().await
    }
}

fn object(message: &MessageInfo) -> serde_json::Value {
    let object = json!({
        "id": message.id,
        "state": message.state.to_string(),
        "title": message.title,
        "kind": message.kind,
        "priority": message.priority,
        "crashes": message.crashes,
        "published_at": humantime::format_rfc3339_millis(message.published_at).to_string(),
        "host": message.host,
        "worker": message.worker,
        // Scripts may rely on these fields, though no message can have such values.
        "attempts": 0, "error": null, "due_at": null, "headers": {}, "result": null,
    });
    with_payload(object, &message.payload)
}

fn row(message: MessageInfo) -> Vec<String> {
    let start = printable(&message.payload[..message.payload.len().min(8 * SHOWN_CHARS)], "");
    let ellipsis = start.chars().nth(SHOWN_CHARS).map(|_| '…');
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    vec![
        message.id.to_string(),
        message.state.to_string(),
        message.priority.to_string(),
        age(message.published_at.elapsed().unwrap_or_default()),
        or_dash(message.kind),
        or_dash(message.title),
        or_dash(message.worker.or(message.host)),
        start.chars().take(SHOWN_CHARS).chain(ellipsis).collect(),
    ]
}

fn print_table(output: &mut Output, rows: &mut Vec<Vec<String>>) {
    if !rows.is_empty() {
        output.line(table(&["ID", "STATE", "PRIORITY", "AGE", "KIND", "TITLE", "WORKER", "PAYLOAD"], rows.drain(..)));
    }
}
