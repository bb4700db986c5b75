//! Joins waiting changes into one transaction.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;

use super::ledger::Ledger;
use super::ticket::{Buckets, Member};
use crate::context::Context;
use crate::layout::{Log, is_shard};
use crate::log::Tail;
use crate::message::tombstone::NewTombstones;
use crate::message::{Appends, Change, Note, Pointer};
use crate::store::{Load, Op, Path, Version};
use crate::token::{Generation, Uid};

/// Larger transactions are no faster, and hold up the store's other users for longer.
const MAX_MEMBERS: usize = 1024;
/// The lane's own step, with a full ledger, its mark, and the check of the transaction before.
const LANE: Load = Load { steps: 5, conditions: 2, bytes: 16 * 1024, appended_dirs: 0 };

pub(super) type LogKey = (Generation, Log);

/// A note's node, without the ends in it, and one end.
const NOTE: Load = Load { steps: 1, conditions: 1, bytes: 1024, appended_dirs: 0 };
const END_BYTES: usize = 32;
/// A node of tombstones, without the uids in it.
const TOMBSTONES: Load = Load { steps: 1, conditions: 0, bytes: 512, appended_dirs: 0 };

pub(super) fn logs_of(change: &Change) -> impl Iterator<Item = LogKey> {
    change.parts().filter_map(|part| Some((part.queue, part.log()?)))
}

pub(super) struct Batch<'a> {
    ctx: &'a Context,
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
    note: Note,
    tombstones: NewTombstones,
}

/// What the transaction needs for one member, beside that member's own steps.
#[derive(Default)]
struct Extras {
    /// For each log that it is the first to append to: the steps for that, and the tail after them.
    openings: Vec<(LogKey, Vec<Op>, Tail)>,
    dirs: Vec<Path>,
}

/// What is true once the transaction has committed.
pub(super) struct Plan {
    pub members: Vec<(Member, Buckets)>,
    pub tails: BTreeMap<LogKey, Tail>,
    /// The logs that get a new bucket, in the order of their updates, which are the transaction's first.
    pub rolled: Vec<LogKey>,
    pub ledger: Ledger,
    /// The shards that it proves to exist.
    pub shards: Vec<Path>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(ctx: &'a Context, known_shards: &'a HashSet<Path>, ledger: Ledger) -> Self {
        Self {
            ctx,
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

    /// Adds `member`, whose logs end in `tails`. Hands it back if it must wait for a later transaction.
    pub(super) fn add<'t>(&mut self, member: Member, tails: impl Fn(LogKey) -> Option<&'t Tail>) -> Option<Member> {
        let change = &*member.change;
        if self.plan.members.len() >= MAX_MEMBERS
            || !self.plan.ledger.has_room_for(change)
            || change.parts().any(|part| self.clashes_with(part))
        {
            return Some(member);
        }
        let (mut extras, mut load) = (Extras::default(), self.load);
        for (index, part) in change.parts().enumerate() {
            load = load + self.open(part, change.also.is_empty(), &tails, &mut extras);
            load = load + self.load_of(part, change.parts().take(index), &mut extras);
        }
        if !self.ctx.store.fits(load) {
            return Some(member);
        }
        if !member.mark_sent() {
            return None;
        }

        self.load = load;
        for dir in extras.dirs {
            if self.known_shards.contains(&dir) {
                self.ops.push(Op::Vouch { path: dir.clone() });
            } else if is_shard(&dir) {
                self.plan.shards.push(dir.clone());
            }
            self.dirs.insert(dir);
        }
        for (key, ops, tail) in extras.openings {
            self.plan.rolled.extend(matches!(ops[0], Op::Update { .. }).then_some(key));
            self.plan.tails.insert(key, tail);
            self.log_ops.extend(ops);
        }
        let mut buckets = Buckets { own: self.push(change), all: Vec::new() };
        for part in &change.also {
            let bucket = self.push(part);
            buckets.all.extend(part.log().map(|log| ((part.queue, log), bucket)));
        }
        self.plan.members.push((member, buckets));
        None
    }

    fn clashes_with(&self, part: &Change) -> bool {
        let joined = part.log().and_then(|log| self.plan.tails.get(&(part.queue, log)));
        let planned_by = self.queues.get(&part.queue).and_then(|guard| guard.settings);
        joined.is_some_and(|tail| tail.filled >= self.ctx.bucket_size)
            || planned_by.zip(part.settings).is_some_and(|(theirs, its)| theirs != its)
            || part.touches.as_ref().is_some_and(|path| self.paths.contains(path))
            || part.ops.iter().flat_map(Op::paths).any(|path| self.paths.contains(path) || self.touched.contains(path))
    }

    /// A full bucket is closed by the transaction that next appends to its log, if that `may_roll`. A change to many logs
    /// must fit whichever are full, so it leaves that to the lane.
    fn open<'t>(
        &self,
        part: &Change,
        may_roll: bool,
        tails: impl Fn(LogKey) -> Option<&'t Tail>,
        extras: &mut Extras,
    ) -> Load {
        let key = part.log().map(|log| (part.queue, log)).filter(|key| !self.plan.tails.contains_key(key));
        let key = key.filter(|key| extras.openings.iter().all(|(opened, ..)| opened != key));
        let Some((key, tail)) = key.and_then(|key| Some((key, tails(key)?))) else { return Load::default() };
        let (ops, tail) = if may_roll && tail.filled >= self.ctx.bucket_size {
            let (ops, next) = tail.roll();
            (ops.to_vec(), next)
        } else {
            let mut tail = tail.clone();
            tail.is_shared |= !may_roll;
            (vec![tail.guard()], tail)
        };
        let load = Load::of(&ops) + Load::DIR + Load::COUNT;
        extras.openings.push((key, ops, tail));
        load
    }

    /// What `part` adds, after the `earlier` parts of its change.
    fn load_of<'c>(
        &self,
        part: &Change,
        earlier: impl Iterator<Item = &'c Change> + Clone,
        extras: &mut Extras,
    ) -> Load {
        let key = part.log().map(|log| (part.queue, log));
        let opened = || extras.openings.iter().find(|(opened, ..)| Some(*opened) == key).map(|(.., tail)| tail);
        let tail = key.and_then(|key| self.plan.tails.get(&key)).or_else(opened);
        let mut load = part.load(tail.map_or(&self.no_dir, |tail| &tail.bucket.messages));
        for op in &part.ops {
            let is_new = |dir: &str| !self.dirs.contains(dir) && extras.dirs.iter().all(|known| known.as_str() != dir);
            if op.needed_dir().is_some_and(is_new) {
                let dir = op.path().parent();
                load = load + Load::DIR * usize::from(!self.known_shards.contains(&dir));
                extras.dirs.push(dir);
            }
        }
        let guard = self.queues.get(&part.queue);
        if guard.is_none() && earlier.clone().all(|earlier| earlier.queue != part.queue) {
            load = load + Op::exists(part.queue.settings()).load();
        }
        if part.wakes && guard.is_none_or(|guard| !guard.wakes) {
            load = load + Op::touch(part.queue.wake()).load();
        }
        if let Some(path) = part.touches.as_ref().filter(|path| !self.touched.contains(*path)) {
            load = load + Op::touch(path.clone()).load();
        }
        if !part.ends.is_empty() {
            load = load + NOTE * usize::from(guard.is_none_or(|guard| guard.note.ends.is_empty()));
            load.bytes += END_BYTES * part.ends.len();
        }
        if let Some(tombstone) = &part.tombstone {
            load = load + Load::DIR * usize::from(guard.is_none_or(|guard| guard.tombstones.is_empty()));
            load = load
                + TOMBSTONES
                    * usize::from(guard.is_none_or(|guard| !guard.tombstones.has(tombstone.group(part.queue))));
            load.bytes += Uid::BYTES;
        }
        load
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
        if change.queue == Generation::NONE {
            return bucket;
        }
        let guard = self.queues.entry(change.queue).or_default();
        guard.note.ends.extend_from_slice(&change.ends);
        change.tombstone.iter().for_each(|tombstone| guard.tombstones.add(change.queue, **tombstone));
        (guard.wakes, guard.settings) = (guard.wakes || change.wakes, guard.settings.or(change.settings));
        self.touched.extend(change.touches.clone());
        self.plan.ledger.add(change.queue, change.tally);
        bucket
    }

    pub(super) fn finish(self) -> (Vec<Op>, Plan) {
        let mut ops = self.log_ops;
        for (queue, Guard { wakes, settings, note, tombstones }) in self.queues {
            // This needs the node whatever its version, so nothing lands in a queue that was destroyed.
            ops.push(Op::Check { path: queue.settings(), version: settings });
            ops.extend(note.leave(queue, &*self.ctx.env));
            ops.extend(tombstones.write(queue, &*self.ctx.env));
            ops.extend(wakes.then(|| Op::touch(queue.wake())));
        }
        ops.extend(self.touched.into_iter().map(Op::touch));
        ops.extend(self.ops);
        (ops, self.plan)
    }
}
