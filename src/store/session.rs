//! What a store knows of its session.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::Watch;
use crate::base::Error;

#[derive(Clone, Debug, Default)]
pub(crate) struct Session {
    /// Rises with each new session, from 1. The ephemeral nodes of earlier ones are gone or going.
    pub epoch: u64,
    /// Rises each time the connection breaks or is made.
    pub link: u64,
    /// How often the store has been found with less than this client had seen in it, as after a restore from a backup.
    pub rollbacks: u64,
    /// The timeout that the server granted.
    pub timeout: Duration,
    /// The server will not expire this session before then. `None` until it has been proved alive.
    pub alive_until: Option<Instant>,
    /// Why the store cannot be used just now.
    pub trouble: Option<Error>,
}

/// Counts its own clones, each of which asks for [proofs that a quorum has seen](super::Store::insist_on_quorum).
#[derive(Clone, Default)]
pub(crate) struct Insistence(#[cfg_attr(not(feature = "zookeeper"), expect(dead_code))] Arc<()>);

impl Insistence {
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

    /// Makes a watch fire as well when the connection that it was armed on breaks.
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

    /// Breaks the link too, so that every watch fires.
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
