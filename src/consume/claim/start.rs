//! What must happen between handing a message out and running it.
//!
//! Most messages need nothing. A message that was held through a crash is a *suspect*. Its lock must first say that it has
//! started, and whether it runs alone, because recovery has only the lock by which to assign the blame for the next crash.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::handle::{Claim, ClaimGuard};
use super::state::Event;
use crate::context::{Alone, Running};
use crate::engine::Engine;
use crate::message::transition;

/// How long a suspect may keep other messages from starting: once to wait for those that are running, and once to run.
const PATIENCE: Duration = Duration::from_secs(5);
/// The patience grows by this factor with each crash past the limit, so that a slow message is found out in the end.
const PATIENCE_GROWTH: u32 = 8;
const MOST_PATIENCE: Duration = Duration::from_secs(24 * 3600);
/// Where a single crash is the limit, a first run that lasts this long is noted in its lock.
const NOTE_FIRST_RUN_AFTER: Duration = Duration::from_millis(100);
const TRY_AGAIN: Duration = Duration::from_millis(50);

pub(crate) enum Start {
    Now(ClaimGuard),
    Soon(Starting),
}

/// Gives `None` if the message is not to run after all. It is a task, since other messages may wait for it while nobody
/// polls it.
pub(crate) type Starting = AbortOnDropHandle<Option<ClaimGuard>>;

impl ClaimGuard {
    pub(crate) fn start(mut self) -> Start {
        let digest_freed = self.free_digest();
        let is_plain = digest_freed.is_none() && !self.message.is_suspect();
        match is_plain.then(|| self.engine().ctx.quarantine.try_enter()).flatten() {
            Some(running) => Start::Now(self.mark_running(running)),
            None => {
                Start::Soon(AbortOnDropHandle::new(self.engine().runtime.clone().spawn(self.prepare(digest_freed))))
            }
        }
    }

    fn engine(&self) -> &Engine {
        &self.grant.source.engine
    }

    fn max_crashes(&self) -> u32 {
        self.grant.control.settings.max_crashes
    }

    /// For a message that is unique until it starts. The message may start once the future gives `true`. If it started
    /// sooner, an equal that is published after the start could be taken for a duplicate.
    fn free_digest(&mut self) -> Option<impl Future<Output = bool> + use<>> {
        self.message.record.unique.as_ref()?;
        // No job shares the claim yet.
        let change = transition::free_digest(&mut Arc::get_mut(&mut self.claim)?.message)?;
        Some(self.grant.write(change))
    }

    async fn prepare(self, digest_freed: Option<impl Future<Output = bool>>) -> Option<Self> {
        let running = tokio::select! {
            biased;
            () = self.halted() => None,
            running = self.enter_quarantine() => running,
        };
        let may_start = OptionFuture::from(digest_freed).await.unwrap_or(true) && self.validity.holds();
        let Some(running) = running.filter(|_| may_start) else {
            self.raise(Event::TakenBack);
            return None;
        };
        Some(self.mark_running(running))
    }

    /// Returns `None` if another message is still running alone, or a suspect's lock could not be written.
    async fn enter_quarantine(&self) -> Option<Running> {
        let (engine, message, max_crashes) = (self.engine(), &self.message, self.max_crashes());
        if !message.is_suspect() {
            return engine.ctx.quarantine.enter().await;
        }
        let past_limit = message.record.crashes_running.saturating_add(1).saturating_sub(max_crashes);
        let patience = PATIENCE.saturating_mul(PATIENCE_GROWTH.saturating_pow(past_limit)).min(MOST_PATIENCE);
        let (running, alone) = match message.should_run_alone(max_crashes) {
            true => engine.ctx.quarantine.enter_alone(patience).await?,
            false => (engine.ctx.quarantine.enter().await?, None),
        };
        let is_noted = self.write_lock(Event::StartNoted { is_alone: alone.is_some() })?;
        if let Some(alone) = alone {
            tracing::trace!("a suspect runs alone");
            engine.runtime.spawn(stay_alone(self.share(), alone, patience));
        }
        is_noted.await.then_some(running)
    }

    fn mark_running(mut self, running: Running) -> Self {
        self.running = Some(running);
        if self.max_crashes() == 1 && !self.message.is_suspect() {
            let (claim, quarantine) = (self.share(), self.engine().ctx.quarantine.clone());
            self.engine().runtime.spawn(async move {
                sleep(NOTE_FIRST_RUN_AFTER).await;
                let is_noted = |_: &Alone| claim.write_lock(Event::StartNoted { is_alone: true }).is_some();
                if let Some(alone) = quarantine.try_isolate().filter(is_noted) {
                    stay_alone(claim, alone, Duration::ZERO).await;
                }
            });
        }
        self
    }
}

/// No other message may start while the lock says that this message runs alone, or this message would be blamed for the
/// other's crash.
async fn stay_alone(claim: Arc<Claim>, alone: Alone, patience: Duration) {
    let retract = async {
        alone.outstayed(patience).await;
        // The lock cannot be written while a transaction has it, or once it is being settled.
        while OptionFuture::from(claim.write_lock(Event::StartNoted { is_alone: false })).await != Some(true) {
            sleep(TRY_AGAIN).await;
        }
    };
    tokio::select! {
        biased;
        _ = claim.settled.wait() => {}
        () = claim.validity.ended() => {}
        () = retract => {}
    }
}
