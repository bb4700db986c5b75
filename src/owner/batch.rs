//! Joins waiting changes into one transaction.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;

use super::ledger::Ledger;
use super::ticket::Member;
use crate::layout::{Log, is_shard};
use crate::log::Tail;
use crate::message::{Appends, Change, Pointer};
use crate::store::{Load, Op, Path, Store, Version};
use crate::token::Generation;

/// Larger transactions are no faster, and hold up the store's other users for longer.
const MAX_MEMBERS: usize = 1024;
/// The lane's own step, with a full ledger, and the check of the transaction before.
const LANE: Load = Load { steps: 3, conditions: 2, bytes: 16 * 1024, appended_dirs: 0 };

pub(super) type LogKey = (Generation, Log);

pub(super) struct Batch<'a> {
    store: &'a (dyn Store + 'static),
    bucket_size: u64,
    /// Shards last as long as their queue, so one that has been seen needs no check.
    known_shards: &'a HashSet<Path>,
    load: Load,
    /// The nodes and the directories that `ops` name.
    paths: HashSet<Path>,
    dirs: HashSet<Path>,
    queues: BTreeMap<Generation, Guard>,
    touched: BTreeSet<Path>,
    no_dir: Path,
    /// Goes first, because it creates the buckets that appends go to.
    log_ops: Vec<Op>,
    ops: Vec<Op>,
    plan: Plan,
}

/// What the members ask of one queue as a whole.
#[derive(Default)]
struct Guard {
    wakes: bool,
    settings: Option<Version>,
}

/// What is true once the transaction has committed.
pub(super) struct Plan {
    /// Each with the bucket that its append goes to.
    pub members: Vec<(Member, u64)>,
    pub tails: BTreeMap<LogKey, Tail>,
    /// The logs that get a new bucket, in the order of their updates, which are the transaction's first.
    pub rolled: Vec<LogKey>,
    pub ledger: Ledger,
    /// Those that it checks.
    pub shards: Vec<Path>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(
        store: &'a (dyn Store + 'static),
        bucket_size: u64,
        known_shards: &'a HashSet<Path>,
        ledger: Ledger,
    ) -> Self {
        Self {
            store,
            bucket_size,
            known_shards,
            load: LANE,
            paths: HashSet::default(),
            dirs: HashSet::default(),
            queues: BTreeMap::new(),
            touched: BTreeSet::new(),
            no_dir: Path::root(),
            log_ops: Vec::new(),
            ops: Vec::new(),
            plan: Plan { members: Vec::new(), tails: BTreeMap::new(), rolled: Vec::new(), ledger, shards: Vec::new() },
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.plan.members.is_empty()
    }

    /// Adds `member`, whose appends go to the end of `tail`. Hands it back if it must wait for a later transaction.
    pub(super) fn add(&mut self, member: Member, tail: Option<&Tail>) -> Option<Member> {
        let change = &member.change;
        let key = change.log().map(|log| (change.queue, log));
        let joined = key.and_then(|key| self.plan.tails.get(&key));
        let planned_by = self.queues.get(&change.queue).and_then(|guard| guard.settings);
        let is_blocked = self.plan.members.len() >= MAX_MEMBERS
            || !self.plan.ledger.has_room_for(change.queue)
            || joined.is_some_and(|tail| tail.filled >= self.bucket_size)
            || planned_by.zip(change.settings).is_some_and(|(theirs, its)| theirs != its)
            || change.touches.as_ref().is_some_and(|path| self.paths.contains(path))
            || change
                .ops
                .iter()
                .flat_map(Op::paths)
                .any(|path| self.paths.contains(path) || self.touched.contains(path));
        if is_blocked {
            return Some(member);
        }
        // A full bucket is closed by the transaction that next appends to its log.
        let opening = tail.filter(|_| joined.is_none()).map(|tail| match tail.filled >= self.bucket_size {
            true => {
                let (ops, next) = tail.roll();
                (ops.to_vec(), next)
            }
            false => (vec![tail.guard()], tail.clone()),
        });
        let tail = joined.or(opening.as_ref().map(|(_, tail)| tail));
        let new_dirs = self.new_dirs(change);
        let mut load = self.load + Load::DIR * new_dirs.iter().filter(|dir| !self.known_shards.contains(*dir)).count();
        load = load + change.load(tail.map_or(&self.no_dir, |tail| &tail.bucket.messages));
        if let Some((ops, _)) = &opening {
            load = load + Load::of(ops) + Load::DIR + Load::COUNT;
        }
        if !self.queues.contains_key(&change.queue) {
            load = load + Op::touch(change.queue.settings()).load() * 2;
        }
        if let Some(path) = change.touches.as_ref().filter(|path| !self.touched.contains(*path)) {
            load = load + Op::touch(path.clone()).load();
        }
        if !(self.store.fits_batch(load) || self.is_empty() && self.store.fits(load)) {
            return Some(member);
        }
        if !member.mark_sent() {
            return None;
        }

        self.load = load;
        for dir in new_dirs {
            if self.known_shards.contains(&dir) {
                self.ops.push(Op::Vouch { path: dir.clone() });
            } else if change.makes_dirs && is_shard(&dir) {
                self.plan.shards.push(dir.clone());
            }
            self.dirs.insert(dir);
        }
        if let Some((key, (ops, tail))) = key.zip(opening) {
            self.plan.rolled.extend(matches!(ops[0], Op::Update { .. }).then_some(key));
            self.plan.tails.insert(key, tail);
            self.log_ops.extend(ops);
        }
        let bucket = self.push(change);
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

    /// Returns the bucket that its appends go to.
    fn push(&mut self, change: &Change) -> u64 {
        let (first, mut bucket) = (self.ops.len(), 0);
        self.ops.extend_from_slice(&change.ops);
        self.paths.extend(change.ops.iter().flat_map(Op::paths).cloned());
        if let Some(Appends { log, nodes, pointers }) = &change.appends
            && let Some(tail) = self.plan.tails.get_mut(&(change.queue, *log))
        {
            bucket = tail.bucket.place.bucket;
            tail.filled += nodes.len() as u64;
            for pointer in pointers {
                if let Op::Create { data, .. } | Op::Update { data, .. } | Op::WriteOwned { data, .. } =
                    &mut self.ops[first + pointer]
                {
                    *data = Pointer::place(data, bucket);
                }
            }
            let dir = &tail.bucket.messages;
            self.ops.extend(nodes.iter().cloned().map(|(label, data)| Op::Append { dir: dir.clone(), label, data }));
        }
        let guard = self.queues.entry(change.queue).or_default();
        (guard.wakes, guard.settings) = (guard.wakes || change.wakes, guard.settings.or(change.settings));
        self.touched.extend(change.touches.clone());
        self.plan.ledger.add(change.queue, change.tally);
        bucket
    }

    pub(super) fn finish(self) -> (Vec<Op>, Plan) {
        let mut ops = self.log_ops;
        for (queue, Guard { wakes, settings }) in self.queues {
            // This needs the node whatever its version, so nothing lands in a queue that was destroyed.
            ops.push(Op::Check { path: queue.settings(), version: settings });
            ops.extend(wakes.then(|| Op::touch(queue.wake())));
        }
        ops.extend(self.touched.into_iter().map(Op::touch));
        ops.extend(self.ops);
        (ops, self.plan)
    }
}
