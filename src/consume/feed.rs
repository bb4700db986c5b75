//! The task that keeps a consumer's inbox supplied from one queue.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};
use tokio::task::{JoinError, JoinHandle};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Stay;
use super::claim::Claim;
use super::claiming::{Haul, claim};
use super::cursor::Cursor;
use super::duties::Features;
use super::gate::Gate;
use super::inbox::{Batching, Reservation};
use super::roster::Roster;
use super::share::Peers;
use super::source::Source;
use crate::context::LOOK_ANYWAY;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Place;
use crate::log::logs_in;
use crate::owner::CLAIM_LANES;
use crate::rules::Rules;
use crate::store::{Freshness, Load, Store, Target, Watch};
use crate::sync::Lock;
use crate::upkeep::{Observer, Setbacks};

/// A whole bucket.
const MAX_CLAIM: usize = 1000;
/// The least that an idle consumer leaves a message to the one that it prefers.
const SHORTEST_IDLE_WAIT: Duration = Duration::from_millis(10);
/// How long one with work of its own does, in a small fleet.
const BUSY_WAIT: Duration = Duration::from_secs(1);
const SMALL_FLEET: usize = 8;
/// With other consumers about, a listing older than this is likely to lose the race.
const LISTING_LIFE: Duration = Duration::from_millis(250);

/// How often to see whether a full store has room, or a damaged queue is mended.
const TRY_AGAIN: Duration = Duration::from_millis(500);

pub(super) struct Feed {
    source: Arc<Source>,
    stay: Stay,
    /// For a consumer that is seated.
    roster: Option<Roster>,
    observer: Option<Arc<Observer>>,
    /// The connection on which the cursors were made.
    link: u64,
    peers: Peers,
    /// As of the last restart. Each claim checks that they still hold.
    rules: Arc<Rules>,
    gate: Gate,
    /// Highest priority first.
    cursors: Vec<Cursor>,
    /// On the queue's `wake` node.
    wake: Option<Watch>,
    /// When to read everything from the start again.
    next_restart: Instant,
    /// When to see whether prefetched claims have waited too long.
    next_review: Option<Instant>,
    /// They land in the order in which they were sent, which is the order of their messages.
    in_flight: FuturesOrdered<JoinHandle<Landing>>,
    /// Buckets in which a claim went wrong.
    stale: Vec<Place>,
    /// Whether a claim was refused since the cursors last went back.
    has_missed: bool,
    max_runs: usize,
    /// Whether the consumer has other queues, which a fault in this one must not stop.
    has_siblings: bool,
    /// Whether it has been refused, and has claimed nothing since.
    is_held_up: bool,
}

struct Landing {
    haul: Result<Haul>,
    place: Place,
    reservation: Reservation,
    round_trip: Duration,
}

impl Feed {
    pub(super) fn new(source: Arc<Source>, stay: Stay, observer: Option<Arc<Observer>>, has_siblings: bool) -> Self {
        Self {
            stay,
            roster: (stay == Stay::Seated).then(|| Roster::join(&source)),
            observer,
            link: 0,
            peers: Peers::default(),
            rules: Arc::default(),
            gate: Gate::default(),
            cursors: Vec::new(),
            wake: None,
            next_restart: Instant::now(),
            next_review: None,
            in_flight: FuturesOrdered::new(),
            stale: Vec::new(),
            has_missed: false,
            has_siblings,
            is_held_up: false,
            max_runs: max_runs(source.store()),
            source,
        }
    }

    pub(super) async fn run(mut self, stop: CancellationToken) {
        let outcome = stop.run_until_cancelled(self.supply()).await;
        self.source.inbox.end(outcome.unwrap_or_else(|| Err(Error::closed())));
        // Claims still in flight release themselves when they land.
    }

    /// Waits out any outage.
    async fn supply(&mut self) -> Result<()> {
        let source = self.source.clone();
        let mut setbacks = Setbacks::new(&source.engine.ctx, "read the queue", Some(&source.selection.name));
        loop {
            match self.turn().await {
                Ok(true) => _ = setbacks.note(Ok(())).await,
                Ok(false) => return Ok(()),
                Err(error) if error.is_transient() => {
                    self.next_restart = Instant::now();
                    setbacks.note::<()>(Err(error)).await;
                }
                Err(error) => {
                    let until = match error.kind() {
                        ErrorKind::StoreFull if self.stay == Stay::Seated => "the store has room",
                        ErrorKind::Unreadable if self.has_siblings => "the queue can be read",
                        _ => return Err(error),
                    };
                    if !std::mem::replace(&mut self.is_held_up, true) {
                        tracing::warn!(queue = ?self.source.selection.name, %error, "not claiming until {until}");
                    }
                    self.next_restart = Instant::now();
                    tokio::time::sleep(TRY_AGAIN).await;
                }
            }
        }
    }

    /// Catches up, waits for something to happen, and deals with it. `false` is the end of a glance.
    async fn turn(&mut self) -> Result<bool> {
        let has_candidates = self.catch_up(false).await?.is_some();
        let shut_until = self.gate.shut_until();
        *self.source.shut_until.locked() = shut_until;
        let (has_candidates, is_limited) = (has_candidates && shut_until.is_none(), self.rules.settings.is_limited());
        let may_end = self.stay == Stay::Glance && !has_candidates;
        if may_end && self.source.inbox.end_if_idle() {
            return Ok(false);
        }
        let inbox = self.source.inbox.clone();
        let batching =
            Batching { most: MAX_CLAIM, is_pipelined: !self.in_flight.is_empty(), may_prefetch: !is_limited };
        let can_claim = has_candidates && self.in_flight.len() < if is_limited { 1 } else { CLAIM_LANES };
        let alarm = shut_until.into_iter().fold(self.alarm(), Instant::min);
        let (mut roster, quarantine) =
            (self.roster.as_ref().map(|roster| roster.peers.clone()), self.source.engine.ctx.quarantine.clone());
        // While a message runs alone here, the others are left to consumers that can start them.
        let room = inbox.reserve(batching).then(async |reservation| quarantine.opened().map(|()| reservation).await);
        tokio::select! {
            biased;
            landing = poll_fn(|cx| self.poll_news(cx)) => {
                if let Some(landing) = landing {
                    self.land(landing).await?;
                }
            }
            Some(()) = async { roster.as_mut()?.changed().await.ok() } => self.find_peers(),
            () = sleep_until(alarm) => self.review().await?,
            reservation = room, if can_claim => self.launch(reservation).await?,
            () = inbox.idle(), if may_end => {}
        }
        Ok(true)
    }

    /// Ready when a claim lands, with that, or when a watch fires.
    fn poll_news(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Landing, JoinError>>> {
        match self.in_flight.poll_next_unpin(cx) {
            Poll::Ready(Some(landing)) => Poll::Ready(Some(landing)),
            _ => self.poll_watches(cx).map(|()| None),
        }
    }

    fn poll_watches(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut has_fired = self.wake.take_if(|watch| watch.poll_unpin(cx).is_ready()).is_some();
        if has_fired {
            self.next_restart = Instant::now();
        }
        has_fired |= self.gate.poll_vacancy(cx);
        for cursor in &mut self.cursors {
            has_fired |= cursor.poll_watches(&self.source, &self.peers, cx);
        }
        if has_fired { Poll::Ready(()) } else { Poll::Pending }
    }

    fn alarm(&self) -> Instant {
        let is_idle = !self.cursors.iter().any(Cursor::has_candidates);
        let rounds = self
            .cursors
            .iter()
            .filter(|cursor| is_idle && cursor.is_parked())
            .filter_map(|cursor| cursor.share.due(self.idle_wait()));
        rounds.chain(self.next_review).fold(self.next_restart, Instant::min)
    }

    /// Where jobs are quick the store is what limits them, and a large fleet must not spend it on looking back.
    fn busy_wait(&self) -> Duration {
        BUSY_WAIT
            * if self.source.inbox.is_brisk() { self.peers.count().div_ceil(SMALL_FLEET).min(3) as u32 } else { 1 }
    }

    fn idle_wait(&self) -> Duration {
        SHORTEST_IDLE_WAIT.max(self.source.inbox.round_trip() * 3)
    }

    /// Reads until a cursor has candidates and none of a higher priority can have any, and returns that one.
    async fn catch_up(&mut self, is_about_to_claim: bool) -> Result<Option<usize>> {
        let _ = self.poll_watches(&mut Context::from_waker(Waker::noop()));
        self.go_back(is_about_to_claim).await?;
        if self.rules.settings.paused {
            return Ok(None);
        }
        for (index, cursor) in self.cursors.iter_mut().enumerate() {
            while !cursor.has_candidates() && !cursor.is_parked() {
                // Watching and reading again can wait for a claim in flight, whose latency they would add to.
                if cursor.is_at_tail() && !self.in_flight.is_empty() {
                    return Ok(None);
                }
                cursor.advance(&self.source, &self.peers, self.stay != Stay::Glance).await?;
            }
            if cursor.has_candidates() {
                return Ok(Some(index));
            }
            cursor.share.ran_dry(Instant::now());
        }
        Ok(None)
    }

    /// Rewinds the cursors for every reason that has come up.
    async fn go_back(&mut self, is_about_to_claim: bool) -> Result<()> {
        let (now, idle_wait, busy_wait) = (Instant::now(), self.idle_wait(), self.busy_wait());
        // A store that is slow to answer must not be asked for more.
        let listing_life = LISTING_LIFE.max(2 * idle_wait);
        let is_idle = !self.cursors.iter().any(Cursor::has_candidates);
        for cursor in self.cursors.iter_mut().filter(|_| is_about_to_claim || is_idle) {
            let is_due =
                cursor.share.due(if cursor.is_parked() { idle_wait } else { busy_wait }).is_some_and(|due| due <= now);
            let overtaken = if is_due { cursor.share.widen(now) } else { None };
            let outdated = cursor.listed().filter(|&(_, at)| !self.peers.is_alone() && now - at > listing_life);
            let buckets = overtaken.into_iter().chain(outdated.map(|(bucket, _)| bucket));
            self.stale.extend(buckets.map(|bucket| Place { log: cursor.log, bucket }));
        }
        if now < self.next_restart && self.stale.is_empty() && !self.source.needs_restart() {
            return Ok(());
        }
        // Until its claim has landed, a listing may show a message as free.
        self.land_all().await?;
        self.has_missed = false;
        if self.source.take_restart() {
            self.next_restart = now;
        }
        for place in self.stale.drain(..) {
            self.cursors.iter_mut().filter(|cursor| cursor.log == place.log).for_each(|c| c.rewind(place.bucket));
        }
        if self.next_restart <= Instant::now() { self.restart().await } else { Ok(()) }
    }

    /// Reads which logs the queue has, and starts each from its beginning.
    async fn restart(&mut self) -> Result<()> {
        if let Some(observer) = &self.observer {
            observer.begun().await;
        }
        if let Some(roster) = &mut self.roster {
            self.source.standing().await?;
            let _ = roster.peers.wait_for(Option::is_some).await;
            self.find_peers();
        }
        if self.source.is_on_new_link(&mut self.link) {
            self.cursors.clear();
        }
        let (store, queue) = (self.source.store(), self.source.queue());
        if self.wake.is_none() && self.stay != Stay::Glance {
            self.wake = Some(store.watch(Target::Node(queue.wake())).await?);
        }
        let nodes = [queue.settings(), queue.wake()];
        let ([Some(settings), woken], [logs]) = store.view(nodes, [queue.dir()], Freshness::Monotonic).await? else {
            return Err(self.source.destroyed());
        };
        let (was_paused, was_limited) = (self.rules.settings.paused, self.rules.settings.is_limited());
        self.rules = Arc::new(Rules::decode(queue, &settings)?);
        self.source.rulebook.learn_afresh(&self.rules);
        let features = Features::of(queue, &logs, &self.rules.notices);
        self.source.features.send_if_modified(|known| std::mem::replace(known, features) != features);
        self.gate.restart(woken);
        if self.rules.settings.paused != was_paused {
            tracing::info!(queue = ?self.source.selection.name, "the queue is {}", if was_paused { "resumed" } else { "paused" });
        }
        self.source.blocked.locked().clear();
        for log in logs_in(queue, &logs).into_iter().filter(|log| log.is_ready()) {
            if !self.cursors.iter().any(|cursor| cursor.log == log) {
                self.cursors.push(Cursor::new(&self.source, log));
            }
        }
        self.cursors.sort_by_key(|cursor| std::cmp::Reverse(cursor.log));
        self.cursors.iter_mut().for_each(|cursor| cursor.rewind(0));
        self.next_restart = Instant::now() + LOOK_ANYWAY;
        if self.rules.settings.paused || self.rules.settings.is_limited() && !was_limited {
            release_all(self.source.inbox.take_back(&self.source)).await;
        }
        Ok(())
    }

    fn find_peers(&mut self) {
        let Some(peers) = self.roster.as_mut().and_then(|roster| roster.peers.borrow_and_update().clone()) else {
            return;
        };
        self.source.set_rank(peers.before.len());
        let earlier = std::mem::replace(&mut self.peers, peers);
        if self.peers != earlier {
            // Listing again for each that joins would cost a fleet that starts together the square of its size.
            let is_crowding = self.peers.count() > earlier.count().max(SMALL_FLEET);
            let pause = if is_crowding { LISTING_LIFE } else { Duration::ZERO };
            self.next_restart = self.next_restart.min(Instant::now() + pause);
        }
    }

    async fn launch(&mut self, mut reservation: Reservation) -> Result<()> {
        let ctx = self.source.engine.ctx.clone();
        ctx.room_to_claim.open(&*ctx.store).await?;
        let standing = self.source.standing().await?;
        let Some(index) = self.catch_up(true).await? else { return Ok(()) };
        let mut pass = None;
        if self.rules.settings.is_limited() {
            pass = self.gate.ask(&self.source, &self.rules.settings, self.stay != Stay::Glance).await?;
            let Some(most) = pass.as_ref().map(|pass| pass.most) else { return Ok(()) };
            reservation.resize(reservation.messages.min(most), reservation.bytes);
        }
        let slots = self.cursors[index].take(&self.source, reservation.messages, self.max_runs, reservation.bytes);
        let Some(place) = slots.first().map(|slot| slot.bucket.place) else { return Ok(()) };
        reservation.resize(slots.len(), slots.iter().map(|slot| slot.label.weight()).sum());
        ctx.room_to_claim.spend(slots.len(), 0);
        let (source, rules) = (self.source.clone(), self.rules.clone());
        self.in_flight.push_back(self.source.engine.tasks.spawn(async move {
            let sent = Instant::now();
            let haul = claim(source, standing, rules, pass, slots, reservation.is_awaited()).await;
            Landing { haul, place, reservation, round_trip: sent.elapsed() }
        }));
        Ok(())
    }

    async fn land_all(&mut self) -> Result<()> {
        while let Some(landing) = self.in_flight.next().await {
            self.land(landing).await?;
        }
        Ok(())
    }

    async fn land(&mut self, landing: Result<Landing, JoinError>) -> Result<()> {
        let Landing { haul, place, reservation, round_trip } = landing.map_err(|_| Error::closed())?;
        let Haul { claims, is_stale } = haul?;
        if std::mem::take(&mut self.is_held_up) {
            tracing::info!(queue = ?self.source.selection.name, "claiming again");
        }
        // A lone consumer keeps its order, so nothing may overtake what an earlier claim failed to get.
        let would_overtake = self.peers.is_alone() && self.has_missed;
        self.has_missed |= is_stale && claims.is_empty();
        self.stale.extend(is_stale.then_some(place));
        if would_overtake || claims.first().is_some_and(|claim| !claim.task.tenure.holds()) {
            tracing::debug!(would_overtake, "handing back claims that cannot be delivered");
            release_all(claims).await;
            return Ok(());
        }
        self.source.inbox.deliver(reservation, claims, round_trip);
        self.next_review = self.next_review.or_else(|| self.source.inbox.expiry(&self.source));
        Ok(())
    }

    /// Hands back what was prefetched if the consumer has slowed down, so that it does not wait there.
    async fn review(&mut self) -> Result<()> {
        self.next_review = self.source.inbox.expiry(&self.source);
        if self.next_review.is_some_and(|expiry| expiry <= Instant::now()) {
            tracing::debug!("handing back what was claimed ahead");
            // All of it, or later messages would overtake those handed back.
            self.land_all().await?;
            release_all(self.source.inbox.take_back(&self.source)).await;
            self.next_review = None;
        }
        Ok(())
    }
}

async fn release_all(claims: Vec<Claim>) {
    for settling in claims.into_iter().map(Claim::release).collect::<Vec<_>>() {
        settling.finished().await;
    }
}

/// How many runs of locks the store takes in the largest claim, beside the steps that go with them.
fn max_runs(store: &dyn Store) -> usize {
    const OVERHEAD: usize = 9;
    let load = |runs| Load { steps: MAX_CLAIM + runs + OVERHEAD, conditions: runs + OVERHEAD, ..Load::default() };
    (1..=MAX_CLAIM).rfind(|&runs| store.fits(load(runs))).unwrap_or(1)
}
