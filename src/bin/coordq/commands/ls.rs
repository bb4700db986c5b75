//! `coordq ls`.

use std::time::SystemTime;

use coordq::{Client, MessageInfo, StreamExt};
use futures::Stream;

use crate::input::existing;
use crate::input::filters::Filters;
use crate::output::exit::{Code, Result};
use crate::output::message::style;
use crate::output::message::{key_of, last_error, object};
use crate::output::stdout::Output;
use crate::output::text::{age, or_dash, printable, table};

/// Aligning a table needs all its rows in memory, so a long listing is printed as several tables of this many rows.
const TABLE_ROWS: usize = 1000;
const SHOWN_CHARS: usize = 48;
const HEADER: &[&str] = &[
    "QUEUE", "ID", "STATE", "PRIORITY", "ATTEMPTS", "AGE", "DUE IN", "KIND", "KEY", "TITLE", "RUN BY", "PAYLOAD",
    "ERROR",
];

/// List messages in every state; ready messages are in the order of delivery
#[derive(clap::Args)]
pub struct Args {
    /// The queue [default: all]
    queue: Option<String>,
    /// List at most this many messages
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    filters: Filters,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let list = match &self.queue {
            Some(name) => existing::queue(client, name, Code::Failed).await?.list(),
            None => client.list(),
        };
        let messages = self.filters.narrow(list).stream().take(self.limit.unwrap_or(usize::MAX));
        print(messages, self.queue.is_none(), output).await.map(drop)
    }
}

/// Prints the messages, and returns their number.
pub async fn print(
    mut messages: impl Stream<Item = coordq::Result<MessageInfo>> + Unpin,
    shows_queue: bool,
    output: &mut Output,
) -> Result<u64> {
    let (mut rows, mut count, first_column) = (Vec::new(), 0, usize::from(!shows_queue));
    loop {
        let message = messages.next().await.transpose()?;
        if rows.len() == TABLE_ROWS || message.is_none() && !rows.is_empty() {
            output.line(table(&HEADER[first_column..], rows.drain(..)));
        }
        if output.is_full() || message.is_none() {
            output.flush().await?;
        }
        match message {
            Some(message) if output.is_json => output.json(&object(&message)),
            Some(message) => rows.push((style(message.state), row(message).split_off(first_column))),
            None => return Ok(count),
        }
        count += 1;
    }
}

fn row(message: MessageInfo) -> Vec<String> {
    let error = last_error(&message).map(|error| excerpt(error.as_bytes()));
    let key = key_of(&message);
    vec![
        message.queue,
        message.id.to_string(),
        message.state.to_string(),
        message.priority.to_string(),
        message.attempts.to_string(),
        age(message.published_at.elapsed().unwrap_or_default()),
        or_dash(message.due_at.map(|due| age(due.duration_since(SystemTime::now()).unwrap_or_default()))),
        or_dash(message.kind),
        or_dash(key),
        or_dash(message.title),
        or_dash(message.worker.or(message.host)),
        excerpt(&message.payload),
        or_dash(error),
    ]
}

fn excerpt(bytes: &[u8]) -> String {
    let start = printable(&bytes[..bytes.len().min(8 * SHOWN_CHARS)], "");
    start.chars().take(SHOWN_CHARS).chain(start.chars().nth(SHOWN_CHARS).map(|_| '…')).collect()
}
