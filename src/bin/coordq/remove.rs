//! `coordq clear` and `coordq destroy`.

use std::fmt::Display;
use std::io::IsTerminal;

use coordq::{Client, State, Stats};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::bulk::change_all;
use crate::exit::{Code, Exit, Result};
use crate::output::Output;
use crate::progress::Progress;
use crate::{existing, parse};

/// Delete a queue's ready messages, or those in another state, and print how many
#[derive(clap::Args)]
pub struct Clear {
    /// The queue
    queue: String,
    /// The state to clear
    #[arg(long, default_value = "ready", ignore_case = true, value_parser = parse::state())]
    state: State,
    /// Clear every state but running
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

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask first; needed when stdin is not a terminal
    #[arg(long)]
    force: bool,
}

impl Clear {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let (asks, queue) = (self.consent.is_needed()?, existing::queue(client, &self.queue, Code::NothingToDo).await?);
        let is_cleared = |&state: &State| if self.all { state != State::Running } else { state == self.state };
        let (states, stats): (Vec<State>, _) =
            (State::ALL.iter().copied().filter(is_cleared).collect(), queue.stats().await?);
        if asks {
            self.consent
                .ask(format_args!("Clear {:?}, deleting {} messages?", self.queue, counts(&stats, &states)))
                .await?;
        }
        let total = states.iter().map(|&state| stats.count(state)).sum();
        let changes = states.into_iter().fold(queue.list(), coordq::List::state).delete();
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
        // Even if it is gone, since this finishes a destroy that was cut off.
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

impl Consent {
    pub fn is_needed(&self) -> Result<bool> {
        if !self.force && !std::io::stdin().is_terminal() {
            return Err(Exit::usage("there is no terminal to ask on; pass --force to go ahead"));
        }
        Ok(!self.force)
    }

    pub async fn ask(&self, question: impl Display) -> Result {
        let mut answer = String::new();
        let ask = async {
            tokio::io::stderr().write_all(format!("{question} [y/N] ").as_bytes()).await?;
            BufReader::new(tokio::io::stdin()).read_line(&mut answer).await
        };
        ask.await.map_err(|error| Exit::io("cannot ask", error))?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::failed("nothing was deleted")),
        }
    }
}
