//! Writing through a lane's node, so that each transaction commits at most once and its sender can learn whether.

use std::sync::Arc;

use super::ledger::Ledger;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::store::{CommitError, Committed, Freshness, Node, Op, Path, Version};

pub(super) struct Writer {
    ctx: Arc<Context>,
    pub path: Path,
    version: Version,
    turn: u64,
    /// As of the last commit.
    pub ledger: Ledger,
}

pub(super) enum Verdict {
    /// `details` are lost if the reply was.
    Committed {
        number: u64,
        details: Option<Committed>,
    },
    /// A condition failed: perhaps the lane's own.
    Conflict,
    NotApplied(Error),
    /// The reply was lost, and the lane that would have told is gone.
    FencedInDoubt,
}

impl Writer {
    pub(super) fn new(ctx: Arc<Context>, path: Path, version: Version) -> Self {
        Self { ctx, path, version, turn: 0, ledger: Ledger::default() }
    }

    /// Commits `ops` after a first step that moves the lane and stores `ledger` in it.
    pub(super) async fn send(&mut self, mut ops: Vec<Op>, then_read: &[Path], ledger: Ledger) -> Verdict {
        self.turn += 1;
        ops.insert(0, self.step(&ledger));
        let sent = tokio::time::Instant::now();
        let verdict = match self.ctx.store.transact(&ops, then_read).await {
            Ok(mut committed) => {
                self.version = committed.updated.remove(0);
                Verdict::Committed { number: committed.number, details: Some(committed) }
            }
            Err(CommitError::Conflict) => Verdict::Conflict,
            Err(CommitError::NotApplied(error)) => Verdict::NotApplied(error),
            Err(CommitError::Unknown(cause)) => self.resolve(cause).await,
        };
        tracing::trace!(lane = ?self.path, steps = ops.len(), took = ?sent.elapsed(), "a transaction has ended");
        if matches!(verdict, Verdict::Committed { .. }) {
            self.ledger = ledger;
        }
        verdict
    }

    fn step(&self, ledger: &Ledger) -> Op {
        Op::Update { path: self.path.clone(), data: ledger.encode(self.turn), version: Some(self.version) }
    }

    /// The lost try may yet land, so no read can show that it failed. Instead this races it with an empty write on the
    /// same condition. Only one of them can commit, and the lane then says which.
    async fn resolve(&mut self, cause: Error) -> Verdict {
        tracing::debug!(%cause, lane = ?self.path, "a reply was lost; finding out whether the write happened");
        let lost_turn = self.turn;
        self.turn += 1;
        let mut backoff = self.ctx.env.backoff();
        loop {
            match self.ctx.store.commit(&[self.step(&self.ledger)]).await {
                Ok(committed) => {
                    self.version = committed.updated[0];
                    return Verdict::NotApplied(cause);
                }
                Err(CommitError::Conflict) => match self.read().await {
                    Ok(None) => return Verdict::FencedInDoubt,
                    Ok(Some(node)) => {
                        self.version = node.version;
                        return match Ledger::decode(&self.path, &node) {
                            Ok((turn, _)) if turn == lost_turn => {
                                Verdict::Committed { number: node.commit, details: None }
                            }
                            Ok(_) => Verdict::NotApplied(cause),
                            Err(_) => Verdict::FencedInDoubt,
                        };
                    }
                    Err(_) => {}
                },
                Err(_) => {}
            }
            backoff.wait().await;
        }
    }

    async fn read(&self) -> Result<Option<Node>> {
        self.ctx.store.read(&self.path, Freshness::Latest).await
    }

    /// Whether the lane, as read after a conflict, is still this writer's.
    pub(super) fn owns(&self, node: Option<&Node>) -> bool {
        node.is_some_and(|node| node.version == self.version)
    }
}
