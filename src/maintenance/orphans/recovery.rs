//! Removes an owner: fences it, releases its locks, and deletes its record last.
//!
//! Every transaction rewrites the record, on condition that it is as it was before anything else was read. So a
//! recovery that has stalled cannot delete a later claimant's lock, and anyone may finish what another began.

use crate::base::{Error, Result};
use crate::commit::sizing;
use crate::counts::{LaneCounts, MAX_QUEUES};
use crate::lookup::held_locks;
use crate::message::{Address, LockRecord, Stored, transition};
use crate::schema::{OwnerId, OwnerRecord, QueueId, codec, layout};
use crate::store::{Attempt, CommitError, Freshness, Load, Node, Op, Path, Store, Version};

/// Deleting a lock and a run lock, and counting the crash in the message.
const ONE_RELEASE: Load = Load::of_steps(3, 1);
/// Each record is written again, and may be large.
const BYTES_AT_ONCE: usize = 512 * 1024;
/// Conflicts come from others' progress, unless a node was changed by hand.
const MAX_CONFLICTS_IN_A_ROW: usize = 32;

/// What the owner may have left locked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Locks {
    None,
    /// It closed while some deliveries were still out.
    GivenUp,
    /// It died, which counts against each message.
    Crashed,
}

/// With `seen`, does nothing unless the record is still at that version. Returns how many locks were released, or
/// `None` if the owner came back or someone else took over.
pub(crate) async fn dissolve(
    store: &(dyn Store + 'static),
    owner: OwnerId,
    seen: Option<Version>,
    locks: Locks,
) -> Result<Option<usize>> {
    let path = owner.record();
    let Some(node) = store.read(&path, Freshness::Monotonic).await? else { return Ok(None) };
    if seen.is_some_and(|seen| seen != node.version) {
        return Ok(None);
    }
    let mut record: OwnerRecord = codec::decode(&path, &node)?;
    if locks == Locks::None {
        record.queues.clear();
    }
    let mut recovery = Recovery { store, owner, record, version: node.version, locks, conflicts: 0, released: 0 };
    match recovery.run().await {
        Ok(()) => Ok(Some(recovery.released)),
        Err(Stop::Overtaken) => Ok(None),
        Err(Stop::Failed(error)) => Err(error),
    }
}

struct Recovery<'a> {
    store: &'a (dyn Store + 'static),
    owner: OwnerId,
    record: OwnerRecord,
    version: Version,
    locks: Locks,
    conflicts: usize,
    released: usize,
}

enum Stop {
    Overtaken,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Recovery<'_> {
    async fn run(&mut self) -> Result<(), Stop> {
        let mut queues = self.record.queues.clone();
        loop {
            let Remains { mut ops, index_mark, is_all, has_stamps, has_foreign } = self.remains().await?;
            // An owner that holds no locks usually goes in this one transaction.
            let is_last = is_all && !has_stamps && queues.is_empty();
            if is_last && has_foreign {
                let lane_count = std::mem::take(&mut self.record.lane_count);
                if self.fenced_commit(ops).await?.is_committed() {
                    return Ok(());
                }
                self.record.lane_count = lane_count;
            } else if is_last {
                ops.extend(index_mark.map(|path| Op::DeleteOwned { path }));
                ops.push(Op::DeleteDir { path: self.owner.record(), version: Some(self.version) });
                if self.attempt(&ops).await?.is_some() {
                    return Ok(());
                }
            } else if self.fenced_commit(ops).await?.is_committed() && is_all {
                for queue in queues.drain(..) {
                    self.release_queue(QueueId(queue)).await?;
                }
            }
        }
    }

    /// The steps that delete the owner's lanes, or as many as fit, with its stamps and its ephemeral node.
    async fn remains(&self) -> Result<Remains> {
        let record = self.owner.record();
        let lanes = self.record.lanes(self.owner).flat_map(|lane| [layout::open_mark(&lane), lane]);
        let paths =
            Vec::from_iter([self.owner.alive(self.record.revision), self.owner.index_mark()].into_iter().chain(lanes));
        let mut snapshot = self.store.snapshot(&paths, std::slice::from_ref(&record), Freshness::Monotonic).await?;
        let mut found = paths.into_iter().zip(snapshot.nodes).map(|(path, node)| Some((path, node?)));
        let [alive, index_mark] = [(); 2].map(|()| found.next().flatten().map(|(path, _)| path));
        let children = snapshot.dirs.pop().unwrap_or_default();
        let stamps = codec::parse_names(&record, &children, |name| OwnerId::is_stamp(name).then(|| record.join(name)));
        let has_foreign = stamps.len() < children.len();

        let (mut lane_counts, mut is_all, has_stamps) = (LaneCounts::default(), true, !stamps.is_empty());
        let mut ops: Vec<Op> = stamps.into_iter().chain(alive).map(|path| Op::DeleteOwned { path }).collect();
        while let Some((mark, lane)) = found.next().zip(found.next()) {
            let Some((path, node)) = lane else { continue };
            let mut merged =
                codec::or_report(LaneCounts::decode(&path, &node)).map(|(_, lane)| lane).unwrap_or_default();
            merged.merge(&lane_counts);
            if !lane_counts.is_empty() && merged.len() > MAX_QUEUES {
                is_all = false;
                break;
            }
            lane_counts = merged;
            ops.push(Op::Delete { path, version: Some(node.version) });
            ops.extend(mark.map(|(path, _)| Op::DeleteOwned { path }));
        }
        ops.extend(lane_counts.fold(self.store).await?);
        Ok(Remains { ops, index_mark, is_all, has_stamps, has_foreign })
    }

    async fn release_queue(&mut self, queue: QueueId) -> Result<(), Stop> {
        let own = |(address, node): (Address, Node)| {
            let lock: LockRecord = codec::or_report(codec::decode(&address.lock(), &node))?;
            (lock.owner == self.owner.0).then_some((address, lock))
        };
        let held: Vec<(Address, LockRecord)> =
            held_locks(self.store, queue).await?.into_iter().filter_map(own).collect();
        let mut rest = &held[..];
        while !rest.is_empty() {
            rest = &rest[self
                .release(queue, &rest[..rest.len().min(sizing::items_at_once(self.store, ONE_RELEASE))])
                .await?..];
        }
        Ok(())
    }

    /// Returns how many of the first it dealt with, which after a conflict is none.
    async fn release(&mut self, queue: QueueId, addresses: &[(Address, LockRecord)]) -> Result<usize, Stop> {
        let paths: Vec<Path> =
            addresses.iter().map(|(address, _)| address.path.clone()).chain([queue.wake()]).collect();
        let mut nodes = self.store.read_all(&paths, Freshness::Monotonic).await?;
        if nodes.pop().flatten().is_none() {
            return Ok(addresses.len());
        }
        let (mut count, mut bytes) = (0, 0);
        let (mut ops, mut lane_counts) = (vec![Op::touch(queue.wake())], LaneCounts::default());
        for ((address, lock), node) in addresses.iter().zip(nodes) {
            if bytes > BYTES_AT_ONCE {
                break;
            }
            (count, bytes) = (count + 1, bytes + node.as_ref().map_or(0, |node| node.data.len()));
            let message = node
                .filter(|_| self.locks == Locks::Crashed)
                .and_then(|node| Stored::decode(address.clone(), &node).ok());
            let change =
                message.map_or_else(|| transition::release(address), |message| transition::crash(&message, lock));
            lane_counts.add(queue, *change.tally());
            ops.extend_from_slice(change.ops());
        }
        ops.extend(lane_counts.fold(self.store).await?);
        let released = if self.fenced_commit(ops).await?.is_committed() { count } else { 0 };
        self.released += released;
        Ok(released)
    }

    /// Commits `ops` along with the record, marked as fenced.
    async fn fenced_commit(&mut self, mut ops: Vec<Op>) -> Result<Attempt, Stop> {
        let revision = self.record.revision.wrapping_add(1);
        let record = OwnerRecord { revision, is_fenced: true, registrations: Vec::new(), ..self.record.clone() };
        let (path, data) = (self.owner.record(), codec::encode(&record));
        ops.insert(0, Op::Update { path, data, version: Some(self.version) });
        let Some(updated) = self.attempt(&ops).await? else { return Ok(Attempt::Conflict) };
        (self.record, self.version) = (record, updated[0]);
        Ok(Attempt::Committed)
    }

    /// `None` is a conflict over something other than the record.
    async fn attempt(&mut self, ops: &[Op]) -> Result<Option<Vec<Version>>, Stop> {
        match self.store.commit(ops).await {
            Ok(committed) => {
                self.conflicts = 0;
                Ok(Some(committed.updated))
            }
            Err(CommitError::NotApplied(error) | CommitError::Unknown(error)) => Err(error.into()),
            Err(CommitError::Conflict) => {
                self.conflicts += 1;
                let path = self.owner.record();
                match self.store.read(&path, Freshness::Monotonic).await? {
                    Some(node) if node.version != self.version => Err(Stop::Overtaken),
                    None => Err(Stop::Overtaken),
                    Some(_) if self.conflicts < MAX_CONFLICTS_IN_A_ROW => Ok(None),
                    Some(_) => Err(Error::unavailable(format_args!("removing {path:?} keeps conflicting")).into()),
                }
            }
        }
    }
}

struct Remains {
    ops: Vec<Op>,
    /// It goes with the record.
    index_mark: Option<Path>,
    /// Whether no lane is left after `ops`.
    is_all: bool,
    has_stamps: bool,
    has_foreign: bool,
}
