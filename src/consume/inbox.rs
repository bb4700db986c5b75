//! A consumer's inbox, where its feeds put their claims and learn how many more to make.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::claim::{ClaimCounter, ClaimGuard};
use super::prefetch::Prefetch;
use crate::base::{MutexExt, Result};
use crate::schema::QueueId;

/// The most memory that claims may take before they are handed out.
const MAX_BYTES: usize = 16 << 20;
/// Claiming pauses when settling falls this far behind.
const MAX_SETTLING: usize = 4096;

/// The claims that wait to be handed out, and the counts that limit further claiming. The *taker* is the worker or
/// subscriber that takes the claims out.
pub(super) struct Inbox {
    state: Mutex<InboxState>,
    /// Feeds queue on this lock for a reservation, so that the queues of one worker take turns.
    turn: tokio::sync::Mutex<()>,
    has_capacity: Notify,
    /// Notified when the only locks left are those of claims that are with the taker.
    has_flushed: Notify,
}

struct InboxState {
    ready: VecDeque<(Instant, ClaimGuard)>,
    /// How many messages the taker is waiting for.
    wanted: usize,
    taker: Option<Waker>,
    /// Messages that feeds are about to claim, or are claiming.
    reserved: usize,
    /// The memory that the reserved messages and the `ready` claims take.
    bytes: usize,
    /// How many locks the consumer holds. A lock counts until its settle has been answered.
    locks: usize,
    /// How many of those locks belong to claims that are with the taker and not yet settled.
    handed_out: usize,
    /// How many more messages may be handed out.
    remaining: u64,
    prefetch: Prefetch,
    prefetches: bool,
    /// What the feed whose turn it is has asked for, while that feed waits for capacity.
    awaited: Option<Batching>,
    end: Option<Result<()>>,
    races: Races,
}

/// How many claim transactions a consumer has tried, and how many of them lost a race for locks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Races {
    pub claims: u64,
    pub lost: u64,
}

/// How a feed would like to size its next claim.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batching {
    pub most: usize,
    /// Whether another claim is in flight. If so, only a full claim is made, because a small one would only cost the store
    /// a write.
    pub is_pipelined: bool,
    /// False under a limit, where a prefetched message would take a permit from a message that could run.
    pub may_prefetch: bool,
}

/// Capacity in the inbox that is set aside for a claim. Dropping the reservation gives back whatever was not used.
pub(super) struct Reservation {
    inbox: Arc<Inbox>,
    pub messages: usize,
    pub bytes: usize,
    /// How many messages the taker was waiting for, beyond those that were already ready or reserved.
    wanted: usize,
}

impl InboxState {
    /// How many messages a feed may claim now, or 0 if it should wait for capacity for a larger claim.
    fn capacity(&mut self, batching: Batching) -> usize {
        let settling = self.locks.saturating_sub(self.handed_out + self.ready.len());
        if self.end.is_some() || self.bytes >= MAX_BYTES || settling >= MAX_SETTLING {
            return 0;
        }
        let (coming, allowance) = (self.ready.len() + self.reserved, self.prefetch.allowance(Instant::now()));
        let allowance = if batching.may_prefetch { allowance } else { 0 };
        let remaining = usize::try_from(self.remaining).unwrap_or(usize::MAX);
        let capacity = self.wanted.saturating_add(allowance).min(remaining).saturating_sub(coming).min(batching.most);
        let least = match batching.is_pipelined {
            true => batching.most,
            false if self.wanted > coming => 1,
            false => (allowance / 2).clamp(1, batching.most),
        };
        if capacity >= least { capacity } else { 0 }
    }
}

impl Inbox {
    pub(super) fn new(limit: Option<u64>, prefetches: bool) -> Self {
        let state = InboxState {
            ready: VecDeque::new(),
            wanted: 0,
            taker: None,
            reserved: 0,
            bytes: 0,
            locks: 0,
            handed_out: 0,
            remaining: limit.unwrap_or(u64::MAX),
            prefetch: Prefetch::new(Instant::now()),
            prefetches,
            awaited: None,
            end: None,
            races: Races::default(),
        };
        Self {
            state: Mutex::new(state),
            turn: tokio::sync::Mutex::new(()),
            has_capacity: Notify::new(),
            has_flushed: Notify::new(),
        }
    }

    /// Changes the state, and wakes the tasks that wait for the change. Dropping a claim locks the state's mutex, so
    /// `change` must return the claims that it removes rather than drop them.
    fn update<T>(&self, change: impl FnOnce(&mut InboxState) -> T) -> T {
        let mut state = self.state.locked();
        let output = change(&mut state);
        if state.awaited.is_some_and(|batching| state.capacity(batching) > 0) {
            state.awaited = None;
            self.has_capacity.notify_one();
        }
        if state.locks == state.handed_out {
            self.has_flushed.notify_waiters();
        }
        let has_news = !state.ready.is_empty() || state.end.is_some() || state.wanted == 0;
        if let Some(taker) = state.taker.take_if(|_| has_news) {
            drop(state);
            taker.wake();
        }
        output
    }

    /// Takes the first claim. `free` is how many messages the consumer could start now.
    pub(super) fn poll_take(&self, cx: &std::task::Context<'_>, free: usize) -> Poll<Option<Result<ClaimGuard>>> {
        self.update(|state| {
            state.taker = None;
            if state.remaining == 0 {
                return Poll::Ready(None);
            }
            let Some((_, claim)) = state.ready.pop_front() else {
                if let Some(end) = &mut state.end {
                    return Poll::Ready(std::mem::replace(end, Ok(())).err().map(Err));
                }
                (state.wanted, state.taker) = (free.max(1), Some(cx.waker().clone()));
                return Poll::Pending;
            };
            state.wanted = free.saturating_sub(1);
            state.bytes -= weight(&claim);
            (state.handed_out, state.remaining) = (state.handed_out + 1, state.remaining - 1);
            Poll::Ready(Some(Ok(claim)))
        })
    }

    /// Waits for this feed's turn, and then for capacity. Safe to cancel.
    pub(super) async fn reserve(self: &Arc<Self>, batching: Batching) -> Reservation {
        let _turn = self.turn.lock().await;
        loop {
            {
                let mut state = self.state.locked();
                let messages = state.capacity(batching);
                state.awaited = (messages == 0).then_some(batching);
                if messages > 0 {
                    let bytes = (MAX_BYTES - state.bytes).min(MAX_BYTES / 4);
                    let wanted = state.wanted.saturating_sub(state.ready.len() + state.reserved);
                    (state.reserved, state.bytes) = (state.reserved + messages, state.bytes + bytes);
                    return Reservation { inbox: self.clone(), messages, bytes, wanted };
                }
            }
            self.has_capacity.notified().await;
        }
    }

    /// Takes in the claims that `reservation` was for.
    pub(super) fn deliver(&self, mut reservation: Reservation, claims: Vec<ClaimGuard>, round_trip: Duration) {
        let refused = self.update(|state| {
            reservation.resize_in(state, 0, 0);
            state.prefetch.claimed_in(round_trip);
            if state.end.is_some() {
                return claims;
            }
            let now = Instant::now();
            state.bytes += claims.iter().map(weight).sum::<usize>();
            state.ready.extend(claims.into_iter().map(|claim| (now, claim)));
            Vec::new()
        });
        drop(refused);
    }

    /// When the oldest prefetched claim from `queue` is due to be released.
    pub(super) fn expiry(&self, queue: QueueId) -> Option<Instant> {
        let state = self.state.locked();
        let oldest = state.ready.iter().find(|(_, claim)| claim.message.queue() == queue);
        oldest.map(|&(arrived, _)| arrived + state.prefetch.shelf_life())
    }

    /// Removes the prefetched claims from `queue`. A taker that is still waiting is woken, and asks again.
    pub(super) fn take_back(&self, queue: QueueId) -> Vec<ClaimGuard> {
        self.update(|state| {
            let (taken, kept): (VecDeque<_>, _) =
                state.ready.drain(..).partition(|(_, claim)| claim.message.queue() == queue);
            state.bytes -= taken.iter().map(|(_, claim)| weight(claim)).sum::<usize>();
            (state.ready, state.wanted) = (kept, 0);
            state.prefetch.reset();
            taken.into_iter().map(|(_, claim)| claim).collect()
        })
    }

    /// Ends the consumer, unless it has already ended, and releases the prefetched claims.
    pub(super) fn end(&self, outcome: Result<()>) {
        drop(self.update(|state| {
            state.end.get_or_insert(outcome);
            std::mem::take(&mut state.ready)
        }));
    }

    /// Ends the consumer if it holds no lock and is claiming none.
    pub(super) fn end_if_idle(&self) -> bool {
        self.update(|state| {
            let is_idle = state.locks == 0 && state.reserved == 0;
            if is_idle {
                state.end.get_or_insert(Ok(()));
            }
            is_idle
        })
    }

    /// Completes when the consumer holds no lock and is claiming none.
    pub(super) async fn idle(&self) {
        self.wait_until(|state| state.locks == 0 && state.reserved == 0).await;
    }

    pub(super) async fn flushed(&self) {
        self.wait_until(|state| state.locks == state.handed_out && state.reserved == 0).await;
    }

    async fn wait_until(&self, condition: impl Fn(&InboxState) -> bool) {
        loop {
            let flushed = self.has_flushed.notified();
            if condition(&self.state.locked()) {
                return;
            }
            flushed.await;
        }
    }

    pub(super) fn races(&self) -> Races {
        self.state.locked().races
    }

    pub(super) fn is_spent(&self) -> bool {
        self.state.locked().remaining == 0
    }

    pub(super) fn is_fast(&self) -> bool {
        self.state.locked().prefetch.is_fast()
    }

    pub(super) fn round_trip(&self) -> Duration {
        self.state.locked().prefetch.round_trip()
    }
}

impl ClaimCounter for Inbox {
    fn attempted(&self, has_lost_race: bool) {
        let races = &mut self.state.locked().races;
        (races.claims, races.lost) = (races.claims + 1, races.lost + u64::from(has_lost_race));
    }

    fn locked(&self, locks: usize) {
        self.update(|state| state.locks += locks);
    }

    fn returned(&self, since: Instant, was_used: bool) -> Duration {
        let now = Instant::now();
        self.update(|state| {
            state.handed_out -= 1;
            if !was_used {
                state.remaining = state.remaining.saturating_add(1);
            } else if state.prefetches {
                state.prefetch.settled(now - since, now);
            }
        });
        now - since
    }

    fn unlocked(&self) {
        self.update(|state| state.locks -= 1);
    }
}

fn weight(claim: &ClaimGuard) -> usize {
    claim.message.address.label.weight()
}

impl Reservation {
    /// Whether the taker is waiting for all the reserved messages, so that none of them is a prefetch.
    pub(super) fn is_awaited(&self) -> bool {
        self.messages <= self.wanted
    }
    pub(super) fn resize(&mut self, messages: usize, bytes: usize) {
        self.inbox.clone().update(|state| self.resize_in(state, messages, bytes));
    }

    fn resize_in(&mut self, state: &mut InboxState, messages: usize, bytes: usize) {
        state.reserved = state.reserved + messages - self.messages;
        state.bytes = state.bytes + bytes - self.bytes;
        (self.messages, self.bytes) = (messages, bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.messages > 0 {
            self.resize(0, 0);
        }
    }
}
