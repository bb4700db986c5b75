//! The lines of an export: a header with the settings, then the schedules, the digests that last for a period, the
//! messages, and an end marker.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::draft::{Draft, Options, Unique};
use super::id::MessageId;
use super::json::{MessageJson, ParentJson, Time};
use super::parents::Losses;
use super::record::{ErrorRecord, KEPT_ERRORS, MessageRecord, Pointer, RunRecord, shorten};
use super::schedule::Schedule;
use super::tombstone::Loss;
use super::{fields, json_text};
use crate::base::env::ms_of;
use crate::base::{Error, Result};
use crate::schema::layout::Log;
use crate::schema::{Digest, Name, Priority, QueueId, Settings, SettingsRecord};

const VERSION: u64 = 1;
const UNIQUE: [(&str, Unique); 3] = [
    ("until-started", Unique::UntilStarted),
    ("until-ended", Unique::UntilEnded),
    ("while-running", Unique::WhileRunning),
];

/// One parsed line of an export.
pub(crate) enum ExportLine {
    /// `source` is the same in every export of one queue.
    Header {
        source: QueueId,
        settings: Settings,
    },
    Message(Box<Portable>),
    Digest(Digest, Pointer),
    Cron(Box<Schedule>),
    End,
}

/// A message that was read from an export, and belongs to no queue yet.
#[derive(Clone)]
pub(crate) struct Portable {
    pub id: MessageId,
    pub log: Log,
    /// The payload and options that the message would be published with.
    pub draft: Draft,
    /// The message's history, and the times at which it was published, is due and expires.
    pub past: MessageRecord,
    pub result: Option<Bytes>,
    /// The parents that must be imported too, each with what the child loses if that parent is missing. `None` if the
    /// line does not list them.
    pub needed_parents: Option<Vec<(MessageId, Loss)>>,
    /// Whether the line shows that the message's parents had completed.
    pub has_waited: bool,
}

#[derive(Deserialize)]
struct HeaderLine {
    source: String,
    settings: SettingsRecord,
}

#[derive(Serialize, Deserialize)]
struct DigestLine {
    digest: String,
    id: MessageId,
    made_at: Time,
    expires_at: Time,
    #[serde(default)]
    scoped: bool,
}

pub(crate) fn header(name: &Name, source: QueueId, settings: &Settings) -> String {
    let settings = SettingsRecord::from(settings);
    json!({ "coordq_export": VERSION, "queue": name.as_str(), "source": source.to_string(), "settings": settings })
        .to_string()
}

pub(crate) fn end() -> String {
    json!({ "end": true }).to_string()
}

pub(crate) fn digest(
    digest: String,
    id: MessageId,
    made_at: SystemTime,
    expires_at: SystemTime,
    scoped: bool,
) -> String {
    json!(DigestLine { digest, id, made_at: Time(ms_of(made_at)), expires_at: Time(ms_of(expires_at)), scoped })
        .to_string()
}

pub(crate) fn cron(schedule: &Schedule) -> String {
    json!({ "cron": schedule }).to_string()
}

/// How an export spells a message's uniqueness.
pub(crate) fn name_of_unique(unique: Option<Unique>) -> &'static str {
    UNIQUE.iter().find(|(_, known)| Some(*known) == unique).map_or("no", |(name, _)| name)
}

impl ExportLine {
    /// Parses one line. A message that has no id is given `spare_id`.
    pub(crate) fn parse(text: &[u8], spare_id: MessageId, now_ms: u64) -> Result<Self> {
        fn read<T: serde::de::DeserializeOwned>(object: Value) -> Result<T> {
            serde_path_to_error::deserialize(object).map_err(Error::invalid)
        }
        let (object, fields) = split_off_fields(text)?;
        if let Some(version) = object.get("coordq_export") {
            if *version != VERSION {
                return Err(Error::invalid(format_args!(
                    "the export has version {version}, and this coordq reads {VERSION}"
                )));
            }
            let HeaderLine { source, settings } = read(object)?;
            let source = QueueId::parse(&source)
                .ok_or_else(|| Error::invalid("its source is not a queue id as an export writes it"))?;
            Ok(Self::Header { source, settings: settings.try_into()? })
        } else if object.get("digest").is_some() {
            let DigestLine { digest, id, made_at, expires_at, scoped } = read(object)?;
            let mut pointer = Pointer::to(id);
            (pointer.made_at_ms, pointer.expires_at_ms, pointer.is_scoped) = (made_at.0, Some(expires_at.0), scoped);
            Ok(Self::Digest(Digest::parse(&digest).ok_or_else(|| Error::invalid("its digest is malformed"))?, pointer))
        } else if let Some(schedule) = object.get("cron") {
            read::<Schedule>(schedule.clone())?.checked().map(|schedule| Self::Cron(Box::new(schedule)))
        } else if object == json!({ "end": true }) {
            Ok(Self::End)
        } else {
            Ok(Self::Message(Box::new(read::<MessageJson>(object)?.into_portable(fields, spare_id, now_ms)?)))
        }
    }
}

/// Splits a line into its JSON object without `fields`, and the text of `fields`. The fields stay as text because they
/// may be nested deeper than a [`Value`] can be.
fn split_off_fields(line: &[u8]) -> Result<(Value, Option<&str>)> {
    let without_position = |cause: &serde_json::Error| cause.to_string().split(" at line ").next().map(str::to_owned);
    let line = std::str::from_utf8(line)
        .map_err(|cause| Error::invalid(format_args!("it is not UTF-8 at column {}", cause.valid_up_to() + 1)))?;
    let members = json_text::members(line).map_err(|cause| {
        let (what, column) = (without_position(&cause).unwrap_or_default(), cause.column());
        Error::invalid(format_args!("it is not one whole JSON object: {what} at column {column}"))
    })?;
    let mut members = members.ok_or_else(|| Error::invalid("it is not a JSON object"))?;
    let fields = members.remove("fields");
    let read = |(name, json): (String, &str)| match serde_json::from_str(json) {
        Ok(value) => Ok((name, value)),
        Err(cause) => Err(Error::invalid(format_args!("{name:?}: {}", without_position(&cause).unwrap_or_default()))),
    };
    Ok((members.into_iter().map(read).collect::<Result<Map<_, _>>>()?.into(), fields))
}

impl MessageJson {
    fn into_portable(self, fields: Option<&str>, spare_id: MessageId, now_ms: u64) -> Result<Portable> {
        let priority = self.priority.map_or(Ok(Priority::default()), Priority::new)?;
        let state = self.state.map(|state| state.to_ascii_lowercase());
        let (mut losses, mut needed) = (Losses::default(), Vec::new());
        for ParentJson { id, state } in self.waits_for.iter().flatten().filter(|_| !self.after.is_empty()) {
            match state.as_str() {
                ParentJson::REMOVED => losses.note(*id, Loss::Message),
                ParentJson::RESULT_LOST => losses.note(*id, Loss::Result),
                "completed" => needed.push((*id, Loss::Result)),
                _ => needed.push((*id, Loss::Message)),
            }
        }
        let has_waited =
            self.id.is_some() && matches!(state.as_deref(), Some("ready" | "running" | "retrying" | "scheduled"));
        let needed_parents = self.waits_for.is_some().then_some(needed);
        let log = match state.as_deref() {
            None | Some("waiting") if self.due_at.is_some() => Log::Scheduled,
            None | Some("ready" | "running" | "waiting") => Log::Ready(priority),
            Some(state) => (Log::NOT_READY.into_iter().find(|log| log.state() == state))
                .ok_or_else(|| Error::invalid(format_args!("{state:?} is not a state")))?,
        };
        if log.is_timed() && self.due_at.is_none() {
            return Err(Error::invalid(format_args!("a message that is {} needs a due_at", log.state())));
        }
        let unique = match self.unique.as_deref() {
            None => self.title.as_ref().map(|_| Unique::UntilEnded),
            Some("no") => None,
            Some(name) => Some(
                UNIQUE
                    .iter()
                    .find(|(known, _)| name.eq_ignore_ascii_case(known))
                    .ok_or_else(|| Error::invalid("unique must be no, until-started, until-ended or while-running"))?
                    .1,
            ),
        };
        // Only a new message's header names are checked. A stored message may have headers from a trace propagator, whose
        // names can be anything.
        if self.id.is_none() {
            self.headers.keys().try_for_each(|name| Name::new("header name", name).map(drop))?;
        }
        let options = Options {
            title: self.title.map(|title| Name::new("title", &title)).transpose()?,
            kind: self.kind.map(|kind| Name::new("kind", &kind)).transpose()?,
            key: self.key.as_deref().map(|key| Name::new("key", key)).transpose()?,
            parents: if log == Log::Completed { Vec::new() } else { self.after },
            priority,
            headers: self.headers,
            max_attempts: self.max_attempts.flatten(),
            is_kept: self.keep.unwrap_or(false),
            losses,
            unique,
            ..Options::default()
        };
        let payload =
            bytes("payload", self.payload, self.payload_base64)?.ok_or_else(|| Error::invalid("it has no payload"))?;
        let result = bytes("result", self.result.flatten(), self.result_base64)?;
        if result.is_some() && log != Log::Completed {
            return Err(Error::invalid("only a completed message can have a result"));
        }

        let (ms, ended_at_ms) =
            (|time: Option<Time>| time.map(|time| time.0), self.ended_at.map_or(now_ms, |time| time.0));
        let errors = self.errors[self.errors.len().saturating_sub(KEPT_ERRORS)..].iter();
        let errors = errors.map(|e| ErrorRecord { at_ms: e.at.0, host: shorten(&e.host), text: shorten(&e.error) });
        let [host, worker] = [self.host, self.worker].map(|name| shorten(&name.unwrap_or_default()));
        let mut past = MessageRecord {
            is_cancelled: self.cancelled && log == Log::Dead,
            dependency: super::parents::describe(&options.parents, options.losses)
                .map(|(dependency, _)| Box::new(dependency)),
            key: self.key,
            published_at_ms: ms(self.published_at).unwrap_or(now_ms),
            due_at_ms: ms(self.due_at).filter(|_| log.is_timed() || log == Log::Held),
            expires_at_ms: ms(self.expires_at),
            attempts: self.attempts,
            crashes: self.crashes,
            errors: errors.collect(),
            fields: fields.map(fields::restore).transpose()?.unwrap_or_default(),
            result_bytes: result.as_ref().map(|result| result.len() as u32),
            last_run: ms(self.started_at)
                .map(|started_at_ms| Box::new(RunRecord { host, worker, started_at_ms, ended_at_ms })),
            ended_at_ms: log.has_ended().then_some(ended_at_ms),
            ..MessageRecord::default()
        };
        let mut log = past.route(log);
        if log == Log::Dead && self.blocks_key && past.key.is_some() {
            (past, log) = (past.bound_for(Some(log)), Log::Waiting);
        }
        let draft = Draft { payload, options: options.checked()?.into() };
        Ok(Portable { id: self.id.unwrap_or(spare_id), log, draft, past, result, needed_parents, has_waited })
    }
}

/// Decodes the payload or result called `name`, which a line gives either as text or in base 64.
fn bytes(name: &str, text: Option<String>, base64: Option<String>) -> Result<Option<Bytes>> {
    let bytes = match (text, base64) {
        (Some(_), Some(_)) => return Err(Error::invalid(format_args!("it has both {name} and {name}_base64"))),
        (text, None) => text.map(String::into_bytes),
        (None, Some(base64)) => Some(
            BASE64_STANDARD.decode(base64).map_err(|cause| Error::invalid(format_args!("{name}_base64: {cause}")))?,
        ),
    };
    Draft::check_size(bytes.as_ref().map_or(0, Vec::len)).map_err(|error| error.during(name))?;
    Ok(bytes.map(Bytes::from))
}

impl Portable {
    /// How the message is unique, and its digest. Unlike a draft, an imported message can have a title and not be unique.
    pub(crate) fn uniqueness(&self) -> Option<(Unique, Digest)> {
        self.draft.options.unique.and_then(|_| self.draft.uniqueness())
    }

    /// A copy that keeps the title but is not unique, for a queue in which an equal message holds the digest.
    pub(crate) fn without_uniqueness(&self) -> Self {
        let options = Options { unique: None, ..(*self.draft.options).clone() }.into();
        Self { draft: Draft { options, ..self.draft.clone() }, ..self.clone() }
    }

    pub(crate) fn add_losses(&mut self, found: Losses) {
        let Losses { removed, without_result } = self.draft.options.losses;
        let losses =
            Losses { removed: removed.or(found.removed), without_result: without_result.or(found.without_result) };
        self.draft.options = Options { losses, ..(*self.draft.options).clone() }.into();
    }

    /// The digest that the message holds in its present state.
    pub(crate) fn digest(&self) -> Option<Digest> {
        self.uniqueness()
            .filter(|&(unique, _)| unique != Unique::WhileRunning && self.past.ended_at_ms.is_none())
            .map(|(_, digest)| digest)
    }
}
