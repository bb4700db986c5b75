//! Counting a queue's messages, from the counters that lanes carry.

use std::time::Duration;

use super::Queue;
use crate::codec;
use crate::context::Context;
use crate::error::Result;
use crate::layout;
use crate::log::{Reader, ready_logs};
use crate::message::{Slot, Stored, Tally};
use crate::owner::ledger::Ledger;
use crate::owner::read_records;
use crate::store::{Child, Freshness, Path};
use crate::token::{Generation, OwnerId};

/// Owners that come and go during a count spoil it. After this many tries, one that is off by their work will do.
const TRIES: usize = 4;

/// A queue's counts at one instant.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Messages waiting for a consumer.
    pub ready: u64,
    /// Messages that a consumer has claimed, including those claimed ahead.
    pub running: u64,
    /// Messages acked since the queue was made.
    pub completed: u64,
    /// The size of the payloads in the queue.
    pub bytes: u64,
    /// How long ago the oldest ready message was published.
    pub oldest_ready: Option<Duration>,
    /// Subscriptions and workers whose sessions are alive.
    pub consumers: usize,
}

impl<T> Queue<T> {
    /// Counts the messages, at about the same cost at any backlog. Dropping the future has no effect.
    pub async fn stats(&self) -> Result<Stats> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(Stats::default()) };
        let gather = || async { tokio::try_join!(biased; count(ctx, queue), oldest_ready_ms(ctx, queue)) };
        let ((tally, consumers), oldest_ms) = ctx.patiently(gather).await?;
        let natural = |count: i64| count.max(0) as u64;
        // A lock on a message that is gone lasts until its claimant has read that.
        let running = natural(tally.locks.min(tally.queued));
        Ok(Stats {
            ready: natural(tally.queued) - running,
            running,
            completed: natural(tally.completed),
            bytes: natural(tally.queued_bytes),
            oldest_ready: oldest_ms.map(|ms| Duration::from_millis(ctx.env.now_ms().saturating_sub(ms))),
            consumers,
        })
    }

    /// Whether the queue exists. Dropping the future has no effect.
    pub async fn exists(&self) -> Result<bool> {
        Ok(self.find().await?.is_some())
    }
}

/// The totals plus every lane's share, and the number of seats.
async fn count(ctx: &Context, queue: Generation) -> Result<(Tally, usize)> {
    let store = &*ctx.store;
    let ids = |listing: &[Child]| listing.iter().filter_map(|child| OwnerId::parse(&child.name)).collect::<Vec<_>>();
    let mut owners = ids(&store.list(&layout::owners(), Freshness::Monotonic).await?);
    let mut tries = 0;
    loop {
        let records = read_records(store, &owners).await?;
        let lanes = records.iter().flat_map(|(owner, record)| record.lanes(*owner));
        let paths: Vec<Path> = std::iter::once(queue.totals()).chain(lanes).collect();
        let snapshot = store.snapshot(&paths, &[layout::owners(), layout::alive()], Freshness::Monotonic).await?;
        let present = ids(&snapshot.dirs[0]);
        tries += 1;
        if tries < TRIES && present.iter().any(|owner| !owners.contains(owner)) {
            owners = present;
            continue;
        }

        let mut tally = Tally::default();
        for (index, (path, node)) in paths.iter().zip(snapshot.nodes).enumerate() {
            let Some(node) = node else { continue };
            let share = match index {
                0 => codec::decode(path, &node),
                _ => Ledger::decode(path, &node).map(|(_, ledger)| ledger.get(queue)),
            };
            tally += codec::or_report(share).unwrap_or_default();
        }
        let alive: Vec<OwnerId> =
            snapshot.dirs[1].iter().filter_map(|child| Some(OwnerId::parse_alive(&child.name)?.0)).collect();
        let seats = records.iter().filter(|(owner, _)| alive.contains(owner)).flat_map(|(_, record)| &record.seats);
        return Ok((tally, seats.filter(|seat| seat.queue == queue.0).count()));
    }
}

/// When the oldest of the first unclaimed messages of each priority was published.
async fn oldest_ready_ms(ctx: &Context, queue: Generation) -> Result<Option<u64>> {
    let store = &*ctx.store;
    let mut firsts = Vec::new();
    for log in ready_logs(&store.list(&queue.dir(), Freshness::Monotonic).await?) {
        let mut reader = Reader::new(queue, log);
        while let Some(page) = reader.next_page(store).await? {
            // On a busy queue the very first is gone by the time it is read, so the page's last stands in for it.
            let mut free =
                page.entries.iter().filter(|e| !e.is_locked).filter_map(|e| Slot::new(&page.bucket, &e.name));
            let ends: Vec<Slot> = free.next().into_iter().chain(free.next_back()).collect();
            let is_done = !ends.is_empty() || !page.is_closed;
            firsts.extend(ends);
            if is_done {
                break;
            }
        }
    }
    let paths: Vec<Path> = firsts.iter().map(|slot| slot.path.clone()).collect();
    let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
    let messages = firsts.into_iter().zip(nodes).filter_map(|(slot, node)| Stored::decode(slot, &node?).ok());
    Ok(messages.map(|message| message.record.published_at_ms).min())
}
