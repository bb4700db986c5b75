//! `MessageInfo`: a message as listings and lookups show it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde_json::{Map, Value};

use crate::api::payload::Raw;
use crate::message::{ErrorJson, MessageId, MessageJson, State};

/// A message as it was when it was read. Times are by the clock of whoever caused the event.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The name of the message's queue.
    pub queue: String,
    /// The message's id, as given in the publisher's receipt.
    pub id: MessageId,
    /// The message's state.
    pub state: State,
    /// The title that makes the message unique.
    pub title: Option<String>,
    /// The kind that routes the message.
    pub kind: Option<String>,
    /// The message's ordering key.
    pub key: Option<String>,
    /// Whether the message is dead and blocks its key, so that later messages with that key wait.
    pub blocks_key: bool,
    /// Whether the message is held, or will be held once it has waited for its key or its parents.
    pub is_held: bool,
    /// The parents that the message waits or waited for. Empty once the message is completed.
    pub parents: Vec<MessageId>,
    /// Whether the message is dead because it was cancelled.
    pub is_cancelled: bool,
    /// The progress that the handler last [reported](crate::Job::report), while the message is running.
    pub progress: Option<Value>,
    /// The message's priority, from 0 to 9.
    pub priority: u8,
    /// The headers that the message was published with.
    pub headers: BTreeMap<String, String>,
    /// How many attempts the message has spent.
    pub attempts: u32,
    /// How many times a consumer has died while holding the message.
    pub crashes: u32,
    /// The last five errors, oldest first. For a dead message, the last error says why it is dead.
    pub errors: Vec<ErrorInfo>,
    /// When the message was published.
    pub published_at: SystemTime,
    /// When the message entered its present state. A run that ended in a release or a crash does not count.
    pub entered_at: SystemTime,
    /// When the message becomes ready, if it waits for a time.
    pub due_at: Option<SystemTime>,
    /// When the message becomes dead if it has not started.
    pub expires_at: Option<SystemTime>,
    /// When the message's present or last run began.
    pub started_at: Option<SystemTime>,
    /// When the message became dead or completed, or else when its last run ended.
    pub ended_at: Option<SystemTime>,
    /// The host of the message's present or last run.
    pub host: Option<String>,
    /// The [name](crate::Connect::name) of the client of that run.
    pub worker: Option<String>,
    /// The fields that handlers and operators have merged into the message.
    pub fields: Map<String, Value>,
    /// The result that the message was completed with. It is JSON, unless it was given as [`Raw`].
    pub result: Option<Raw>,
    /// The payload as it is stored, which is JSON for a typed queue.
    pub payload: Raw,
}

/// Serializes in the shape that `coordq ls --json` prints, which `coordq import` also takes.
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
    /// When the failure was recorded.
    pub at: SystemTime,
    /// The host that recorded the failure.
    pub host: String,
    /// The error's text, of at most 1 KiB. The middle of a longer text is left out.
    pub text: String,
}
