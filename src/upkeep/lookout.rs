//! In a crowd, only a few consumers look for dead owners. If all did, each client that came or went would make every
//! one of them list all the others.

use std::sync::Arc;

use tokio::time::{sleep, timeout};

use super::orphans::pause_in_crowd;
use crate::context::{Context, LOOK_ANYWAY};
use crate::error::Result;
use crate::layout;
use crate::owner::{Post, Presence};
use crate::store::{Child, Freshness, Target};
use crate::token::{Generation, OwnerId};

pub(super) struct Lookout {
    ctx: Arc<Context>,
    post: Post,
}

impl Lookout {
    pub(super) fn new(ctx: Arc<Context>, presence: Arc<Presence>) -> Self {
        let name = presence.client.to_string();
        Self { ctx, post: Post::new(presence, Generation::NONE, layout::lookouts(), name) }
    }

    /// Returns at once where there is no crowd, and otherwise when this client is one of the lookouts. Says whether it has
    /// only now become one.
    pub(super) async fn take_turn(&mut self) -> Result<bool> {
        while !self.ctx.crowd.was_absent() {
            let changed = self.ctx.store.watch(Target::Children(layout::lookouts())).await?;
            let lookouts = self.list().await?;
            let rank = lookouts.iter().position(|lookout| Post::name_in(&lookout.name) == self.post.name());
            // Many may step into one vacancy at once, and those ranked far back step out again.
            if rank.is_some_and(|rank| rank < 2 * self.ctx.crowd.lookouts)
                || lookouts.len() < self.ctx.crowd.lookouts && self.is_still_vacant().await?
            {
                tracing::trace!("this consumer is a lookout");
                return self.post.take().await.map(|()| rank.is_none());
            }
            self.post.leave();
            let _ = timeout(LOOK_ANYWAY, changed).await;
        }
        self.post.leave();
        Ok(false)
    }

    /// After a random pause, in which another consumer may step in.
    async fn is_still_vacant(&self) -> Result<bool> {
        let pause = pause_in_crowd(&self.ctx, self.ctx.crowd.last_owners());
        sleep(pause.mul_f64((self.ctx.env.random() % 1000) as f64 / 1000.0)).await;
        Ok(self.list().await?.len() < self.ctx.crowd.lookouts)
    }

    async fn list(&self) -> Result<Vec<Child>> {
        let mut lookouts = self.ctx.store.list(&layout::lookouts(), Freshness::Monotonic).await?;
        lookouts.retain(|lookout| OwnerId::parse_alive(&lookout.name).is_some());
        Ok(lookouts)
    }
}
