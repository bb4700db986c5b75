//! `coordq clear` and `coordq destroy`.

use std::io::IsTerminal;

use coordq::{Client, State};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::exit::{Code, Exit, Result};
use crate::output::Output;
use crate::parse;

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
struct Consent {
    /// Do not ask first; needed when stdin is not a terminal
    #[arg(long)]
    force: bool,
}

impl Clear {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?;
        let states =
            State::ALL.iter().filter(|&&state| if self.all { state != State::Running } else { state == self.state });
        self.consent.ask(client, "Clear", &self.queue, states).await?;
        if !queue.exists().await? {
            return Err(Exit::no_queue(Code::NothingToDo, &self.queue));
        }
        let cleared = if self.all { queue.clear_all().await? } else { queue.clear(self.state).await? };
        output.result(cleared, || json!({ "queue": self.queue, "cleared": cleared }));
        output.flush().await
    }
}

impl Destroy {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        self.consent.ask(client, "Destroy", &self.queue, State::ALL.iter()).await?;
        if !client.raw_queue(&self.queue)?.destroy().await? {
            return Err(Exit::no_queue(Code::NothingToDo, &self.queue));
        }
        output.result(format_args!("destroyed {:?}", self.queue), || json!({ "queue": self.queue, "destroyed": true }));
        output.flush().await
    }
}

impl Consent {
    async fn ask(&self, client: &Client, verb: &str, name: &str, states: impl Iterator<Item = &State>) -> Result {
        let queue = client.raw_queue(name)?;
        if !self.force && !std::io::stdin().is_terminal() {
            return Err(Exit::usage("there is no terminal to ask on; pass --force to go ahead"));
        }
        if self.force || !queue.exists().await? {
            return Ok(());
        }
        let stats = queue.stats().await?;
        let counts: Vec<String> =
            states.filter(|&&s| stats.count(s) > 0).map(|&s| format!("{} {s}", stats.count(s))).collect();
        let counts = if counts.is_empty() { "no".to_owned() } else { counts.join(", ") };
        let mut answer = String::new();
        let ask = async {
            tokio::io::stderr()
                .write_all(format!("{verb} {name:?}, deleting {counts} messages? [y/N] ").as_bytes())
                .await?;
            BufReader::new(tokio::io::stdin()).read_line(&mut answer).await
        };
        ask.await.map_err(|error| Exit::io("cannot ask", error))?;
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::failed("nothing was deleted")),
        }
    }
}
