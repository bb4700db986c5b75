//! The receipt that a publish returns.

use crate::message::MessageId;

/// Proof that a message is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    id: MessageId,
    is_duplicate: bool,
}

impl Receipt {
    pub(super) fn stored(id: MessageId) -> Self {
        Self { id, is_duplicate: false }
    }

    pub(super) fn duplicate_of(id: MessageId) -> Self {
        Self { id, is_duplicate: true }
    }

    /// The message's id. For a duplicate, this is the id of the equal message that was published first.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// Whether the message was a duplicate: nothing was stored, because an equal message had already been published.
    pub fn is_duplicate(&self) -> bool {
        self.is_duplicate
    }
}
