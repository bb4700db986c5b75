//! What must happen between handing a message out and running it.
//!
//! Most messages need nothing. One that was held through a crash is a *suspect*: its lock must first say that it has
//! started, and whether it runs alone, because recovery has only the lock by which to assign the blame for the next.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::claim::Claim;
use super::lock::HeldLock;
use super::task::Task;
use crate::quarantine::{Alone, Running};

/// How long a suspect may keep other messages from starting: once to wait for those that are running, and once to run.
const PATIENCE: Duration = Duration::from_secs(5);
/// The patience grows by this factor with each crash past the limit, so that a slow message is found out in the end.
const PATIENCE_GROWTH: u32 = 8;
const MOST_PATIENCE: Duration = Duration::from_secs(24 * 3600);
/// Where a single crash is the limit, a first run that lasts this long is noted in its lock.
const NOTE_FIRST_RUN_AFTER: Duration = Duration::from_millis(100);
const TRY_AGAIN: Duration = Duration::from_millis(50);

pub(crate) enum Start {
    Now(Claim),
    Soon(Starting),
}

/// Gives `None` if the message is not to run after all. It is a task, since others may wait for it while nobody polls it.
pub(crate) type Starting = AbortOnDropHandle<Option<Claim>>;

impl Claim {
    pub(crate) fn start(mut self) -> Start {
        let freed = self.free_digest();
        let is_plain = freed.is_none() && !self.task.message.is_suspect();
        match is_plain.then(|| self.engine().ctx.quarantine.try_enter()).flatten() {
            Some(running) => Start::Now(self.running(running)),
            None => Start::Soon(AbortOnDropHandle::new(self.engine().runtime.clone().spawn(self.prepare(freed)))),
        }
    }

    async fn prepare(self, freed: Option<BoxFuture<'static, bool>>) -> Option<Self> {
        let running = tokio::select! {
                    biased;
                    () = self.task.halted() => None,
                    running = self.enter() => running,
        };
        let may_start = OptionFuture::from(freed).await.unwrap_or(true) && self.task.tenure.holds();
        match running.filter(|_| may_start) {
            Some(running) => Some(self.running(running)),
            None => {
                self.with_lock(HeldLock::take_back);
                None
            }
        }
    }

    /// `None` if another message is still running alone, or a suspect's lock could not be written.
    async fn enter(&self) -> Option<Running> {
        let (engine, message, max_crashes) = (self.engine(), &self.task.message, self.max_crashes());
        if !message.is_suspect() {
            return engine.ctx.quarantine.enter().await;
        }
        let past_limit = message.record.crashes_running.saturating_add(1).saturating_sub(max_crashes);
        let patience = PATIENCE.saturating_mul(PATIENCE_GROWTH.saturating_pow(past_limit)).min(MOST_PATIENCE);
        let (running, alone) = match message.should_run_alone(max_crashes) {
            true => engine.ctx.quarantine.enter_alone(patience).await?,
            false => (engine.ctx.quarantine.enter().await?, None),
        };
        let is_noted = self.task.note_start(alone.is_some())?;
        if let Some(alone) = alone {
            tracing::trace!("a suspect runs alone");
            engine.runtime.spawn(stay_alone(self.task.clone(), alone, patience));
        }
        is_noted.await.then_some(running)
    }

    fn running(mut self, running: Running) -> Self {
        self.running = Some(running);
        if self.max_crashes() == 1 && !self.task.message.is_suspect() {
            let (task, quarantine) = (self.task.clone(), self.engine().ctx.quarantine.clone());
            self.engine().runtime.spawn(async move {
                sleep(NOTE_FIRST_RUN_AFTER).await;
                if let Some(alone) = quarantine.try_isolate().filter(|_| task.note_start(true).is_some()) {
                    stay_alone(task, alone, Duration::ZERO).await;
                }
            });
        }
        self
    }
}

/// No other message may start while the lock says that this one runs alone, or its crash would be blamed on this one.
async fn stay_alone(task: Arc<Task>, alone: Alone, patience: Duration) {
    let retract = async {
        alone.outstayed(patience).await;
        // There is no lock to write while a transaction has it, or once it is being given up.
        while OptionFuture::from(task.note_start(false)).await != Some(true) {
            sleep(TRY_AGAIN).await;
        }
    };
    tokio::select! {
        biased;
        _ = task.settled.wait() => {}
        () = task.tenure.ended() => {}
        () = retract => {}
    }
}
