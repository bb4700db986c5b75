//! A lock that this client has, and the ways to give it up. One that is dropped is released, so none is ever forgotten.

use std::sync::Arc;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::leaving::Leaving;
use super::source::Source;
use super::task::{Task, Tenure};
use crate::message::transition::Verdict;
use crate::message::{self, Change, Slot};
use crate::owner::{Outcome, Standing};
use crate::rules::Rules;
use crate::store::Insistence;
use crate::sync::Lock as _;

/// What the locks of one transaction have in common.
pub(super) struct Grant {
    pub source: Arc<Source>,
    pub standing: Standing,
    pub tenure: Arc<Tenure>,
    pub rules: Arc<Rules>,
    pub token: u64,
    pub lock: message::Lock,
    pub _insistence: Insistence,
}

pub(super) struct HeldLock {
    grant: Arc<Grant>,
    /// `None` once it has been given up.
    slot: Option<Slot>,
    pub handed_out: Option<Instant>,
}

/// Where a task's lock is.
#[derive(Default)]
pub(super) enum Hold {
    Held(HeldLock),
    /// A transaction is trying to ack it. If that fails, it is given up in this way, if any has been asked for since.
    Lent(Option<Parting>),
    #[default]
    Gone,
}

/// How a lock is to be given up.
pub(super) struct Parting {
    pub intent: Intent,
    pub tell: Option<oneshot::Sender<Outcome>>,
    /// Whether nobody is waiting for it.
    pub is_unhurried: bool,
}

pub(super) enum Intent {
    Settle(Verdict),
    Release,
    /// The message turned out to be gone.
    GiveBack,
}

impl Grant {
    /// Sends a change to a message that stays locked. The future says whether it has committed.
    pub(super) fn write(&self, change: Change) -> impl Future<Output = bool> + use<> {
        let (sender, is_done) = oneshot::channel();
        self.standing.owner.settle(change, move |outcome: Outcome| _ = sender.send(outcome.is_ok()));
        async { is_done.await.unwrap_or(false) }
    }
}

impl Parting {
    pub(super) fn by(intent: Intent) -> Self {
        Self { intent, tell: None, is_unhurried: false }
    }

    pub(super) fn tell(self, outcome: Outcome) {
        if let Some(sender) = self.tell {
            let _ = sender.send(outcome);
        }
    }
}

impl HeldLock {
    pub(super) fn new(grant: &Arc<Grant>, slot: Slot) -> Self {
        Self { grant: grant.clone(), slot: Some(slot), handed_out: None }
    }

    pub(super) fn grant(&self) -> &Arc<Grant> {
        &self.grant
    }

    /// Releases a message that this consumer cannot read, and keeps it from taking that one again.
    pub(super) fn set_aside(self) {
        self.grant.source.selection.set_aside.locked().extend(self.slot.as_ref().map(|slot| slot.label.uid));
    }

    /// It was handed out and is of no use, so it does not count towards a limit, nor as a run.
    pub(super) fn take_back(&mut self) {
        if let Some(since) = self.handed_out.take() {
            self.grant.source.inbox.returned(since, false);
        }
    }

    pub(super) fn give_up(&mut self, task: Option<Arc<Task>>, parting: Parting) {
        let Some(slot) = self.slot.take() else { return };
        let mut leaving = Leaving::new(self, slot, task, parting);
        self.note_used();
        let change = leaving.plan(&self.grant.source.rulebook.current());
        self.grant.standing.owner.settle(change, leaving);
    }

    /// Someone else's change has deleted it.
    pub(super) fn spend(&mut self) {
        self.slot = None;
        self.note_used();
    }

    fn note_used(&mut self) {
        if let Some(since) = self.handed_out.take() {
            self.grant.source.meters.run_seconds.record(self.grant.source.inbox.returned(since, true));
        }
    }
}

impl Drop for HeldLock {
    fn drop(&mut self) {
        self.give_up(None, Parting::by(Intent::Release));
    }
}

impl Hold {
    pub(super) fn grant(&self) -> Option<&Grant> {
        if let Self::Held(lock) = self { Some(&lock.grant) } else { None }
    }
}

impl Task {
    /// Does nothing if the lock has been given up, or will be.
    pub(super) fn give_up(self: &Arc<Self>, parting: Parting) {
        let mut hold = self.hold.locked();
        match std::mem::take(&mut *hold) {
            Hold::Held(mut lock) => {
                drop(hold);
                lock.give_up(Some(self.clone()), parting);
            }
            Hold::Lent(earlier) => *hold = Hold::Lent(earlier.or(Some(parting))),
            Hold::Gone => {
                if matches!(parting.intent, Intent::Settle(Verdict::Complete { result: Some(_) })) {
                    tracing::error!(queue = ?self.queue, id = %self.message.id(), "a result came after a transaction's ack; give it to ack_with");
                }
                parting.tell(Ok(Default::default()));
            }
        }
    }
}
