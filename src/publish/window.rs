//! The publisher's core. It decides which message goes next, what that message needs first, and what each answer from the
//! lane means. It reads no clock and touches no store. `tests/transcripts/publisher.txt` has examples.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::admission::Need;
use super::receipt::Receipt;
use super::vetting::needs_vetting;
use crate::base::{Error, Result};
use crate::commit::{Rejection, WriteOutcome};
use crate::maintenance::FollowUp;
use crate::message::{Draft, MessageId, Pointer};
use crate::schema::{Digest, Name, QueueId, codec};

/// Enough messages to have the next transactions waiting while two are in flight.
const MAX_MESSAGES: usize = 4096;
const MAX_BYTES: usize = 8 << 20;

/// The messages that have yet to be answered, in the order of their calls. `T` is the ticket of a message in the lane.
pub(super) struct Window<T> {
    calls: VecDeque<Call>,
    /// How many of `calls` have no draft left to move into `entries`.
    admitted: usize,
    entries: VecDeque<WindowEntry<T>>,
    bytes: usize,
    /// How many entries come before the first unsent message.
    sent: usize,
    last_stored: Instant,
}

/// One call of `publish` or `publish_all`.
pub(super) struct Call {
    shared: Arc<CallState>,
    drafts: VecDeque<Result<Draft>>,
    outcomes: Vec<Result<Receipt>>,
    total: usize,
    made: Instant,
    reply: oneshot::Sender<Vec<Result<Receipt>>>,
}

/// What a call shares with its messages in the window.
struct CallState {
    queue: Name,
    /// Once a message cannot be sent, no later message of the call is sent, so that none overtakes it.
    failure: OnceLock<Error>,
}

enum WindowEntry<T> {
    Open(OpenEntry<T>),
    Decided(Result<Receipt>),
}

/// A message that has no outcome yet.
pub(super) struct OpenEntry<T> {
    call: Arc<CallState>,
    pub draft: Draft,
    /// The message's digest, if the message is to replace an equal message.
    pub replaces: Option<Digest>,
    /// Whether the holder of the message's digest must be checked before the message is sent.
    pub is_contested: bool,
    /// The queue that the message was [vetted](super::vetting) for.
    vetted_for: Option<QueueId>,
    flight: Option<SentMessage<T>>,
}

/// A message that is in the lane.
pub(super) struct SentMessage<T> {
    pub ticket: T,
    /// The message's id, whose bucket is not known until the commit.
    pub id: MessageId,
    pub follow_up: FollowUp,
}

/// What the publisher already has, of the things that the first unsent message needs.
pub(super) struct Readiness {
    pub space: SpaceShare,
    pub has_owner: bool,
    /// If the queue has been counted: its id, and whether it may hold messages from an earlier release of coordq.
    pub queue: Option<(QueueId, bool)>,
}

/// The state of this client's share of the store's free space.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SpaceShare {
    Open,
    Lapsed,
    Spent,
}

/// What the first unsent message needs next.
#[derive(Debug)]
pub(super) enum PublishStep {
    /// The next step depends on what becomes of the messages in flight.
    Wait,
    AskForSpace,
    Register,
    CountQueue,
    Vet {
        queue: QueueId,
        has_unchecked_ids: bool,
    },
    /// If `contested` is set, the holder of that digest must be checked first.
    Send {
        queue: QueueId,
        contested: Option<Digest>,
    },
}

/// What an answer from the lane means for its message.
#[derive(Debug)]
pub(super) enum Decision {
    Stored(FollowUp),
    /// The message is a duplicate, has failed, or already had its outcome.
    NotStored,
    SendAgain,
    /// The message is sent again once this queue has been counted again.
    RecountAndSendAgain(QueueId),
}

impl Call {
    pub(super) fn new(
        queue: Name,
        drafts: VecDeque<Result<Draft>>,
        now: Instant,
    ) -> (Self, oneshot::Receiver<Vec<Result<Receipt>>>) {
        let (shared, (reply, outcomes)) = (Arc::new(CallState { queue, failure: OnceLock::new() }), oneshot::channel());
        (Self { shared, total: drafts.len(), drafts, outcomes: Vec::new(), made: now, reply }, outcomes)
    }

    pub(super) fn queue(&self) -> &Name {
        &self.shared.queue
    }

    pub(super) fn stored(&self) -> usize {
        self.outcomes.iter().flatten().filter(|receipt| !receipt.is_duplicate()).count()
    }

    pub(super) fn reply(self) {
        let _ = self.reply.send(self.outcomes);
    }
}

impl<T> OpenEntry<T> {
    pub(super) fn queue(&self) -> &Name {
        &self.call.queue
    }
}

impl<T> Window<T> {
    pub(super) fn new(now: Instant) -> Self {
        Self { calls: VecDeque::new(), admitted: 0, entries: VecDeque::new(), bytes: 0, sent: 0, last_stored: now }
    }

    pub(super) fn push(&mut self, call: Call) {
        self.calls.push_back(call);
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// When the first call's timeout began to run. A call may wait its turn for as long as the calls before it make
    /// progress.
    pub(super) fn waiting_since(&self) -> Instant {
        self.calls.front().map_or(self.last_stored, |call| call.made.max(self.last_stored))
    }

    /// Takes messages from the calls until the window is full.
    pub(super) fn fill(&mut self) {
        while self.entries.len() < MAX_MESSAGES && self.bytes < MAX_BYTES {
            let Some(call) = self.calls.get_mut(self.admitted) else { return };
            let Some(draft) = call.drafts.pop_front() else { return };
            self.admitted += usize::from(call.drafts.is_empty());
            self.entries.push_back(match draft {
                Ok(_) if call.reply.is_closed() => WindowEntry::Decided(Err(Error::closed())),
                Ok(draft) => {
                    self.bytes += draft.bytes();
                    let replaces =
                        draft.options.replaces.then(|| draft.uniqueness()).flatten().map(|(_, digest)| digest);
                    let call = call.shared.clone();
                    WindowEntry::Open(OpenEntry {
                        call,
                        draft,
                        replaces,
                        is_contested: false,
                        vetted_for: None,
                        flight: None,
                    })
                }
                Err(error) => WindowEntry::Decided(Err(error)),
            });
        }
    }

    /// The first message that has yet to be sent. Messages whose call has failed are given that failure and skipped.
    pub(super) fn unsent(&mut self) -> Option<&mut OpenEntry<T>> {
        loop {
            match self.entries.get(self.sent)? {
                WindowEntry::Decided(_) => self.sent += 1,
                WindowEntry::Open(open) => match open.call.failure.get() {
                    Some(error) => self.decide_as(self.sent, Err(error.clone())),
                    None => return self.open_mut(self.sent),
                },
            }
        }
    }

    /// The next step for the message that [`unsent`](Self::unsent) has returned.
    pub(super) fn next_step(&self, Readiness { space, has_owner, queue }: Readiness) -> PublishStep {
        let Some(WindowEntry::Open(open)) = self.entries.get(self.sent) else { return PublishStep::Wait };
        let has_any_in_flight = || self.in_flight().next().is_some();
        // If an earlier replacement had to be sent again, it would replace this later one.
        if open.replaces.is_some() && self.in_flight().any(|other| other.replaces == open.replaces) {
            return PublishStep::Wait;
        }
        // This comes before registering, so that a publish which is refused writes nothing.
        match space {
            // The store's figure for its free space cannot include the messages in flight.
            SpaceShare::Spent if has_any_in_flight() => return PublishStep::Wait,
            SpaceShare::Spent | SpaceShare::Lapsed => return PublishStep::AskForSpace,
            SpaceShare::Open => {}
        }
        if !has_owner {
            // The messages that the previous owner still holds will be sent again, and must not be overtaken.
            return if has_any_in_flight() { PublishStep::Wait } else { PublishStep::Register };
        }
        let Some((queue, has_unchecked_ids)) = queue else { return PublishStep::CountQueue };
        if open.vetted_for != Some(queue) && needs_vetting(&open.draft, has_unchecked_ids) {
            return PublishStep::Vet { queue, has_unchecked_ids };
        }
        let contested = open.is_contested.then(|| open.draft.digest()).flatten();
        let has_rival = contested.is_some()
            && self.in_flight().any(|other| other.is_contested && other.draft.digest() == contested);
        if has_rival { PublishStep::Wait } else { PublishStep::Send { queue, contested } }
    }

    pub(super) fn mark_sent(&mut self, flight: SentMessage<T>) {
        if let Some(open) = self.open_mut(self.sent) {
            open.flight = Some(flight);
            self.sent += 1;
        }
    }

    /// The first unsent message has turned out to be a duplicate.
    pub(super) fn mark_duplicate(&mut self, equal: MessageId) {
        self.decide_as(self.sent, Ok(Receipt::duplicate_of(equal)));
    }

    /// The first unsent message cannot be sent, and so neither can the rest of its call.
    pub(super) fn fail_call(&mut self, error: Error) {
        if let Some(open) = self.open_mut(self.sent) {
            open.call.failure.get_or_init(|| error);
        }
    }

    /// How much of a queue's room the messages in flight to that queue will take.
    pub(super) fn need_in_flight(&self, queue: &Name) -> Need {
        self.in_flight().filter(|open| open.queue() == queue).map(|open| Need::of(&open.draft)).sum()
    }

    /// The unsent messages of one queue that need vetting, each with its index.
    pub(super) fn unvetted(&self, name: &Name, queue: QueueId, has_unchecked_ids: bool) -> (Vec<usize>, Vec<&Draft>) {
        let unvetted = |index| match &self.entries[index] {
            WindowEntry::Open(open) if open.queue() == name && open.vetted_for != Some(queue) => {
                needs_vetting(&open.draft, has_unchecked_ids).then_some((index, &open.draft))
            }
            _ => None,
        };
        (self.sent..self.entries.len()).filter_map(unvetted).unzip()
    }

    pub(super) fn mark_vetted(&mut self, index: usize, queue: QueueId, vetted: Result<Draft>) {
        match (vetted, &mut self.entries[index]) {
            (Ok(draft), WindowEntry::Open(open)) => {
                self.bytes = self.bytes + draft.bytes() - open.draft.bytes();
                (open.draft, open.vetted_for) = (draft, Some(queue));
            }
            (Ok(_), WindowEntry::Decided(_)) => {}
            (Err(error), _) => self.decide_as(index, Err(error)),
        }
    }

    /// The ticket of the message at `index`, or `None` if that message is not in the lane.
    pub(super) fn ticket(&mut self, index: usize) -> Option<&mut T> {
        Some(&mut self.open_mut(index)?.flight.as_mut()?.ticket)
    }

    /// The indexes of the messages that have been given to the lane, or were decided before their turn.
    pub(super) fn sent(&self) -> Range<usize> {
        0..self.sent
    }

    /// Takes in the lane's answer about one message.
    pub(super) fn answered(&mut self, index: usize, outcome: WriteOutcome, now: Instant, now_ms: u64) -> Decision {
        let Some(open) = self.open_mut(index) else { return Decision::NotStored };
        let Some(SentMessage { id, follow_up, .. }) = open.flight.take() else { return Decision::SendAgain };
        let (receipt, decision) = match outcome {
            Ok(applied) => {
                (Ok(Receipt::stored(applied.buckets.complete_id(follow_up.queue, id))), Decision::Stored(follow_up))
            }
            Err(Rejection::Fenced) => return Decision::SendAgain,
            Err(Rejection::QueueGone | Rejection::Outdated) => {
                open.is_contested = false;
                return Decision::RecountAndSendAgain(follow_up.queue);
            }
            Err(Rejection::Conflict { .. }) if open.is_contested => return Decision::SendAgain,
            Err(Rejection::Conflict { path, found: None }) => {
                (Err(codec::unreadable(&path, "it is missing")), Decision::NotStored)
            }
            Err(Rejection::Conflict { path, found: Some(node) }) => match Pointer::decode(&path, &node) {
                Ok((_, digest))
                    if open.draft.options.replaces
                        || digest.has_expired(now_ms)
                        || digest.has_expired_message(now_ms) =>
                {
                    open.is_contested = true;
                    return Decision::SendAgain;
                }
                equal => (equal.map(|(id, _)| Receipt::duplicate_of(id)), Decision::NotStored),
            },
            Err(Rejection::Failed(error)) => {
                if error.is_for_want_of_room() {
                    open.call.failure.get_or_init(|| error.clone());
                }
                (Err(error), Decision::NotStored)
            }
        };
        if receipt.is_ok() {
            self.last_stored = now;
        }
        self.decide_as(index, receipt);
        decision
    }

    /// Call this once every message in flight has been answered. The messages that have no outcome are then sent again, in
    /// order.
    pub(super) fn start_over(&mut self) {
        self.sent = 0;
    }

    pub(super) fn has_outcome_to_pass_on(&self) -> bool {
        matches!(self.entries.front(), Some(WindowEntry::Decided(_)))
    }

    /// Moves the outcomes at the front of the window to their calls. Returns a call as soon as it has all its outcomes.
    pub(super) fn take_finished_call(&mut self) -> Option<Call> {
        while self.has_outcome_to_pass_on() {
            let (WindowEntry::Decided(outcome), call) = (self.entries.pop_front()?, self.calls.front_mut()?) else {
                break;
            };
            self.sent = self.sent.saturating_sub(1);
            call.outcomes.push(outcome);
            if call.outcomes.len() == call.total {
                self.admitted -= 1;
                return self.calls.pop_front();
            }
        }
        None
    }

    /// Fails the first call, whose time is up. `withdraw` takes a message back from the lane and says what became of it.
    /// Returns a decision for each message that was in the lane.
    pub(super) fn give_up_first_call(
        &mut self,
        timed_out: Error,
        now_ms: u64,
        mut withdraw: impl FnMut(&mut T, Error) -> WriteOutcome,
    ) -> Vec<Decision> {
        let Some(call) = self.calls.front() else { return Vec::new() };
        let cause = call.shared.failure.get_or_init(|| timed_out).clone();
        let (in_window, mut decisions) = (call.total - call.outcomes.len() - call.drafts.len(), Vec::new());
        // The last message goes first, so that the lane cannot send a later message after an earlier one was withdrawn.
        for index in (0..in_window).rev() {
            if let Some(outcome) = self.ticket(index).map(|ticket| withdraw(ticket, cause.clone())) {
                // Giving up is not progress, so `last_stored` stays as it is and the later calls get no more time.
                decisions.push(self.answered(index, outcome, self.last_stored, now_ms));
            }
            self.decide_as(index, Err(cause.clone()));
        }
        decisions
    }

    /// Does nothing if the message has its outcome already.
    fn decide_as(&mut self, index: usize, outcome: Result<Receipt>) {
        if let WindowEntry::Open(open) = &self.entries[index] {
            self.bytes -= open.draft.bytes();
            self.entries[index] = WindowEntry::Decided(outcome);
        }
    }

    fn open_mut(&mut self, index: usize) -> Option<&mut OpenEntry<T>> {
        match self.entries.get_mut(index)? {
            WindowEntry::Open(open) => Some(open),
            WindowEntry::Decided(_) => None,
        }
    }

    fn in_flight(&self) -> impl Iterator<Item = &OpenEntry<T>> {
        self.entries.range(..self.sent).filter_map(|entry| match entry {
            WindowEntry::Open(open) => Some(open),
            WindowEntry::Decided(_) => None,
        })
    }
}

impl Decision {
    pub(super) fn is_final(&self) -> bool {
        matches!(self, Self::Stored(_) | Self::NotStored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commit::Applied;
    use crate::message::Options;
    use crate::message::transition;
    use crate::schema::Serials;
    use crate::store::{Node, Op, Version};
    use crate::transcripts::{self, Command};

    const QUEUE: QueueId = QueueId(1);

    /// A message's payload is its name. Its ticket has that name, and the step that creates the digest that an equal
    /// message would have.
    struct Scene {
        window: Window<(String, Option<Op>)>,
        replies: Vec<oneshot::Receiver<Vec<Result<Receipt>>>>,
    }

    fn name_of(draft: &Draft) -> String {
        String::from_utf8_lossy(&draft.payload).into_owned()
    }

    impl Scene {
        fn publish(&mut self, command: &Command<'_>) {
            let title = command.value("title").map(|title| Name::new("title", title).unwrap());
            let options = Arc::new(Options { title, replaces: command.has("replace"), ..Options::default() });
            let draft = |name: &str| Ok(Draft { payload: name.to_owned().into(), options: options.clone() });
            let drafts = command.words[0].split(',').map(draft).collect();
            let (call, reply) = Call::new(Name::new("queue", "q").unwrap(), drafts, Instant::now());
            self.window.push(call);
            self.replies.push(reply);
        }

        /// Sends messages until one needs something else first.
        fn send(&mut self, command: &Command<'_>) -> String {
            let (mut steps, space) =
                (Vec::new(), if command.has("space-spent") { SpaceShare::Spent } else { SpaceShare::Open });
            self.window.fill();
            while let Some(draft) = self.window.unsent().map(|open| open.draft.clone()) {
                let queue = (!command.has("uncounted")).then_some((QUEUE, false));
                let step = self.window.next_step(Readiness { space, has_owner: !command.has("no-owner"), queue });
                let PublishStep::Send { contested, .. } = step else {
                    steps.push(transcripts::variant(&step));
                    break;
                };
                steps.push(name_of(&draft) + if contested.is_some() { "(contested)" } else { "" });
                let (change, id) =
                    transition::publish(QUEUE, &draft, Serials::default().next(&crate::base::env::System), 0, None);
                let ticket = (name_of(&draft), change.ops().first().cloned());
                self.window.mark_sent(SentMessage { ticket, id, follow_up: FollowUp::of(&change) });
            }
            format!("[{}]", steps.join(" "))
        }

        fn answer(&mut self, command: &Command<'_>) -> String {
            let index = self
                .window
                .sent()
                .find(|&index| self.window.ticket(index).is_some_and(|(name, _)| command.has(name)))
                .unwrap();
            let outcome = match (command.words[1], self.window.ticket(index).unwrap().1.clone()) {
                ("committed", _) => Ok(Applied::default()),
                ("outdated", _) => Err(Rejection::Outdated),
                ("fenced", _) => Err(Rejection::Fenced),
                ("equal-found", Some(Op::Create { path, data })) => Err(Rejection::Conflict {
                    path,
                    found: Some(Node { data, version: Version::default(), commit: 1 }),
                }),
                _ => Err(Rejection::Failed(command.error())),
            };
            transcripts::variant(&self.window.answered(index, outcome, Instant::now(), 0))
        }

        fn run(&mut self, command: &Command<'_>) -> String {
            let mut said = "ok".to_owned();
            match command.verb {
                "publish" => self.publish(command),
                "drop-call" => drop(self.replies.pop()),
                "send" => said = self.send(command),
                "answer" => said = self.answer(command),
                "start-over" => self.window.start_over(),
                "time-out" => {
                    // The command names the messages that are on the wire.
                    let withdraw = |(name, _): &mut (String, _), cause| {
                        Err(if command.has(name) { Rejection::unknown(cause) } else { Rejection::Failed(cause) })
                    };
                    self.window.give_up_first_call(Error::unavailable("timed out"), 0, withdraw);
                }
                verb => panic!("unknown command {verb}"),
            }
            while let Some(call) = self.window.take_finished_call() {
                let word = |outcome: &Result<Receipt>| match outcome {
                    Ok(receipt) => if receipt.is_duplicate() { "duplicate" } else { "stored" }.to_owned(),
                    Err(error) => format!("{:?}", error.kind()),
                };
                said += &format!("; reply [{}]", Vec::from_iter(call.outcomes.iter().map(word)).join(" "));
            }
            said
        }
    }

    #[test]
    fn transcript() {
        transcripts::check(
            "publisher",
            || Scene { window: Window::new(Instant::now()), replies: Vec::new() },
            Scene::run,
        );
    }
}
