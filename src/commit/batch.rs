//! Joins a lane's waiting write requests into one transaction.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashSet;

use super::request::{LogKey, WriteRequest};
use super::sizing::LANE_STEPS;
use super::ticket::{Buckets, PendingWrite};
use crate::base::BoundedCache;
use crate::context::Context;
use crate::counts::LaneCounts;
use crate::log::Tail;
use crate::message::tombstone::NewTombstones;
use crate::message::{Appends, Change, FinishedEvents, Pointer, Signals};
use crate::schema::layout::is_shard;
use crate::schema::{QueueId, Uid};
use crate::store::{Load, Op, Path, Version};

/// Larger transactions are no faster, and hold up the store's other users for longer.
const MAX_WRITES: usize = 1024;

/// What a node of finished events adds to a transaction, not counting the events in it.
const EVENTS_NODE: Load = Load { steps: 1, conditions: 1, bytes: 1024, appended_dirs: 0 };
/// What each finished event adds to its node.
const EVENT_BYTES: usize = 32;
/// What a node of tombstones adds to a transaction, not counting the UIDs in it.
const TOMBSTONES: Load = Load { steps: 1, conditions: 0, bytes: 512, appended_dirs: 0 };

/// A transaction that is being built from write requests.
pub(super) struct Batch<'a> {
    ctx: &'a Context,
    /// A shard directory lasts as long as its queue, so a shard that has been seen needs no check.
    known_shards: &'a BoundedCache<Path, ()>,
    load: Load,
    /// The nodes and the directories that `ops` name.
    paths: HashSet<Path>,
    dirs: HashSet<Path>,
    queues: BTreeMap<QueueId, QueueConditions>,
    touched: BTreeSet<Path>,

    /// The steps on the logs' own nodes. They go first, because they create the buckets that the appends go to.
    log_ops: Vec<Op>,
    ops: Vec<Op>,
    plan: BatchPlan,
}

/// What the batch's requests need of one queue as a whole. Each of these is checked or written once per transaction.
#[derive(Default)]
struct QueueConditions {
    wakes: bool,
    settings: Option<Version>,
    finished: FinishedEvents,
    tombstones: NewTombstones,
}

/// What the transaction needs for one request, besides that request's own steps.
#[derive(Default)]
struct Extras {
    /// For each log that this request is the first to append to: the steps that guard or roll the log, and the tail after
    /// those steps.
    openings: Vec<(LogKey, Vec<Op>, Tail)>,
    dirs: Vec<Path>,
}

/// The requests in a transaction, and what will be true once the transaction has committed.
#[derive(Default)]
pub(super) struct BatchPlan {
    pub writes: Vec<(PendingWrite, Buckets)>,
    pub tails: BTreeMap<LogKey, Tail>,
    /// The logs that get a new bucket, in the order of their updates, which are the first updates in the batch.
    pub rolled: Vec<LogKey>,
    pub lane_counts: LaneCounts,
    /// The shard directories that the commit proves to exist.
    pub shards: Vec<Path>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(ctx: &'a Context, known_shards: &'a BoundedCache<Path, ()>, lane_counts: LaneCounts) -> Self {
        Self {
            ctx,
            known_shards,
            load: LANE_STEPS,
            paths: HashSet::default(),
            dirs: HashSet::default(),
            queues: BTreeMap::new(),
            touched: BTreeSet::new(),

            log_ops: Vec::new(),
            ops: Vec::new(),
            plan: BatchPlan { lane_counts, ..BatchPlan::default() },
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.plan.writes.is_empty()
    }

    /// Adds `write` to the batch, or returns it if it must wait for a later transaction. `tails` gives the tail of each
    /// log that it appends to. A request that its sender has withdrawn is dropped.
    pub(super) fn add<'t>(
        &mut self,
        write: PendingWrite,
        tails: impl Fn(LogKey) -> Option<&'t Tail>,
    ) -> Option<PendingWrite> {
        let request = &*write.request;
        if self.plan.writes.len() >= MAX_WRITES
            || !self.plan.lane_counts.has_room_for(&request.changes)
            || self.clashes_with(request)
        {
            return Some(write);
        }
        let mut extras = Extras::default();
        let load = self.load + self.load_of(request, tails, &mut extras);
        if !self.ctx.store.fits(load) {
            return Some(write);
        }
        if write.mark_sent() {
            self.load = load;
            self.push_extras(extras);
            self.push_ops(&request.ops);
            let buckets = Buckets(request.changes.iter().filter_map(|change| self.push(change)).collect());
            self.plan.writes.push((write, buckets));
        }
        None
    }

    /// Whether `request` would break a rule of the batch. A transaction names each node once, relies on one version of
    /// each queue's settings, and does not append to a bucket that is full.
    fn clashes_with(&self, request: &WriteRequest) -> bool {
        let is_full = |key| self.plan.tails.get(&key).is_some_and(|tail| tail.filled >= self.ctx.bucket_size);
        let has_other_settings = |change: &Change| {
            let planned_under = self.queues.get(&change.queue()).and_then(|conditions| conditions.settings);
            planned_under.zip(change.settings_version()).is_some_and(|(planned, other)| planned != other)
        };
        request.logs().any(is_full)
            || request.changes.iter().any(has_other_settings)
            || request.changes.iter().flat_map(|change| &change.signals().touches).any(|path| self.paths.contains(path))
            || request
                .all_ops()
                .flat_map(Op::paths)
                .any(|path| self.paths.contains(path) || self.touched.contains(path))
    }

    /// What `request` adds to the transaction's size.
    fn load_of<'t>(
        &self,
        request: &WriteRequest,
        tails: impl Fn(LogKey) -> Option<&'t Tail>,
        extras: &mut Extras,
    ) -> Load {
        let may_roll = request.changes.len() == 1 && request.ops.is_empty();
        let mut load = Load::of_reads(&request.then_read) + request.ops.iter().map(Op::load).sum();
        for (index, change) in request.changes.iter().enumerate() {
            load = load + self.open(change, may_roll, &tails, extras);
            load = load + self.load_of_steps(change, extras) + self.load_of_signals(change, &request.changes[..index]);
        }
        load + self.load_of_dirs(request, extras)
    }

    /// Plans the steps that a change needs if it is the first to append to its log, and returns their load.
    ///
    /// If the log's bucket is full and `may_roll` is set, those steps close the bucket and open the next. A request with
    /// many changes must fit however many of its buckets are full, so it leaves the lane to close them after the commit.
    fn open<'t>(
        &self,
        change: &Change,
        may_roll: bool,
        tails: impl Fn(LogKey) -> Option<&'t Tail>,
        extras: &mut Extras,
    ) -> Load {
        let key = change.log().map(|log| (change.queue(), log)).filter(|key| !self.plan.tails.contains_key(key));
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

    fn load_of_steps(&self, change: &Change, extras: &Extras) -> Load {
        let key = change.log().map(|log| (change.queue(), log));
        let opened = || extras.openings.iter().find(|(opened, ..)| Some(*opened) == key).map(|(.., tail)| tail);
        match key.and_then(|key| self.plan.tails.get(&key)).or_else(opened) {
            Some(tail) => change.load(&tail.bucket.messages),
            None => change.ops().iter().map(Op::load).sum(),
        }
    }

    /// The load of checking the directories that `request` needs and that the transaction does not check yet.
    fn load_of_dirs(&self, request: &WriteRequest, extras: &mut Extras) -> Load {
        for op in request.all_ops() {
            let is_new = |dir: &str| !self.dirs.contains(dir) && extras.dirs.iter().all(|known| known.as_str() != dir);
            if op.needed_dir().is_some_and(is_new) {
                extras.dirs.push(op.path().parent());
            }
        }
        Load::DIR * extras.dirs.iter().filter(|dir| !self.known_shards.contains_key(*dir)).count()
    }

    /// The load of checking the queue's settings and of the change's signals, leaving out what the transaction already
    /// has. `earlier` holds the changes that come before `change` in its request.
    fn load_of_signals(&self, change: &Change, earlier: &[Change]) -> Load {
        let (queue, Signals { wakes, touches, events, tombstones }) = (change.queue(), change.signals());
        let (known, mut load) = (self.queues.get(&queue), Load::default());
        if known.is_none() && earlier.iter().all(|earlier| earlier.queue() != queue) {
            load = load + Op::exists(queue.settings()).load();
        }
        if *wakes && known.is_none_or(|known| !known.wakes) {
            load = load + Op::touch(queue.wake()).load();
        }
        for path in touches.iter().filter(|path| !self.touched.contains(*path)) {
            load = load + Op::touch(path.clone()).load();
        }
        if !events.is_empty() {
            load = load + EVENTS_NODE * usize::from(known.is_none_or(|known| known.finished.events.is_empty()));
            load.bytes += EVENT_BYTES * events.len();
        }
        for tombstone in tombstones {
            load = load + Load::DIR * usize::from(known.is_none_or(|known| known.tombstones.is_empty()));
            load = load
                + TOMBSTONES * usize::from(known.is_none_or(|known| !known.tombstones.has(tombstone.group(queue))));
            load.bytes += Uid::BYTES;
        }
        load
    }

    fn push_extras(&mut self, Extras { openings, dirs }: Extras) {
        for dir in dirs {
            if self.known_shards.contains_key(&dir) {
                self.ops.push(Op::Vouch { path: dir.clone() });
            } else if is_shard(&dir) {
                self.plan.shards.push(dir.clone());
            }
            self.dirs.insert(dir);
        }
        for (key, ops, tail) in openings {
            self.plan.rolled.extend(matches!(ops[0], Op::Update { .. }).then_some(key));
            self.plan.tails.insert(key, tail);
            self.log_ops.extend(ops);
        }
    }

    fn push_ops(&mut self, ops: &[Op]) {
        self.ops.extend_from_slice(ops);
        self.paths.extend(ops.iter().flat_map(Op::paths).cloned());
    }

    /// Returns the bucket that the change's appends go to, if it has any.
    fn push(&mut self, change: &Change) -> Option<(LogKey, u64)> {
        let (queue, first, Signals { wakes, touches, events, tombstones }) =
            (change.queue(), self.ops.len(), change.signals());
        self.push_ops(change.ops());
        let conditions = self.queues.entry(queue).or_default();
        conditions.finished.events.extend_from_slice(events);
        tombstones.iter().for_each(|&tombstone| conditions.tombstones.add(queue, tombstone));
        (conditions.wakes, conditions.settings) =
            (conditions.wakes || *wakes, conditions.settings.or(change.settings_version()));
        self.touched.extend(touches.iter().cloned());
        self.plan.lane_counts.add(queue, *change.tally());

        let Appends { log, nodes, pointers } = change.appends()?;
        let tail = self.plan.tails.get_mut(&(queue, *log))?;
        let (bucket, dir) = (tail.bucket.place.bucket, &tail.bucket.messages);
        tail.filled += nodes.len() as u64;
        for pointer in pointers {
            if let Op::Create { data, .. } | Op::Update { data, .. } | Op::WriteOwned { data, .. } =
                &mut self.ops[first + pointer]
            {
                *data = Pointer::place(data, bucket);
            }
        }
        self.ops.extend(nodes.iter().cloned().map(|(label, data)| Op::Append { dir: dir.clone(), label, data }));
        Some(((queue, *log), bucket))
    }

    pub(super) fn finish(self) -> (Vec<Op>, BatchPlan) {
        let mut ops = self.log_ops;
        for (queue, QueueConditions { wakes, settings, finished, tombstones }) in self.queues {
            // Even with no version, this check needs the node to exist, so nothing lands in a queue that was destroyed.
            ops.push(Op::Check { path: queue.settings(), version: settings });
            ops.extend(finished.write(queue, &*self.ctx.env));
            ops.extend(tombstones.write(queue, &*self.ctx.env));
            ops.extend(wakes.then(|| Op::touch(queue.wake())));
        }
        ops.extend(self.touched.into_iter().map(Op::touch));
        ops.extend(self.ops);
        (ops, self.plan)
    }
}
