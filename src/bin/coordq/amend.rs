//! The commands that change messages by id: `retry`, `hold`, `unhold`, `cancel`, `complete`, `fail`, `merge`, `delete`.

use coordq::{Amended, Client, ErrorKind, MessageId, Queue, Raw};
use serde_json::{Value, json};

use crate::exit::{Code, Exit, Result, say};
use crate::get::titled;
use crate::output::Output;

const EXITS: &str = "\
The id of each message that was changed is printed. The exit code is 1 if one is running, and 3 if one is not there or \
there was nothing to do.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make dead, retrying or scheduled messages ready now; a dead one gets its attempts back
    #[command(mut_arg("ids", |ids| ids.required_unless_present("dead")))]
    Retry {
        #[command(flatten)]
        named: Named,
        /// Retry every dead message, and print how many
        #[arg(long, conflicts_with_all = ["ids", "title"])]
        dead: bool,
    },
    /// Hold messages until they are let go
    Hold(Named),
    /// Let held messages go
    Unhold(Named),
    /// Make messages dead
    Cancel {
        #[command(flatten)]
        named: Named,
        /// What to record as their error
        #[arg(long, default_value = "cancelled")]
        reason: String,
    },
    /// Complete messages without running them
    Complete(Named),
    /// Spend an attempt of each message, as if it had run and failed
    Fail {
        #[command(flatten)]
        named: Named,
        /// What to record as their error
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
    /// Delete messages
    Delete(Named),
}

#[derive(clap::Args)]
#[command(after_help = EXITS)]
pub struct Named {
    /// The queue
    queue: String,
    /// The messages' ids
    #[arg(value_name = "ID", required_unless_present = "title")]
    ids: Vec<MessageId>,
    /// The message that has this title
    #[arg(long, conflicts_with = "ids")]
    title: Option<String>,
}

impl Command {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        match self {
            Self::Retry { named, dead: true } => retry_dead(client.raw_queue(&named.queue)?, output).await,
            Self::Retry { named, .. } => named.each(client, output, "retry", Queue::retry).await,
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
            Self::Delete(named) => named.each(client, output, "delete", Queue::delete).await,
        }
    }
}

async fn retry_dead(queue: Queue<Raw>, output: &mut Output) -> Result {
    if !queue.exists().await? {
        return Err(Exit::no_queue(Code::NothingToDo, queue.name()));
    }
    let (retried, left) = (queue.retry_dead().await?, queue.stats().await?.dead);
    output.result(retried, || json!({ "queue": queue.name(), "retried": retried }));
    output.flush().await?;
    if left > 0 {
        say(format_args!(
            "dead now: {left}, having failed again or lost their title to an equal; see `coordq ls --state dead`"
        ));
    }
    if retried == 0 { Err(Exit::quiet(Code::NothingToDo)) } else { Ok(()) }
}

impl Named {
    async fn each(
        mut self,
        client: &Client,
        output: &mut Output,
        verb: &str,
        amend: impl AsyncFn(&Queue<Raw>, MessageId) -> coordq::Result<Amended>,
    ) -> Result {
        let queue = client.raw_queue(&self.queue)?;
        if let Some(title) = &self.title {
            let missing =
                || Exit::new(Code::NothingToDo, format_args!("no message in {:?} has the title {title:?}", self.queue));
            self.ids.push(titled(&queue, title).await?.ok_or_else(missing)?);
        }
        let mut code = Code::Done;
        for id in self.ids {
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
