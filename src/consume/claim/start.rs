//! What must happen between handing a message out and running it.
//!
//! Most messages need nothing. A message that was claimed when its consumer crashed is a *suspect*. Before a suspect runs,
//! its lock must say that it has started and whether it runs alone, because recovery has only the lock by which to assign
//! the blame for the next crash.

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

/// How long a suspect may keep other messages from starting. It gets this long to wait for the running messages to end,
/// and this long again to run.
const PATIENCE: Duration = Duration::from_secs(5);
/// The patience grows by this factor with each crash past the limit, so that even a message which is slow to crash runs
/// alone for long enough in the end.
const PATIENCE_GROWTH: u32 = 8;
const MOST_PATIENCE: Duration = Duration::from_secs(24 * 3600);
/// If `max_crashes` is 1, a first run that lasts this long, with nothing running beside it, is recorded in its lock.
const NOTE_FIRST_RUN_AFTER: Duration = Duration::from_millis(100);
const TRY_AGAIN: Duration = Duration::from_millis(50);

/// Whether a message can start at once, or must be prepared first.
pub(crate) enum Start {
    Now(ClaimGuard),
    Soon(Starting),
}

/// The task that prepares a message to start. It gives `None` if the message is not to run after all. It is a task rather
/// than a future, because other messages may wait for it while nobody polls it.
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

    /// Frees the digest of a message that is unique until it starts. The message may start once the future gives `true`.
    /// If it started sooner, an equal message that is published after the start could be taken for a duplicate.
    fn free_digest(&mut self) -> Option<impl Future<Output = bool> + use<>> {
        self.message.record.unique.as_ref()?;
        // No job shares the claim yet, so `get_mut` succeeds.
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

/// Keeps other messages from starting for as long as the lock says that this message runs alone. Otherwise this message
/// would be blamed for a crash that another message caused.
async fn stay_alone(claim: Arc<Claim>, alone: Alone, patience: Duration) {
    let retract = async {
        alone.outstayed(patience).await;
        // The lock cannot be written while the claim is in a transaction, or once the claim is being settled.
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
