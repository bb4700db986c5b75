//! The task that feeds a client's publishes to its lane, in the order of the calls and a bounded window at a time.

mod send;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Receipt;
use crate::codec;
use crate::context::Context;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Bucket;
use crate::message::{Draft, MessageId, Pointer};
use crate::name::Name;
use crate::owner::{Convoy, Outcome, Owner, Presence, Rejection, Ticket};
use crate::sync::answered;
use crate::token::{Digest, Generation, Serials};
use crate::upkeep::Trimmer;
use crate::upkeep::room::Room;

/// Enough to have the next transactions waiting while two are in flight.
const WINDOW_MESSAGES: usize = 4096;
const WINDOW_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub(super) struct Publisher(mpsc::UnboundedSender<Call>);

struct Call {
    shared: Arc<Shared>,
    drafts: VecDeque<Result<Draft>>,
    outcomes: Vec<Result<Receipt>>,
    total: usize,
    made: Instant,
    reply: oneshot::Sender<Vec<Result<Receipt>>>,
}

/// What the messages of one call have in common.
struct Shared {
    queue: Name,
    /// Once one cannot be sent, none after it is, so that none overtakes it.
    failure: OnceLock<Error>,
}

impl Publisher {
    pub(super) fn start(engine: &Engine) -> Self {
        let (sender, incoming) = mpsc::unbounded_channel();
        let task = Task {
            ctx: engine.ctx.clone(),
            presence: engine.presence.clone(),
            trimmer: engine.trimmer.clone(),
            calls: VecDeque::new(),
            admitted: 0,
            window: VecDeque::new(),
            window_bytes: 0,
            sent: 0,
            rooms: BTreeMap::new(),
            serials: Serials::default(),
            last_stored: Instant::now(),
            owner: None,
            convoy: Convoy::default(),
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
        let shared = Arc::new(Shared { queue: queue.clone(), failure: OnceLock::new() });
        if self.0.send(Call { shared, drafts, outcomes: Vec::new(), total, made: Instant::now(), reply }).is_err() {
            return vec![Err(Error::closed()); total];
        }
        let stopped = || Error::new(ErrorKind::OutcomeUnknown, "the client's runtime has stopped");
        answered(outcomes).await.unwrap_or_else(|_| vec![Err(stopped()); total])
    }
}

struct Task {
    ctx: Arc<Context>,
    presence: Arc<Presence>,
    trimmer: Arc<Trimmer>,
    calls: VecDeque<Call>,
    /// How many of `calls` have all their messages in the window, or past it.
    admitted: usize,
    /// Messages that are not yet answered, in order.
    window: VecDeque<Entry>,
    window_bytes: usize,
    /// How many entries come before the first that is unsent.
    sent: usize,
    rooms: BTreeMap<Name, Room>,
    serials: Serials,
    last_stored: Instant,
    /// The owner that messages were last given to.
    owner: Option<Arc<Owner>>,
    convoy: Convoy,
    /// The last message given up on. Until the lane lets go of it, more would only pile up there.
    abandoned: Option<Ticket>,
}

enum Entry {
    Open(Open),
    Decided(Result<Receipt>),
}

struct Open {
    call: Arc<Shared>,
    draft: Draft,
    /// Its digest, if it is to replace an equal.
    replaces: Option<Digest>,
    /// Whether an equal was found to have its digest, or it can be stored only if one has.
    is_contested: bool,
    /// The queue that it was [vetted](super::vetting) for.
    vetted_for: Option<Generation>,
    flight: Option<Flight>,
}

struct Flight {
    queue: Generation,
    /// Its bucket is 0 until the commit says which.
    id: MessageId,
    ticket: Ticket,
    /// Where the message was that it replaces.
    vacated: Option<Arc<Bucket>>,
    stirs_waiting: bool,
}

impl Entry {
    fn flight(&mut self) -> Option<&mut Flight> {
        match self {
            Self::Open(open) => open.flight.as_mut(),
            Self::Decided(_) => None,
        }
    }
}

impl Task {
    async fn run(mut self, mut incoming: mpsc::UnboundedReceiver<Call>, closing: CancellationToken) {
        let mut is_open = true;
        while is_open || !self.calls.is_empty() {
            if closing.is_cancelled() {
                incoming.close();
            }
            if self.window.len() > 1 {
                // The lane's next transaction goes on the wire first, and this task's work overlaps the store's.
                tokio::task::yield_now().await;
            }
            self.calls.extend(std::iter::from_fn(|| incoming.try_recv().ok()));
            self.answer_decided().await;
            self.admit();
            // Waiting for the store here must not keep the first call from its answer for longer than its own time.
            let deadline = self.deadline();
            let _ = timeout_at(deadline, self.send_unsent()).await;
            if matches!(self.window.front(), Some(Entry::Decided(_))) || (!is_open && self.calls.is_empty()) {
                continue;
            }
            tokio::select! {
                biased;
                outcome = first_outcome(&mut self.window) => self.decide_first(outcome).await,
                () = sleep_until(deadline), if !self.calls.is_empty() => self.give_up_first_call(),
                call = incoming.recv(), if is_open => {
                    is_open = call.is_some();
                    self.calls.extend(call);
                }
                () = closing.cancelled(), if !incoming.is_closed() => {}
            }
        }
    }

    /// The first call's. A call waits its turn for as long as those before it make progress.
    fn deadline(&self) -> Instant {
        let made = self.calls.front().map_or(self.last_stored, |call| call.made);
        made.max(self.last_stored) + self.ctx.config.request_timeout
    }

    fn admit(&mut self) {
        while self.window.len() < WINDOW_MESSAGES && self.window_bytes < WINDOW_BYTES {
            let Some(call) = self.calls.get_mut(self.admitted) else { return };
            let Some(draft) = call.drafts.pop_front() else { return };
            self.admitted += usize::from(call.drafts.is_empty());
            self.window.push_back(
                match draft.and_then(|draft| (!call.reply.is_closed()).then_some(draft).ok_or_else(Error::closed)) {
                    Ok(draft) => {
                        self.window_bytes += draft.bytes();
                        let replaces =
                            draft.options.replaces.then(|| draft.uniqueness()).flatten().map(|(_, digest)| digest);
                        Entry::Open(Open {
                            call: call.shared.clone(),
                            draft,
                            replaces,
                            is_contested: false,
                            vetted_for: None,
                            flight: None,
                        })
                    }
                    Err(error) => Entry::Decided(Err(error)),
                },
            );
        }
    }

    /// Passes on the outcomes at the front of the window, and answers the calls that are complete.
    async fn answer_decided(&mut self) {
        loop {
            if let Some(entry @ Entry::Open(_)) = self.window.front_mut() {
                let Some(outcome) = entry.flight().and_then(|flight| flight.ticket.try_outcome()) else { return };
                self.decide_first(outcome).await;
                continue;
            }
            let (Some(Entry::Decided(outcome)), Some(call)) = (self.window.pop_front(), self.calls.front_mut()) else {
                return;
            };
            self.sent = self.sent.saturating_sub(1);
            call.outcomes.push(outcome);
            if call.outcomes.len() == call.total
                && let Some(call) = self.calls.pop_front()
            {
                self.admitted -= 1;
                let stored = call.outcomes.iter().flatten().filter(|receipt| !receipt.is_duplicate).count();
                self.ctx.meters.of(&call.shared.queue).published.increment(stored as u64);
                let _ = call.reply.send(call.outcomes);
            }
        }
    }

    async fn decide_first(&mut self, outcome: Outcome) {
        if self.decide(0, outcome) {
            return;
        }
        // Those behind it may have met the same end. All are sent again before anything newer, to keep the order.
        for index in 1..self.sent {
            let deadline = self.deadline();
            let Some(flight) = self.window[index].flight() else { continue };
            let outcome = timeout_at(deadline, flight.ticket.outcome()).await;
            let outcome = outcome.unwrap_or_else(|_| flight.ticket.give_up(self.ctx.timed_out()));
            self.decide(index, outcome);
        }
        (self.sent, self.convoy) = (0, Convoy::default());
    }

    /// `false` if the message is known not to be stored, and is now unsent again.
    fn decide(&mut self, index: usize, outcome: Outcome) -> bool {
        let Entry::Open(open) = &mut self.window[index] else { return true };
        let Some(Flight { queue, mut id, vacated, stirs_waiting, .. }) = open.flight.take() else { return false };
        let decision = match outcome {
            Ok(applied) => {
                if let Some(bucket) = vacated {
                    self.trimmer.note(&bucket);
                    self.trimmer.note_tombstones(queue);
                }
                id.origin.bucket = applied.buckets.own;
                if stirs_waiting {
                    self.trimmer.note_waiting(queue);
                }
                Ok(Receipt { id, is_duplicate: false })
            }
            Err(Rejection::Conflict { .. }) if open.is_contested => return false,
            Err(Rejection::Conflict { path, found: Some(node) }) => match Pointer::decode(&path, &node) {
                Ok((_, digest))
                    if open.draft.options.replaces
                        || digest.has_expired(self.ctx.env.now_ms())
                        || digest.has_expired_message(self.ctx.env.now_ms()) =>
                {
                    open.is_contested = true;
                    return false;
                }
                found => found.map(|(id, _)| Receipt { id, is_duplicate: true }),
            },
            Err(Rejection::Conflict { path, found: None }) => Err(codec::unreadable(&path, "it is missing")),
            Err(Rejection::Failed(error)) => {
                if error.is_for_want_of_room() {
                    open.call.failure.get_or_init(|| error.clone());
                }
                Err(error)
            }
            Err(Rejection::Fenced) => return false,
            Err(Rejection::QueueGone | Rejection::Outdated) => {
                self.rooms.retain(|_, room| room.queue != queue);
                open.is_contested = false;
                return false;
            }
        };
        if decision.is_ok() {
            self.last_stored = Instant::now();
        }
        self.settle(index, decision);
        true
    }

    fn settle(&mut self, index: usize, outcome: Result<Receipt>) {
        if let Entry::Open(open) = std::mem::replace(&mut self.window[index], Entry::Decided(outcome)) {
            self.window_bytes -= open.draft.bytes();
        }
    }

    fn give_up_first_call(&mut self) {
        let Some(call) = self.calls.front() else { return };
        let cause = call.shared.failure.get_or_init(|| self.ctx.timed_out()).clone();
        let (in_window, last_stored) = (call.total - call.outcomes.len() - call.drafts.len(), self.last_stored);
        // From the back, so that the lane cannot send a later message after an earlier one was withdrawn.
        for index in (0..in_window).rev() {
            let outcome = self.window[index].flight().map(|flight| {
                let outcome = flight.ticket.give_up(cause.clone());
                self.abandoned.get_or_insert_with(|| flight.ticket.take());
                outcome
            });
            if !self.decide(index, outcome.unwrap_or(Err(Rejection::Fenced))) {
                self.settle(index, Err(cause.clone()));
            }
        }
        self.last_stored = last_stored;
    }
}

async fn first_outcome(window: &mut VecDeque<Entry>) -> Outcome {
    match window.front_mut().and_then(Entry::flight) {
        Some(flight) => flight.ticket.outcome().await,
        None => std::future::pending().await,
    }
}
