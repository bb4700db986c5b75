//! `coordq clear` and `coordq destroy`.

use std::time::SystemTime;

use coordq::{Client, State, Stats};
use serde_json::json;

use crate::commands::bulk::{change_all, entered_by};
use crate::input::consent::Consent;
use crate::input::existing;
use crate::input::maybe::Maybe;
use crate::input::parse;
use crate::output::exit::{Code, Result};
use crate::output::progress::Progress;
use crate::output::stdout::Output;

/// Delete a queue's ready messages, or its messages in another state, and print how many
#[derive(clap::Args)]
pub struct Clear {
    /// The queue
    queue: String,
    /// The state to clear
    #[arg(long, default_value = "ready", ignore_case = true, value_parser = parse::state())]
    state: State,
    /// Clear every state except running
    #[arg(long, conflicts_with = "state")]
    all: bool,
    #[command(flatten)]
    consent: Consent,
}

/// Remove a queue with all its messages; its subscribers and workers end with an error
#[derive(clap::Args)]
pub struct Destroy {
    /// The queue
    queue: String,
    #[command(flatten)]
    consent: Consent,
}

impl Clear {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let (asks, queue) = (self.consent.is_needed()?, existing::queue(client, &self.queue, Code::NothingToDo).await?);
        let asked = asks.then(SystemTime::now);
        let is_cleared = |&state: &State| if self.all { state != State::Running } else { state == self.state };
        let (states, stats): (Vec<State>, _) =
            (State::ALL.iter().copied().filter(is_cleared).collect(), queue.stats().await?);
        if asks {
            self.consent
                .ask(format_args!("Clear {:?}, deleting {} messages?", self.queue, counts(&stats, &states)))
                .await?;
        }
        let total = states.iter().map(|&state| stats.count(state)).sum();
        let changes = states.into_iter().fold(queue.list(), coordq::List::state).maybe(asked, entered_by).delete();
        change_all(&queue, changes, "cleared", Some(total), output).await.map(drop)
    }
}

impl Destroy {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let find = || existing::queue(client, &self.queue, Code::NothingToDo);
        if self.consent.is_needed()? {
            let counts = counts(&find().await?.stats().await?, State::ALL);
            self.consent.ask(format_args!("Destroy {:?}, deleting {counts} messages?", self.queue)).await?;
        }
        let progress = Progress::doing("deleting its nodes");
        // This runs even if the queue is gone, because it also finishes a destroy that was interrupted.
        let existed = client.raw_queue(&self.queue)?.destroy().await?;
        drop(progress);
        if !existed {
            return find().await.map(drop);
        }
        output.result(format_args!("destroyed {:?}", self.queue), || json!({ "queue": self.queue, "destroyed": true }));
        output.flush().await
    }
}

fn counts(stats: &Stats, states: &[State]) -> String {
    let counts: Vec<String> =
        states.iter().filter(|&&s| stats.count(s) > 0).map(|&s| format!("{} {s}", stats.count(s))).collect();
    if counts.is_empty() { "no".to_owned() } else { counts.join(", ") }
}
