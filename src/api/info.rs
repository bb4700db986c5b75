//! A message as an observer sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::SystemTime;

use serde_json::{Map, Value};

use super::Raw;
use crate::codec;
use crate::env::time_from_ms;
use crate::error::Result;
use crate::layout::Log;
use crate::message::{Lock, MessageId, Slot, Stored, fields, parents};
use crate::name::Name;
use crate::owner::{OwnerRecord, read_records};
use crate::store::{Freshness, Path, Store};
use crate::token::OwnerId;

/// Where a message is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Waiting for a consumer.
    Ready,
    /// Claimed by a consumer.
    Running,
    /// Due later.
    Scheduled,
    /// Failed, and due again later.
    Retrying,
    /// Waiting for a person or a program to let it go.
    Held,
    /// Given up on. It is kept until it is retried or removed.
    Dead,
    /// Done, and kept.
    Completed,
    /// Waiting for its turn on its key, or for its parents.
    Waiting,
}

impl State {
    /// Every state, in the order in which they are listed.
    pub const ALL: &[Self] = &[
        Self::Ready,
        Self::Running,
        Self::Scheduled,
        Self::Retrying,
        Self::Held,
        Self::Dead,
        Self::Completed,
        Self::Waiting,
    ];

    pub(super) fn of(log: Log, is_locked: bool) -> Self {
        match log {
            Log::Ready(_) if is_locked => Self::Running,
            Log::Ready(_) => Self::Ready,
            Log::Scheduled => Self::Scheduled,
            Log::Retrying => Self::Retrying,
            Log::Held => Self::Held,
            Log::Dead => Self::Dead,
            Log::Completed => Self::Completed,
            Log::Waiting => Self::Waiting,
        }
    }

    /// Its name, in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ready => Log::Ready(Default::default()).state(),
            Self::Running => "running",
            Self::Scheduled => Log::Scheduled.state(),
            Self::Retrying => Log::Retrying.state(),
            Self::Held => Log::Held.state(),
            Self::Dead => Log::Dead.state(),
            Self::Completed => Log::Completed.state(),
            Self::Waiting => Log::Waiting.state(),
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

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

/// A message with all that belongs to it.
pub(super) struct Whole {
    pub message: Stored,
    pub state: State,
    pub payload: Raw,
    pub result: Option<Raw>,
    pub parents: Vec<MessageId>,
    lock: Option<Lock>,
}

/// Leaves out those that are gone, and reports and counts those that cannot be read.
pub(super) async fn read_whole(store: &(dyn Store + 'static), slots: &[(Slot, State)]) -> Result<(Vec<Whole>, usize)> {
    let parts = |(slot, state): &(Slot, State)| {
        let result = (*state == State::Completed).then(|| slot.bucket.queue.result(slot.label.uid));
        [Some(slot.path.clone()), slot.body(), result, (*state == State::Running).then(|| slot.lock())]
    };
    let paths: Vec<Path> = slots.iter().flat_map(parts).flatten().collect();
    let mut nodes = store.read_all(&paths, Freshness::Monotonic).await?.into_iter();
    let (mut found, mut unreadable) = (Vec::new(), 0);
    for listed @ (slot, state) in slots {
        let [Some(node), body, result, lock] = parts(listed).map(|path| path.and_then(|_| nodes.next()?)) else {
            continue;
        };
        let decoded =
            Stored::decode(slot.clone(), &node).and_then(|message| Ok((Raw(message.payload(body)?), message)));
        let Some((payload, message)) = codec::or_report(decoded) else {
            unreadable += 1;
            continue;
        };
        let lock = lock.and_then(|lock| codec::or_report(codec::decode(&slot.lock(), &lock)));
        found.push(Whole {
            message,
            state: *state,
            payload,
            result: result.map(|node| Raw(node.data)),
            parents: Vec::new(),
            lock,
        });
    }
    // A list never changes, and goes only when its message ends.
    let paths: Vec<Path> = found.iter().filter_map(|whole| whole.message.parents()).collect();
    let mut lists = paths.iter().zip(store.read_all(&paths, Freshness::Monotonic).await?);
    found.retain_mut(|whole| match whole.message.parents().and_then(|_| lists.next()) {
        Some((path, node @ Some(_))) => {
            let parents = codec::or_report(parents::decode(path, node.as_ref()));
            unreadable += usize::from(parents.is_none());
            parents.map(|parents| whole.parents = parents).is_some()
        }
        list => list.is_none(),
    });
    Ok((found, unreadable))
}

pub(super) async fn read(
    store: &(dyn Store + 'static),
    queue: &Name,
    slots: &[(Slot, State)],
) -> Result<Vec<MessageInfo>> {
    let describe = |mut whole: Whole| {
        let lock = whole.lock.take();
        (describe(queue, whole), lock)
    };
    let found: Vec<_> = read_whole(store, slots).await?.0.into_iter().map(describe).collect();
    let owners: BTreeSet<OwnerId> = found.iter().filter_map(|(_, lock)| Some(OwnerId(lock.as_ref()?.owner))).collect();
    let owners: BTreeMap<OwnerId, OwnerRecord> =
        read_records(store, &Vec::from_iter(owners)).await?.into_iter().collect();
    let with_present_run = |(mut info, lock): (MessageInfo, Option<Lock>)| {
        if let Some(lock) = lock {
            info.progress = lock.progress.and_then(|json| serde_json::from_str(&json).ok());
            let owner = owners.get(&OwnerId(lock.owner));
            (info.started_at, info.ended_at) = (Some(time_from_ms(lock.claimed_at_ms)), None);
            (info.host, info.worker) =
                (owner.map(|owner| owner.host.clone()), owner.and_then(|owner| named(&owner.name)));
        }
        info
    };
    Ok(found.into_iter().map(with_present_run).collect())
}

pub(super) fn named(worker: &str) -> Option<String> {
    (!worker.is_empty()).then(|| worker.to_owned())
}

fn describe(queue: &Name, Whole { message, state, payload, result, parents, .. }: Whole) -> MessageInfo {
    let (id, record) = (message.id(), message.record);
    let (priority, run) = (record.priority().level(), record.last_run);
    let errors = record.errors.into_iter().map(|e| ErrorInfo { at: time_from_ms(e.at_ms), host: e.host, text: e.text });
    MessageInfo {
        queue: queue.as_str().to_owned(),
        id,
        state,
        title: record.title,
        kind: record.kind,
        key: record.key,
        blocks_key: state == State::Dead && record.turn.is_some(),
        parents,
        is_cancelled: record.is_cancelled,
        progress: None,
        priority,
        headers: record.headers,
        attempts: record.attempts,
        crashes: record.crashes,
        errors: errors.collect(),
        published_at: time_from_ms(record.published_at_ms),
        due_at: record.due_at_ms.map(time_from_ms),
        expires_at: record.expires_at_ms.map(time_from_ms),
        started_at: run.as_ref().map(|run| time_from_ms(run.started_at_ms)),
        ended_at: record.ended_at_ms.or(run.as_ref().map(|run| run.ended_at_ms)).map(time_from_ms),
        worker: run.as_ref().and_then(|run| named(&run.worker)),
        host: run.map(|run| run.host),
        fields: if record.fields.is_empty() { Map::new() } else { fields::parse(&record.fields) },
        result,
        payload,
    }
}
