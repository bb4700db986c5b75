//! Message ids.

use std::fmt;
use std::str::FromStr;

use crate::base::Error;
use crate::schema::layout::{Log, Place};
use crate::schema::{QueueId, Serial, Uid};

/// The id of a message, which stays the same for the message's whole life. Print an id with `Display` and read it back
/// with `FromStr`.
///
/// An id says where its message was first stored, so looking up a message costs the same at any backlog.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MessageId {
    pub(crate) origin: Place,
    pub(crate) uid: Uid,
}

impl MessageId {
    /// Makes a new id. The id's bucket is 0 until the commit shows which bucket the message went to.
    pub(crate) fn issue(serial: Serial, queue: QueueId, log: Log) -> Self {
        Self { origin: Place { log, bucket: 0 }, uid: Uid::issue(serial, queue, check_of(log)) }
    }

    /// Whether `queue` issued this id, judged only by the UID's check. The check covers all of the id except the bucket.
    pub(crate) fn was_issued_by(self, queue: QueueId) -> bool {
        self.uid.log_in(queue) == Some(check_of(self.origin.log))
    }

    /// Whether changing one digit of the UID would give an id that `queue` issued.
    pub(crate) fn is_mistyped_from(self, queue: QueueId) -> bool {
        self.uid.near_misses().any(|uid| Self { uid, ..self }.was_issued_by(queue))
    }
}

/// The number that stands for `log` in a UID's check. Stored ids depend on these numbers.
fn check_of(log: Log) -> u8 {
    match log {
        Log::Ready(priority) => priority.level(),
        Log::Scheduled => 10,
        Log::Retrying => 11,
        Log::Held => 12,
        Log::Dead => 13,
        Log::Completed => 14,
        Log::Waiting => 15,
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.origin, self.uid)
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for MessageId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = |text: &str| {
            let (origin, uid) = text.rsplit_once('-')?;
            Some(Self { origin: Place::parse(origin)?, uid: Uid::parse(uid)? })
        };
        parse(&text.trim().to_ascii_lowercase()).ok_or_else(|| {
            Error::invalid(format_args!("{text:?} is not a message id, which looks like r4-0-7k2m9x4qv1c80001"))
        })
    }
}

impl serde::Serialize for MessageId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for MessageId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
