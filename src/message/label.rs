//! What a message's name tells a consumer, which then need not read the message to choose it.

use std::fmt;

use crate::token::{Token, Uid};

/// Two kinds may share a hash, so a consumer still checks the kind of what it has claimed.
pub(crate) type KindHash = Token<6>;

/// `UID[-kKIND][-bKIB]`. A reader skips fields with other letters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    pub uid: Uid,
    pub kind: Option<KindHash>,
    /// The size of the payload, rounded up, if that is in a body node.
    pub body_kib: Option<u16>,
}

impl Label {
    /// Reads the label of an appended node's name.
    pub(crate) fn parse(name: &str) -> Option<Self> {
        let mut fields = name.rsplit_once('.')?.0.split('-');
        let mut label = Self { uid: Uid::parse(fields.next()?)?, kind: None, body_kib: None };
        for field in fields {
            match field.split_at_checked(1)? {
                ("k", hash) => label.kind = Some(KindHash::parse(hash)?),
                ("b", kib) => label.body_kib = Some(kib.parse().ok()?),
                _ => {}
            }
        }
        Some(label)
    }

    /// Whether no other message's name can lie between `previous` and this one.
    pub(crate) fn follows(&self, previous: &Self) -> bool {
        self.uid.bits() == previous.uid.bits() + 1
    }

    /// About how much memory the message takes once it is read.
    pub(crate) fn weight(&self) -> usize {
        (2 + usize::from(self.body_kib.unwrap_or(0))) * 1024
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.uid.fmt(f)?;
        self.kind.map_or(Ok(()), |hash| write!(f, "-k{hash}"))?;
        self.body_kib.map_or(Ok(()), |kib| write!(f, "-b{kib}"))
    }
}
