//! A message as an observer sees it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde_json::{Map, Value};

use crate::api::payload::Raw;
use crate::message::{ErrorJson, MessageId, MessageJson, State};

/// A message as it was when it was read. Times are by the clock of whoever caused the event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The name of its queue.
    pub queue: String,
    /// The id that the publisher's receipt gave.
    pub id: MessageId,
    /// Where it is in its life.
    pub state: State,
    /// The title that makes it unique.
    pub title: Option<String>,
    /// The kind that routes it.
    pub kind: Option<String>,
    /// The key that orders it.
    pub key: Option<String>,
    /// Whether it is dead, and keeps the later messages of its key waiting.
    pub blocks_key: bool,
    /// Whether it is held, or will be once it has waited for its key or its parents.
    pub is_held: bool,
    /// The messages that it waits or waited for, until it is completed.
    pub parents: Vec<MessageId>,
    /// Whether it is dead because it was cancelled.
    pub is_cancelled: bool,
    /// What its handler has last [reported](crate::Job::report), while it is running.
    pub progress: Option<Value>,
    /// From 0 to 9.
    pub priority: u8,
    /// The headers that it was published with.
    pub headers: BTreeMap<String, String>,
    /// How many attempts it has spent.
    pub attempts: u32,
    /// How many times a consumer has died while holding it.
    pub crashes: u32,
    /// The last five, oldest first. For a dead message, the last says why it is dead.
    pub errors: Vec<ErrorInfo>,
    /// When it was published.
    pub published_at: SystemTime,
    /// When it came into its present state. A run that ended in a release or a crash does not count.
    pub entered_at: SystemTime,
    /// When it becomes ready, if it waits for a time.
    pub due_at: Option<SystemTime>,
    /// When it becomes dead if it has not started.
    pub expires_at: Option<SystemTime>,
    /// When its present or last run began.
    pub started_at: Option<SystemTime>,
    /// When it became dead or completed, or else when its last run ended.
    pub ended_at: Option<SystemTime>,
    /// The host of its present or last run.
    pub host: Option<String>,
    /// The [name](crate::Connect::name) of the client of that run.
    pub worker: Option<String>,
    /// What handlers and operators have merged into it.
    pub fields: Map<String, Value>,
    /// What it was completed with: JSON, unless that was [`Raw`].
    pub result: Option<Raw>,
    /// As stored: for a typed queue, JSON.
    pub payload: Raw,
}

/// In the shape that `coordq ls --json` prints, which `coordq import` also takes.
impl serde::Serialize for MessageInfo {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.clone().into_json().serialize(serializer)
    }
}

impl MessageInfo {
    pub(crate) fn into_json(self) -> MessageJson {
        let (payload, payload_base64) = MessageJson::text_or_base64(&self.payload);
        let (result, result_base64) = self.result.as_deref().map(MessageJson::text_or_base64).unwrap_or_default();
        MessageJson {
            id: Some(self.id),
            queue: Some(self.queue),
            state: Some(self.state.to_string()),
            title: self.title,
            kind: self.kind,
            key: self.key,
            blocks_key: self.blocks_key,
            after: self.parents,
            cancelled: self.is_cancelled,
            progress: Some(self.progress.unwrap_or_default()),
            priority: Some(self.priority),
            headers: self.headers,
            attempts: self.attempts,
            crashes: self.crashes,
            error: Some(self.errors.last().map(|error| error.text.clone())),
            errors: self
                .errors
                .into_iter()
                .map(|ErrorInfo { at, host, text }| ErrorJson { at: at.into(), host, error: text })
                .collect(),
            published_at: Some(self.published_at.into()),
            due_at: self.due_at.map(Into::into),
            expires_at: self.expires_at.map(Into::into),
            started_at: self.started_at.map(Into::into),
            ended_at: self.ended_at.map(Into::into),
            host: self.host,
            worker: self.worker,
            fields: self.fields,
            result: Some(result),
            result_base64,
            payload,
            payload_base64,
            ..MessageJson::default()
        }
    }
}

/// One failure of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ErrorInfo {
    /// When it was recorded.
    pub at: SystemTime,
    /// On which host.
    pub host: String,
    /// At most 1 KiB: the middle of a longer one is left out.
    pub text: String,
}
