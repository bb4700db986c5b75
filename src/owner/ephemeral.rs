//! An ephemeral node by which a client tells other clients of a role that it has, such as consumer or lookout.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::presence::Presence;
use crate::base::{Error, ErrorKind, Result};
use crate::commit::{Rejection, WriteRequest};
use crate::config::Location;
use crate::message::Change;
use crate::schema::QueueId;
use crate::store::{Op, Path};

/// The most bytes that the paths of one client's ephemeral nodes may take. ZooKeeper ends a session with one transaction
/// that lists the paths of all the session's ephemeral nodes. Its servers cannot read back a transaction of much over 1
/// MiB, and would not start again.
const MAX_PATH_BYTES: usize = 900 << 10;

/// The handle on an ephemeral node. Dropping the handle removes the node.
///
/// The node is named `NAME-NUMBER`, with a new number each time that it is created. It is written through a lane, so that
/// no late request can bring it back.
pub(crate) struct EphemeralNode {
    presence: Arc<Presence>,
    /// The queue that `dir` is in, or `None` if `dir` is one of the root's own directories.
    queue: Option<QueueId>,
    dir: Path,
    name: String,
    /// The path of the node, from when the node may exist.
    node: Option<Path>,
    /// The session in which the node is known to have been created.
    epoch: Option<u64>,
}

impl EphemeralNode {
    pub(crate) fn new(presence: Arc<Presence>, queue: Option<QueueId>, dir: Path, name: String) -> Self {
        Self { presence, queue, dir, name, node: None, epoch: None }
    }

    /// The `NAME` part of a node's name.
    pub(crate) fn name_in(node: &str) -> &str {
        node.rsplit_once('-').map_or(node, |(name, _)| name)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn is_taken_in(&self, epoch: u64) -> bool {
        self.epoch == Some(epoch)
    }

    /// Creates the node, unless it was already created in this session. Safe to cancel.
    pub(crate) async fn take(&mut self) -> Result<()> {
        let epoch = self.presence.epoch();
        if self.is_taken_in(epoch) {
            return Ok(());
        }
        let owner = self.presence.owner().await?;
        self.leave();
        let path = self.dir.join(&format!("{}-{}", self.name, self.presence.ctx.env.random() as u32));
        let (bytes, taken) = (self.bytes_of(&path), &self.presence.ephemeral_bytes);
        if taken.try_update(Relaxed, Relaxed, |sum| Some(sum + bytes).filter(|&sum| sum <= MAX_PATH_BYTES)).is_err() {
            let cause = "one client has too many consumers for the store to list them all, so this consumer runs without \
                         being listed; spread the queues over more clients";
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        self.node = Some(path.clone());
        let create = Op::Ephemeral { path };
        let request = match self.queue {
            Some(queue) => Change::of_ops(queue, [create]).making_dirs().into(),
            None => WriteRequest::new(vec![create], Vec::new()),
        };
        match owner.amend(request.alone()).outcome().await {
            Ok(_) | Err(Rejection::QueueGone) => self.epoch = Some(epoch),
            Err(Rejection::Failed(error)) => return Err(error),
            Err(_) => return Err(Error::unavailable(format_args!("could not register this client in {:?}", self.dir))),
        }
        Ok(())
    }

    fn bytes_of(&self, path: &Path) -> usize {
        let root = match &self.presence.ctx.config.location {
            Location::Cluster(cluster) => cluster.root.len(),
            Location::Memory { .. } => 0,
        };
        size_of::<u32>() + root + path.as_str().len()
    }

    /// Removes the node. If the client has no owner, nothing needs to be sent, because losing an owner also ends its
    /// session.
    pub(crate) fn leave(&mut self) {
        self.epoch = None;
        let Some(path) = self.node.take() else { return };
        self.presence.ephemeral_bytes.fetch_sub(self.bytes_of(&path), Relaxed);
        if let Some(owner) = self.presence.current() {
            let ops = vec![Op::Delete { path, version: None }];
            owner.settle(WriteRequest::new(ops, Vec::new()), |_| {});
        }
    }
}

impl Drop for EphemeralNode {
    fn drop(&mut self) {
        self.leave();
    }
}
