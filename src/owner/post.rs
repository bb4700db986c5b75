//! An ephemeral node by which a client tells the others of a part that it plays.

use std::sync::Arc;

use super::{Presence, Rejection};
use crate::error::{Error, Result};
use crate::message::Change;
use crate::store::{Op, Path};
use crate::token::Generation;

/// Its node is named `NAME-NUMBER`, with a new number each time that it is made. The node is written through a lane, so
/// that no late request can bring it back. Dropping the post removes it.
pub(crate) struct Post {
    presence: Arc<Presence>,
    /// That the directory is in.
    queue: Generation,
    dir: Path,
    name: String,
    /// The node that may exist.
    node: Option<Path>,
    /// The session in which it is known to have been made.
    epoch: Option<u64>,
}

impl Post {
    pub(crate) fn new(presence: Arc<Presence>, queue: Generation, dir: Path, name: String) -> Self {
        Self { presence, queue, dir, name, node: None, epoch: None }
    }

    /// The name of a post, from that of its node.
    pub(crate) fn name_in(node: &str) -> &str {
        node.rsplit_once('-').map_or(node, |(name, _)| name)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_taken_in(&self, epoch: u64) -> bool {
        self.epoch == Some(epoch)
    }

    /// Makes the node, unless this session has. Safe to cancel.
    pub(crate) async fn take(&mut self) -> Result<()> {
        let epoch = self.presence.epoch();
        if self.is_taken_in(epoch) {
            return Ok(());
        }
        let owner = self.presence.owner().await?;
        self.leave();
        let path = self.dir.join(&format!("{}-{}", self.name, self.presence.ctx.env.random() as u32));
        self.node = Some(path.clone());
        let makes_dirs = self.queue != Generation::NONE;
        let change =
            Change { ops: vec![Op::Ephemeral { path }], makes_dirs, goes_alone: true, ..Change::new(self.queue) };
        match owner.amend(change).outcome().await {
            Ok(_) | Err(Rejection::QueueGone) => self.epoch = Some(epoch),
            Err(Rejection::Failed(error)) => return Err(error),
            Err(_) => return Err(Error::unavailable(format_args!("could not make a node in {:?}", self.dir))),
        }
        Ok(())
    }

    /// With no owner there is nothing to do, since an owner that is lost takes its session with it.
    pub(crate) fn leave(&mut self) {
        self.epoch = None;
        if let Some((path, owner)) = self.node.take().zip(self.presence.current()) {
            let ops = vec![Op::Delete { path, version: None }];
            owner.settle(Change { ops, ..Change::new(Generation::NONE) }, |_| {});
        }
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        self.leave();
    }
}
