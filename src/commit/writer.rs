//! Writing through a lane's node, so that each transaction commits at most once and its sender can learn whether it did.

use std::sync::Arc;

use bytes::Bytes;
use futures::future::BoxFuture;
use tokio::time::Instant;

use super::rollback::RollbackDetector;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::counts::LaneCounts;
use crate::schema::layout;
use crate::store::{CommitError, Committed, Freshness, Node, Op, Path, Version};

/// Sends transactions through one lane node, and keeps track of that node's version and value.
pub(crate) struct Writer {
    ctx: Arc<Context>,
    pub path: Path,
    version: Version,
    /// The serial number of the latest write. It is stored in the node, so that the node shows which write committed.
    serial: u64,
    /// The number of the last commit.
    commit: u64,
    pub rollback_detector: Arc<RollbackDetector>,
    /// The counts in the node, as of the last commit.
    pub lane_counts: LaneCounts,
}

pub(super) type Reply = Result<Committed, CommitError>;

/// What became of a transaction.
pub(super) enum Conclusion {
    /// `details` is `None` if the reply was lost.
    Committed {
        number: u64,
        details: Option<Committed>,
    },
    /// A condition failed, which may be the condition on the lane's own node.
    Conflict,
    NotApplied(Error),
    /// The reply was lost, and the lane's node, which would have shown the outcome, is gone, rolled back or unreadable.
    FencedInDoubt,
}

impl Writer {
    pub(crate) fn new(
        ctx: Arc<Context>,
        path: Path,
        version: Version,
        rollback_detector: Arc<RollbackDetector>,
    ) -> Self {
        Self { ctx, path, version, serial: 0, commit: 0, rollback_detector, lane_counts: LaneCounts::default() }
    }

    /// Prepares a transaction of `ops`, after a first step that updates the lane's node and stores `lane_counts` in it.
    /// The reply must be given to [`conclude`](Self::conclude) before this writer sends anything else.
    pub(super) fn send(
        &mut self,
        mut ops: Vec<Op>,
        then_read: Vec<Path>,
        lane_counts: &LaneCounts,
    ) -> BoxFuture<'static, Reply> {
        self.serial += 1;
        ops.insert(0, self.step(lane_counts));
        if self.lane_counts.is_empty() && !lane_counts.is_empty() {
            let write = |path, is_new| Op::WriteOwned { path, data: Bytes::new(), is_new };
            // The directory is written too, so that a reader of queue counts can tell from that one node whether a lane
            // has opened.
            let (dir, mark) = (layout::open_lanes(), layout::open_mark(&self.path));
            ops.extend([Op::Vouch { path: dir.clone() }, write(dir, false), write(mark, true)]);
        }
        let (ctx, lane, sent) = (self.ctx.clone(), self.path.clone(), Instant::now());
        Box::pin(async move {
            let reply = ctx.store.transact(&ops, &then_read).await;
            ctx.meters.commit_seconds.record(sent.elapsed());
            tracing::trace!(?lane, steps = ops.len(), took = ?sent.elapsed(), "a transaction has ended");
            reply
        })
    }

    /// Works out from `reply` what became of the transaction. If the reply was lost, this waits out any outage.
    pub(super) async fn conclude(&mut self, reply: Reply, lane_counts: LaneCounts) -> Conclusion {
        let conclusion = match reply {
            Ok(mut committed) => {
                self.version = committed.updated.remove(0);
                Conclusion::Committed { number: committed.number, details: Some(committed) }
            }
            Err(CommitError::Conflict) => Conclusion::Conflict,
            Err(CommitError::NotApplied(error)) => Conclusion::NotApplied(error),
            Err(CommitError::Unknown(cause)) => {
                let conclusion = self.resolve(cause).await;
                tracing::debug!(lane = ?self.path, "{}", match conclusion {
                    Conclusion::Committed { .. } => "the write had committed",
                    Conclusion::FencedInDoubt => "the write's outcome is unknown, because this client was given up for dead",
                    Conclusion::Conflict | Conclusion::NotApplied(_) => "the write did not commit, and now cannot",
                });
                conclusion
            }
        };
        if let Conclusion::Committed { number, .. } = conclusion {
            (self.lane_counts, self.commit) = (lane_counts, number);
            self.rollback_detector.note(&self.path, number);
        }
        conclusion
    }

    /// A condition that holds only once the transaction in flight has committed. Resolving a lost reply can make it hold
    /// too, so a follower must be concluded before that is done.
    pub(super) fn sent_has_committed(&self) -> Option<Op> {
        Some(Op::Check { path: self.path.clone(), version: Some(self.ctx.store.next_version(self.version)?) })
    }

    fn step(&self, lane_counts: &LaneCounts) -> Op {
        Op::Update { path: self.path.clone(), data: lane_counts.encode(self.serial), version: Some(self.version) }
    }

    /// Finds out whether a transaction whose reply was lost has committed. The transaction may still arrive, so no read
    /// can show that it failed. Instead, this races it with an empty write on the same condition. Only one of the two can
    /// commit, and the lane's node then says which did.
    async fn resolve(&mut self, cause: Error) -> Conclusion {
        tracing::debug!(%cause, lane = ?self.path, "a reply was lost; finding out whether the write happened");
        let lost_serial = self.serial;
        self.serial += 1;
        let (mut backoff, mut has_reported) = (self.ctx.env.backoff(), false);
        loop {
            let race = match cause.kind() {
                // The store has finished with the lost transaction, and would refuse the empty write too.
                ErrorKind::StoreFull => Err(CommitError::Conflict),
                _ => self.ctx.store.commit(&[self.step(&self.lane_counts)]).await,
            };
            match race {
                Ok(committed) => {
                    self.version = committed.updated[0];
                    return Conclusion::NotApplied(cause);
                }
                Err(CommitError::Conflict) => match self.read().await {
                    Ok(None) => return Conclusion::FencedInDoubt,
                    Ok(Some(node)) if self.finds_rollback(&node) => return Conclusion::FencedInDoubt,
                    Ok(Some(node)) => {
                        self.version = node.version;
                        return match LaneCounts::decode(&self.path, &node) {
                            Ok((serial, _)) if serial == lost_serial => {
                                Conclusion::Committed { number: node.commit, details: None }
                            }
                            Ok(_) => Conclusion::NotApplied(cause),
                            Err(_) => Conclusion::FencedInDoubt,
                        };
                    }
                    Err(_) => {}
                },
                Err(CommitError::NotApplied(error) | CommitError::Unknown(error)) => {
                    if !error.is_transient() && !std::mem::replace(&mut has_reported, true) {
                        tracing::error!(%error, "nothing can be written until the store takes writes again");
                    }
                }
            }
            backoff.wait().await;
        }
    }

    async fn read(&self) -> Result<Option<Node>> {
        self.ctx.store.read(&self.path, Freshness::Latest).await
    }

    /// Whether the lane's node, as read after a conflict, is still as this writer left it.
    pub(super) fn owns(&self, node: Option<&Node>) -> bool {
        node.is_some_and(|node| !self.finds_rollback(node) && node.version == self.version)
    }

    fn finds_rollback(&self, node: &Node) -> bool {
        let is_behind = node.commit < self.commit;
        if is_behind {
            self.rollback_detector.note_rollback();
        }
        is_behind
    }

    /// Sends the transaction that moves the lane counts into the queues' totals.
    pub(super) async fn fold(&mut self) -> Result<Conclusion> {
        let (store, mark) = (&self.ctx.store, layout::open_mark(&self.path));
        let (mut ops, marked) =
            tokio::try_join!(biased; self.lane_counts.fold(&**store), store.read(&mark, Freshness::Monotonic))?;
        ops.extend(marked.map(|_| Op::DeleteOwned { path: mark }));
        let reply = self.send(ops, Vec::new(), &LaneCounts::default()).await;
        Ok(self.conclude(reply, LaneCounts::default()).await)
    }
}
