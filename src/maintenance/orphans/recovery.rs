//! Removes an owner: fences it, releases its locks, and deletes its record last.
//!
//! Every transaction rewrites the owner's record, on condition that no other client has changed the record since the
//! recovery began. So a recovery that has stalled cannot delete a later claimant's lock, and any client may finish a
//! recovery that another began.

use crate::base::{Error, Result};
use crate::commit::sizing;
use crate::counts::{LaneCounts, MAX_QUEUES};
use crate::lookup::held_locks;
use crate::message::{Address, LockRecord, Stored, transition};
use crate::schema::{OwnerId, OwnerRecord, QueueId, codec, layout};
use crate::store::{Attempt, CommitError, Freshness, Load, Node, Op, Path, Store, Version};

/// The load of deleting a lock and a run lock, and of counting the crash in the message.
const ONE_RELEASE: Load = Load::of_steps(3, 1);
/// Limits a batch by size, since each message's record is written again and may be large.
const BYTES_AT_ONCE: usize = 512 * 1024;
/// A conflict normally comes from another client's progress. This many in a row suggest that a node was changed by hand.
const MAX_CONFLICTS_IN_A_ROW: usize = 32;

/// What the owner may have left locked.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Locks {
    None,
    /// The owner closed while some deliveries were still unsettled.
    GivenUp,
    /// The owner died, which counts as a crash against each message that it was running.
    Crashed,
}

/// Removes `owner`. If `seen` is given, does nothing unless the owner's record is still at that version. Returns how many
/// locks were released, or `None` if the owner came back or another client took over the recovery.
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

/// Why a recovery ended early.
enum Stop {
    /// The owner's record has changed or is gone: the owner came back, or another client took over.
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
            let Remains { mut ops, index_mark, has_all_lanes, has_stamps, has_foreign } = self.remains().await?;
            // An owner that holds no locks is usually removed by this one transaction.
            let is_last = has_all_lanes && !has_stamps && queues.is_empty();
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
            } else if self.fenced_commit(ops).await?.is_committed() && has_all_lanes {
                for queue in queues.drain(..) {
                    self.release_queue(QueueId(queue)).await?;
                }
            }
        }
    }

    /// Reads what is left of the owner, and plans to delete its stamps, its ephemeral node, and as many of its lanes as
    /// fit.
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

        let (mut lane_counts, mut has_all_lanes, has_stamps) = (LaneCounts::default(), true, !stamps.is_empty());
        let mut ops: Vec<Op> = stamps.into_iter().chain(alive).map(|path| Op::DeleteOwned { path }).collect();
        while let Some((mark, lane)) = found.next().zip(found.next()) {
            let Some((path, node)) = lane else { continue };
            let mut merged =
                codec::or_report(LaneCounts::decode(&path, &node)).map(|(_, lane)| lane).unwrap_or_default();
            merged.merge(&lane_counts);
            if !lane_counts.is_empty() && merged.len() > MAX_QUEUES {
                has_all_lanes = false;
                break;
            }
            lane_counts = merged;
            ops.push(Op::Delete { path, version: Some(node.version) });
            ops.extend(mark.map(|(path, _)| Op::DeleteOwned { path }));
        }
        ops.extend(lane_counts.fold(self.store).await?);
        Ok(Remains { ops, index_mark, has_all_lanes, has_stamps, has_foreign })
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

    /// Releases the locks at the front of `addresses` in one transaction. Returns how many it dealt with, which is 0
    /// after a conflict.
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

    /// Commits `ops`, and returns the new versions of the updated nodes. `None` means a conflict over something other
    /// than the owner's record.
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
                    Some(_) => Err(Error::unavailable(format_args!(
                        "cannot remove the client at {path:?}: every try conflicts, perhaps because a node was \
                         changed by hand"
                    ))
                    .into()),
                }
            }
        }
    }
}

/// What is left of an owner apart from its locks, and the steps that delete the next part of it.
struct Remains {
    ops: Vec<Op>,
    /// The owner's node in `indexed`, which is deleted together with the record.
    index_mark: Option<Path>,
    /// Whether no lane is left after `ops`.
    has_all_lanes: bool,
    has_stamps: bool,
    /// Whether the record has a child that coordq did not make, which keeps the record from being deleted.
    has_foreign: bool,
}
