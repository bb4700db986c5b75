//! How much to put in one transaction. Only the store knows its limits, so code that builds a transaction asks the store
//! through this module.

use std::collections::BTreeSet;

use super::request::LogKey;
use crate::message::Change;
use crate::schema::layout::{Log, Place};
use crate::store::{Load, Op, Store};

/// What a lane adds to every transaction: the update of its node with all its counts, its mark in `open`, and a follower's
/// check of the transaction ahead.
pub(super) const LANE_STEPS: Load = Load { steps: 5, conditions: 2, bytes: 16 * 1024, appended_dirs: 0 };
/// The load that is kept free in every transaction. It covers [`LANE_STEPS`], the check of a queue's settings, a change's
/// signals, and the few steps with which the sender guards or counts its work.
const MARGIN: Load = Load { steps: 16, conditions: 12, bytes: 40 * 1024, appended_dirs: 0 };
/// What a lane adds for each log that is appended to, if the lane has to open a new bucket in that log.
pub(crate) const ONE_LOG: Load = Load { steps: 3, conditions: 6, bytes: 8 * 1024, appended_dirs: 1 };
pub(crate) const CONDITIONAL_STEP: Load = Load::of_steps(1, 1);

/// A background duty reads each item before it writes it, and more items than this would make a large reply.
const MOST_ITEMS: usize = 100;
const MOST_DELETES: usize = 500;

/// How many items a background duty takes in one transaction, if every item adds the load `each`.
pub(crate) fn items_at_once(store: &dyn Store, each: Load) -> usize {
    TxnSize::new(store).room_for(each, MOST_ITEMS)
}

/// How many nodes one transaction deletes, if they are neither read nor checked.
pub(crate) fn deletes_at_once(store: &dyn Store) -> usize {
    TxnSize::new(store).room_for(Load::of_steps(1, 0), MOST_DELETES)
}

/// An upper bound on the size of a transaction that is being built.
pub(crate) struct TxnSize<'a> {
    store: &'a dyn Store,
    load: Load,
    /// The directories whose checks are already counted.
    dirs: BTreeSet<String>,
    /// The logs whose steps are already counted.
    logs: BTreeSet<LogKey>,
}

impl<'a> TxnSize<'a> {
    pub(crate) fn new(store: &'a dyn Store) -> Self {
        Self { store, load: Load::default(), dirs: BTreeSet::new(), logs: BTreeSet::new() }
    }

    pub(crate) fn add(&mut self, load: Load) {
        self.load = self.load + load;
    }

    pub(crate) fn add_bytes(&mut self, bytes: usize) {
        self.load.bytes += bytes;
    }

    pub(crate) fn add_op(&mut self, op: &Op) {
        self.add(op.load());
        self.add_dir_of(op);
    }

    pub(crate) fn add_change(&mut self, change: &Change) {
        // The lane picks the bucket, so this allows for the longest name that a bucket can have.
        let log = change.log().unwrap_or_else(Log::any_ready);
        self.add(change.load(&change.queue().bucket(Place { log, bucket: u64::MAX }).messages));
        if change.log().is_some() && self.logs.insert((change.queue(), log)) {
            self.add(ONE_LOG);
        }
        change.ops().iter().for_each(|op| self.add_dir_of(op));
    }

    fn add_dir_of(&mut self, op: &Op) {
        if let Some(dir) = op.needed_dir().filter(|dir| !self.dirs.contains(*dir)) {
            self.dirs.insert(dir.to_owned());
            self.add(Load::DIR);
        }
    }

    /// All that has been added.
    pub(crate) fn load(&self) -> Load {
        self.load
    }

    pub(crate) fn fits(&self) -> bool {
        self.fits_with(Load::default())
    }

    pub(crate) fn fits_with(&self, more: Load) -> bool {
        self.store.fits(MARGIN + self.load + more)
    }

    /// How many times `each` can be added, from 1 to `most`.
    pub(crate) fn room_for(&self, each: Load, most: usize) -> usize {
        (1..=most).rfind(|&count| self.fits_with(each * count)).unwrap_or(1)
    }
}
