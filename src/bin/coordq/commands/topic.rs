//! `coordq topic`.

use std::collections::BTreeMap;
use std::future::IntoFuture;

use coordq::{Client, Raw, Receipt};
use serde_json::json;

use crate::commands::publishing::{Input, flush_ids, publish_lines};
use crate::input::existing;
use crate::input::options::{Options, with_options};
use crate::output::exit::{Code, Exit, Result};
use crate::output::stdout::Output;
use crate::output::text::{PLAIN, printable, table};

/// Publish to several queues at once
#[derive(clap::Subcommand)]
pub enum Command {
    /// Bind queues to a topic, so that each gets every message published to the topic; the queues are created if needed
    Bind(Bindings),
    /// Unbind queues from a topic; exit with 3 if a queue was not bound
    Unbind(Bindings),
    /// List the topics and their queues
    Ls {
        /// The topic [default: all]
        topic: Option<String>,
    },
    /// Publish a message to all the queues of a topic atomically, and print the message's id in each queue
    Publish(Box<Publish>),
}

#[derive(clap::Args)]
pub struct Bindings {
    /// The topic
    topic: String,
    /// The queues; a topic has at most 32
    #[arg(required = true, value_name = "QUEUE")]
    queues: Vec<String>,
}

#[derive(clap::Args)]
pub struct Publish {
    /// The topic
    topic: String,
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    options: Options,
    /// Succeed, and store nothing, if no queue is bound
    #[arg(long)]
    allow_unbound: bool,
}

impl Command {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        match self {
            Self::Bind(Bindings { topic, queues }) => {
                for queue in queues {
                    let stopped = |error| {
                        Exit::from(error).and(format_args!("it stopped at {queue:?}, and any before that are bound"))
                    };
                    client.topic(&topic)?.bind(&existing::or_new(client, &queue).await?).await.map_err(stopped)?;
                }
                Ok(())
            }
            Self::Unbind(Bindings { topic, queues }) => {
                let mut outcome = Ok(());
                for queue in queues {
                    if !client.topic(&topic)?.unbind(&client.raw_queue(&queue)?).await? {
                        outcome =
                            Err(Exit::new(Code::NothingToDo, format_args!("{queue:?} is not bound to {topic:?}")));
                    }
                }
                outcome
            }
            Self::Ls { topic } => list(client, topic, output).await,
            Self::Publish(args) => args.run(client, output).await,
        }
    }
}

async fn list(client: &Client, topic: Option<String>, output: &mut Output) -> Result {
    let (names, mut rows) = (client.topic_names().await?, Vec::new());
    if let Some(topic) = topic.as_ref().filter(|topic| !names.contains(topic)) {
        return Err(Exit::failed(format_args!("no queue is bound to {topic:?}; `coordq topic ls` lists the topics")));
    }
    for name in topic.map_or(names, |topic| vec![topic]) {
        let queues = client.topic::<Raw>(&name)?.queues().await?;
        match output.is_json {
            true => output.json(&json!({ "topic": name, "queues": queues })),
            false => rows.extend(queues.into_iter().map(|queue| (PLAIN, vec![name.clone(), queue]))),
        }
    }
    if !output.is_json {
        output.line(table(&["TOPIC", "QUEUE"], rows));
    }
    output.flush().await
}

impl Publish {
    async fn run(self, client: &Client, output: &mut Output) -> Result {
        let Self { topic, input, options, allow_unbound } = self;
        let topic = client.topic::<Raw>(&topic)?;
        let Some(payload) = input.payload().await? else {
            let publish = |lines: Vec<&[u8]>| {
                let publish = with_options!(options, topic.publish_all(lines));
                if allow_unbound { publish.allow_unbound() } else { publish }.into_future()
            };
            return publish_lines(publish, print, &options, output).await;
        };
        let publish = with_options!(options, topic.publish(payload));
        let publish = input.title.iter().fold(publish, |publish, title| publish.title(title));
        let receipts = if allow_unbound { publish.allow_unbound() } else { publish }.await?;
        print(output, &receipts);
        flush_ids(output).await;
        if !receipts.is_empty() && receipts.values().all(Receipt::is_duplicate) {
            return Err(Exit::new(Code::NothingToDo, "an equal message was published first, in each queue"));
        }
        Ok(())
    }
}

fn print(output: &mut Output, receipts: &BTreeMap<String, Receipt>) {
    receipts.iter().for_each(|(queue, receipt)| print_in(output, queue, receipt));
}

pub fn print_in(output: &mut Output, queue: &str, receipt: &Receipt) {
    let object = || json!({ "queue": queue, "id": receipt.id(), "duplicate": receipt.is_duplicate() });
    output.result(format_args!("{} {}", receipt.id(), printable(queue.as_bytes(), "")), object);
}
