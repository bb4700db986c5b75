//! The quarantine, which lets a message run alone in the process, so that a crash can be blamed on that message.
//!
//! Every wait has a limit, because one handler may be waiting for another to start.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::base::MutexExt;

/// After a try at running alone has failed, tries with no more patience do not wait, until this many times the failed
/// try's patience has passed. So a consumer that always holds several messages spends most of its time working.
const BACKOFF_FACTOR: u32 = 8;
/// How long a message that was claimed just before the quarantine closed may wait to start.
const LONGEST_WAIT: Duration = Duration::from_millis(1500);

/// A count of the running messages, which one message can close to newcomers in order to run alone.
#[derive(Default)]
pub(crate) struct Quarantine {
    state: Mutex<QuarantineState>,
    changed: Notify,
}

#[derive(Default)]
struct QuarantineState {
    running: usize,
    waiting: usize,
    /// Whether a message is running alone, or is waiting for the others to end.
    is_closed: bool,
    /// When a try last ran out of patience, and how much patience it had.
    failed: Option<(Instant, Duration)>,
}

/// A guard that counts a message as running, until it is dropped.
pub(crate) struct Running(Arc<Quarantine>);

/// A guard that keeps other messages from starting, until it is dropped.
pub(crate) struct Alone(Arc<Quarantine>);

/// A guard that counts a message as waiting to start, until it is dropped.
struct Waiting<'a>(&'a Quarantine);

impl Quarantine {
    /// Counts a message as running. `None` while another message is running alone, or waiting to.
    pub(crate) fn try_enter(self: &Arc<Self>) -> Option<Running> {
        self.state.locked().enter().then(|| Running(self.clone()))
    }

    /// Completes when no message is running alone, or waiting to.
    pub(crate) async fn opened(&self) {
        if self.state.locked().is_closed {
            let _waiting = Waiting::at(self);
            self.until(|state| !state.is_closed).await;
        }
    }

    /// Waits for the quarantine to open, and counts a message as running. `None` if the quarantine stays closed for so
    /// long that the message should go to another consumer.
    pub(crate) async fn enter(self: &Arc<Self>) -> Option<Running> {
        self.enter_with(|_| {}).await
    }

    async fn enter_with(self: &Arc<Self>, then: impl Fn(&mut QuarantineState)) -> Option<Running> {
        let _waiting = Waiting::at(self);
        timeout(LONGEST_WAIT, self.until(|state| state.enter().then(|| then(state)).is_some())).await.ok()?;
        Some(Running(self.clone()))
    }

    /// Stops other messages from starting, and waits up to `patience` for the running messages to end. If they do not end
    /// in time, the message runs beside them, with no [`Alone`]. `None` means the same as for [`enter`](Self::enter).
    pub(crate) async fn enter_alone(self: &Arc<Self>, patience: Duration) -> Option<(Running, Option<Alone>)> {
        let (running, alone) = (self.enter_with(|state| state.is_closed = true).await?, Alone(self.clone()));
        let is_futile = |(at, tried): (Instant, Duration)| patience <= tried && at.elapsed() < tried * BACKOFF_FACTOR;
        let may_wait = !self.state.locked().failed.is_some_and(is_futile);
        let others_end =
            timeout(if may_wait { patience } else { Duration::ZERO }, self.until(|state| state.running == 1));
        let is_alone = others_end.await.is_ok();
        if may_wait && !is_alone {
            self.state.locked().failed = Some((Instant::now(), patience));
        }
        Some((running, is_alone.then_some(alone)))
    }

    /// Closes the quarantine for a message that is already running, if no other message is running.
    pub(crate) fn try_isolate(self: &Arc<Self>) -> Option<Alone> {
        let mut state = self.state.locked();
        (state.running == 1 && state.close()).then(|| Alone(self.clone()))
    }

    async fn until(&self, mut holds: impl FnMut(&mut QuarantineState) -> bool) {
        loop {
            let changed = self.changed.notified();
            if holds(&mut self.state.locked()) {
                return;
            }
            changed.await;
        }
    }

    /// Changes the state, and wakes the waiters. Nobody waits unless the quarantine is closed, so an ordinary run costs
    /// no notification.
    fn update(&self, change: impl FnOnce(&mut QuarantineState)) {
        let mut state = self.state.locked();
        let was_closed = state.is_closed;
        change(&mut state);
        drop(state);
        if was_closed {
            self.changed.notify_waiters();
        }
    }
}

impl QuarantineState {
    fn enter(&mut self) -> bool {
        self.running += usize::from(!self.is_closed);
        !self.is_closed
    }

    /// Returns `false` if the quarantine was closed already.
    fn close(&mut self) -> bool {
        !std::mem::replace(&mut self.is_closed, true)
    }
}

impl Alone {
    /// Completes when `patience` has passed and another message is waiting to start.
    pub(crate) async fn outstayed(&self, patience: Duration) {
        tokio::time::sleep(patience).await;
        self.0.until(|state| state.waiting > 0).await;
        if !patience.is_zero() {
            self.0.state.locked().failed = Some((Instant::now(), patience));
        }
    }
}

impl<'a> Waiting<'a> {
    fn at(quarantine: &'a Quarantine) -> Self {
        quarantine.update(|state| state.waiting += 1);
        Self(quarantine)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.waiting -= 1);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.update(|state| state.running -= 1);
    }
}

impl Drop for Alone {
    fn drop(&mut self) {
        self.0.update(|state| state.is_closed = false);
    }
}
