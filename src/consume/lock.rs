//! A lock that this client has, and the ways to give it up. One that is dropped is released, so none is ever forgotten.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::source::Source;
use super::task::{Task, Tenure};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Log;
use crate::message::transition::{self, Grip, Occasion, Verdict};
use crate::message::{self, Change, Slot};
use crate::owner::{Errand, Outcome, Owner, Rejection, Standing};
use crate::rules::Rules;
use crate::sync::Lock as _;

/// What the locks of one transaction have in common.
pub(super) struct Grant {
    pub source: Arc<Source>,
    pub standing: Standing,
    pub tenure: Arc<Tenure>,
    pub rules: Arc<Rules>,
    pub token: u64,
    pub lock: message::Lock,
}

pub(super) struct Lock {
    grant: Arc<Grant>,
    /// `None` once it has been given up.
    slot: Option<Slot>,
    pub handed_out: Option<Instant>,
}

/// Where a task's lock is.
#[derive(Default)]
pub(super) enum Hold {
    Held(Lock),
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

/// A lock on its way out. What that comes to depends on the queue's rules, which may change before it commits.
struct Leaving {
    grant: Arc<Grant>,
    slot: Slot,
    task: Option<Arc<Task>>,
    started: Option<Instant>,
    parting: Parting,
    /// What is known of the last plan.
    wakes: bool,
    goes_to: Option<Log>,
    stirs_waiting: bool,
    is_cancelled: bool,
}

/// A task's lock in the hands of a transaction. Dropping it gives that back.
pub(crate) struct Loan {
    task: Arc<Task>,
    lock: Option<Lock>,
    planned: Option<Leaving>,
}

impl Parting {
    pub(super) fn by(intent: Intent) -> Self {
        Self { intent, tell: None, is_unhurried: false }
    }
}

impl Lock {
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

    fn note_used(&mut self) {
        if let Some(since) = self.handed_out.take() {
            self.grant.source.meters.run_seconds.record(self.grant.source.inbox.returned(since, true));
        }
    }
}

impl Drop for Lock {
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
                parting.tell.map(|tell| tell.send(Ok(Default::default())));
            }
        }
    }

    pub(crate) fn lend(self: &Arc<Self>) -> Result<Loan> {
        let mut hold = self.hold.locked();
        match std::mem::replace(&mut *hold, Hold::Lent(None)) {
            Hold::Held(lock) => Ok(Loan { task: self.clone(), lock: Some(lock), planned: None }),
            other => {
                *hold = other;
                Err(Error::new(
                    ErrorKind::ClaimLost,
                    format_args!("{} is settled, or being settled", self.message.id()),
                ))
            }
        }
    }
}

impl Loan {
    pub(crate) fn owner(&self) -> Option<&Arc<Owner>> {
        self.lock.as_ref().map(|lock| &lock.grant.standing.owner)
    }

    /// The change that acks the message, by the rules as they were last read.
    pub(crate) fn plan(&mut self, result: Option<Bytes>) -> Result<Change> {
        let (lock, task) = (self.lock.as_ref().ok_or_else(Error::closed)?, &self.task);
        let parting = Parting::by(Intent::Settle(Verdict::Complete { result }));
        let leaving = self.planned.insert(Leaving::new(lock, task.message.slot.clone(), Some(task.clone()), parting));
        let change = leaving.plan(&lock.grant.source.rulebook.current());
        if leaving.is_cancelled { Err(cancelled()) } else { Ok(change) }
    }

    /// The last plan has committed.
    pub(crate) fn spend(mut self) {
        if let Some((mut lock, leaving)) = self.lock.take().zip(self.planned.take()) {
            lock.slot = None;
            lock.note_used();
            Box::new(leaving).finish(Ok(Default::default()));
        }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let returned = self.lock.take().map_or(Hold::Gone, Hold::Held);
        let lent = std::mem::replace(&mut *self.task.hold.locked(), returned);
        if let Hold::Lent(Some(parting)) = lent {
            self.task.give_up(parting);
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "it was cancelled while it ran")
}

impl Leaving {
    fn new(lock: &Lock, slot: Slot, task: Option<Arc<Task>>, parting: Parting) -> Self {
        let (grant, started) = (lock.grant.clone(), lock.handed_out);
        Self {
            grant,
            slot,
            task,
            started,
            parting,
            wakes: false,
            goes_to: None,
            stirs_waiting: false,
            is_cancelled: false,
        }
    }

    fn plan(&mut self, rules: &Rules) -> Change {
        let cancel = rules.cancel_of(self.slot.name()).filter(|_| self.task.is_some());
        let verdict = match (&self.parting.intent, cancel) {
            (_, Some(reason)) => Some(Verdict::Cancel { reason: reason.to_owned() }),
            (Intent::Settle(verdict), None) => Some(verdict.clone()),
            (Intent::Release | Intent::GiveBack, None) => None,
        };
        let change = match verdict.zip(self.task.as_ref()) {
            Some((verdict, task)) => {
                let (ctx, fields) = (&self.grant.source.engine.ctx, task.fields.locked().clone());
                let run = self.started.map(|since| (ctx.name.as_str(), since));
                let occasion = Occasion { env: &*ctx.env, settings: &rules.settings, host: &ctx.host, run, fields };
                transition::settle(&task.message, Grip::Lock, verdict, occasion)
            }
            None if matches!(self.parting.intent, Intent::GiveBack) => transition::unlock(&self.slot),
            None => transition::release(&self.slot),
        };
        let mut change = change.under(rules);
        (self.wakes, self.goes_to) = (change.wakes, change.log());
        (self.stirs_waiting, self.is_cancelled) = (change.stirs_waiting(), cancel.is_some());
        let is_awaited = self.wakes || self.goes_to.is_some() || self.stirs_waiting || change.touches.is_some();
        change.is_unhurried = self.parting.is_unhurried && !is_awaited;
        change
    }
}

impl Errand for Leaving {
    fn replan(&mut self, rules: &Rules) -> Option<Change> {
        tracing::trace!("a settle goes by newer rules");
        self.grant.source.rulebook.learn(rules);
        Some(self.plan(rules))
    }

    fn finish(self: Box<Self>, outcome: Outcome) {
        let source = &self.grant.source;
        let (trimmer, queue) = (&source.engine.trimmer, source.queue());
        if let Some(task) =
            self.task.filter(|_| self.goes_to == Some(Log::Dead) && self.started.is_some() && outcome.is_ok())
        {
            tracing::warn!(queue = ?task.queue, id = %task.message.id(), cancelled = self.is_cancelled, "a message is dead");
        }
        if outcome.is_ok() {
            match &self.parting.intent {
                _ if self.is_cancelled => {}
                Intent::Settle(Verdict::Complete { .. }) => source.meters.completed.increment(1),
                Intent::Settle(Verdict::Fail { .. } | Verdict::Reject { .. }) => source.meters.failed.increment(1),
                _ => {}
            }
            source.meters.dead.increment((self.goes_to == Some(Log::Dead)).into());
        }
        self.wakes.then(|| source.ask_for_restart());
        (self.goes_to == Some(Log::Completed)).then(|| trimmer.note_completions(queue));
        self.stirs_waiting.then(|| trimmer.note_waiting(queue));
        self.is_cancelled.then(|| trimmer.note_cancels(queue));
        trimmer.note(&self.slot.bucket);
        source.inbox.unlocked();
        let outcome = outcome
            .and_then(|applied| if self.is_cancelled { Err(Rejection::Failed(cancelled())) } else { Ok(applied) });
        self.parting.tell.map(|sender| sender.send(outcome));
    }
}
