//! `coordq stats`.

use coordq::{Client, Stats, StreamExt};
use futures::{TryStreamExt, stream};
use serde_json::json;

use crate::exit::{Code, Exit, Result};
use crate::output::{Output, age, table};

const QUEUES_AT_ONCE: usize = 16;

/// Count the messages of one queue, or of each
#[derive(clap::Args)]
pub struct Args {
    /// The queue [default: all]
    queue: Option<String>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let names = match self.queue {
            Some(name) if client.raw_queue(&name)?.exists().await? => vec![name],
            Some(name) => return Err(Exit::no_queue(Code::Failed, &name)),
            None => client.queue_names().await?,
        };
        let count = |name: String| async { client.raw_queue(&name)?.stats().await.map(|stats| (name, stats)) };
        let queues: Vec<(String, Stats)> =
            stream::iter(names).map(count).buffered(QUEUES_AT_ONCE).try_collect().await?;
        if output.is_json {
            queues.iter().for_each(|(name, stats)| output.json(&object(name, stats)));
        } else {
            let header = ["QUEUE", "READY", "RUNNING", "COMPLETED", "BYTES", "OLDEST", "CONSUMERS"];
            output.line(table(&header, queues.into_iter().map(row)));
        }
        output.flush().await
    }
}

fn object(name: &str, stats: &Stats) -> serde_json::Value {
    json!({
        "queue": name,
        "ready": stats.ready,
        "running": stats.running,
        "completed": stats.completed,
        "bytes": stats.bytes,
        "oldest_ready_s": stats.oldest_ready.map(|age| age.as_secs_f64()),
        "consumers": stats.consumers,
        // Scripts may rely on these fields, though no message or queue can be in these states.
        "scheduled": 0, "retrying": 0, "held": 0, "dead": 0, "paused": false,
    })
}

fn row((name, stats): (String, Stats)) -> Vec<String> {
    let counts = [stats.ready, stats.running, stats.completed, stats.bytes].map(|count| count.to_string());
    let oldest = stats.oldest_ready.map_or_else(|| "-".to_owned(), age);
    [name].into_iter().chain(counts).chain([oldest, stats.consumers.to_string()]).collect()
}
