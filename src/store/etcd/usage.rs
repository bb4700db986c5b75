//! What this client remembers about how full etcd is.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::store::Space;

#[derive(Default)]
pub(super) struct Usage {
    /// The quota that the URL states.
    pub(super) stated_quota: Option<u64>,
    has_warned: AtomicBool,
    /// Whether etcd reported its bytes in use when it was last asked.
    pub(super) is_use_told: AtomicBool,
    pub(super) written: AtomicU64,
    /// Revisions, each with the bytes that this client had written by then. The first entry is the latest revision up to
    /// which the history is known to be compacted.
    pub(super) marks: Mutex<VecDeque<(i64, u64)>>,
}

impl Usage {
    pub(super) fn new(stated_quota: Option<u64>) -> Self {
        Self { stated_quota, marks: Mutex::new([(0, 0)].into()), ..Self::default() }
    }

    pub(super) fn record_written(&self, bytes: usize) {
        self.written.fetch_add(bytes as u64, SeqCst);
    }

    pub(super) fn is_use_told(&self) -> bool {
        self.is_use_told.load(SeqCst)
    }

    pub(super) fn warn_once(&self, space: &Space) {
        if let Some(doubt) = space.doubt()
            && !self.has_warned.swap(true, SeqCst)
        {
            tracing::warn!("{doubt}");
        }
    }
}
