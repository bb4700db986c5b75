//! The commands that change messages by id: `hold`, `unhold`, `cancel`, `complete`, `fail`, `merge`.

use coordq::{Amended, Client, ErrorKind, MessageId, Queue, Raw};
use serde_json::{Value, json};

use crate::input::existing;
use crate::input::existing::titled;
use crate::output::exit::{Code, Exit, Result};
use crate::output::log::say;
use crate::output::stdout::Output;

const EXIT_CODES_HELP: &str = "\
The id of each changed message is printed. The exit code is 1 if a message is running and cannot be changed, and 3 if a message \
does not exist or needs no change.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Keep messages from running until `coordq unhold`
    Hold(Named),
    /// Let held messages run
    Unhold(Named),
    /// Make messages dead, and stop them if they are running
    Cancel {
        #[command(flatten)]
        named: Named,
        /// The text to record as each message's error
        #[arg(long, default_value = "cancelled")]
        reason: String,
    },
    /// Complete messages without running them
    Complete(Named),
    /// Record a failed attempt for each message, without running it
    Fail {
        #[command(flatten)]
        named: Named,
        /// The text to record as each message's error
        #[arg(long, default_value = "failed by hand")]
        error: String,
    },
    /// Merge JSON fields into messages
    Merge {
        #[command(flatten)]
        named: Named,
        /// A JSON object, such as '{"approved": true}'
        #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
        fields: Value,
    },
}

#[derive(clap::Args)]
#[command(after_help = EXIT_CODES_HELP)]
pub struct Named {
    /// The queue
    pub queue: String,
    /// The messages' ids
    #[arg(value_name = "ID", required_unless_present = "title")]
    ids: Vec<MessageId>,
    /// Select the message by its title instead of its id
    #[arg(long, conflicts_with = "ids")]
    title: Option<String>,
}

impl Command {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        match self {
            Self::Hold(named) => named.each(client, output, "hold", Queue::hold).await,
            Self::Unhold(named) => named.each(client, output, "unhold", Queue::unhold).await,
            Self::Cancel { named, reason } => {
                named.each(client, output, "cancel", async |q, id| q.cancel(id, &reason).await).await
            }
            Self::Complete(named) => named.each(client, output, "complete", Queue::complete).await,
            Self::Fail { named, error } => {
                named.each(client, output, "fail", async |q, id| q.fail(id, &error).await).await
            }
            Self::Merge { named, fields } => {
                named.each(client, output, "merge", async |q, id| q.merge(id, &fields).await).await
            }
        }
    }
}

impl Named {
    pub fn names_any(&self) -> bool {
        self.title.is_some() || !self.ids.is_empty()
    }

    pub async fn ids(&self, queue: &Queue<Raw>) -> Result<Vec<MessageId>> {
        match &self.title {
            Some(title) => Ok(vec![titled(queue, title).await?]),
            None => Ok(self.ids.clone()),
        }
    }

    pub async fn each(
        self,
        client: &Client,
        output: &mut Output,
        verb: &str,
        amend: impl AsyncFn(&Queue<Raw>, MessageId) -> coordq::Result<Amended>,
    ) -> Result {
        let (queue, mut code) = (existing::queue(client, &self.queue, Code::NothingToDo).await?, Code::Done);
        for id in self.ids(&queue).await? {
            let nothing_to_do = match amend(&queue, id).await {
                Ok(Amended::Done) => {
                    output.result(id, || json!({ "id": id }));
                    continue;
                }
                Ok(Amended::Unchanged) => {
                    let state = queue.get(id).await.ok().flatten().map_or("gone", |message| message.state.as_str());
                    format!("nothing to {verb}: {id} is {state}")
                }
                Ok(Amended::NotFound) => format!("no message in {:?} has the id {id}", self.queue),
                Err(error) => {
                    say(&error);
                    let would_recur = !matches!(error.kind(), ErrorKind::Running | ErrorKind::Duplicate);
                    code = Exit::from(error).code;
                    if would_recur { break } else { continue }
                }
            };
            say(nothing_to_do);
            code = if code == Code::Done { Code::NothingToDo } else { code };
        }
        let flushed = output.flush().await;
        if code == Code::Done { flushed } else { Err(Exit::quiet(code)) }
    }
}
