//! `coordq stats`.

use coordq::{Client, Stats};
use serde_json::json;

use crate::exit::{Code, Exit, Result};
use crate::output::{Output, age, table};

const HEADER: &[&str] = &[
    "QUEUE",
    "READY",
    "RUNNING",
    "SCHEDULED",
    "RETRYING",
    "HELD",
    "DEAD",
    "COMPLETED",
    "BYTES",
    "OLDEST",
    "CONSUMERS",
];

/// Count the messages of one queue, or of each
#[derive(clap::Args)]
pub struct Args {
    /// The queue [default: all]
    queue: Option<String>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let mut queues = match self.queue {
            Some(name) if !client.raw_queue(&name)?.exists().await? => return Err(Exit::no_queue(Code::Failed, &name)),
            Some(name) => vec![(name.clone(), client.raw_queue(&name)?.stats().await?)],
            None => client.stats().await?,
        };
        if output.is_json {
            queues.iter().for_each(|(name, stats)| output.json(&object(name, stats)));
        } else {
            if queues.len() > 1 {
                let mut total: Stats = queues.iter().map(|(_, stats)| stats).sum();
                total.paused = false;
                queues.push(("(total)".to_owned(), total));
            }
            output.line(table(HEADER, queues.into_iter().map(row)));
        }
        output.flush().await
    }
}

fn object(name: &str, stats: &Stats) -> serde_json::Value {
    json!({
        "queue": name,
        "ready": stats.ready,
        "running": stats.running,
        "scheduled": stats.scheduled,
        "retrying": stats.retrying,
        "held": stats.held,
        "dead": stats.dead,
        "completed": stats.completed,
        "kept": stats.kept,
        "bytes": stats.bytes,
        "oldest_ready_s": stats.oldest_ready.map(|age| age.as_secs_f64()),
        "consumers": stats.consumers,
        "paused": stats.paused,
    })
}

fn row((name, stats): (String, Stats)) -> Vec<String> {
    let Stats { ready, running, scheduled, retrying, held, dead, completed, bytes, .. } = stats;
    let counts = [ready, running, scheduled, retrying, held, dead, completed, bytes].map(|count| count.to_string());
    let oldest = stats.oldest_ready.map_or_else(|| "-".to_owned(), age);
    let consumers = format!("{}{}", stats.consumers, if stats.paused { " (paused)" } else { "" });
    [name].into_iter().chain(counts).chain([oldest, consumers]).collect()
}
