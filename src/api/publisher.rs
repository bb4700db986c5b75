//! The task that feeds a client's publishes to its lane, in the order of the calls and a bounded window at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Receipt, catalog};
use crate::codec;
use crate::context::Context;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Log, Place};
use crate::message::{Draft, MessageId, Pointer, transition};
use crate::name::Name;
use crate::owner::{Outcome, Owner, Presence, Rejection, Ticket};
use crate::token::{Generation, OwnerId, Uid, Uids};

/// Enough to have the next transaction waiting while one is in flight.
const WINDOW_MESSAGES: usize = 4096;
const WINDOW_BYTES: usize = 8 << 20;
/// The generations are only a cache, which must not grow with the number of queues ever used.
const MAX_CACHED_QUEUES: usize = 4096;

#[derive(Clone)]
pub(super) struct Publisher(mpsc::UnboundedSender<Call>);

struct Call {
    queue: Name,
    unsent: VecDeque<Result<Draft>>,
    outcomes: Vec<Result<Receipt>>,
    total: usize,
    made: Instant,
    reply: oneshot::Sender<Vec<Result<Receipt>>>,
}

impl Publisher {
    pub(super) fn start(engine: &Engine) -> Self {
        let (sender, incoming) = mpsc::unbounded_channel();
        let task = Task {
            ctx: engine.ctx.clone(),
            presence: engine.presence.clone(),
            calls: VecDeque::new(),
            sending: 0,
            window: VecDeque::new(),
            window_bytes: 0,
            generations: BTreeMap::new(),
            uids: Uids::default(),
            last_stored: Instant::now(),
            owner: None,
            abandoned: None,
        };
        engine.tasks.spawn(task.run(incoming, engine.closing.clone()));
        Self(sender)
    }

    pub(super) async fn publish(&self, queue: &Name, drafts: VecDeque<Result<Draft>>) -> Vec<Result<Receipt>> {
        let ((reply, outcomes), total) = (oneshot::channel(), drafts.len());
        if drafts.iter().all(Result::is_err) {
            return drafts.into_iter().filter_map(Result::err).map(Err).collect();
        }
        let call =
            Call { queue: queue.clone(), unsent: drafts, outcomes: Vec::new(), total, made: Instant::now(), reply };
        if self.0.send(call).is_err() {
            return vec![Err(Error::closed()); total];
        }
        let stopped = || Error::new(ErrorKind::OutcomeUnknown, "the client's runtime has stopped");
        outcomes.await.unwrap_or_else(|_| vec![Err(stopped()); total])
    }
}

struct Task {
    ctx: Arc<Context>,
    presence: Arc<Presence>,
    calls: VecDeque<Call>,
    /// How many of `calls` have nothing unsent.
    sending: usize,
    /// The messages of `calls` that are neither unsent nor answered, in order.
    window: VecDeque<Entry>,
    window_bytes: usize,
    generations: BTreeMap<Name, Generation>,
    uids: Uids,
    last_stored: Instant,
    /// The owner that the window's messages were last given to.
    owner: Option<OwnerId>,
    /// The last message given up on. Until the lane lets go of it, more would only pile up there.
    abandoned: Option<Ticket>,
}

enum Entry {
    Sent(Sent),
    Decided(Result<Receipt>),
}

struct Sent {
    name: Name,
    queue: Generation,
    draft: Draft,
    uid: Uid,
    ticket: Ticket,
}

impl Task {
    async fn run(mut self, mut incoming: mpsc::UnboundedReceiver<Call>, closing: CancellationToken) {
        let mut is_open = true;
        loop {
            if closing.is_cancelled() {
                incoming.close();
            }
            self.calls.extend(std::iter::from_fn(|| incoming.try_recv().ok()));
            if self.window.len() > 1 {
                // The lane's next transaction goes on the wire first, and this task's work overlaps the store's.
                tokio::task::yield_now().await;
            }
            self.fill_window().await;
            self.answer_decided().await;
            if self.window.is_empty() && self.sending < self.calls.len() {
                continue;
            }
            if !is_open && self.calls.is_empty() {
                return;
            }
            let deadline = self.deadline(0);
            tokio::select! {
                biased;
                outcome = first_outcome(&mut self.window) => self.decide_first(outcome).await,
                call = incoming.recv(), if is_open => {
                    is_open = call.is_some();
                    self.calls.extend(call);
                }
                () = closing.cancelled(), if !incoming.is_closed() => {}
                () = sleep_until(deadline), if !self.calls.is_empty() => self.give_up_first_call(),
            }
        }
    }

    /// A call waits its turn for as long as those before it make progress.
    fn deadline(&self, call: usize) -> Instant {
        let made = self.calls.get(call).map_or(self.last_stored, |call| call.made);
        made.max(self.last_stored) + self.ctx.config.request_timeout
    }

    async fn fill_window(&mut self) {
        while self.window.len() < WINDOW_MESSAGES && self.window_bytes < WINDOW_BYTES {
            let Some(call) = self.calls.get(self.sending) else { return };
            let name = call.queue.clone();
            // Waiting for the store here must not keep the first call from its answer for longer than its own time.
            let route = match call.reply.is_closed() {
                true => Err(Error::closed()),
                false => match self.route(&name).await {
                    Some(route) => route,
                    None if self.sending > 0 => return,
                    None => Err(self.ctx.timed_out()),
                },
            };
            // What a fenced owner still holds will be sent again, and must not be overtaken.
            let is_new_owner = route.as_ref().is_ok_and(|(_, owner)| Some(owner.id) != self.owner);
            if is_new_owner && self.window.iter().any(|entry| matches!(entry, Entry::Sent(_))) {
                return;
            }
            while route.is_err() || self.window.len() < WINDOW_MESSAGES && self.window_bytes < WINDOW_BYTES {
                let Some(draft) = self.calls[self.sending].unsent.pop_front() else { break };
                let entry = self.send(&name, &route, draft);
                self.window.push_back(entry);
            }
            self.sending += usize::from(self.calls[self.sending].unsent.is_empty());
        }
    }

    /// The generation to publish to and the owner to do it as. `None` if the first call runs out of time.
    async fn route(&mut self, name: &Name) -> Option<Result<(Generation, Arc<Owner>)>> {
        let deadline = self.deadline(0);
        if deadline <= Instant::now() {
            return None;
        }
        if let Some(ticket) = &mut self.abandoned {
            timeout_at(deadline, ticket.let_go()).await.ok()?;
            self.abandoned = None;
        }
        let (ctx, known) = (&self.ctx, self.generations.get(name).copied());
        let find = async {
            match known {
                Some(queue) => Ok(queue),
                None => ctx.patiently(|| catalog::find_or_create(ctx, name)).await,
            }
        };
        let route = timeout_at(deadline, async { tokio::try_join!(biased; find, self.presence.owner()) }).await.ok()?;
        if let (None, Ok((queue, _))) = (known, &route) {
            if self.generations.len() >= MAX_CACHED_QUEUES {
                self.generations.clear();
            }
            self.generations.insert(name.clone(), *queue);
        }
        Some(route)
    }

    fn send(&mut self, name: &Name, route: &Result<(Generation, Arc<Owner>)>, draft: Result<Draft>) -> Entry {
        let (draft, &(queue, ref owner)) = match (draft, route) {
            (Ok(draft), Ok(route)) => (draft, route),
            (Err(error), _) => return Entry::Decided(Err(error)),
            (_, Err(error)) => return Entry::Decided(Err(error.clone())),
        };
        self.owner = Some(owner.id);
        let uid = self.uids.next(&*self.ctx.env);
        let ticket = owner.publish(transition::publish(queue, &draft, uid, self.ctx.env.now_ms()));
        self.window_bytes += draft.payload.len();
        Entry::Sent(Sent { name: name.clone(), queue, draft, uid, ticket })
    }

    /// Passes on the outcomes at the front of the window, and answers the calls that are complete.
    async fn answer_decided(&mut self) {
        loop {
            if let Some(Entry::Sent(sent)) = self.window.front_mut() {
                let Some(outcome) = sent.ticket.try_outcome() else { return };
                self.decide_first(outcome).await;
                continue;
            }
            let (Some(Entry::Decided(outcome)), Some(call)) = (self.window.pop_front(), self.calls.front_mut()) else {
                return;
            };
            call.outcomes.push(outcome);
            if call.outcomes.len() == call.total
                && let Some(call) = self.calls.pop_front()
            {
                self.sending -= 1;
                let _ = call.reply.send(call.outcomes);
            }
        }
    }

    async fn decide_first(&mut self, outcome: Outcome) {
        if self.decide(0, outcome) {
            return;
        }
        // Those behind it may have met the same end. All are resent together, before anything newer, to keep the order.
        let mut again = vec![0];
        for index in 1..self.window.len() {
            let deadline = self.deadline(0);
            let Entry::Sent(sent) = &mut self.window[index] else { continue };
            let outcome = timeout_at(deadline, sent.ticket.outcome()).await;
            let outcome = outcome.unwrap_or_else(|_| sent.ticket.give_up(self.ctx.timed_out()));
            again.extend((!self.decide(index, outcome)).then_some(index));
        }
        for index in again {
            let Entry::Sent(Sent { name, draft, .. }) = &self.window[index] else { continue };
            let (name, draft) = (name.clone(), draft.clone());
            let route = self.route(&name).await.unwrap_or_else(|| Err(self.ctx.timed_out()));
            self.window_bytes -= draft.payload.len();
            self.window[index] = self.send(&name, &route, Ok(draft));
        }
    }

    /// `false` if the message is known not to be stored, and can be sent again.
    fn decide(&mut self, index: usize, outcome: Outcome) -> bool {
        let Entry::Sent(sent) = &self.window[index] else { return true };
        let decision = match outcome {
            Ok(applied) => {
                let origin = Place { log: Log::Ready(sent.draft.priority), bucket: applied.bucket };
                Ok(Receipt { id: MessageId { origin, uid: sent.uid }, is_duplicate: false })
            }
            Err(Rejection::Conflict { path, found: Some(node) }) => {
                Pointer::follow(&path, &node).map(|id| Receipt { id, is_duplicate: true })
            }
            Err(Rejection::Conflict { path, found: None }) => Err(codec::unreadable(&path, "it is missing")),
            Err(Rejection::Failed(error)) => Err(error),
            Err(Rejection::Fenced) => return false,
            Err(Rejection::QueueGone) => {
                self.generations.retain(|_, queue| *queue != sent.queue);
                return false;
            }
        };
        if decision.is_ok() {
            self.last_stored = Instant::now();
        }
        self.window_bytes -= sent.draft.payload.len();
        self.window[index] = Entry::Decided(decision);
        true
    }

    /// Fails the first call's messages in the window. `fill_window` then fails the rest.
    fn give_up_first_call(&mut self) {
        let (cause, last_stored) = (self.ctx.timed_out(), self.last_stored);
        let in_window = self.calls.front().map_or(0, |call| call.total - call.outcomes.len() - call.unsent.len());
        // From the back, so that the lane cannot send a later message after an earlier one was withdrawn.
        for index in (0..in_window).rev() {
            let Entry::Sent(sent) = &mut self.window[index] else { continue };
            let outcome = sent.ticket.give_up(cause.clone());
            self.abandoned.get_or_insert_with(|| sent.ticket.take());
            if !self.decide(index, outcome) {
                self.decide(index, Err(Rejection::Failed(cause.clone())));
            }
        }
        self.last_stored = last_stored;
    }
}

async fn first_outcome(window: &mut VecDeque<Entry>) -> Outcome {
    match window.front_mut() {
        Some(Entry::Sent(sent)) => sent.ticket.outcome().await,
        _ => std::future::pending().await,
    }
}
