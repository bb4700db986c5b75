//! A feed's loop: it lists candidates, claims them, and puts the claims in the consumer's inbox.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::stream::FuturesOrdered;
use futures::{FutureExt, StreamExt};
use tokio::task::{JoinError, JoinHandle};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::cursor::Cursor;
use super::roster::Roster;
use super::state::{AfterError, Answer, ConsumerMode, FeedState, FeedStep, MAX_CLAIM, Prefetched, Rewind, Waits};
use crate::base::{Error, MutexExt, Result};
use crate::commit::sizing::{self, TxnSize};
use crate::consume::claim::{Acquired, ClaimAttempt, ClaimGuard};
use crate::consume::gate::Gate;
use crate::consume::inbox::{Inbox, Reservation};
use crate::consume::source::Source;
use crate::log::logs_in;
use crate::maintenance::{OrphanMonitor, Retrier};
use crate::schema::QueueControl;
use crate::schema::layout::Place;
use crate::store::{Freshness, Load, Target, Watch};

/// How often to check whether a full store has space again, or a damaged queue has been mended.
const TRY_AGAIN: Duration = Duration::from_millis(500);

pub(crate) struct Feed {
    state: FeedState,
    source: Arc<Source>,
    inbox: Arc<Inbox>,
    /// Only a registered consumer has a roster.
    roster: Option<Roster>,
    orphan_monitor: Option<Arc<OrphanMonitor>>,
    /// The connection on which the cursors were made.
    link: u64,
    control: Arc<QueueControl>,
    gate: Gate,
    /// One cursor for each ready log, with the highest priority first.
    cursors: Vec<Cursor>,
    /// The watch on the queue's `wake` node.
    wake: Option<Watch>,
    /// Claims are answered in the order in which they were sent, which is the order of their messages.
    in_flight: FuturesOrdered<JoinHandle<ClaimReply>>,
    /// How many runs of neighbouring locks fit one claim. Each run takes one condition.
    max_runs: usize,
}

struct ClaimReply {
    acquired: Result<Acquired>,
    place: Place,
    reservation: Reservation,
    round_trip: Duration,
}

impl Feed {
    pub(crate) fn new(source: Arc<Source>, inbox: Arc<Inbox>, mode: ConsumerMode, has_other_queues: bool) -> Self {
        let mut size = TxnSize::new(source.store());
        size.add(Load::of_steps(MAX_CLAIM, 0));
        Self {
            state: FeedState::new(mode, has_other_queues, Instant::now()),
            inbox,
            roster: (mode == ConsumerMode::Registered).then(|| Roster::join(&source)),
            orphan_monitor: (mode != ConsumerMode::Poll).then(|| source.engine.orphan_monitor()),
            link: 0,
            control: Arc::default(),
            gate: Gate::default(),
            cursors: Vec::new(),
            wake: None,
            in_flight: FuturesOrdered::new(),
            max_runs: size.room_for(sizing::CONDITIONAL_STEP, MAX_CLAIM),
            source,
        }
    }

    /// Runs until the consumer ends or `stop` is cancelled. Claims that are still in flight then release themselves when
    /// they are answered.
    pub(crate) async fn run(mut self, stop: CancellationToken) {
        let outcome = stop.run_until_cancelled(self.supply()).await;
        self.inbox.end(outcome.unwrap_or_else(|| Err(Error::closed())));
    }

    /// Takes turns until the consumer ends, waiting out any outage.
    async fn supply(&mut self) -> Result<()> {
        let source = self.source.clone();
        let mut retrier = Retrier::new(&source.engine.ctx, "read the queue", Some(&source.selection.name));
        loop {
            match self.turn().await {
                Ok(ControlFlow::Continue(())) => _ = retrier.note(Ok(())).await,
                Ok(ControlFlow::Break(())) => return Ok(()),
                Err(error) => match self.state.failed(&error, Instant::now()) {
                    AfterError::Retry => _ = retrier.note::<()>(Err(error)).await,
                    AfterError::Pause { until } => {
                        if let Some(until) = until {
                            tracing::warn!(queue = ?source.selection.name, %error, "not claiming until {until}");
                        }
                        sleep(TRY_AGAIN).await;
                    }
                    AfterError::End => return Err(error),
                },
            }
        }
    }

    /// Looks for candidates, waits for something to happen, and deals with it.
    async fn turn(&mut self) -> Result<ControlFlow<()>> {
        let has_candidates = self.find_candidates(false).await?.is_some();
        let shut_until = self.gate.shut_until();
        *self.source.shut_until.locked() = shut_until;
        let next = self.state.next(has_candidates && shut_until.is_none(), self.in_flight.len());
        if matches!(next, FeedStep::End) && self.inbox.end_if_idle() {
            return Ok(ControlFlow::Break(()));
        }
        let deadline = shut_until.into_iter().fold(self.deadline(), Instant::min);
        let (inbox, quarantine) = (self.inbox.clone(), self.source.engine.ctx.quarantine.clone());
        let mut peers = self.roster.as_ref().map(|roster| roster.peers.clone());
        let reserve = async {
            let FeedStep::Claim(batching) = next else { return None };
            let reservation = inbox.reserve(batching).await;
            // While a suspect runs alone in this process, other messages are left to consumers that can start them.
            quarantine.opened().await;
            Some(reservation)
        };
        tokio::select! {
            biased;
            reply = poll_fn(|cx| self.poll_news(cx)) => {
                if let Some(reply) = reply {
                    self.receive(reply).await?;
                }
            }
            Some(()) = async { peers.as_mut()?.changed().await.ok() } => self.find_peers(),
            () = sleep_until(deadline) => self.review().await?,
            Some(reservation) = reserve => self.claim(reservation).await?,
            () = inbox.idle(), if matches!(next, FeedStep::End) => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Sends one claim, for as many of the first candidates as the inbox and the queue's limits allow.
    async fn claim(&mut self, mut reservation: Reservation) -> Result<()> {
        let ctx = self.source.engine.ctx.clone();
        ctx.space_to_claim.open(&*ctx.store).await?;
        let active_owner = self.source.active_owner().await?;
        let Some(cursor) = self.find_candidates(true).await? else { return Ok(()) };
        let mut permit = None;
        if self.control.settings.is_limited() {
            permit = self.gate.ask(&self.source, &self.control.settings, self.is_waiting()).await?;
            let Some(most) = permit.as_ref().map(|permit| permit.most) else { return Ok(()) };
            reservation.resize(reservation.messages.min(most), reservation.bytes);
        }
        let addresses = self.cursors[cursor].take(&self.source, reservation.messages, self.max_runs, reservation.bytes);
        let Some(place) = addresses.first().map(|address| address.bucket.place) else { return Ok(()) };
        reservation.resize(addresses.len(), addresses.iter().map(|address| address.label.weight()).sum());
        ctx.space_to_claim.spend(addresses.len(), 0);
        let attempt = ClaimAttempt {
            source: self.source.clone(),
            counter: self.inbox.clone(),
            active_owner,
            control: self.control.clone(),
            permit,
            addresses,
            are_awaited: reservation.is_awaited(),
        };
        self.in_flight.push_back(self.source.engine.tasks.spawn(async move {
            let sent = Instant::now();
            let acquired = attempt.run().await;
            ClaimReply { acquired, place, reservation, round_trip: sent.elapsed() }
        }));
        Ok(())
    }

    /// Puts the claims of one reply in the inbox, unless they must be released.
    async fn receive(&mut self, reply: Result<ClaimReply, JoinError>) -> Result<()> {
        let ClaimReply { acquired, place, reservation, round_trip } = reply.map_err(|_| Error::closed())?;
        let Acquired { claims, is_stale } = acquired?;
        if self.state.is_held_up() {
            tracing::info!(queue = ?self.source.selection.name, "claiming again");
        }
        let is_in_doubt = claims.first().is_some_and(|claim| !claim.validity.holds());
        match self.state.answered(Answer { place, claims: claims.len(), is_stale, is_in_doubt }) {
            Prefetched::Keep => {
                self.inbox.deliver(reservation, claims, round_trip);
                self.state.plan_review(|| self.inbox.expiry(self.source.queue()));
            }
            Prefetched::Release => {
                tracing::debug!(is_in_doubt, "releasing claims that cannot be delivered");
                ClaimGuard::release_all(claims).await;
            }
        }
        Ok(())
    }

    async fn receive_all(&mut self) -> Result<()> {
        while let Some(reply) = self.in_flight.next().await {
            self.receive(reply).await?;
        }
        Ok(())
    }

    /// Releases the prefetched claims if the oldest has waited too long.
    async fn review(&mut self) -> Result<()> {
        if self.state.review(self.inbox.expiry(self.source.queue()), Instant::now()) == Prefetched::Release {
            tracing::debug!("releasing prefetched messages");
            // The claims in flight are released too, or their messages would overtake the released messages.
            self.receive_all().await?;
            ClaimGuard::release_all(self.inbox.take_back(self.source.queue())).await;
        }
        Ok(())
    }

    /// Lists buckets until a cursor has candidates and no cursor of a higher priority can have any. Returns that cursor's
    /// index.
    async fn find_candidates(&mut self, is_about_to_claim: bool) -> Result<Option<usize>> {
        let _ = self.poll_watches(&mut Context::from_waker(Waker::noop()));
        if is_about_to_claim || !self.has_candidates() {
            self.mark_stale_buckets();
        }
        self.rewind().await?;
        if self.state.is_paused() {
            return Ok(None);
        }
        let is_waiting = self.is_waiting();
        for (index, cursor) in self.cursors.iter_mut().enumerate() {
            while !cursor.has_candidates() && !cursor.is_parked() {
                // Setting watches and listing again would add to the latency of a claim in flight, so they wait for its
                // answer.
                if cursor.is_at_tail() && !self.in_flight.is_empty() {
                    return Ok(None);
                }
                cursor.advance(&self.source, self.state.peers(), is_waiting, self.inbox.is_fast()).await?;
            }
            if cursor.has_candidates() {
                return Ok(Some(index));
            }
            cursor.share.ran_dry(Instant::now());
        }
        Ok(None)
    }

    /// Marks buckets to be listed again: those whose listings are old, and those with messages that were left to other
    /// consumers for long enough.
    fn mark_stale_buckets(&mut self) {
        let (now, waits) = (Instant::now(), self.waits());
        for cursor in &mut self.cursors {
            let is_due = cursor
                .share
                .due(if cursor.is_parked() { waits.idle } else { waits.busy })
                .is_some_and(|due| due <= now);
            let left_to_others = if is_due { cursor.share.widen(now) } else { None };
            let is_alone = self.state.peers().is_alone();
            let outdated = cursor.listed().filter(|&(_, at)| !is_alone && now - at > waits.listing_life);
            for bucket in left_to_others.into_iter().chain(outdated.map(|(bucket, _)| bucket)) {
                self.state.mark_stale(Place { log: cursor.log, bucket });
            }
        }
    }

    async fn rewind(&mut self) -> Result<()> {
        if !self.state.must_rewind(Instant::now()) && !self.source.needs_restart() {
            return Ok(());
        }
        self.receive_all().await?;
        if self.source.take_restart() {
            self.state.woken(Instant::now());
        }
        match self.state.take_rewind(Instant::now()) {
            Rewind::Everything => self.restart().await?,
            Rewind::Buckets(places) => {
                for Place { log, bucket } in places {
                    self.cursors.iter_mut().filter(|cursor| cursor.log == log).for_each(|cursor| cursor.rewind(bucket));
                }
            }
        }
        Ok(())
    }

    /// Reads the queue's settings and which logs it has, and starts each log from its beginning.
    async fn restart(&mut self) -> Result<()> {
        self.join_the_queue().await?;
        let (store, queue) = (self.source.store(), self.source.queue());
        let nodes = [queue.settings(), queue.wake()];
        let ([Some(settings), woken], [listing]) = store.view(nodes, [queue.dir()], Freshness::Monotonic).await? else {
            return Err(self.source.destroyed());
        };
        self.control = Arc::new(QueueControl::decode(queue, &settings)?);
        self.source.restarted(&self.control, &listing);
        self.gate.restart(woken);
        for log in logs_in(queue, &listing).into_iter().filter(|log| log.is_ready()) {
            if !self.cursors.iter().any(|cursor| cursor.log == log) {
                self.cursors.push(Cursor::new(&self.source, log));
            }
        }
        self.cursors.sort_by_key(|cursor| std::cmp::Reverse(cursor.log));
        self.cursors.iter_mut().for_each(|cursor| cursor.rewind(0));

        if self.control.settings.paused != self.state.is_paused() {
            tracing::info!(queue = ?self.source.selection.name, "the queue is {}", if self.state.is_paused() { "resumed" } else { "paused" });
        }
        if self.state.restarted(&self.control.settings, Instant::now()) == Prefetched::Release {
            ClaimGuard::release_all(self.inbox.take_back(queue)).await;
        }
        Ok(())
    }

    /// Waits for whatever must come before a listing. Each step does nothing if it has been done on this connection.
    async fn join_the_queue(&mut self) -> Result<()> {
        if let Some(orphan_monitor) = &self.orphan_monitor {
            orphan_monitor.begun().await;
        }
        if let Some(roster) = &mut self.roster {
            self.source.active_owner().await?;
            let _ = roster.peers.wait_for(Option::is_some).await;
            self.find_peers();
        }
        if self.source.is_on_new_link(&mut self.link) {
            self.cursors.clear();
        }
        if self.wake.is_none() && self.is_waiting() {
            self.wake = Some(self.source.store().watch(Target::Node(self.source.queue().wake())).await?);
        }
        Ok(())
    }

    fn find_peers(&mut self) {
        if let Some(peers) = self.roster.as_mut().and_then(|roster| roster.peers.borrow_and_update().clone()) {
            self.source.rank.set(peers.before.len());
            self.state.peers_found(peers, Instant::now());
        }
    }

    /// Ready with the reply when a claim is answered, and with `None` when a watch fires.
    fn poll_news(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<ClaimReply, JoinError>>> {
        match self.in_flight.poll_next_unpin(cx) {
            Poll::Ready(Some(reply)) => Poll::Ready(Some(reply)),
            _ => self.poll_watches(cx).map(|()| None),
        }
    }

    fn poll_watches(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut has_fired = self.wake.take_if(|watch| watch.poll_unpin(cx).is_ready()).is_some();
        if has_fired {
            self.state.woken(Instant::now());
        }
        has_fired |= self.gate.poll_vacancy(cx);
        for cursor in &mut self.cursors {
            has_fired |= cursor.poll_watches(&self.source, self.state.peers(), cx);
        }
        if has_fired { Poll::Ready(()) } else { Poll::Pending }
    }

    /// When the feed must wake if nothing happens. An idle feed also wakes to go back for the messages that it has left to
    /// other consumers.
    fn deadline(&self) -> Instant {
        let (is_idle, wait) = (!self.has_candidates(), self.waits().idle);
        let parked = self.cursors.iter().filter(|cursor| is_idle && cursor.is_parked());
        parked.filter_map(|cursor| cursor.share.due(wait)).fold(self.state.deadline(), Instant::min)
    }

    fn waits(&self) -> Waits {
        self.state.waits(self.inbox.round_trip(), self.inbox.is_fast())
    }

    fn has_candidates(&self) -> bool {
        self.cursors.iter().any(Cursor::has_candidates)
    }

    /// Whether the consumer waits for messages that are not ready yet, and so needs watches.
    fn is_waiting(&self) -> bool {
        self.state.mode != ConsumerMode::Poll
    }
}
