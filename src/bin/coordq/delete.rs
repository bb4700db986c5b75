//! `coordq delete`.

use coordq::{Client, ErrorKind, MessageId};
use serde_json::json;

use crate::exit::{Code, Exit, Result, say};
use crate::output::Output;

/// Delete messages and print their ids; exit with 1 if one is running, or with 3 if one is not there
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// The messages' ids
    #[arg(value_name = "ID", required_unless_present = "title")]
    ids: Vec<MessageId>,
    /// Delete the message that has this title
    #[arg(long, conflicts_with = "ids")]
    title: Option<String>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?;
        let mut outcomes = Vec::new();
        if let Some(title) = &self.title {
            outcomes.push((format!("the title {title:?}"), queue.delete_by_title(title).await));
        }
        for id in self.ids {
            let outcome = queue.delete(id).await.map(|is_deleted| is_deleted.then_some(id));
            let would_recur = outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::Running);
            outcomes.push((format!("the id {id}"), outcome));
            if would_recur {
                break;
            }
        }

        let mut code = Code::Done;
        for (named, outcome) in outcomes {
            match outcome.map_err(Exit::from) {
                Ok(Some(id)) => output.result(id, || json!({ "id": id, "deleted": true })),
                Ok(None) => {
                    say(format_args!("no message in {:?} has {named}", self.queue));
                    code = if code == Code::Done { Code::NothingToDo } else { code };
                }
                Err(exit) => {
                    say(exit.message);
                    code = exit.code;
                }
            }
        }
        let flushed = output.flush().await;
        if code == Code::Done { flushed } else { Err(Exit::quiet(code)) }
    }
}
