//! `coordq workers`.

use anstyle::Style;
use coordq::{Client, Liveness, WorkerInfo};
use serde_json::json;

use crate::input::existing;
use crate::output::exit::{Code, Result};
use crate::output::stdout::Output;
use crate::output::text::{self, age, or_dash, table};

const SHOWN_IDS: usize = 3;

/// List the workers and other clients, what each is running, and which have lost their session
///
/// A client in the state `suspect` has lost its session. It keeps its messages if it reconnects within its grace
/// period, which begins when a consumer notices the loss. A client with no queues only publishes or changes messages.
#[derive(clap::Args)]
pub struct Args {
    /// List only the clients that consume from this queue
    queue: Option<String>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        if let Some(name) = &self.queue {
            existing::queue(client, name, Code::Failed).await?;
        }
        let mut workers = client.workers().await?;
        workers.retain(|worker| self.queue.as_ref().is_none_or(|queue| worker.queues.contains(queue)));
        if output.is_json {
            workers.iter().for_each(|worker| output.json(&object(worker)));
        } else {
            output.line(table(
                &["NAME", "HOST", "PID", "STATE", "GRACE", "QUEUES", "RUNNING", "MESSAGES"],
                workers.into_iter().map(row),
            ));
        }
        output.flush().await
    }
}

fn state(worker: &WorkerInfo) -> (&'static str, Style) {
    match worker.liveness {
        Liveness::Alive => ("alive", text::PLAIN),
        Liveness::Suspect { .. } => ("suspect", text::DOUBTFUL),
        _ => ("dead", text::BAD),
    }
}

fn object(worker: &WorkerInfo) -> serde_json::Value {
    let grace_left = if let Liveness::Suspect { grace_left } = worker.liveness {
        Some(grace_left.unwrap_or(worker.grace))
    } else {
        None
    };
    json!({
        "id": worker.id,
        "name": worker.name,
        "host": worker.host,
        "pid": worker.pid,
        "state": state(worker).0,
        "grace_s": worker.grace.as_secs_f64(),
        "grace_left_s": grace_left.map(|left| left.as_secs_f64()),
        "queues": worker.queues,
        "running": worker.running.len(),
        "messages": Vec::from_iter(worker.running.iter().map(|(queue, id)| json!({ "queue": queue, "id": id }))),
    })
}

fn row(worker: WorkerInfo) -> (Style, Vec<String>) {
    let (state, style) = state(&worker);
    let grace = match worker.liveness {
        Liveness::Suspect { grace_left: Some(left) } => format!("{} left", age(left)),
        Liveness::Suspect { grace_left: None } => format!("{} (not begun)", age(worker.grace)),
        _ => age(worker.grace),
    };
    let ids = worker.running.iter().take(SHOWN_IDS).map(|(_, id)| id.to_string());
    let ids: Vec<String> = ids.chain((worker.running.len() > SHOWN_IDS).then(|| "…".to_owned())).collect();
    let [queues, ids] = [worker.queues, ids].map(|list| or_dash(Some(list.join(","))));
    let running = worker.running.len().to_string();
    (style, vec![or_dash(worker.name), worker.host, worker.pid.to_string(), state.into(), grace, queues, running, ids])
}
