//! The names that users give to things, and message priorities.

use std::fmt;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::base::{Error, ErrorKind, Result};

const MAX_BYTES: usize = 200;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

/// A name that a user has chosen, such as a queue's name, a title, a kind or a key: any text of 1 to 200 bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(Arc<str>);

impl Name {
    /// Checks the length of `text`. `role` says what the name is for, and appears in the error.
    pub(crate) fn new(role: &str, text: &str) -> Result<Self> {
        match text.len() {
            1..=MAX_BYTES => Ok(Self(text.into())),
            bytes => Err(Error::new(
                ErrorKind::InvalidName,
                format_args!("a {role} must be 1 to {MAX_BYTES} bytes long, and this one has {bytes}"),
            )),
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// The name percent-encoded as one segment of a path, with no character that is special to either store.
    pub(crate) fn escaped(&self) -> String {
        utf8_percent_encode(&self.0, ESCAPED).to_string()
    }

    pub(crate) fn from_escaped(text: &str) -> Option<Self> {
        Self::new("name", &percent_decode_str(text).decode_utf8().ok()?).ok().filter(|name| name.escaped() == text)
    }
}

/// Quotes and escapes the name, so that it is safe in a log line.
impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// A message's priority, from 0 to 9. Messages with a higher priority go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Priority(u8);

impl Priority {
    pub(crate) fn new(level: u8) -> Result<Self> {
        match level {
            0..=9 => Ok(Self(level)),
            _ => Err(Error::invalid(format_args!("a priority must be from 0 to 9, not {level}"))),
        }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        (text.len() == 1).then(|| text.parse().ok().map(Self))?
    }

    pub(crate) fn level(self) -> u8 {
        self.0
    }
}

impl Default for Priority {
    fn default() -> Self {
        Self(4)
    }
}
