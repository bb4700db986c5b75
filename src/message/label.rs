//! Labels, which let a consumer choose messages from a listing without reading the messages.

use std::fmt;

use super::wait_events::KeyHash;
use crate::schema::{Digest, Token, Uid};

/// The hash of a message's kind. Two kinds may share a hash, so a consumer still checks the kind of each message that it
/// claims.
pub(crate) type KindHash = Token<6>;

/// The part of a message's name that describes the message.
///
/// The format is `UID[-kKIND][-b][-wKIB][-mMOVES][-dDUE][-xDIGEST][-oKEY][-eEXPIRY]`. A reader skips fields with other
/// letters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    pub uid: Uid,
    pub kind: Option<KindHash>,
    pub has_body: bool,
    /// The size of the record, the body, the result and the list of parents together, in whole KiB.
    pub kib: u16,
    /// How many times the message has been appended again. This keeps a message from having the same name twice.
    pub moves: u32,
    /// When the message is due, if it is in a timed log.
    pub due_ms: Option<u64>,
    /// The digest of the run lock that must be taken together with the message's own lock.
    pub exclusive: Option<Digest>,
    /// In the waiting log, the hash of the message's key. A waiting message with no key waits for its parents.
    pub key: Option<KeyHash>,
    /// When the message expires, if it has the turn on its key.
    pub turn_expires_ms: Option<u64>,
}

impl Label {
    pub(crate) fn new(uid: Uid) -> Self {
        Self {
            uid,
            kind: None,
            has_body: false,
            kib: 0,
            moves: 0,
            due_ms: None,
            exclusive: None,
            key: None,
            turn_expires_ms: None,
        }
    }

    /// Reads the label of an appended node's name.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let mut fields = name.rsplit_once('.')?.0.split('-');
        let mut label = Self::new(Uid::parse(fields.next()?)?);
        for field in fields {
            match field.split_at_checked(1)? {
                ("k", hash) => label.kind = Some(KindHash::parse(hash)?),
                ("b", _) => label.has_body = true,
                ("w", kib) => label.kib = kib.parse().ok()?,
                ("m", moves) => label.moves = moves.parse().ok()?,
                ("d", due) => label.due_ms = Some(due.parse().ok()?),
                ("x", digest) => label.exclusive = Some(Digest::parse(digest)?),
                ("o", hash) => label.key = Some(KeyHash::parse(hash)?),
                ("e", expiry) => label.turn_expires_ms = Some(expiry.parse().ok()?),
                _ => {}
            }
        }
        Some(label)
    }

    /// Whether this label directly follows `previous`, so that no other message's name can lie between the two.
    pub(crate) fn follows(&self, previous: &Self) -> bool {
        self.uid.follows(previous.uid)
    }

    /// About how much memory the message takes once it is read.
    pub(crate) fn weight(&self) -> usize {
        (2 + usize::from(self.kib)) * 1024
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.uid.fmt(f)?;
        self.kind.map_or(Ok(()), |hash| write!(f, "-k{hash}"))?;
        f.write_str(if self.has_body { "-b" } else { "" })?;
        for (letter, number) in [('w', self.kib.into()), ('m', self.moves)].into_iter().filter(|&(_, n)| n > 0) {
            write!(f, "-{letter}{number}")?;
        }
        self.due_ms.map_or(Ok(()), |due| write!(f, "-d{due}"))?;
        self.exclusive.map_or(Ok(()), |digest| write!(f, "-x{digest}"))?;
        self.key.map_or(Ok(()), |hash| write!(f, "-o{hash}"))?;
        self.turn_expires_ms.map_or(Ok(()), |expiry| write!(f, "-e{expiry}"))
    }
}
