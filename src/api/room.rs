//! How much one publisher may add to a queue before it must count again.

use std::time::Duration;

use tokio::time::Instant;

use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Log;
use crate::owner::Census;
use crate::store::Version;
use crate::token::Generation;
use crate::upkeep::evict;

/// A count is good for a large share of the room for this long, and after that for one batch.
const FRESH: Duration = Duration::from_secs(1);
const BATCH_MESSAGES: u64 = 1000;
const BATCH_BYTES: u64 = 1 << 20;

pub(super) struct Room {
    pub queue: Generation,
    /// The version of the settings that the limits came from.
    pub settings: Version,
    messages: u64,
    bytes: u64,
    counted: Instant,
}

pub(super) enum Measured {
    Room(Room),
    /// It depends on what becomes of the messages that are on their way.
    Undecided,
    QueueGone,
}

impl Room {
    pub(super) fn fits(&mut self, bytes: usize, now: Instant) -> bool {
        if now > self.counted + FRESH {
            (self.messages, self.bytes) = (self.messages.min(BATCH_MESSAGES), self.bytes.min(BATCH_BYTES));
        }
        self.messages > 0 && self.bytes >= bytes as u64
    }

    pub(super) fn take(&mut self, bytes: usize) {
        (self.messages, self.bytes) = (self.messages - 1, self.bytes - bytes as u64);
    }

    /// Finds room for a message of `bytes`, evicting kept completions if need be. `pending` are this publisher's
    /// messages and bytes that the count may not include.
    pub(super) async fn measure(
        ctx: &Context,
        queue: Generation,
        bytes: usize,
        pending: (u64, u64),
    ) -> Result<Measured> {
        let bytes = bytes as u64;
        loop {
            let Some(census) = Census::take(&*ctx.store, queue).await? else { return Ok(Measured::QueueGone) };
            let (limits, used) = (&census.settings, census.tally.total());
            let free_messages = limits.max_messages.saturating_sub(used.0.saturating_add(pending.0));
            let free_bytes = limits.max_bytes.saturating_sub(used.1.saturating_add(pending.1));
            if free_messages > 0 && free_bytes >= bytes {
                // Every other owner may be doing the same.
                let shares = 2 * census.owners.max(1) as u64;
                let (messages, bytes) = ((free_messages / shares).max(1), (free_bytes / shares).max(bytes));
                let room = Self { queue, settings: census.settings_version, messages, bytes, counted: Instant::now() };
                return Ok(Measured::Room(room));
            }
            if pending.0 > 0 {
                return Ok(Measured::Undecided);
            }
            // A few at once, so that a queue at its limit is not counted for every message.
            let (kept, kept_bytes) = census.tally.of(Log::Completed);
            let would_help = kept > 0
                && used.0.saturating_sub(kept) < limits.max_messages
                && used.1.saturating_sub(kept_bytes) + bytes <= limits.max_bytes;
            let evicted = if would_help { evict(ctx, queue, (kept / 16).clamp(1, BATCH_MESSAGES)).await? } else { 0 };
            if evicted == 0 {
                return Err(full(&census, free_messages == 0));
            }
            tracing::info!(evicted, "removed kept completions to make room in a full queue");
        }
    }
}

fn full(census: &Census, by_count: bool) -> Error {
    let describe = |log: Log| {
        let (messages, bytes) = census.tally.of(log);
        let state = if log.is_ready() { "ready or running" } else { log.state() };
        (messages > 0).then(|| format!("{messages} {state} ({bytes} bytes)"))
    };
    let held: Vec<String> =
        [Log::Ready(Default::default())].into_iter().chain(Log::NOT_READY).filter_map(describe).collect();
    let limit = match by_count {
        true => format!("max_messages is {}", census.settings.max_messages),
        false => format!("max_bytes is {}", census.settings.max_bytes),
    };
    let held = if held.is_empty() { "nothing".to_owned() } else { held.join(", ") };
    Error::new(ErrorKind::QueueFull, format_args!("the queue is full: {limit}, and it holds {held}"))
}
