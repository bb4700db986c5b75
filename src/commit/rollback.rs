//! Detects that the store has been rolled back. Only an owner writes its own nodes, so a node that is older than the owner
//! left it must have come from a backup.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::base::{MutexExt, Result};
use crate::schema::{OwnerId, OwnerRecord, codec};
use crate::store::{Freshness, Path, Store};

/// Remembers an owner's latest commit, in order to notice if the store loses it. All the owner's lanes share one detector.
#[derive(Default)]
pub(crate) struct RollbackDetector {
    /// The lane that committed last, and the number of that commit.
    newest: Mutex<Option<(Path, u64)>>,
    has_found_rollback: AtomicBool,
}

impl RollbackDetector {
    pub(super) fn note(&self, lane: &Path, commit: u64) {
        let mut newest = self.newest.locked();
        if newest.as_ref().is_none_or(|&(_, known)| known < commit) {
            *newest = Some((lane.clone(), commit));
        }
    }

    pub(crate) fn note_rollback(&self) {
        self.has_found_rollback.store(true, SeqCst);
    }

    pub(crate) fn has_found_rollback(&self) -> bool {
        self.has_found_rollback.load(SeqCst)
    }

    /// Whether a rollback has been found, after reading only the lane that committed last.
    pub(super) async fn finds_lane_undone(&self, store: &(dyn Store + 'static)) -> Result<bool> {
        let Some((lane, commit)) = self.newest.locked().clone() else { return Ok(false) };
        if store.read(&lane, Freshness::Monotonic).await?.is_some_and(|lane| lane.commit < commit) {
            self.note_rollback();
        }
        Ok(self.has_found_rollback())
    }

    /// Whether a rollback has been found, after also reading the owner's record. `revision` is the revision at which the
    /// owner last wrote that record.
    pub(crate) async fn finds_rollback(
        &self,
        store: &(dyn Store + 'static),
        owner: OwnerId,
        revision: u64,
    ) -> Result<bool> {
        let path = owner.record();
        let (record, _) =
            tokio::try_join!(biased; store.read(&path, Freshness::Monotonic), self.finds_lane_undone(store))?;
        let record = record.and_then(|node| codec::decode::<OwnerRecord>(&path, &node).ok());
        if record.is_some_and(|record| record.revision < revision) {
            self.note_rollback();
        }
        Ok(self.has_found_rollback())
    }
}
