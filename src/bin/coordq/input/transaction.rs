//! Parsing and committing a transaction that a user has written as JSON.

use std::collections::BTreeMap;

use coordq::{Client, ErrorKind, Job, Raw, Receipt};
use serde::Deserialize;

use crate::input::parse;
use crate::output::exit::{Code, Exit, Result};

/// A transaction in the JSON format that `coordq transact --help` describes.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Plan {
    check: BTreeMap<String, Option<String>>,
    set: BTreeMap<String, Option<String>>,
    pub publish: Vec<Message>,
    pub result: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    pub queue: String,
    payload: String,
    title: Option<String>,
    kind: Option<String>,
    key: Option<String>,
    priority: Option<u8>,
    delay: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

/// Acks `job` in the transaction that its command has printed.
pub async fn ack_in(client: &Client, job: &Job<Raw>, stdout: &[u8]) -> Result {
    if stdout.trim_ascii().is_empty() {
        return Err(Exit::failed("the command printed no transaction; {} is one that only acks"));
    }
    Plan::parse(stdout)?.commit(client, Some(job)).await.map(drop)
}

impl Plan {
    pub fn parse(text: &[u8]) -> Result<Self> {
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let mut json = serde_json::Deserializer::from_slice(text);
        let wrong = |cause: &dyn std::fmt::Display| Exit::usage(format_args!("that is not a transaction: {cause}"));
        if !text.trim_ascii().starts_with(b"{") {
            return Err(wrong(&"it is not a JSON object"));
        }
        let plan = serde_path_to_error::deserialize(&mut json).map_err(|cause| wrong(&cause))?;
        json.end().map(|()| plan).map_err(|cause| wrong(&cause))
    }

    pub async fn commit(&self, client: &Client, job: Option<&Job<Raw>>) -> Result<Vec<Receipt>> {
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
                // A checked key was written, but perhaps with the same value, so run the checks again.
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
