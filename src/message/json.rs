//! A message as JSON. `coordq ls --json` and an export write the same object, so a listing can be imported too.

use std::collections::BTreeMap;
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::id::MessageId;
use super::{fields, json_text};
use crate::base::env::{ms_of, time_from_ms};

/// The JSON form of a message. A field that is skipped when it is `None` appears only in a listing, or only in an export.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MessageJson {
    pub id: Option<MessageId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    pub state: Option<String>,
    pub title: Option<String>,
    pub kind: Option<String>,
    pub key: Option<String>,
    pub blocks_key: bool,
    pub after: Vec<MessageId>,
    pub cancelled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<Vec<ParentJson>>,
    pub priority: Option<u8>,
    pub headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<Option<u32>>,
    pub attempts: u32,
    pub crashes: u32,
    /// The text of the last of `errors`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Option<String>>,
    pub errors: Vec<ErrorJson>,
    pub published_at: Option<Time>,
    pub due_at: Option<Time>,
    pub expires_at: Option<Time>,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub host: Option<String>,
    pub worker: Option<String>,
    /// Empty in an export and an import, which handle the fields separately, as text.
    pub fields: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload_base64: Option<String>,
}

/// A parent with its state, as `coordq get --json` writes it. An export has two more states, for a parent that is gone.
#[derive(Serialize, Deserialize)]
pub(crate) struct ParentJson {
    pub id: MessageId,
    pub state: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ErrorJson {
    pub at: Time,
    pub host: String,
    pub error: String,
}

/// A time in milliseconds since the Unix epoch, written as RFC 3339.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Time(pub u64);

impl ParentJson {
    pub(crate) const REMOVED: &str = "removed";
    pub(crate) const RESULT_LOST: &str = "result-lost";
}

impl MessageJson {
    /// Gives `bytes` as text or, if they are not UTF-8, in base 64.
    pub(crate) fn text_or_base64(bytes: &[u8]) -> (Option<String>, Option<String>) {
        match std::str::from_utf8(bytes) {
            Ok(text) => (Some(text.to_owned()), None),
            Err(_) => (None, Some(BASE64_STANDARD.encode(bytes))),
        }
    }

    /// The message as one line of JSON, with `stored_fields` in place of `self.fields`, which must be empty.
    pub(crate) fn to_line(&self, stored_fields: &str) -> String {
        // Quotes in strings are escaped and headers hold only strings, so nothing else in the line looks like the empty
        // fields.
        let fields = format!(r#""fields":{}"#, json_text::object(&fields::texts(stored_fields)));
        serde_json::to_string(self).expect("every key is text").replacen(r#""fields":{}"#, &fields, 1)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(ms_of(time))
    }
}

impl From<Time> for String {
    fn from(Time(ms): Time) -> Self {
        humantime::format_rfc3339_millis(time_from_ms(ms)).to_string()
    }
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let time = text.parse::<jiff::Timestamp>().and_then(SystemTime::try_from);
        // jiff's range ends a day before the end of the year 9999, but stored times go on to the end of that year.
        time.or_else(|_| humantime::parse_rfc3339(&text))
            .map(Self::from)
            .map_err(|_| format!("{text:?} is not a time with a zone, such as 2030-01-31T09:00:00Z"))
    }
}
