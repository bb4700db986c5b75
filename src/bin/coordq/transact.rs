//! `coordq transact` and `coordq read`, and the JSON in which a transaction is written.

use std::collections::BTreeMap;

use coordq::{Client, ErrorKind, Job, Raw, Receipt};
use serde::Deserialize;
use serde_json::json;

use crate::exit::{Code, Exit, Result};
use crate::output::{Output, with_bytes};
use crate::parse;
use crate::publishing::{flush_ids, read_stdin};
use crate::topic::print_in;

const FORMAT: &str = r#"A transaction is a JSON object with any of these members:
  "check":   {"KEY": "VALUE"}   it commits only if each key has that value; null means that there is no such key
  "set":     {"KEY": "VALUE"}   null deletes the key
  "publish": [{"queue": "QUEUE", "payload": "TEXT"}]   each may have a title, kind, key, priority, delay and headers
  "result":  "TEXT"             for the message that `work --transact` or `poll --transact` acks with it
A key is an etcd key or a ZooKeeper path outside coordq's root."#;

/// Check and write keys of your own and publish to any queues, all or nothing; exit with 3 if a check fails
#[derive(clap::Args)]
#[command(after_help = FORMAT)]
pub struct Args {
    /// The transaction [default: all of stdin]
    #[arg(id = "transaction", value_name = "JSON")]
    text: Option<String>,
}

/// Print the value of a key of your own, as transactions see it; exit with 3 if it is not there
#[derive(clap::Args)]
pub struct Read {
    /// An etcd key or a ZooKeeper path outside coordq's root
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Plan {
    check: BTreeMap<String, Option<String>>,
    set: BTreeMap<String, Option<String>>,
    publish: Vec<Message>,
    result: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Message {
    queue: String,
    payload: String,
    title: Option<String>,
    kind: Option<String>,
    key: Option<String>,
    priority: Option<u8>,
    delay: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let plan = Plan::parse(&match self.text {
            Some(text) => text.into_bytes(),
            None => read_stdin("a transaction of over 512 KiB").await?,
        })?;
        if plan.result.is_some() {
            return Err(Exit::usage("only a transaction that acks a message can have a result"));
        }
        for (message, receipt) in plan.publish.iter().zip(plan.commit(client, None).await?) {
            print_in(output, &message.queue, &receipt);
        }
        flush_ids(output).await;
        Ok(())
    }
}

impl Read {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let value = client.transaction().get(&self.key).await?.ok_or_else(|| Exit::quiet(Code::NothingToDo))?;
        match output.is_json {
            true => output.json(&with_bytes(json!({ "key": self.key }), "value", &value)),
            false => output.bytes(&value, b""),
        }
        output.flush().await
    }
}

/// Acks `job` in the transaction that its command has printed.
pub async fn ack_in(client: &Client, job: &Job<Raw>, stdout: &[u8]) -> Result {
    if stdout.trim_ascii().is_empty() {
        return Err(Exit::failed("the command printed no transaction; {} is one that only acks"));
    }
    Plan::parse(stdout)?.commit(client, Some(job)).await.map(drop)
}

impl Plan {
    fn parse(text: &[u8]) -> Result<Self> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let mut json = serde_json::Deserializer::from_slice(text);
        let wrong = |cause: &dyn std::fmt::Display| Exit::usage(format_args!("that is not a transaction: {cause}"));
        if !text.trim_ascii().starts_with(b"{") {
            return Err(wrong(&"it is not a JSON object"));
        }
        let plan = serde_path_to_error::deserialize(&mut json).map_err(|cause| wrong(&cause))?;
        json.end().map(|()| plan).map_err(|cause| wrong(&cause))
    }

    async fn commit(&self, client: &Client, job: Option<&Job<Raw>>) -> Result<Vec<Receipt>> {
        loop {
            let mut transaction = client.transaction();
            for (key, value) in &self.check {
                if transaction.get(key).await?.as_deref() != value.as_ref().map(String::as_bytes) {
                    return Err(Exit::new(Code::NothingToDo, format_args!("the check of {key:?} has failed")));
                }
            }
            for (key, value) in &self.set {
                match value {
                    Some(value) => transaction.set(key, value),
                    None => transaction.delete(key),
                };
            }
            for message in &self.publish {
                transaction.publish(message.publish(client)?);
            }
            match (job, &self.result) {
                (Some(job), Some(result)) => drop(transaction.ack_with(job, Raw::from(result.clone().into_bytes()))),
                (Some(job), None) => drop(transaction.ack(job)),
                (None, _) => {}
            }
            match transaction.commit().await {
                // The key may have been given the same value.
                Err(error) if error.kind() == ErrorKind::Conflict => {}
                Err(error) if error.kind() == ErrorKind::TooLarge => return Err(Exit::usage(error)),
                outcome => return Ok(outcome?),
            }
        }
    }
}

impl Message {
    fn publish(&self, client: &Client) -> Result<coordq::Publish> {
        let delay = self
            .delay
            .as_deref()
            .map(parse::duration)
            .transpose()
            .map_err(|cause| Exit::usage(format_args!("delay: {cause}")))?;
        let mut publish = client.raw_queue(&self.queue)?.publish(&self.payload);
        publish = self.title.iter().fold(publish, |publish, title| publish.title(title));
        publish = self.kind.iter().fold(publish, |publish, kind| publish.kind(kind));
        publish = self.key.iter().fold(publish, |publish, key| publish.key(key));
        publish = self.priority.into_iter().fold(publish, coordq::Publish::priority);
        publish = delay.into_iter().fold(publish, coordq::Publish::delay);
        Ok(self.headers.iter().fold(publish, |publish, (name, value)| publish.header(name, value)))
    }
}
