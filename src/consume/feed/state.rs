//! A feed's core, which decides when to claim and when to read the queue again. It reads no clock and touches no store.
//! `tests/transcripts/feed.txt` has examples.

use std::time::Duration;

use tokio::time::Instant;

use super::share::Peers;
use crate::base::{Error, ErrorKind};
use crate::consume::inbox::Batching;
use crate::context::LOOK_ANYWAY;
use crate::owner::CLAIM_LANES;
use crate::schema::Settings;
use crate::schema::layout::Place;

/// The most messages in one claim, which is a whole bucket.
pub(super) const MAX_CLAIM: usize = 1000;
/// The least time for which an idle consumer leaves a message to the consumer whose share it is.
const SHORTEST_IDLE_WAIT: Duration = Duration::from_millis(10);
/// How long a consumer that has work of its own leaves a message to another, in a small fleet.
const BUSY_WAIT: Duration = Duration::from_secs(1);
const SMALL_FLEET: usize = 8;
/// When the queue has other consumers, a claim from a listing older than this is likely to lose the race.
const LISTING_LIFE: Duration = Duration::from_millis(250);

/// How long a consumer stays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ConsumerMode {
    /// The consumer ends as soon as nothing is ready, as `poll` does.
    Poll,
    /// The consumer waits for a message, as `poll_timeout` does, but does not stay long enough to be given a share of the
    /// messages.
    LongPoll,
    /// The consumer registers among the queue's consumers, as a subscription or a worker does.
    Registered,
}

pub(super) struct FeedState {
    pub mode: ConsumerMode,
    /// Whether the consumer has other queues, which a fault in this queue must not stop.
    has_other_queues: bool,
    peers: Peers,
    /// The queue's settings as of the last restart. Each claim checks that they still hold.
    is_paused: bool,
    is_limited: bool,
    /// When to read the whole queue from its start again.
    next_restart: Instant,
    /// When to see whether prefetched claims have waited too long.
    next_review: Option<Instant>,
    /// The buckets that must be listed again.
    stale: Vec<Place>,
    /// Whether a claim got nothing, and the cursors have not gone back for its messages yet.
    has_missed: bool,
    /// Whether an error has stopped the claiming, and no claim has been answered since.
    is_held_up: bool,
}

#[derive(Debug)]
pub(super) enum FeedStep {
    /// Claim as soon as the inbox has capacity.
    Claim(Batching),
    /// End the consumer as soon as it holds no lock.
    End,
    Wait,
}

/// The result of a claim's transaction.
pub(super) struct Answer {
    pub place: Place,
    pub claims: usize,
    /// Whether another consumer had locked or removed some of the messages first.
    pub is_stale: bool,
    /// Whether the claims came into doubt while the answer was on its way.
    pub is_in_doubt: bool,
}

/// What to do with claims that have not been handed out.
#[derive(Debug, PartialEq)]
pub(super) enum Prefetched {
    Keep,
    Release,
}

/// How far the cursors must go back.
#[derive(Debug)]
pub(super) enum Rewind {
    Buckets(Vec<Place>),
    /// Read the queue's settings and logs again, and start each log from its beginning.
    Everything,
}

#[derive(Debug)]
pub(super) enum AfterError {
    Retry,
    /// Try again after a while. `until` says what the feed waits for, and is `None` if that has already been logged.
    Pause {
        until: Option<&'static str>,
    },
    End,
}

/// How long a consumer leaves messages to others, and how long it trusts a listing.
pub(super) struct Waits {
    pub idle: Duration,
    pub busy: Duration,
    pub listing_life: Duration,
}

impl FeedState {
    pub(super) fn new(mode: ConsumerMode, has_other_queues: bool, now: Instant) -> Self {
        Self {
            mode,
            has_other_queues,
            peers: Peers::default(),
            is_paused: false,
            is_limited: false,
            next_restart: now,
            next_review: None,
            stale: Vec::new(),
            has_missed: false,
            is_held_up: false,
        }
    }

    pub(super) fn peers(&self) -> &Peers {
        &self.peers
    }

    pub(super) fn next(&self, has_candidates: bool, claims_in_flight: usize) -> FeedStep {
        // Under a limit, each claim depends on the version that the previous claim gives the gate.
        let most_in_flight = if self.is_limited { 1 } else { CLAIM_LANES };
        if has_candidates && claims_in_flight < most_in_flight {
            FeedStep::Claim(Batching {
                most: MAX_CLAIM,
                is_pipelined: claims_in_flight > 0,
                may_prefetch: !self.is_limited,
            })
        } else if !has_candidates && self.mode == ConsumerMode::Poll {
            FeedStep::End
        } else {
            FeedStep::Wait
        }
    }

    /// When the feed must look again, if nothing happens before then.
    pub(super) fn deadline(&self) -> Instant {
        self.next_review.into_iter().fold(self.next_restart, Instant::min)
    }

    pub(super) fn waits(&self, round_trip: Duration, is_fast: bool) -> Waits {
        let idle = SHORTEST_IDLE_WAIT.max(round_trip * 3);
        // When jobs are quick, the store is the bottleneck, so a large fleet goes back less often for what it has left to
        // others.
        let fleets = if is_fast { self.peers.count().div_ceil(SMALL_FLEET).min(3) as u32 } else { 1 };
        // A store that is slow to answer must not be asked for more listings.
        Waits { idle, busy: BUSY_WAIT * fleets, listing_life: LISTING_LIFE.max(2 * idle) }
    }

    /// Work may have been put behind the cursors, as by a release or a change of settings.
    pub(super) fn woken(&mut self, now: Instant) {
        self.next_restart = now;
    }

    pub(super) fn peers_found(&mut self, peers: Peers, now: Instant) {
        let earlier = std::mem::replace(&mut self.peers, peers);
        if self.peers != earlier {
            // If every consumer listed again whenever another joined, the cost of starting a fleet would grow with the
            // square of its size.
            let is_growing = self.peers.count() > earlier.count().max(SMALL_FLEET);
            self.next_restart = self.next_restart.min(now + if is_growing { LISTING_LIFE } else { Duration::ZERO });
        }
    }

    pub(super) fn mark_stale(&mut self, place: Place) {
        self.stale.push(place);
    }

    pub(super) fn must_rewind(&self, now: Instant) -> bool {
        self.next_restart <= now || !self.stale.is_empty()
    }

    /// Call this only with no claim in flight. Until a claim is answered, a listing may show its messages as free.
    pub(super) fn take_rewind(&mut self, now: Instant) -> Rewind {
        self.has_missed = false;
        let stale = std::mem::take(&mut self.stale);
        if self.next_restart <= now { Rewind::Everything } else { Rewind::Buckets(stale) }
    }

    /// The feed has read the queue's settings again. A pause or a new limit also applies to the prefetched claims.
    pub(super) fn restarted(&mut self, settings: &Settings, now: Instant) -> Prefetched {
        let has_new_limit = settings.is_limited() && !self.is_limited;
        (self.is_paused, self.is_limited) = (settings.paused, settings.is_limited());
        self.next_restart = now + LOOK_ANYWAY;
        if self.is_paused || has_new_limit { Prefetched::Release } else { Prefetched::Keep }
    }

    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(super) fn is_held_up(&self) -> bool {
        self.is_held_up
    }

    pub(super) fn answered(&mut self, Answer { place, claims, is_stale, is_in_doubt }: Answer) -> Prefetched {
        // A lone consumer keeps the queue's order, so nothing may overtake what an earlier claim failed to get.
        let would_overtake = self.peers.is_alone() && self.has_missed;
        self.is_held_up = false;
        self.has_missed |= is_stale && claims == 0;
        self.stale.extend(is_stale.then_some(place));
        if would_overtake || is_in_doubt { Prefetched::Release } else { Prefetched::Keep }
    }

    /// `expiry` gives the time until which the oldest prefetched claim may wait. It is called only if no review is
    /// planned.
    pub(super) fn plan_review(&mut self, expiry: impl FnOnce() -> Option<Instant>) {
        self.next_review = self.next_review.or_else(expiry);
    }

    /// A consumer that has slowed down releases its prefetched claims, so that other consumers can run those messages.
    pub(super) fn review(&mut self, expiry: Option<Instant>, now: Instant) -> Prefetched {
        self.next_review = expiry.filter(|&expiry| expiry > now);
        if expiry.is_some_and(|expiry| expiry <= now) { Prefetched::Release } else { Prefetched::Keep }
    }

    pub(super) fn failed(&mut self, error: &Error, now: Instant) -> AfterError {
        self.next_restart = now;
        let until = match error.kind() {
            _ if error.is_transient() => return AfterError::Retry,
            ErrorKind::StoreFull if self.mode == ConsumerMode::Registered => "the store has space",
            ErrorKind::Unreadable if self.has_other_queues => "the queue can be read",
            _ => return AfterError::End,
        };
        let was_held_up = std::mem::replace(&mut self.is_held_up, true);
        AfterError::Pause { until: (!was_held_up).then_some(until) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Rate;
    use crate::schema::layout::Log;
    use crate::transcripts::{self, Command};

    struct Scene {
        feed: FeedState,
        now: Instant,
    }

    fn scene() -> Scene {
        let now = Instant::now();
        Scene { feed: FeedState::new(ConsumerMode::Registered, false, now), now }
    }

    fn run(Scene { feed, now }: &mut Scene, command: &Command<'_>) -> String {
        let after = |name| *now + Duration::from_millis(command.number(name));
        match command.verb {
            "start" => {
                let mode = if command.has("poll") { ConsumerMode::Poll } else { ConsumerMode::Registered };
                *feed = FeedState::new(mode, command.has("with-other-queues"), *now);
            }
            "sleep" => *now = after("ms"),
            "wake" => feed.woken(*now),
            "peers" => {
                let after = vec![Vec::new(); command.number("others") as usize];
                feed.peers_found(Peers { after, ..Peers::default() }, *now);
            }
            "rewind" if !feed.must_rewind(*now) => return "no need".to_owned(),
            "rewind" => {
                let Rewind::Buckets(places) = feed.take_rewind(*now) else { return "Everything".to_owned() };
                return format!("buckets {:?}", Vec::from_iter(places.iter().map(|place| place.bucket)));
            }
            "restart" => {
                let rate = command.has("limited").then(|| Rate::per_second(1));
                return format!(
                    "{:?}",
                    feed.restarted(&Settings { paused: command.has("paused"), rate, ..Settings::default() }, *now)
                );
            }
            "next" => {
                return match feed.next(command.has("candidates"), command.number("in-flight") as usize) {
                    FeedStep::Claim(batching) => {
                        format!("Claim (pipelined={} ahead={})", batching.is_pipelined, batching.may_prefetch)
                    }
                    other => format!("{other:?}"),
                };
            }
            "answer" => {
                let answer = Answer {
                    place: Place { log: Log::any_ready(), bucket: command.number("bucket") },
                    claims: command.number("claims") as usize,
                    is_stale: command.has("stale"),
                    is_in_doubt: command.has("in-doubt"),
                };
                return format!("{:?}", feed.answered(answer));
            }
            "review" => return format!("{:?}", feed.review(Some(after("expires-in-ms")), *now)),
            "deadline" => return format!("in {:?}", feed.deadline() - *now),
            "fail" => return format!("{:?}", feed.failed(&command.error(), *now)),
            verb => panic!("unknown command {verb}"),
        }
        "ok".to_owned()
    }

    #[test]
    fn transcript() {
        transcripts::check("feed", scene, run);
    }
}
