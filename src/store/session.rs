//! The state of a store's session and connection.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::Watch;
use crate::base::Error;

/// What the client knows about its session with the store, and about the connection that carries the session.
#[derive(Clone, Debug, Default)]
pub(crate) struct Session {
    /// The session's number, counted from 1. The ephemeral nodes of earlier sessions are gone, or soon will be.
    pub epoch: u64,
    /// The link's number, which rises each time that the connection breaks or is made.
    pub link: u64,
    /// How many times this client has found the store older than what the client had already seen, as after a restore from
    /// a backup.
    pub rollbacks: u64,
    /// The timeout that the server granted.
    pub timeout: Duration,
    /// The server will not expire the session before this time. `None` until the session has been proved alive.
    pub alive_until: Option<Instant>,
    /// Why the store cannot be used at the moment, or `None` if it can.
    pub trouble: Option<Error>,
}

/// A guard that asks for [proofs of life that a quorum has seen](super::Store::require_quorum_proofs) for as long as it is held.
/// The store counts the guard's clones.
#[derive(Clone, Default)]
pub(crate) struct QuorumProofGuard(#[cfg_attr(not(feature = "zookeeper"), expect(dead_code))] Arc<()>);

impl QuorumProofGuard {
    #[cfg(feature = "zookeeper")]
    pub(super) fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }
}

impl Session {
    /// Completes when the connection is no longer the one numbered `link`.
    pub(crate) async fn link_changed(mut session: watch::Receiver<Self>, link: u64) {
        let _ = session.wait_for(|session| session.link != link).await;
    }

    /// Wraps a watch so that it also fires when the connection on which it was started breaks.
    pub(super) fn or_link_changed(session: watch::Receiver<Self>, link: u64, event: Watch) -> Watch {
        Box::pin(async move {
            tokio::select! {
                biased;
                added = event => added,
                () = Self::link_changed(session, link) => Vec::new(),
            }
        })
    }

    pub(super) fn begin(&mut self, timeout: Duration) {
        self.epoch += 1;
        self.timeout = timeout;
        self.alive_until = None;
    }

    /// Records a rollback of the store. This also starts a new link, so that every watch fires.
    #[cfg_attr(not(feature = "etcd"), allow(dead_code))]
    pub(super) fn rolled_back(&mut self) {
        (self.rollbacks, self.link) = (self.rollbacks + 1, self.link + 1);
    }

    pub(super) fn connected(&mut self) {
        if self.trouble.take().is_some() && self.epoch > 0 {
            tracing::info!("connected to the store again");
        }
        self.link += 1;
    }

    pub(super) fn disconnected(&mut self, cause: Error) {
        if self.trouble.is_none() && self.epoch > 0 {
            tracing::warn!(%cause, "lost the connection to the store; trying again");
        }
        self.trouble = Some(cause);
        self.link += 1;
    }
}
