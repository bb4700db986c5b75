//! What becomes of a message that has run, or that an operator settles.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::{Grip, discard, finish, pass_turn, put, take};
use crate::env::{Env, ms_after};
use crate::layout::Log;
use crate::message::{Change, Record, RunRecord, Stored};
use crate::settings::Settings;
use crate::store::Op;

pub(crate) const KEPT_ERRORS: usize = 5;
pub(crate) const EXPIRED: &str = "it expired before it could be started";
const MAX_ERROR_BYTES: usize = 1024;
const MAX_ERROR_BYTES_OVER_BUDGET: usize = 128;

#[derive(Clone, Debug)]
pub(crate) enum Verdict {
    Complete {
        result: Option<Bytes>,
    },
    /// Spends an attempt. `backoff` overrides the queue's.
    Fail {
        error: String,
        backoff: Option<Duration>,
    },
    /// Spends an attempt, and all that are left.
    Reject {
        error: String,
    },
    /// Makes it dead without its having run.
    Bury {
        reason: String,
    },
    /// Makes it dead because it is too late to start it.
    Expire,
    /// Makes it dead because someone said so.
    Cancel {
        reason: String,
    },
    Snooze {
        delay: Duration,
    },
}

pub(crate) struct Occasion<'a> {
    pub env: &'a dyn Env,
    pub settings: &'a Settings,
    pub host: &'a str,
    /// The worker's name and when it started the message, if it did.
    pub run: Option<(&'a str, Instant)>,
    /// The message's fields, if its handler has changed them.
    pub fields: Option<String>,
    /// Whether the root is over its budget, so that the message keeps as little of its errors as is of use.
    pub is_over_budget: bool,
}

pub(crate) fn settle(message: &Stored, grip: Grip, verdict: Verdict, occasion: Occasion<'_>) -> Change {
    let mut change = take(message, grip);
    let Occasion { env, settings, host, run, fields, is_over_budget } = occasion;
    if let Verdict::Complete { result } = &verdict {
        change.tally.completed = 1;
        let has_news = result.is_some() || fields.is_some() || !message.record.fields.is_empty();
        if !(has_news || settings.keep_completed || message.record.is_kept) {
            discard(&mut change, message);
            return change;
        }
    }

    let now_ms = env.now_ms();
    let mut record = Record { due_at_ms: None, ..message.record.clone() };
    record.fields = fields.unwrap_or(record.fields);
    if let Some((worker, started)) = run {
        let started_at_ms = now_ms.saturating_sub(started.elapsed().as_millis() as u64);
        let (host, worker) = (host.to_owned(), worker.to_owned());
        record.last_run = Some(Box::new(RunRecord { host, worker, started_at_ms, ended_at_ms: now_ms }));
    }
    record.attempts =
        record.attempts.saturating_add(matches!(verdict, Verdict::Fail { .. } | Verdict::Reject { .. }).into());
    record.is_cancelled = matches!(verdict, Verdict::Cancel { .. });
    if let Verdict::Fail { error, .. }
    | Verdict::Reject { error }
    | Verdict::Bury { reason: error }
    | Verdict::Cancel { reason: error } = &verdict
    {
        record.add_error(now_ms, host, error);
    }
    let is_expiry = matches!(verdict, Verdict::Expire);
    let (mut log, delay) = match verdict {
        Verdict::Complete { result } => {
            record.result_bytes = result.as_ref().map(|result| result.len() as u32);
            let path = change.queue.result(message.slot.label.uid);
            change.ops.extend(result.map(|data| Op::WriteOwned { path, data, is_new: true }));
            finish(&mut change, message);
            (record.turn, record.dependency) = (None, None);
            (Log::Completed, None)
        }
        Verdict::Fail { backoff, .. } if record.attempts < record.max_attempts.unwrap_or(settings.max_attempts) => {
            (Log::Retrying, Some(backoff.unwrap_or_else(|| settings.backoff(record.attempts, env.random()))))
        }
        Verdict::Fail { .. }
        | Verdict::Reject { .. }
        | Verdict::Bury { .. }
        | Verdict::Cancel { .. }
        | Verdict::Expire => (Log::Dead, None),
        Verdict::Snooze { delay } => (Log::Scheduled, Some(delay)),
    };
    record.due_at_ms = delay.map(|delay| ms_after(now_ms, delay));
    let is_too_late = record.due_at_ms.is_some_and(|due_ms| record.has_expired(due_ms));
    if is_too_late {
        (log, record.due_at_ms) = (Log::Dead, None);
        let reason = match record.errors.last().filter(|error| error.at_ms == now_ms) {
            Some(error) => format!("it would have expired before its next attempt, after: {}", error.text),
            None => "it would have expired before its next attempt".to_owned(),
        };
        record.add_error(now_ms, host, &reason);
    } else if is_expiry {
        record.add_error(now_ms, host, EXPIRED);
    }
    // Its publisher has said that it is of no use once expired, so the rest of its key does not wait for it.
    if log == Log::Dead && (is_too_late || is_expiry || record.has_expired(now_ms) || !settings.dead_blocks_key) {
        pass_turn(&mut change, message);
        record.turn = None;
    }
    if is_over_budget && let Some(mut last) = record.errors.pop() {
        last.text = shorten_to(&last.text, MAX_ERROR_BYTES_OVER_BUDGET);
        record.errors = vec![last];
    }
    record.ended_at_ms = log.has_ended().then_some(now_ms);
    put(&mut change, message, log, record, now_ms);
    change
}

pub(crate) fn shorten(text: &str) -> String {
    shorten_to(text, MAX_ERROR_BYTES)
}

/// Keeps both ends: what failed is usually at the start, and why at the end.
fn shorten_to(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.to_owned();
    }
    let half = (max_bytes - '…'.len_utf8()) / 2;
    let head = (0..=half).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    let tail = (text.len() - half..).find(|&start| text.is_char_boundary(start)).unwrap_or(text.len());
    format!("{}…{}", &text[..head], &text[tail..])
}
