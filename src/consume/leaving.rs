//! A lock on its way out, from its plan to its commit.

use std::sync::Arc;

use tokio::time::Instant;

use super::lock::{Grant, HeldLock, Intent, Parting};
use super::task::Task;
use crate::error::{Error, ErrorKind};
use crate::layout::Log;
use crate::message::transition::{self, Grip, Occasion, Verdict};
use crate::message::{Change, Slot};
use crate::owner::{Errand, Outcome, Rejection};
use crate::rules::Rules;
use crate::sync::Lock as _;

/// What it comes to depends on the queue's rules, which may change before it commits.
pub(super) struct Leaving {
    grant: Arc<Grant>,
    slot: Slot,
    task: Option<Arc<Task>>,
    started: Option<Instant>,
    parting: Parting,
    /// What is known of the last plan.
    wakes: bool,
    goes_to: Option<Log>,
    stirs_waiting: bool,
    growth: u64,
    pub is_cancelled: bool,
}

impl Leaving {
    pub(super) fn new(lock: &HeldLock, slot: Slot, task: Option<Arc<Task>>, parting: Parting) -> Self {
        let (grant, started) = (lock.grant().clone(), lock.handed_out);
        Self {
            grant,
            slot,
            task,
            started,
            parting,
            wakes: false,
            goes_to: None,
            stirs_waiting: false,
            growth: 0,
            is_cancelled: false,
        }
    }

    pub(super) fn plan(&mut self, rules: &Rules) -> Change {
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
                let occasion = Occasion {
                    env: &*ctx.env,
                    settings: &rules.settings,
                    host: &ctx.host,
                    run,
                    fields,
                    is_over_budget: ctx.is_over_budget(),
                };
                transition::settle(&task.message, Grip::Lock, verdict, occasion)
            }
            None if matches!(self.parting.intent, Intent::GiveBack) => transition::unlock(&self.slot),
            None => transition::release(&self.slot),
        };
        let mut change = change.under(rules);
        self.growth = change.tally.growth();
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
        if let Some(task) = self.task.as_ref().filter(|_| self.goes_to == Some(Log::Dead) && outcome.is_ok()) {
            let reason = match &self.parting.intent {
                Intent::Settle(Verdict::Bury { reason }) => Some(reason.as_str()),
                Intent::Settle(Verdict::Expire) => Some(transition::EXPIRED),
                _ => None,
            };
            tracing::warn!(queue = ?task.queue, id = %task.message.id(), reason, cancelled = self.is_cancelled, "a message is dead");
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
        if self.wakes {
            source.ask_for_restart();
        }
        if self.goes_to == Some(Log::Completed) {
            trimmer.note_completions(queue);
        }
        if self.stirs_waiting {
            trimmer.note_waiting(queue);
        }
        if self.is_cancelled {
            trimmer.note_cancels(queue);
        }
        trimmer.note_growth(queue, self.growth);
        trimmer.note(&self.slot.bucket);
        let outcome = outcome
            .and_then(|applied| if self.is_cancelled { Err(Rejection::Failed(cancelled())) } else { Ok(applied) });
        if let Some(task) = &self.task {
            let unmoved =
                if matches!(self.parting.intent, Intent::Settle(_)) { Log::Completed } else { task.message.log() };
            let _ = task.settled.set(match &outcome {
                Ok(_) => Ok(self.goes_to.unwrap_or(unmoved)),
                Err(rejection) => Err(source.refused_settle(rejection.clone())),
            });
        }
        // Last, so that a worker which waits for its locks to go finds every outcome recorded.
        source.inbox.unlocked();
        self.parting.tell(outcome);
    }
}

pub(super) fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "it was cancelled while it ran")
}
