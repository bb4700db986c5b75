//! Joins waiting changes into one transaction.

use std::collections::{BTreeMap, HashSet};

use super::ledger::Ledger;
use super::ticket::Member;
use crate::layout::Log;
use crate::log::Tail;
use crate::message::{Change, Pointer};
use crate::store::{Load, Op, Path, Store};
use crate::token::Generation;

/// Larger transactions are no faster, and hold up the store's other users for longer.
const MAX_MEMBERS: usize = 1024;
/// The lane's own step, with a full ledger, and the check of the transaction before.
const LANE: Load = Load { steps: 3, conditions: 2, bytes: 8 * 1024, appended_dirs: 0 };

pub(super) type LogKey = (Generation, Log);

pub(super) struct Batch<'a> {
    store: &'a dyn Store,
    bucket_size: u64,
    load: Load,
    /// The nodes and the directories that `ops` name.
    paths: HashSet<Path>,
    dirs: HashSet<Path>,
    /// For each queue, whether to wake its consumers.
    wakes: BTreeMap<Generation, bool>,
    /// Goes first, because it creates the buckets that appends go to.
    log_ops: Vec<Op>,
    ops: Vec<Op>,
    plan: Plan,
}

/// What is true once the transaction has committed.
pub(super) struct Plan {
    /// Each with the bucket that its append goes to.
    pub members: Vec<(Member, u64)>,
    pub tails: BTreeMap<LogKey, Tail>,
    /// The logs that get a new bucket, in the order of their updates, which are the transaction's first.
    pub rolled: Vec<LogKey>,
    pub ledger: Ledger,
}

impl<'a> Batch<'a> {
    pub(super) fn new(store: &'a dyn Store, bucket_size: u64, ledger: Ledger) -> Self {
        Self {
            store,
            bucket_size,
            load: LANE,
            paths: HashSet::new(),
            dirs: HashSet::new(),
            wakes: BTreeMap::new(),
            log_ops: Vec::new(),
            ops: Vec::new(),
            plan: Plan { members: Vec::new(), tails: BTreeMap::new(), rolled: Vec::new(), ledger },
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.plan.members.is_empty()
    }

    /// Adds `member`, whose append goes to the end of `tail`. Hands it back if it must wait for a later transaction.
    pub(super) fn add(&mut self, member: Member, tail: Option<&Tail>) -> Option<Member> {
        let change = &member.change;
        let key = change.append.as_ref().map(|append| (change.queue, append.log));
        let joined = key.and_then(|key| self.plan.tails.get(&key));
        let is_blocked = self.plan.members.len() >= MAX_MEMBERS
            || !self.plan.ledger.has_room_for(change.queue)
            || joined.is_some_and(|tail| tail.filled >= self.bucket_size)
            || change.ops.iter().flat_map(Op::paths).any(|path| self.paths.contains(path));
        if is_blocked {
            return Some(member);
        }
        // A full bucket is closed by the transaction that next appends to its log.
        let opening = tail.filter(|_| joined.is_none()).map(|tail| match tail.filled >= self.bucket_size {
            true => (tail.roll().0.to_vec(), tail.roll().1),
            false => (vec![tail.guard()], tail.clone()),
        });
        let tail = joined.or(opening.as_ref().map(|(_, tail)| tail));
        let bucket = tail.map_or(0, |tail| tail.bucket.place.bucket);
        let append = change.append.as_ref().zip(tail).map(|(append, tail)| Op::Append {
            dir: tail.bucket.messages.clone(),
            label: append.label.clone(),
            data: append.data.clone(),
        });

        let mut load =
            self.load + Load::of_reads(&change.then_read) + append.as_ref().map(Op::load).unwrap_or_default();
        if let Some((ops, _)) = &opening {
            load = load + Load::of(ops) + Load::DIR + Load::COUNT;
        }
        if !self.wakes.contains_key(&change.queue) {
            load = load + Op::touch(change.queue.wake()).load();
        }
        let new_dirs = self.new_dirs(change);
        load = change.ops.iter().fold(load + Load::DIR * new_dirs.len(), |load, op| load + op.load());
        if !self.store.fits(load) {
            return Some(member);
        }
        if !member.mark_sent() {
            return None;
        }

        self.load = load;
        self.dirs.extend(new_dirs);
        if let Some((key, (ops, tail))) = key.zip(opening) {
            self.plan.rolled.extend(matches!(ops[0], Op::Update { .. }).then_some(key));
            self.plan.tails.insert(key, tail);
            self.log_ops.extend(ops);
        }
        if let Some(tail) = key.and_then(|key| self.plan.tails.get_mut(&key)) {
            tail.filled += 1;
        }
        self.ops.extend(append);
        self.push(change, bucket);
        self.plan.members.push((member, bucket));
        None
    }

    fn new_dirs(&self, change: &Change) -> Vec<Path> {
        let mut dirs: Vec<Path> = Vec::new();
        for op in &change.ops {
            let is_new = |dir: &str| !self.dirs.contains(dir) && dirs.iter().all(|known| known.as_str() != dir);
            if op.needed_dir().is_some_and(is_new) {
                dirs.push(op.path().parent());
            }
        }
        dirs
    }

    fn push(&mut self, change: &Change, bucket: u64) {
        let pointer = change.append.as_ref().and_then(|append| append.pointer);
        for (index, op) in change.ops.iter().enumerate() {
            let mut op = op.clone();
            if let (true, Op::Create { data, .. }) = (pointer == Some(index), &mut op) {
                *data = Pointer::place(data, bucket);
            }
            self.paths.extend(op.paths().iter().cloned());
            self.ops.push(op);
        }
        *self.wakes.entry(change.queue).or_default() |= change.wakes;
        self.plan.ledger.add(change.queue, change.tally);
    }

    pub(super) fn finish(self) -> (Vec<Op>, Plan) {
        let mut ops = self.log_ops;
        // Either step needs the node, so nothing lands in a queue that was destroyed.
        let wake =
            |(queue, wakes): (Generation, bool)| if wakes { Op::touch(queue.wake()) } else { Op::exists(queue.wake()) };
        ops.extend(self.wakes.into_iter().map(wake));
        ops.extend(self.ops);
        (ops, self.plan)
    }
}
