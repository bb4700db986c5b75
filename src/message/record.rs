//! The records that are stored for a message: its own record, its locks, and the pointers in index nodes and digests.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::id::MessageId;
use super::parents::Dependency;
use crate::base::Result;
use crate::schema::layout::{Log, Place};
use crate::schema::{Priority, QueueId, Uid, codec};
use crate::store::{Node, Path};

/// The bytes of ZooKeeper's heap that a node takes, in addition to its data.
pub(crate) const NODE_BYTES: u64 = 450;
/// Above this size, a JVM with a small heap rounds a value up to a whole MiB.
const HUMONGOUS_BYTES: usize = 500 * 1024;

pub(super) const KEPT_ERRORS: usize = 5;
const MAX_ERROR_BYTES: usize = 1024;
const MAX_ERROR_BYTES_OVER_BUDGET: usize = 128;

/// The record in a message's own node. A plain message has only the first two fields.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct MessageRecord {
    #[prost(uint64, tag = "1")]
    pub published_at_ms: u64,
    /// Empty if the payload is in a body node.
    #[prost(bytes = "bytes", tag = "2")]
    pub payload: Bytes,
    #[prost(uint32, tag = "3")]
    pub body_bytes: u32,
    #[prost(string, optional, tag = "4")]
    pub title: Option<String>,
    #[prost(string, optional, tag = "5")]
    pub kind: Option<String>,
    /// How many times an owner died while holding the message, whether or not the message had started.
    #[prost(uint32, tag = "6")]
    pub crashes: u32,
    /// The stored form of [`origin`](Self::origin).
    #[prost(string, optional, tag = "7")]
    pub(crate) origin_text: Option<String>,
    #[prost(uint32, optional, tag = "8")]
    pub priority_level: Option<u32>,
    #[prost(btree_map = "string, string", tag = "9")]
    pub headers: BTreeMap<String, String>,
    /// How many attempts the message has spent.
    #[prost(uint32, tag = "10")]
    pub attempts: u32,
    #[prost(uint32, optional, tag = "11")]
    pub max_attempts: Option<u32>,
    /// The last few errors, oldest first.
    #[prost(message, repeated, tag = "12")]
    pub errors: Vec<ErrorRecord>,
    #[prost(uint64, optional, tag = "13")]
    pub due_at_ms: Option<u64>,
    /// No attempt starts at or after this time.
    #[prost(uint64, optional, tag = "14")]
    pub expires_at_ms: Option<u64>,
    #[prost(message, optional, boxed, tag = "15")]
    pub unique: Option<Box<Uniqueness>>,
    /// A JSON object, or empty.
    #[prost(string, tag = "16")]
    pub fields: String,
    /// The size of the result, which is in a node of its own.
    #[prost(uint32, optional, tag = "17")]
    pub result_bytes: Option<u32>,
    #[prost(message, optional, boxed, tag = "18")]
    pub last_run: Option<Box<RunRecord>>,
    /// Whether the message is kept once it completes, whatever the queue's settings.
    #[prost(bool, tag = "19")]
    pub is_kept: bool,
    /// When the message became dead or completed.
    #[prost(uint64, optional, tag = "20")]
    pub ended_at_ms: Option<u64>,
    #[prost(string, optional, tag = "21")]
    pub key: Option<String>,
    /// The message's position in its key's wait list. Set only while the message has the turn.
    #[prost(uint64, optional, tag = "22")]
    pub turn: Option<u64>,
    /// Set if the message has parents, until the message completes.
    #[prost(message, optional, boxed, tag = "23")]
    pub dependency: Option<Box<Dependency>>,
    /// The stored form of [`next_log`](Self::next_log).
    #[prost(string, optional, tag = "24")]
    pub(crate) next_log_text: Option<String>,
    /// Whether the message is dead because it was cancelled.
    #[prost(bool, tag = "25")]
    pub is_cancelled: bool,
    /// When the message entered its present log. `None` if it was published there.
    #[prost(uint64, optional, tag = "26")]
    pub moved_at_ms: Option<u64>,
    /// How many of the `crashes` happened while the message is known to have been running.
    #[prost(uint32, tag = "27")]
    pub crashes_running: u32,
    /// Whether the message was the only one running in its process at the last of the `crashes_running`.
    #[prost(bool, tag = "28")]
    pub has_crashed_alone: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct ErrorRecord {
    #[prost(uint64, tag = "1")]
    pub at_ms: u64,
    #[prost(string, tag = "2")]
    pub host: String,
    #[prost(string, tag = "3")]
    pub text: String,
}

/// Where and when a message last ran.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct RunRecord {
    #[prost(string, tag = "1")]
    pub host: String,
    #[prost(string, tag = "2")]
    pub worker: String,
    #[prost(uint64, tag = "3")]
    pub started_at_ms: u64,
    #[prost(uint64, tag = "4")]
    pub ended_at_ms: u64,
}

/// The digest of a unique message, if the digest's life is tied to the message. A digest that lasts for a period is not
/// recorded here.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Uniqueness {
    #[prost(string, tag = "1")]
    pub digest: String,
    /// Whether the digest is freed when the message starts. Otherwise the digest lasts until the message ends.
    #[prost(bool, tag = "2")]
    pub ends_at_start: bool,
}

impl MessageRecord {
    /// The bucket that the message's id names, if the message has left that bucket.
    pub(crate) fn origin(&self) -> Option<Place> {
        Place::parse(self.origin_text.as_ref()?)
    }

    pub(super) fn set_origin(&mut self, origin: Place) {
        self.origin_text = Some(origin.to_string());
    }

    /// Whether the message has left the bucket that its id names, and so has an index node.
    pub(crate) fn has_moved(&self) -> bool {
        self.origin_text.is_some()
    }

    /// Whether the message has ever been claimed by a consumer that then crashed.
    pub(crate) fn is_suspect(&self) -> bool {
        self.crashes > 0
    }

    pub(crate) fn entered_at_ms(&self) -> u64 {
        self.moved_at_ms.unwrap_or(self.published_at_ms)
    }

    pub(crate) fn has_expired(&self, now_ms: u64) -> bool {
        self.expires_at_ms.is_some_and(|expiry_ms| expiry_ms <= now_ms)
    }

    /// Adds an error, and drops the oldest errors beyond [`KEPT_ERRORS`].
    pub(super) fn add_error(&mut self, at_ms: u64, host: &str, text: &str) {
        self.errors.drain(..self.errors.len().saturating_sub(KEPT_ERRORS - 1));
        self.errors.push(ErrorRecord { at_ms, host: host.to_owned(), text: shorten(text) });
    }

    /// Keeps only the last error, cut short. This is for a root that is over its budget.
    pub(super) fn keep_least_of_errors(&mut self) {
        if let Some(last) = self.errors.pop() {
            self.errors = vec![ErrorRecord { text: shorten_to(&last.text, MAX_ERROR_BYTES_OVER_BUDGET), ..last }];
        }
    }

    /// How many bytes of the root's budget the message takes.
    pub(crate) fn footprint(&self) -> u64 {
        NODE_BYTES + (self.bytes() + self.overhead()) as u64
    }

    /// The bytes that the message takes in the store in addition to its own node and its [`bytes`](Self::bytes). These
    /// are mainly its names and its other nodes.
    pub(crate) fn overhead(&self) -> usize {
        let names: usize = [&self.title, &self.kind, &self.key].into_iter().flatten().map(String::len).sum();
        let history = self.errors.iter().map(|error| error.host.len() + 16).sum::<usize>()
            + self.last_run.as_ref().map_or(0, |run| run.host.len() + run.worker.len() + 24);
        let values = [self.body_bytes, self.result_bytes.unwrap_or(0)].map(|bytes| bytes as usize);
        let rounding: usize = values.into_iter().filter(|&bytes| bytes > HUMONGOUS_BYTES).sum();
        let has_digest = self.unique.is_some() && self.ended_at_ms.is_none();
        let has_node =
            [self.body_bytes > 0, self.result_bytes.is_some(), self.has_moved(), self.key.is_some(), has_digest];
        let nodes = has_node.into_iter().filter(|&has| has).count()
            + self.dependency.as_ref().map_or(0, |dependency| dependency.nodes());
        names + history + rounding + nodes * NODE_BYTES as usize
    }

    pub(crate) fn payload_bytes(&self) -> usize {
        self.payload.len() + self.body_bytes as usize
    }

    /// The bytes that count against the queue's `max_bytes`: everything whose size is up to the user.
    pub(crate) fn bytes(&self) -> usize {
        let headers = header_bytes(&self.headers);
        let errors: usize = self.errors.iter().map(|error| error.text.len()).sum();
        self.payload_bytes() + headers + errors + self.fields.len() + self.side_bytes()
    }

    /// The bytes of the message's result and of its list of parents.
    pub(super) fn side_bytes(&self) -> usize {
        self.result_bytes.unwrap_or(0) as usize
            + self.dependency.as_ref().map_or(0, |dependency| dependency.list_bytes as usize)
    }

    /// Sets [`next_log`](Self::next_log).
    pub(super) fn bound_for(self, log: Option<Log>) -> Self {
        Self { next_log_text: log.map(|log| log.to_string()), ..self }
    }

    /// The log that a waiting message goes to when its wait ends. `None` if that depends only on the message's due time.
    pub(crate) fn next_log(&self) -> Option<Log> {
        Log::parse(self.next_log_text.as_ref()?).filter(|log| matches!(log, Log::Held | Log::Retrying | Log::Dead))
    }

    /// Returns the log to put the message in when it is bound for `log`. That is the waiting log if the message must
    /// first wait for its turn or its parents. Also updates [`next_log`](Self::next_log).
    pub(super) fn route(&mut self, log: Log) -> Log {
        let lacks_turn = self.key.is_some() && self.turn.is_none();
        let waits =
            !log.has_ended() && (lacks_turn || self.dependency.as_ref().is_some_and(|dependency| !dependency.is_met));
        self.next_log_text = (waits && matches!(log, Log::Held | Log::Retrying)).then(|| log.to_string());
        if waits { Log::Waiting } else { log }
    }

    pub(crate) fn priority(&self) -> Priority {
        self.priority_level.and_then(|level| Priority::new(level.try_into().ok()?).ok()).unwrap_or_default()
    }
}

pub(super) fn header_bytes(headers: &BTreeMap<String, String>) -> usize {
    headers.iter().map(|(name, value)| name.len() + value.len()).sum()
}

/// Cuts an error's text to the length that is stored.
pub(crate) fn shorten(text: &str) -> String {
    shorten_to(text, MAX_ERROR_BYTES)
}

/// Cuts out the middle of a long text, because an error usually says what failed at its start, and why at its end.
fn shorten_to(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let half = (max_bytes - '…'.len_utf8()) / 2;
    let head = (0..=half).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    let tail = (text.len() - half..).find(|&start| text.is_char_boundary(start)).unwrap_or(text.len());
    format!("{}…{}", &text[..head], &text[tail..])
}

/// The record in a message's lock node.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct LockRecord {
    #[prost(fixed64, tag = "1")]
    pub owner: u64,
    #[prost(uint64, tag = "2")]
    pub claimed_at_ms: u64,
    /// A promise that the owner will clear this flag before it starts a message that has been through two crashes. While
    /// the flag is set, the owner's death is not counted against such a message.
    #[prost(bool, tag = "3")]
    pub is_waiting_if_suspect: bool,
    /// What the handler has last reported, as JSON.
    #[prost(string, optional, tag = "4")]
    pub progress: Option<String>,
    /// Whether the message was claimed for a handler that was already free. If so, the message starts at once unless it
    /// is a suspect.
    #[prost(bool, tag = "5")]
    pub is_awaited: bool,
    #[prost(bool, tag = "6")]
    pub has_started: bool,
    /// Whether the message runs alone: no other message is running in the owner's process, and none will start until this
    /// flag is cleared.
    #[prost(bool, tag = "7")]
    pub is_alone: bool,
}

impl LockRecord {
    pub(crate) fn shows_start_of(&self, message: &MessageRecord) -> bool {
        self.has_started || self.is_awaited && !message.is_suspect()
    }

    pub(crate) fn started(&self) -> Self {
        Self { is_waiting_if_suspect: false, has_started: true, ..self.clone() }
    }
}

/// The record in a run lock, which keeps equal messages from running at the same time. It says where the holder's own
/// lock is.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct RunLock {
    #[prost(string, tag = "1")]
    place_text: String,
    #[prost(string, tag = "2")]
    name: String,
}

impl RunLock {
    pub(super) fn held_by(place: Place, name: &str) -> Self {
        Self { place_text: place.to_string(), name: name.to_owned() }
    }

    /// The path of the holder's own lock. `None` if the node is damaged.
    pub(crate) fn holder(&self, queue: QueueId) -> Option<Path> {
        Some(queue.bucket(Place::parse(&self.place_text)?).locks.join(&self.name))
    }
}

/// The record in an index node or a digest. In an index node it says where the message is, and in a digest it gives the
/// message's id.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Pointer {
    #[prost(string, tag = "1")]
    log: String,
    #[prost(uint64, tag = "2")]
    bucket: u64,
    #[prost(string, tag = "3")]
    uid: String,
    #[prost(uint64, tag = "4")]
    pub made_at_ms: u64,
    #[prost(uint64, optional, tag = "5")]
    pub expires_at_ms: Option<u64>,
    /// For a digest, when its message expires.
    #[prost(uint64, optional, tag = "6")]
    pub message_expires_at_ms: Option<u64>,
    /// Whether a digest of a payload is known to cover its message's key.
    #[prost(bool, tag = "7")]
    pub is_scoped: bool,
}

impl Pointer {
    /// A pointer to a message that is about to be appended names bucket 0, until [`place`](Self::place) sets the real
    /// bucket.
    pub(super) fn to(MessageId { origin, uid }: MessageId) -> Self {
        Self { log: origin.log.to_string(), bucket: origin.bucket, uid: uid.to_string(), ..Self::default() }
    }

    /// Sets the bucket in an encoded pointer. In Protocol Buffers, joining two encoded messages merges their fields.
    pub(crate) fn place(unplaced: &Bytes, bucket: u64) -> Bytes {
        [&unplaced[..], &prost::Message::encode_to_vec(&Self { bucket, ..Self::default() })].concat().into()
    }

    pub(crate) fn decode(path: &Path, node: &Node) -> Result<(MessageId, Self)> {
        let pointer: Self = codec::decode(path, node)?;
        let (log, uid) = Log::parse(&pointer.log)
            .zip(Uid::parse(&pointer.uid))
            .ok_or_else(|| codec::unreadable(path, "it does not name a message"))?;
        Ok((MessageId { origin: Place { log, bucket: pointer.bucket }, uid }, pointer))
    }

    pub(crate) fn has_expired(&self, now_ms: u64) -> bool {
        self.expires_at_ms.is_some_and(|expiry_ms| expiry_ms <= now_ms)
    }

    pub(crate) fn has_expired_message(&self, now_ms: u64) -> bool {
        self.message_expires_at_ms.is_some_and(|expiry_ms| expiry_ms <= now_ms)
    }
}
