//! What a publish gives back.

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

    /// The message's id. For a duplicate, it is the id of the equal that was there first.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// Whether nothing was stored because an equal message is there.
    pub fn is_duplicate(&self) -> bool {
        self.is_duplicate
    }
}
