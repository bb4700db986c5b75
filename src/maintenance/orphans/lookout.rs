//! Choosing the lookouts: the few consumers that look for dead owners in a crowd. If every consumer looked, each client
//! that came or went would make every consumer list all the clients.

use std::sync::Arc;

use tokio::time::{sleep, timeout};

use crate::base::Result;
use crate::context::{Context, LOOK_ANYWAY};
use crate::owner::{EphemeralNode, Presence};
use crate::schema::{OwnerId, layout};
use crate::store::{Child, Freshness, Target};

#[derive(PartialEq)]
pub(super) enum LookoutStatus {
    /// This client has just become a lookout.
    New,
    /// This client was a lookout already, or there is no crowd.
    Continued,
}

/// One client's candidacy as a lookout.
pub(super) struct Lookout {
    ctx: Arc<Context>,
    ephemeral: EphemeralNode,
}

impl Lookout {
    pub(super) fn new(ctx: Arc<Context>, presence: Arc<Presence>) -> Self {
        let name = presence.client.to_string();
        Self { ctx, ephemeral: EphemeralNode::new(presence, None, layout::lookouts(), name) }
    }

    /// Returns at once if there is no crowd. Otherwise waits until this client is one of the lookouts.
    pub(super) async fn wait_until_on_duty(&mut self) -> Result<LookoutStatus> {
        while !self.ctx.crowd.was_absent() {
            let changed = self.ctx.store.watch(Target::Children(layout::lookouts())).await?;
            let lookouts = self.list().await?;
            let rank =
                lookouts.iter().position(|lookout| EphemeralNode::name_in(&lookout.name) == self.ephemeral.name());
            // Many consumers may fill one vacancy at once. Those that are ranked too far back then withdraw.
            if rank.is_some_and(|rank| rank < 2 * self.ctx.crowd.lookouts)
                || lookouts.len() < self.ctx.crowd.lookouts && self.is_still_vacant().await?
            {
                tracing::trace!("this consumer is a lookout");
                return self
                    .ephemeral
                    .take()
                    .await
                    .map(|()| if rank.is_none() { LookoutStatus::New } else { LookoutStatus::Continued });
            }
            self.ephemeral.leave();
            let _ = timeout(LOOK_ANYWAY, changed).await;
        }
        self.ephemeral.leave();
        Ok(LookoutStatus::Continued)
    }

    /// Whether a lookout is still needed after a random pause, during which another consumer may fill the vacancy.
    async fn is_still_vacant(&self) -> Result<bool> {
        let pause = self.ctx.crowd.pause_between_listings(self.ctx.crowd.last_owners());
        sleep(pause.mul_f64((self.ctx.env.random() % 1000) as f64 / 1000.0)).await;
        Ok(self.list().await?.len() < self.ctx.crowd.lookouts)
    }

    async fn list(&self) -> Result<Vec<Child>> {
        let mut lookouts = self.ctx.store.list(&layout::lookouts(), Freshness::Monotonic).await?;
        lookouts.retain(|lookout| OwnerId::parse_alive(&lookout.name).is_some());
        Ok(lookouts)
    }
}
