//! Keeps a round within one transaction.

use std::collections::BTreeSet;

use crate::layout::Log;
use crate::message::Change;
use crate::store::{Load, Op, Store};

/// For what the lane and the round add at the end, and for the one item that goes over.
const SLACK: Load = Load { steps: 80, conditions: 15, bytes: 256 * 1024, appended_dirs: 1 };
/// Appending to one more log, whose bucket may have to be closed.
const LOG: Load = Load { steps: 3, conditions: 8, bytes: 0, appended_dirs: 1 };

pub(super) struct Budget<'a> {
    store: &'a (dyn Store + 'static),
    spent: Load,
    dirs: BTreeSet<String>,
    logs: BTreeSet<Log>,
}

impl<'a> Budget<'a> {
    pub(super) fn new(store: &'a (dyn Store + 'static)) -> Self {
        Self { store, spent: Load::default(), dirs: BTreeSet::new(), logs: BTreeSet::new() }
    }

    /// Whether less than one `part` of it is spent.
    pub(super) fn is_under(&self, part: usize) -> bool {
        // At most every third transaction is the usher's, so it can take twice the usual.
        self.store.fits(self.spent * part + SLACK)
    }

    pub(super) fn spend_on(&mut self, change: &Change) {
        self.spent = self.spent
            + change.load(&change.queue.lines())
            + LOG * usize::from(change.log().is_some_and(|log| self.logs.insert(log)));
        change.ops.iter().for_each(|op| self.spend_on_dir(op));
    }

    pub(super) fn spend_on_op(&mut self, op: &Op, more_bytes: usize) {
        self.spent = self.spent + op.load();
        self.spend_bytes(more_bytes);
        self.spend_on_dir(op);
    }

    pub(super) fn spend_bytes(&mut self, bytes: usize) {
        self.spent.bytes += bytes;
    }

    fn spend_on_dir(&mut self, op: &Op) {
        if let Some(dir) = op.needed_dir().filter(|dir| !self.dirs.contains(*dir)) {
            self.dirs.insert(dir.to_owned());
            self.spent = self.spent + Load::DIR;
        }
    }
}
