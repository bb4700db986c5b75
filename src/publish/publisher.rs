//! The publisher's loop. It turns each draft into a change, and gives the change to the client's publishing lane.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::admission::{self, Admission, IfUnsealed, Need, Rooms};
use super::equals::{Contest, contest};
use super::receipt::Receipt;
use super::vetting::vet;
use super::window::{Call, Decision, OpenEntry, PublishStep, Readiness, SentMessage, SpaceShare, Window};
use crate::base::{Error, Result, answered};
use crate::catalog::queues;
use crate::commit::{OrderedGroup, Ticket, WriteOutcome};
use crate::context::Context;
use crate::engine::Engine;
use crate::maintenance::{Chores, FollowUp, QueueContext};
use crate::message::Draft;
use crate::message::transition::{self, Supersedes};
use crate::owner::{Owner, Presence};
use crate::schema::{Digest, Name, QueueId, Serials};

/// The handle on a client's publisher. Publishes commit in the order of the calls.
#[derive(Clone)]
pub(crate) struct Publisher(mpsc::UnboundedSender<Call>);

struct PublishLoop {
    ctx: Arc<Context>,
    presence: Arc<Presence>,
    chores: Arc<Chores>,
    window: Window<Ticket>,
    rooms: Rooms,
    serials: Serials,
    /// The owner that messages were last given to.
    owner: Option<Arc<Owner>>,
    ordered_group: OrderedGroup,
    /// The ticket of a message that timed out. Until the lane lets go of that message, further messages would only pile up
    /// behind it.
    abandoned: Option<Ticket>,
}

impl Publisher {
    pub(crate) fn start(engine: &Engine) -> Self {
        let (sender, incoming) = mpsc::unbounded_channel();
        let task = PublishLoop {
            ctx: engine.ctx.clone(),
            presence: engine.presence.clone(),
            chores: engine.chores.clone(),
            window: Window::new(Instant::now()),
            rooms: Rooms::default(),
            serials: Serials::default(),
            owner: None,
            ordered_group: OrderedGroup::default(),
            abandoned: None,
        };
        engine.tasks.spawn(task.run(incoming, engine.closing.clone()));
        Self(sender)
    }

    /// Gives one outcome for each draft.
    pub(crate) async fn publish(&self, queue: &Name, drafts: VecDeque<Result<Draft>>) -> Vec<Result<Receipt>> {
        if drafts.iter().all(Result::is_err) {
            return drafts.into_iter().filter_map(Result::err).map(Err).collect();
        }
        let (total, (call, outcomes)) = (drafts.len(), Call::new(queue.clone(), drafts, Instant::now()));
        if self.0.send(call).is_err() {
            return vec![Err(Error::closed()); total];
        }
        answered(outcomes).await.unwrap_or_else(|_| vec![Err(Error::runtime_stopped()); total])
    }
}

impl PublishLoop {
    async fn run(mut self, mut incoming: mpsc::UnboundedReceiver<Call>, closing: CancellationToken) {
        let mut is_open = true;
        while is_open || self.window.has_calls() {
            if closing.is_cancelled() {
                incoming.close();
            }
            if self.window.len() > 1 {
                // Yielding lets the lane send its next transaction first, so that this task works while the store does.
                tokio::task::yield_now().await;
            }
            std::iter::from_fn(|| incoming.try_recv().ok()).for_each(|call| self.window.push(call));
            self.reply_to_finished_calls().await;
            self.window.fill();
            // Waiting for the store here must not delay the first call's reply beyond that call's deadline.
            let deadline = self.deadline();
            let _ = timeout_at(deadline, self.send_unsent()).await;
            let has_calls = self.window.has_calls();
            if self.window.has_outcome_to_pass_on() || !is_open && !has_calls {
                continue;
            }
            tokio::select! {
                biased;
                Some(outcome) = async { Some(self.window.ticket(0)?.outcome().await) } => self.first_answered(outcome).await,
                () = sleep_until(deadline), if has_calls => self.give_up_first_call(),
                call = incoming.recv(), if is_open => match call {
                    Some(call) => self.window.push(call),
                    None => is_open = false,
                },
                () = closing.cancelled(), if !incoming.is_closed() => {}
            }
        }
    }

    /// Sends the unsent messages in order, until one has to wait for the messages in flight. Safe to cancel.
    async fn send_unsent(&mut self) {
        let now = Instant::now();
        while let Some(open) = self.window.unsent() {
            let (name, bytes) = (open.queue().clone(), open.draft.bytes());
            if let Some(ticket) = &mut self.abandoned {
                ticket.let_go().await;
                self.abandoned = None;
            }
            let outcome = match self.window.next_step(self.readiness(&name, bytes, now)) {
                PublishStep::Wait => return,
                PublishStep::AskForSpace => self.ask_for_space(&name, bytes, now).await.map(ControlFlow::Continue),
                PublishStep::Register => {
                    self.presence.owner().await.map(|owner| self.owner = Some(owner)).map(ControlFlow::Continue)
                }
                PublishStep::CountQueue => self.count_queue(&name, Need::default()).await,
                PublishStep::Vet { queue, has_unchecked_ids } => {
                    self.vet_unsent(&name, queue, has_unchecked_ids).await.map(ControlFlow::Continue)
                }
                PublishStep::Send { queue, contested } => self.admit_and_send(&name, queue, contested, now).await,
            };
            match outcome {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => return,
                Err(error) => self.window.fail_call(error),
            }
        }
    }

    fn readiness(&self, name: &Name, bytes: usize, now: Instant) -> Readiness {
        Readiness {
            space: match self.ctx.reached_limit_to_publish(bytes, now) {
                None => SpaceShare::Open,
                Some(limit) if limit.is_spent() => SpaceShare::Spent,
                Some(_) => SpaceShare::Lapsed,
            },
            has_owner: self.owner.as_ref().is_some_and(|owner| owner.is_taking_changes()),
            queue: self.rooms.get(name).map(|room| (room.queue, room.has_unchecked_ids)),
        }
    }

    /// Sends the first unsent message, unless it is a duplicate or its queue has no room. Breaks if the room depends on
    /// the messages in flight.
    async fn admit_and_send(
        &mut self,
        name: &Name,
        queue: QueueId,
        contested: Option<Digest>,
        now: Instant,
    ) -> Result<ControlFlow<()>> {
        let Some(open) = self.window.unsent() else { return Ok(ControlFlow::Break(())) };
        let (mut need, replaces, mut old) = (Need::of(&open.draft), open.replaces.is_some(), None);
        if let Some(path) = contested.map(|digest| queue.digest(digest)) {
            let queue_ctx = QueueContext { ctx: &self.ctx, presence: &self.presence, chores: &self.chores, queue };
            match self.ctx.retry_transient(|| contest(queue_ctx, &path, replaces)).await? {
                Contest::Free => {}
                Contest::Won(supersedes) => {
                    tracing::trace!("a publish takes over a digest");
                    (need, old) = (need.in_place_of(&supersedes), Some(supersedes));
                }
                Contest::Duplicate(equal) => {
                    self.window.mark_duplicate(equal);
                    return Ok(ControlFlow::Continue(()));
                }
            }
        }
        if !self.rooms.get_mut(name).is_some_and(|room| room.fits(need, now)) {
            match (self.count_queue(name, need).await, self.window.unsent()) {
                (Ok(ControlFlow::Continue(())), _) => {}
                // A duplicate needs no room, and a replacement needs little.
                (Err(error), Some(open))
                    if error.is_for_want_of_room() && !open.is_contested && open.draft.digest().is_some() =>
                {
                    open.is_contested = true;
                    return Ok(ControlFlow::Continue(()));
                }
                (outcome, _) => return outcome,
            }
        }
        self.send(name, queue, need, old.as_deref());
        Ok(ControlFlow::Continue(()))
    }

    /// Gives the first unsent message to the lane. Does nothing if the queue has been destroyed and made again, because
    /// the message must then be prepared afresh.
    fn send(&mut self, name: &Name, queue: QueueId, need: Need, old: Option<&Supersedes>) {
        let room = self.rooms.get_mut(name).filter(|room| room.queue == queue);
        let (Some(OpenEntry { draft, .. }), Some(room), Some(owner)) = (self.window.unsent(), room, &self.owner) else {
            return;
        };
        let (change, id) =
            transition::publish(queue, draft, self.serials.next(&*self.ctx.env), self.ctx.env.now_ms(), old);
        let (change, bytes) = (change.under(&room.control), draft.bytes());
        room.take(need);
        self.ctx.space_limits_to_publish(bytes).for_each(|limit| limit.spend(1, bytes));
        let follow_up = FollowUp::of(&change);
        self.window.mark_sent(SentMessage {
            id,
            follow_up,
            ticket: owner.publish(change, Some(self.ordered_group.clone())),
        });
    }

    /// Counts the queue to renew its room, and creates the queue if need be. Breaks if the answer depends on the messages
    /// in flight.
    async fn count_queue(&mut self, name: &Name, need: Need) -> Result<ControlFlow<()>> {
        let (ctx, pending) = (&self.ctx, self.window.need_in_flight(name));
        let mut known = self.rooms.get(name).map(|room| room.queue);
        loop {
            let queue = match known.take() {
                Some(queue) => queue,
                // The messages in flight may be on their way to a queue that was destroyed, and must not be overtaken.
                None if !pending.is_nothing() => return Ok(ControlFlow::Break(())),
                None => ctx.retry_transient(|| queues::find_or_create(ctx, name)).await?,
            };
            match admission::admit(ctx, queue, need, pending, IfUnsealed::Repair(name)).await? {
                Admission::Granted(room) => {
                    self.rooms.insert(name.clone(), *room);
                    return Ok(ControlFlow::Continue(()));
                }
                Admission::Undecided => return Ok(ControlFlow::Break(())),
                Admission::QueueGone => {}
            }
        }
    }

    /// Renews this client's share of the store's space. A duplicate needs no space, so a repeated publish gets its receipt
    /// even from a full store.
    async fn ask_for_space(&mut self, name: &Name, bytes: usize, now: Instant) -> Result<()> {
        let (ctx, Some(limit)) = (&*self.ctx, self.ctx.reached_limit_to_publish(bytes, now)) else { return Ok(()) };
        let full = match ctx.retry_transient(|| limit.open(&*ctx.store)).await {
            Err(error) if error.is_for_want_of_room() => error,
            outcome => return outcome,
        };
        let unsent = self.window.unsent().filter(|open| open.replaces.is_none());
        let Some(digest) = unsent.and_then(|open| open.draft.digest()) else { return Err(full) };
        let (presence, chores) = (&*self.presence, &*self.chores);
        let find_equal = || async {
            let Some(queue) = queues::find(ctx, name).await? else { return Ok(Contest::Free) };
            contest(QueueContext { ctx, presence, chores, queue }, &queue.digest(digest), false).await
        };
        let Contest::Duplicate(equal) = ctx.retry_transient(find_equal).await? else { return Err(full) };
        self.window.mark_duplicate(equal);
        Ok(())
    }

    /// Vets all the queue's unsent messages at once, which costs little more than vetting the first.
    async fn vet_unsent(&mut self, name: &Name, queue: QueueId, has_unchecked_ids: bool) -> Result<()> {
        let (indexes, drafts) = self.window.unvetted(name, queue, has_unchecked_ids);
        let vetted = self.ctx.retry_transient(|| vet(&self.ctx, queue, &drafts)).await?;
        indexes.into_iter().zip(vetted).for_each(|(index, vetted)| self.window.mark_vetted(index, queue, vetted));
        Ok(())
    }

    async fn reply_to_finished_calls(&mut self) {
        loop {
            while let Some(call) = self.window.take_finished_call() {
                self.ctx.meters.of(call.queue()).published.increment(call.stored() as u64);
                call.reply();
            }
            let Some(outcome) = self.window.ticket(0).and_then(Ticket::try_outcome) else { return };
            self.first_answered(outcome).await;
        }
    }

    /// Handles the lane's answer about the first message. If that message must be sent again, the messages behind it may
    /// have to be too. To keep the order, this waits for all their answers before anything more is sent.
    async fn first_answered(&mut self, outcome: WriteOutcome) {
        if self.answered(0, outcome) {
            return;
        }
        for index in self.window.sent().skip(1) {
            let deadline = self.deadline();
            let Some(ticket) = self.window.ticket(index) else { continue };
            let outcome =
                timeout_at(deadline, ticket.outcome()).await.unwrap_or_else(|_| ticket.give_up(self.ctx.timed_out()));
            self.answered(index, outcome);
        }
        self.window.start_over();
        self.ordered_group = OrderedGroup::default();
    }

    /// Returns whether the message now has its outcome.
    fn answered(&mut self, index: usize, outcome: WriteOutcome) -> bool {
        // The wall clock is needed only to tell whether a conflicting digest has expired.
        let now_ms = if outcome.is_err() { self.ctx.env.now_ms() } else { 0 };
        let decision = self.window.answered(index, outcome, Instant::now(), now_ms);
        self.act_on(&decision);
        decision.is_final()
    }

    fn act_on(&mut self, decision: &Decision) {
        match decision {
            Decision::Stored(follow_up) => self.chores.follow_up(follow_up),
            Decision::RecountAndSendAgain(queue) => self.rooms.retain(|_, room| room.queue != *queue),
            Decision::NotStored | Decision::SendAgain => {}
        }
    }

    fn give_up_first_call(&mut self) {
        let withdraw = |ticket: &mut Ticket, cause| {
            let outcome = ticket.give_up(cause);
            self.abandoned.get_or_insert_with(|| ticket.take());
            outcome
        };
        for decision in self.window.give_up_first_call(self.ctx.timed_out(), self.ctx.env.now_ms(), withdraw) {
            self.act_on(&decision);
        }
    }

    fn deadline(&self) -> Instant {
        self.window.waiting_since() + self.ctx.config.request_timeout
    }
}
