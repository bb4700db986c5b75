//! `coordq destroy`.

use std::io::IsTerminal;

use coordq::{Client, Queue, Raw};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::exit::{Code, Exit, Result};
use crate::output::Output;

/// Remove a queue with all its messages; its subscribers and workers end with an error
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// Do not ask first; needed when stdin is not a terminal
    #[arg(long)]
    force: bool,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?;
        if !self.force && !std::io::stdin().is_terminal() {
            return Err(Exit::usage("there is no terminal to ask on; pass --force to destroy the queue"));
        }
        if !self.force && queue.exists().await? {
            confirm(&queue).await?;
        }
        if !queue.destroy().await? {
            return Err(Exit::no_queue(Code::NothingToDo, &self.queue));
        }
        output.result(format_args!("destroyed {:?}", self.queue), || json!({ "queue": self.queue, "destroyed": true }));
        output.flush().await
    }
}

async fn confirm(queue: &Queue<Raw>) -> Result {
    let (name, stats) = (queue.name(), queue.stats().await?);
    let question =
        format!("Destroy {name:?}, with {} ready and {} running messages? [y/N] ", stats.ready, stats.running);
    let mut answer = String::new();
    let ask = async {
        tokio::io::stderr().write_all(question.as_bytes()).await?;
        BufReader::new(tokio::io::stdin()).read_line(&mut answer).await
    };
    ask.await.map_err(|error| Exit::io("cannot ask", error))?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Exit::failed("nothing was destroyed")),
    }
}
