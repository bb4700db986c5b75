//! Settling a message that has run, or that an operator settles: the verdicts, and the change that each makes.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::claiming::release;
use super::parts::{Authority, discard, finish, pass_turn, put, take};
use crate::base::env::{Env, ms_after};
use crate::message::change::Change;
use crate::message::record::{MessageRecord, RunRecord};
use crate::message::stored::Stored;
use crate::schema::Settings;
use crate::schema::layout::Log;
use crate::store::Op;

pub(crate) const EXPIRED: &str = "it expired before it could be started";

/// How a message is settled.
#[derive(Clone, Debug)]
pub(crate) enum Verdict {
    Complete {
        result: Option<Bytes>,
    },
    /// Spends an attempt. `backoff` overrides the queue's backoff.
    Fail {
        error: String,
        backoff: Option<Duration>,
    },
    /// Spends an attempt and makes the message dead, however many attempts are left.
    Reject {
        error: String,
    },
    /// Makes the message dead without running it.
    Bury {
        reason: String,
    },
    /// Makes the message dead because it expired before it could start.
    Expire,
    /// Makes the message dead because it was cancelled.
    Cancel {
        reason: String,
    },
    Snooze {
        delay: Duration,
    },
    /// Makes a claimed message ready again, unchanged and in its old place.
    Release,
}

/// Everything that a settle depends on, other than the message and the verdict.
pub(crate) struct SettleContext<'a> {
    pub env: &'a dyn Env,
    pub settings: &'a Settings,
    pub host: &'a str,
    /// The worker's name and when it started the message. `None` if the message was not started.
    pub run: Option<(&'a str, Instant)>,
    /// The message's fields, if its handler has changed them.
    pub fields: Option<String>,
    /// Whether the root is over its budget, in which case the message keeps only its last error, cut short.
    pub is_over_budget: bool,
}

impl Verdict {
    pub(crate) fn spends_attempt(&self) -> bool {
        matches!(self, Self::Fail { .. } | Self::Reject { .. })
    }

    fn error(&self) -> Option<&str> {
        match self {
            Self::Fail { error, .. } | Self::Reject { error } => Some(error),
            Self::Bury { reason } | Self::Cancel { reason } => Some(reason),
            Self::Expire => Some(EXPIRED),
            Self::Complete { .. } | Self::Snooze { .. } | Self::Release => None,
        }
    }
}

impl<'a> SettleContext<'a> {
    /// The context for a message that this client has not run.
    pub(crate) fn new(env: &'a dyn Env, settings: &'a Settings, host: &'a str) -> Self {
        Self { env, settings, host, run: None, fields: None, is_over_budget: false }
    }
}

pub(crate) fn settle(message: &Stored, authority: Authority, verdict: Verdict, context: SettleContext<'_>) -> Change {
    match verdict {
        Verdict::Release => release(&message.address),
        Verdict::Complete { result } => complete(message, authority, result, context),
        _ => retry_or_bury(message, authority, &verdict, context),
    }
}

/// A completed message is deleted, unless there is a reason to keep it.
fn complete(message: &Stored, authority: Authority, result: Option<Bytes>, context: SettleContext<'_>) -> Change {
    let mut change = take(message, authority);
    change.tally.completed = 1;
    let has_output = result.is_some() || context.fields.is_some() || !message.record.fields.is_empty();
    if !(has_output || context.settings.keep_completed || message.record.is_kept) {
        discard(&mut change, message);
        return change;
    }
    let now_ms = context.env.now_ms();
    let mut record = record_after_run(message, &context, now_ms);
    record.result_bytes = result.as_ref().map(|result| result.len() as u32);
    (record.turn, record.dependency) = (None, None);
    let path = change.queue.result(message.address.label.uid);
    change.ops.extend(result.map(|data| Op::WriteOwned { path, data, is_new: true }));
    finish(&mut change, message);
    store_in(Log::Completed, &mut change, message, record, &context, now_ms);
    change
}

/// Schedules the message's next attempt, or makes the message dead if it gets no further attempt.
fn retry_or_bury(message: &Stored, authority: Authority, verdict: &Verdict, context: SettleContext<'_>) -> Change {
    let (mut change, now_ms) = (take(message, authority), context.env.now_ms());
    let mut record = record_after_run(message, &context, now_ms);
    record.attempts = record.attempts.saturating_add(verdict.spends_attempt().into());
    record.is_cancelled = matches!(verdict, Verdict::Cancel { .. });
    if let Some(error) = verdict.error() {
        record.add_error(now_ms, context.host, error);
    }
    let next = next_attempt(verdict, &record, &context).map(|(log, delay)| (log, ms_after(now_ms, delay)));
    let is_too_late = next.is_some_and(|(_, due_ms)| record.has_expired(due_ms));
    if is_too_late {
        let reason = match record.errors.last().filter(|error| error.at_ms == now_ms) {
            Some(error) => format!("it would have expired before its next attempt, after: {}", error.text),
            None => "it would have expired before its next attempt".to_owned(),
        };
        record.add_error(now_ms, context.host, &reason);
    }
    let (log, due_at_ms) = next.filter(|_| !is_too_late).map_or((Log::Dead, None), |(log, due_ms)| (log, Some(due_ms)));
    record.due_at_ms = due_at_ms;
    // An expired message is of no use to its publisher, so it does not block the later messages with its key.
    let has_expired = is_too_late || matches!(verdict, Verdict::Expire) || record.has_expired(now_ms);
    if log == Log::Dead && (has_expired || !context.settings.dead_blocks_key) {
        pass_turn(&mut change, message);
        record.turn = None;
    }
    store_in(log, &mut change, message, record, &context, now_ms);
    change
}

/// The log in which the message waits for its next attempt, and for how long. `None` if it gets no further attempt.
fn next_attempt(
    verdict: &Verdict,
    record: &MessageRecord,
    SettleContext { settings, env, .. }: &SettleContext<'_>,
) -> Option<(Log, Duration)> {
    match *verdict {
        Verdict::Fail { backoff, .. } if record.attempts < record.max_attempts.unwrap_or(settings.max_attempts) => {
            Some((Log::Retrying, backoff.unwrap_or_else(|| settings.backoff(record.attempts, env.random()))))
        }
        Verdict::Snooze { delay } => Some((Log::Scheduled, delay)),
        _ => None,
    }
}

fn record_after_run(message: &Stored, context: &SettleContext<'_>, now_ms: u64) -> MessageRecord {
    let mut record = MessageRecord { due_at_ms: None, is_cancelled: false, ..message.record.clone() };
    record.fields = context.fields.clone().unwrap_or(record.fields);
    if let Some((worker, started)) = context.run {
        let started_at_ms = now_ms.saturating_sub(started.elapsed().as_millis() as u64);
        let (host, worker) = (context.host.to_owned(), worker.to_owned());
        record.last_run = Some(Box::new(RunRecord { host, worker, started_at_ms, ended_at_ms: now_ms }));
    }
    record
}

fn store_in(
    log: Log,
    change: &mut Change,
    message: &Stored,
    mut record: MessageRecord,
    context: &SettleContext<'_>,
    now_ms: u64,
) {
    if context.is_over_budget {
        record.keep_least_of_errors();
    }
    record.ended_at_ms = log.has_ended().then_some(now_ms);
    put(change, message, log, record, now_ms);
}
