//! Message ids.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;
use crate::layout::Place;
use crate::token::Uid;

/// Names one message for the whole of its life. Print it with `Display` and read it back with `FromStr`.
///
/// It says where the message was first put, so looking one up costs the same at any backlog.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MessageId {
    pub(crate) origin: Place,
    pub(crate) uid: Uid,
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
