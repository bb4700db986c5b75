//! A queue's statistics, from its stored counts.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use crate::api::client::Client;
use crate::api::queue::Queue;
use crate::audit::Auditor;
use crate::base::Result;
use crate::context::Context;
use crate::counts::QueueCounts;
use crate::log::{Reader, logs_in};
use crate::lookup::read_messages;
use crate::message::{Address, Row, State};
use crate::schema::QueueId;
use crate::schema::codec::unless_unreadable;
use crate::schema::layout::Log;
use crate::store::Freshness;

const QUEUES_AT_ONCE: usize = 16;

/// A queue's counts at one instant. Add up the counts of several queues with [`Iterator::sum`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages waiting for a consumer.
    pub ready: u64,
    /// Messages that a consumer has claimed, including prefetched messages.
    pub running: u64,
    /// Messages that are due later, or that are due and wait for a consumer to notice.
    pub scheduled: u64,
    /// Messages that have failed, and are waiting for their next attempt.
    pub retrying: u64,
    /// Messages that are held until someone calls [`Queue::unhold`].
    pub held: u64,
    /// Messages given up on.
    pub dead: u64,
    /// Messages waiting for their turn on a key, or for their parents.
    pub waiting: u64,
    /// Keys whose later messages wait behind a dead message.
    pub blocked_keys: u64,
    /// Messages published or imported since the queue was made.
    pub published: u64,
    /// Messages completed since the queue was made.
    pub completed: u64,
    /// Completed messages that the queue still keeps.
    pub kept: u64,
    /// The bytes that count against [`max_bytes`](crate::Settings::max_bytes).
    pub bytes: u64,
    /// The part of `bytes` that is taken by kept completed messages, which are evicted when the room is needed.
    pub kept_bytes: u64,
    /// How long the oldest ready message has been ready.
    pub oldest_ready: Option<Duration>,
    /// Subscriptions and workers whose sessions are alive.
    pub consumers: usize,
    /// Whether the queue is paused; in a sum, whether any is.
    pub paused: bool,
    /// Whether the queue is at its limit of messages, or within 1% of its limit of bytes. Kept completed messages are not
    /// counted.
    pub is_full: bool,
}

impl Stats {
    /// How many messages in that state the queue has.
    pub fn count(&self, state: State) -> u64 {
        match state {
            State::Ready => self.ready,
            State::Running => self.running,
            State::Scheduled => self.scheduled,
            State::Retrying => self.retrying,
            State::Held => self.held,
            State::Dead => self.dead,
            State::Completed => self.kept,
            State::Waiting => self.waiting,
        }
    }
}

impl<'a> std::iter::Sum<&'a Self> for Stats {
    fn sum<I: Iterator<Item = &'a Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            ready: sum.ready.saturating_add(one.ready),
            running: sum.running.saturating_add(one.running),
            scheduled: sum.scheduled.saturating_add(one.scheduled),
            retrying: sum.retrying.saturating_add(one.retrying),
            held: sum.held.saturating_add(one.held),
            dead: sum.dead.saturating_add(one.dead),
            waiting: sum.waiting.saturating_add(one.waiting),
            blocked_keys: sum.blocked_keys.saturating_add(one.blocked_keys),
            published: sum.published.saturating_add(one.published),
            completed: sum.completed.saturating_add(one.completed),
            kept: sum.kept.saturating_add(one.kept),
            kept_bytes: sum.kept_bytes.saturating_add(one.kept_bytes),
            bytes: sum.bytes.saturating_add(one.bytes),
            oldest_ready: sum.oldest_ready.max(one.oldest_ready),
            consumers: sum.consumers + one.consumers,
            paused: sum.paused || one.paused,
            is_full: sum.is_full || one.is_full,
        })
    }
}

impl Client {
    /// The name and counts of each queue, sorted by name. A queue that cannot be read is reported and left out. Dropping the
    /// future has no effect.
    pub async fn stats(&self) -> Result<Vec<(String, Stats)>> {
        let count =
            |name: String| async { unless_unreadable(self.raw_queue(&name)?.stats().await.map(|stats| (name, stats))) };
        let counts = stream::iter(self.queue_names().await?).map(count).buffered(QUEUES_AT_ONCE);
        counts.try_filter_map(|counted| std::future::ready(Ok(counted))).try_collect().await
    }
}

impl<T> Queue<T> {
    /// Counts the messages, at about the same cost at any backlog. Dropping the future has no effect.
    pub async fn stats(&self) -> Result<Stats> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(Stats::default()) };
        let gather = || async { tokio::try_join!(biased; QueueCounts::take(ctx, queue), oldest_ready_ms(ctx, queue)) };
        let (Some(QueueCounts { mut tally, control, consumers, is_unsealed, .. }), oldest_ms) =
            ctx.retry_transient(gather).await?
        else {
            return Ok(Stats::default());
        };
        if is_unsealed {
            tally = Auditor::new(ctx, false).true_tally(queue).await?.unwrap_or_default();
        }
        let queued = tally.of(Log::any_ready()).0;
        // The lock on a message that is gone lasts until its claimant finds that out, so locks can outnumber messages.
        let running = queued.min(tally.count(Row::Locks).max(0) as u64);
        let [scheduled, retrying, held, dead, kept, waiting] = Log::NOT_READY.map(|log| tally.of(log).0);
        let ((messages, bytes), kept_bytes) = (tally.total(), tally.of(Log::Completed).1);
        Ok(Stats {
            ready: queued - running,
            running,
            scheduled,
            retrying,
            held,
            dead,
            waiting,
            blocked_keys: tally.count(Row::BlockedKeys).max(0) as u64,
            published: tally.published.max(0) as u64,
            completed: tally.completed.max(0) as u64,
            kept,
            bytes,
            kept_bytes,
            oldest_ready: oldest_ms.map(|ms| Duration::from_millis(ctx.env.now_ms().saturating_sub(ms))),
            consumers,
            paused: control.settings.paused,
            is_full: messages.saturating_sub(kept) >= control.settings.max_messages
                || bytes.saturating_sub(kept_bytes) >= control.settings.max_bytes - control.settings.max_bytes / 100,
        })
    }

    /// Whether the queue exists. Dropping the future has no effect.
    pub async fn exists(&self) -> Result<bool> {
        Ok(self.find().await?.is_some())
    }
}

/// Reads the first unclaimed message of each priority, and returns the earliest time at which one of them became ready.
async fn oldest_ready_ms(ctx: &Context, queue: QueueId) -> Result<Option<u64>> {
    let store = &*ctx.store;
    let mut firsts = Vec::new();
    for log in
        logs_in(queue, &store.list(&queue.dir(), Freshness::Monotonic).await?).into_iter().filter(|log| log.is_ready())
    {
        let mut reader = Reader::new(queue, log);
        while let Some(page) = reader.next_page(store).await? {
            // On a busy queue the first message may be gone by the time it is read, so the page's last is read as a
            // fallback.
            let mut free =
                page.entries.iter().filter(|e| !e.is_locked).filter_map(|e| Address::new(&page.bucket, &e.name));
            let first_and_last: Vec<Address> = free.next().into_iter().chain(free.next_back()).collect();
            let is_done = !first_and_last.is_empty() || !page.is_closed;
            firsts.extend(first_and_last);
            if is_done {
                break;
            }
        }
    }
    Ok(read_messages(store, &firsts).await?.iter().map(|message| message.record.entered_at_ms()).min())
}
