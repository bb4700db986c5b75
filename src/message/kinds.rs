//! Which kinds of message a consumer or a listing takes.

use super::label::{KindHash, Label};
use crate::schema::Name;

/// A filter on the kinds of messages. An empty filter takes all messages.
#[derive(Clone, Debug, Default)]
pub(crate) struct Kinds(Vec<(Name, KindHash)>);

pub(super) fn hash_of(kind: &Name) -> KindHash {
    KindHash::digest(kind.as_str().as_bytes())
}

impl Kinds {
    pub(crate) fn push(&mut self, kind: Name) {
        let hash = hash_of(&kind);
        self.0.push((kind, hash));
    }

    pub(crate) fn are_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the filter may take a message, judged by its label alone. Two kinds may share a hash, so
    /// [`take`](Self::take) makes the final decision.
    pub(crate) fn may_take(&self, label: &Label) -> bool {
        self.are_all() || self.hashes().any(|hash| Some(hash) == label.kind)
    }

    pub(crate) fn take(&self, kind: Option<&str>) -> bool {
        self.are_all() || self.0.iter().any(|(taken, _)| Some(taken.as_str()) == kind)
    }

    pub(crate) fn hashes(&self) -> impl Iterator<Item = KindHash> {
        self.0.iter().map(|&(_, hash)| hash)
    }

    /// Whether the two filters name a kind in common, or both take all messages.
    pub(crate) fn clash_with(&self, other: &Self) -> bool {
        self.are_all() && other.are_all() || self.0.iter().any(|kind| other.0.contains(kind))
    }

    /// Widens the filter so that it also takes every kind that `other` takes.
    pub(crate) fn widen(&mut self, other: &Self) {
        if self.are_all() || other.are_all() { self.0.clear() } else { self.0.extend_from_slice(&other.0) }
    }
}
