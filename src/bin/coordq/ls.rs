//! `coordq ls`.

use std::ops::Bound;
use std::time::SystemTime;

use coordq::{Client, List, MessageInfo, State, StreamExt};

use crate::exit::{Code, Exit, Result};
use crate::get::{last_error, object};
use crate::output::{Output, age, printable, table};
use crate::parse;

/// A table must be held whole to align it, so a long listing is a series of them.
const TABLE_ROWS: usize = 1000;
const SHOWN_CHARS: usize = 48;

/// List messages in every state, the ready ones in the order of delivery
#[derive(clap::Args)]
pub struct Args {
    /// The queue [default: all]
    queue: Option<String>,
    /// Only messages in this state
    #[arg(long, ignore_case = true, value_parser = parse::state())]
    state: Option<State>,
    /// Only this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    /// Only those that are running, or last ran, on this host
    #[arg(long)]
    host: Option<String>,
    /// Only those that are running, or last ran, in the worker of this name
    #[arg(long)]
    worker: Option<String>,
    /// Only those that have met an error, or with =false, those that have not
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    has_errors: Option<bool>,
    /// Only those whose merged fields or JSON payload have this value, which is JSON or else text
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse::pair)]
    field: Vec<(String, String)>,
    /// Only those published since this time (local, unless it has a zone), or since this long ago
    #[arg(long, value_name = "TIME", value_parser = parse::past_time)]
    since: Option<SystemTime>,
    /// Only those published before it
    #[arg(long, value_name = "TIME", value_parser = parse::past_time)]
    before: Option<SystemTime>,
    /// At most this many
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let list = match &self.queue {
            Some(name) if !client.raw_queue(name)?.exists().await? => return Err(Exit::no_queue(Code::Failed, name)),
            Some(name) => client.raw_queue(name)?.list(),
            None => client.list(),
        };
        let mut messages = self.filtered(list).stream().take(self.limit.unwrap_or(usize::MAX));
        let mut rows = Vec::new();
        while let Some(message) = messages.next().await.transpose()? {
            if output.is_json {
                output.json(&object(&message))
            } else {
                rows.push(row(message))
            }
            if rows.len() == TABLE_ROWS {
                self.print_table(output, &mut rows);
            }
            if output.is_full() {
                output.flush().await?;
            }
        }
        self.print_table(output, &mut rows);
        output.flush().await
    }

    fn filtered(&self, mut list: List) -> List {
        list = self.state.into_iter().fold(list, List::state);
        list = self.kind.iter().fold(list, |list, kind| list.kind(kind));
        list = self.host.iter().fold(list, |list, host| list.host(host));
        list = self.worker.iter().fold(list, |list, worker| list.worker(worker));
        list = self.has_errors.into_iter().fold(list, List::has_errors);
        for (name, value) in &self.field {
            list = list
                .field(name, serde_json::from_str(value).unwrap_or_else(|_| serde_json::Value::from(value.as_str())));
        }
        list.published((
            self.since.map_or(Bound::Unbounded, Bound::Included),
            self.before.map_or(Bound::Unbounded, Bound::Excluded),
        ))
    }

    fn print_table(&self, output: &mut Output, rows: &mut Vec<Vec<String>>) {
        let header = [
            "QUEUE", "ID", "STATE", "PRIORITY", "ATTEMPTS", "AGE", "DUE IN", "KIND", "TITLE", "RUN BY", "PAYLOAD",
            "ERROR",
        ];
        let first = usize::from(self.queue.is_some());
        if !rows.is_empty() {
            output.line(table(&header[first..], rows.drain(..).map(|mut row| row.split_off(first))));
        }
    }
}

fn row(message: MessageInfo) -> Vec<String> {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let error = last_error(&message).map(|error| excerpt(error.as_bytes()));
    vec![
        message.queue,
        message.id.to_string(),
        message.state.to_string(),
        message.priority.to_string(),
        message.attempts.to_string(),
        age(message.published_at.elapsed().unwrap_or_default()),
        or_dash(message.due_at.map(|due| age(due.duration_since(SystemTime::now()).unwrap_or_default()))),
        or_dash(message.kind),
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
