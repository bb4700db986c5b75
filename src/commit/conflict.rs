//! Finds out which requests caused a transaction's conflict.
//!
//! A store names one failed step at most, and dropping requests one at a time would cost a write for each. So the lane
//! reads all the nodes that the requests depend on at once, and checks each request against them.

use std::collections::{BTreeMap, BTreeSet};

use super::sizing;
use super::ticket::{PendingWrite, Rejection};
use crate::base::Result;
use crate::schema::layout::{is_shard, shards};
use crate::schema::{QueueControl, QueueId};
use crate::store::{Attempt, Freshness, Node, Op, Path, Store};

/// After this many conflicts with no cause found, a request gets a transaction of its own, and even the nodes that it owns
/// are checked.
pub(super) const STRIKES_TO_GO_ALONE: u8 = 2;

/// The nodes that some requests depend on, as they were read after a conflict.
pub(super) struct Evidence(pub BTreeMap<Path, Option<Node>>);

/// What the evidence says of one request.
pub(super) enum Diagnosis {
    /// The request's conditions hold, so something else caused the conflict.
    Sound,
    /// The request could commit once these directories are made.
    NeedsDirs(Vec<(QueueId, Path)>),
    /// The request can commit, because it has been planned again under new settings, or has been adjusted for nodes that
    /// someone changed by hand.
    Mended,
    Rejected(Rejection),
}

/// The nodes to read in order to diagnose `write`.
pub(super) fn dependencies(write: &PendingWrite) -> impl Iterator<Item = Path> {
    let checked = write.request.all_ops().filter(|op| is_checked(op, write.strikes));
    let nodes = checked.flat_map(|op| op.paths().iter().cloned().chain(op.needed_dir().map(|_| op.path().parent())));
    nodes.chain(write.request.changes.iter().map(|change| change.queue().settings()))
}

/// Whether the diagnosis reads the node of `op`. A node that a request owns exists unless someone has changed the store by
/// hand, and it may be large, so it is read only as a last resort.
fn is_checked(op: &Op, strikes: u8) -> bool {
    !matches!(op, Op::DeleteOwned { .. } | Op::WriteOwned { is_new: false, .. }) || strikes >= STRIKES_TO_GO_ALONE
}

/// What is wrong with some steps, other than a condition that does not hold.
#[derive(Default)]
struct Flaws {
    missing_dirs: Vec<Path>,
    /// Nodes that the steps own, and that someone else has created or deleted.
    changed_by_hand: Vec<Path>,
}

impl Evidence {
    pub(super) async fn read(store: &(dyn Store + 'static), paths: BTreeSet<Path>) -> Result<Self> {
        let paths = Vec::from_iter(paths);
        let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
        Ok(Self(paths.into_iter().zip(nodes).collect()))
    }

    pub(super) fn node(&self, path: &Path) -> Option<&Node> {
        self.0.get(path)?.as_ref()
    }

    pub(super) fn holds(&self, op: &Op) -> bool {
        let found = self.node(op.path());
        match op {
            Op::Create { .. } | Op::Ephemeral { .. } | Op::Absent { .. } => found.is_none(),
            Op::CreateRun { paths, .. } => paths.iter().all(|path| self.node(path).is_none()),
            Op::WriteOwned { is_new, .. } => found.is_none() == *is_new,
            Op::Append { .. } | Op::Vouch { .. } | Op::DeleteOwned { .. } => found.is_some(),
            Op::Update { version, .. }
            | Op::Delete { version, .. }
            | Op::DeleteDir { version, .. }
            | Op::Check { version, .. } => {
                found.is_some_and(|node| version.is_none_or(|version| version == node.version))
            }
        }
    }

    /// Finds out whether `write` can commit, and mends the request where that is possible.
    pub(super) fn diagnose(&self, write: &mut PendingWrite) -> Diagnosis {
        self.diagnose_settings(write).unwrap_or_else(|| self.diagnose_steps(write).unwrap_or_else(Diagnosis::Rejected))
    }

    /// Returns `None` if the request's queues exist, with the settings that the request was planned under.
    fn diagnose_settings(&self, write: &mut PendingWrite) -> Option<Diagnosis> {
        let mut outdated = None;
        for change in &write.request.changes {
            let Some(node) = self.node(&change.queue().settings()) else {
                return Some(Diagnosis::Rejected(Rejection::QueueGone));
            };
            if change.settings_version().is_some_and(|planned| planned != node.version) {
                outdated = Some((change.queue(), node));
            }
        }
        let (queue, node) = outdated?;
        // Settings that cannot be read must not keep a settle from committing.
        let control = QueueControl::decode(queue, node)
            .unwrap_or_else(|_| QueueControl { version: node.version, ..QueueControl::default() });
        Some(if write.replan(&control) { Diagnosis::Mended } else { Diagnosis::Rejected(Rejection::Outdated) })
    }

    fn diagnose_steps(&self, PendingWrite { request, strikes, .. }: &mut PendingWrite) -> Result<Diagnosis, Rejection> {
        let Flaws { missing_dirs, changed_by_hand } = self.flaws_of(&request.ops, *strikes)?;
        if let Some(path) = missing_dirs.iter().chain(&changed_by_hand).next() {
            return Err(self.conflict(path));
        }
        let (mut dirs, mut is_mended) = (Vec::new(), false);
        for change in &mut request.changes {
            let Flaws { missing_dirs, changed_by_hand } = self.flaws_of(change.ops(), *strikes)?;
            if let Some(dir) = missing_dirs.first().filter(|_| !change.makes_dirs()) {
                return Err(self.conflict(dir));
            }
            changed_by_hand.iter().for_each(|path| change.adjust_to_outside_change(path));
            is_mended |= !changed_by_hand.is_empty();
            dirs.extend(missing_dirs.into_iter().map(|dir| (change.queue(), dir)));
        }
        Ok(if !dirs.is_empty() {
            Diagnosis::NeedsDirs(dirs)
        } else if is_mended {
            Diagnosis::Mended
        } else {
            Diagnosis::Sound
        })
    }

    /// Fails if a condition of `ops` does not hold.
    fn flaws_of(&self, ops: &[Op], strikes: u8) -> Result<Flaws, Rejection> {
        let mut flaws = Flaws::default();
        for op in ops.iter().filter(|op| is_checked(op, strikes)) {
            match op {
                // The node that blocks a run of locks need not be one of the run's own nodes, so the evidence may not show
                // it.
                Op::CreateRun { .. } if strikes >= STRIKES_TO_GO_ALONE => return Err(self.conflict(op.path())),
                _ if self.holds(op) => {}
                Op::DeleteOwned { path } | Op::WriteOwned { path, .. } => flaws.changed_by_hand.push(path.clone()),
                _ => return Err(self.conflict(op.path())),
            }
            flaws
                .missing_dirs
                .extend(op.needed_dir().map(|_| op.path().parent()).filter(|dir| self.node(dir).is_none()));
        }
        Ok(flaws)
    }

    fn conflict(&self, path: &Path) -> Rejection {
        Rejection::Conflict { path: path.clone(), found: self.node(path).cloned() }
    }
}

/// Creates the directories that requests were found to need. The result is a conflict if none of them could be created.
pub(super) async fn make_dirs(store: &(dyn Store + 'static), mut dirs: BTreeSet<(QueueId, Path)>) -> Result<Attempt> {
    // Finding a missing shard costs a failed transaction. So if several shards of one directory are missing, all the
    // directory's shards are created.
    let mut missing_shards: BTreeMap<(QueueId, Path), usize> = BTreeMap::new();
    for (queue, dir) in dirs.iter().filter(|(_, dir)| is_shard(dir)) {
        *missing_shards.entry((*queue, dir.parent())).or_default() += 1;
    }
    for ((queue, parent), _) in missing_shards.into_iter().filter(|&(_, count)| count > 1) {
        let listing = store.list(&parent, Freshness::Monotonic).await?;
        let made = BTreeSet::from_iter(listing.iter().map(|shard| parent.join(&shard.name)));
        dirs.extend(shards(&parent).map(|shard| (queue, shard)));
        dirs.retain(|(_, dir)| !made.contains(dir));
    }
    let (dirs, at_once) = (Vec::from_iter(dirs), sizing::items_at_once(store, sizing::CONDITIONAL_STEP));
    let mut has_progressed = dirs.is_empty();
    for dirs in dirs.chunk_by(|a, b| a.0 == b.0).flat_map(|dirs| dirs.chunks(at_once)) {
        let creates = dirs.iter().map(|(_, dir)| Op::create_dir(dir.clone()));
        let ops: Vec<Op> = creates.chain([Op::exists(dirs[0].0.wake())]).collect();
        has_progressed |= store.try_commit(&ops).await?.is_committed();
    }
    Ok(if has_progressed { Attempt::Committed } else { Attempt::Conflict })
}
