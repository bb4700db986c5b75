//! A lane's core. It decides which requests go in the next transaction, and what becomes of them when the transaction
//! ends. It reads no clock and sends nothing. `tests/transcripts/lane.txt` has examples.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::batch::{Batch, BatchPlan};
use super::conflict::{self, Diagnosis, Evidence, STRIKES_TO_GO_ALONE};
use super::request::{Company, LogKey};
use super::ticket::{Applied, Buckets, PendingWrite, Rejection};
use crate::base::{BoundedCache, Error, ErrorKind, Result};
use crate::context::Context;
use crate::counts::LaneCounts;
use crate::log::Tail;
use crate::schema::QueueId;
use crate::store::{Committed, Op, Path};

/// Fewer unhurried requests than this are worth holding back for a moment.
const TRICKLE: usize = 16;
/// This many waiting bytes are worth a second transaction in flight, however few messages they belong to.
const FOLLOW_BYTES: usize = 256 * 1024;
/// How many waiting requests are examined after a conflict, so that a run of duplicates is dropped at once.
const EXAMINED: usize = 1024;
/// A request fails after this many conflicts with no cause found.
const STRIKES_TO_FAIL: u8 = 12;

pub(super) type Tails = BTreeMap<LogKey, Tail>;

pub(super) struct LaneState {
    /// Used only to ask the store about its limits and versions, and for the size of a bucket.
    ctx: Arc<Context>,
    waiting: VecDeque<PendingWrite>,
    /// The open bucket of each log, as last seen.
    tails: BoundedCache<LogKey, Tail>,
    /// Shards last as long as their queue, so a shard that has been seen needs no check.
    known_shards: BoundedCache<Path, ()>,
}

/// What the lane's loop must do next.
#[derive(Debug)]
pub(super) enum LaneStep {
    Idle,
    /// The counts of the writer with this index have no room for another queue, and must be folded into the totals.
    Fold(usize),
    OpenTail(LogKey),
    Send,
}

/// When the lane carries on after a failed step.
#[derive(Debug, PartialEq)]
pub(super) enum Resume {
    AtOnce,
    AfterBackoff,
}

/// A transaction that has conflicted, and whose requests are back at the front of the waiting requests.
pub(super) struct Conflicted {
    sent: usize,
    /// How many requests to diagnose. Requests behind those that were sent may have the same fault.
    examined: usize,
    /// The conditions on the logs that the transaction appended to.
    log_guards: Vec<(LogKey, Op)>,
}

/// What is left to do once the requests at fault have been answered.
pub(super) struct Remedy {
    pub missing_dirs: BTreeSet<(QueueId, Path)>,
    /// Whether a cause was found among the requests that were sent.
    pub is_explained: bool,
}

impl LaneState {
    pub(super) fn new(ctx: Arc<Context>) -> Self {
        Self { ctx, waiting: VecDeque::new(), tails: BoundedCache::default(), known_shards: BoundedCache::default() }
    }

    pub(super) fn push(&mut self, write: PendingWrite) {
        self.waiting.push_back(write);
    }

    /// The first request that its sender has not withdrawn.
    pub(super) fn first(&mut self) -> Option<&PendingWrite> {
        while self.take_first_if(PendingWrite::is_withdrawn).is_some() {}
        self.waiting.front()
    }

    /// Whether to wait a moment for more requests. A trickle of acks would otherwise cost the store a transaction for
    /// every one or two.
    pub(super) fn should_linger(&self) -> bool {
        let can_wait = |write: &PendingWrite| write.request.company == Company::WorthWaitingFor;
        (1..TRICKLE).contains(&self.waiting.len()) && self.waiting.iter().all(can_wait)
    }

    /// `counts_of_lanes` gives the lane counts of each of the lane's writers.
    pub(super) fn next_step<'a>(&self, mut counts_of_lanes: impl Iterator<Item = &'a LaneCounts>) -> LaneStep {
        let Some(PendingWrite { request, .. }) = self.waiting.front() else { return LaneStep::Idle };
        if let Some(full) = counts_of_lanes.position(|lane_counts| !lane_counts.has_room_for(&request.changes)) {
            return LaneStep::Fold(full);
        }
        request.logs().find(|key| !self.tails.contains_key(key)).map_or(LaneStep::Send, LaneStep::OpenTail)
    }

    /// Takes in the result of [`LaneStep::OpenTail`]. Fails if that step is worth trying again.
    pub(super) fn tail_opened(&mut self, key: LogKey, opened: Result<Option<Tail>>) -> Result<()> {
        let rejection = match opened {
            Ok(Some(tail)) => {
                self.tails.insert(key, tail);
                return Ok(());
            }
            Ok(None) => Rejection::QueueGone,
            // Not even a settle waits for a damaged log, or it would hold up the settles of every other log.
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                tracing::error!(%error, "part of a queue is unreadable, so messages cannot be added or moved to it");
                Rejection::Failed(error)
            }
            Err(error) => return Err(error),
        };
        self.refuse(|write| write.request.logs().any(|log| log == key), &rejection);
        Ok(())
    }

    /// Takes as many waiting requests as fit one transaction. `ahead` has the tails as a transaction in flight will leave
    /// them. `has_space` may hold a request back.
    pub(super) fn next_batch(
        &mut self,
        lane_counts: &LaneCounts,
        ahead: &Tails,
        has_space: impl Fn(&PendingWrite) -> bool,
    ) -> Option<(Vec<Op>, BatchPlan)> {
        let mut batch = Batch::new(&self.ctx, &self.known_shards, lane_counts.clone());
        let tail = |key| ahead.get(&key).or(self.tails.get(&key));
        while let Some(next) = self.waiting.pop_front() {
            if next.would_overtake() {
                next.finish(Err(Rejection::Outdated));
                continue;
            }
            let goes_alone = next.strikes >= STRIKES_TO_GO_ALONE || next.request.company == Company::None;
            if next.request.logs().any(|key| tail(key).is_none())
                || goes_alone && !batch.is_empty()
                || !has_space(&next)
            {
                self.waiting.push_front(next);
                break;
            }
            let has_batch_to_itself = batch.is_empty() && lane_counts.has_room_for(&next.request.changes);
            match batch.add(next, tail) {
                Some(write) if has_batch_to_itself => write.finish(Err(Rejection::Failed(too_large()))),
                Some(write) => {
                    self.waiting.push_front(write);
                    break;
                }
                None if goes_alone => break,
                None => {}
            }
        }
        (!batch.is_empty()).then(|| batch.finish())
    }

    /// If a second transaction should follow the one in flight, returns the tails as the first transaction will leave
    /// them. A follower helps because ZooKeeper prepares one transaction while it applies another. When other clients
    /// append to the same logs, they keep ZooKeeper busy anyway.
    pub(super) fn tails_for_follower(&self, ahead: &BatchPlan) -> Option<Tails> {
        let waiting_bytes =
            || self.waiting.iter().flat_map(|write| write.request.all_ops()).map(|op| op.load().bytes).sum::<usize>();
        let is_alone = ahead.tails.keys().all(|key| self.tails.get(key).is_some_and(|tail| !tail.is_shared));
        if !is_alone || (self.waiting.len() as u64) < self.ctx.bucket_size / 4 && waiting_bytes() < FOLLOW_BYTES {
            return None;
        }
        let mut tails = ahead.tails.clone();
        for key in &ahead.rolled {
            let tail = tails.get_mut(key)?;
            tail.version = self.ctx.store.next_version(tail.version)?;
        }
        Some(tails)
    }

    /// Answers the requests of a transaction that has committed, and returns the full buckets that should be closed now.
    /// `details` are `None` if the reply was lost.
    pub(super) fn committed(
        &mut self,
        mut plan: BatchPlan,
        commit: u64,
        mut details: Option<Committed>,
        is_followed: bool,
    ) -> Vec<Tail> {
        plan.shards.into_iter().for_each(|shard| _ = self.known_shards.insert(shard, ()));
        let mut nodes = details.as_mut().and_then(|details| details.read.take()).map(Vec::into_iter);
        for (write, buckets) in plan.writes {
            let read = nodes.as_mut().map(|nodes| nodes.take(write.request.then_read.len()).collect());
            write.finish(Ok(Applied { commit, buckets, read }));
        }
        self.tails.retain(|key, _| !plan.tails.contains_key(key));
        let Some(details) = details else { return Vec::new() };
        for (key, &version) in plan.rolled.iter().zip(&details.updated) {
            plan.tails.entry(*key).and_modify(|tail| tail.version = version);
        }
        let mut full = Vec::new();
        for (key, mut tail) in plan.tails {
            let filled = details.appended.iter().find(|(dir, _)| *dir == tail.bucket.messages);
            tail.counted(filled.map_or(0, |&(_, filled)| filled));
            // Closing a full bucket along with the next appends saves a write. But there may be no next appends, and if
            // other clients append here too, all but one of their large transactions would conflict. In those cases the
            // bucket is closed at once.
            if tail.filled >= self.ctx.bucket_size && !is_followed && (tail.is_shared || self.waiting.is_empty()) {
                full.push(tail);
            } else {
                self.tails.insert(key, tail);
            }
        }
        full
    }

    /// Puts the requests of a transaction that will never commit back at the front. Returns how many there were.
    pub(super) fn put_back(&mut self, writes: Vec<(PendingWrite, Buckets)>) -> usize {
        let count = writes.len();
        for (write, _) in writes.into_iter().rev() {
            write.mark_waiting();
            self.waiting.push_front(write);
        }
        count
    }

    /// Handles a transaction that the store has refused for a reason other than a condition. Returns the error if the
    /// requests are to be sent again.
    pub(super) fn not_applied(&mut self, plan: BatchPlan, error: Error) -> Result<()> {
        let sent = self.put_back(plan.writes);
        if error.is_transient() || self.waiting.iter().take(sent).any(PendingWrite::is_insistent) {
            return Err(error);
        }
        self.waiting.drain(..sent).for_each(|write| write.finish(Err(Rejection::Failed(error.clone()))));
        Ok(())
    }

    /// Puts back the requests of a transaction that has conflicted. Also returns the nodes to read for
    /// [`diagnose`](Self::diagnose).
    pub(super) fn conflicted(&mut self, plan: BatchPlan) -> (Conflicted, BTreeSet<Path>) {
        let sent = self.put_back(plan.writes);
        let log_guards =
            Vec::from_iter(plan.tails.into_keys().filter_map(|key| Some((key, self.tails.get(&key)?.guard()))));
        let is_last_resort = self.waiting.front().is_some_and(|write| write.strikes >= STRIKES_TO_GO_ALONE);
        let examined = if is_last_resort { sent } else { EXAMINED.min(self.waiting.len()) };
        let of_logs = log_guards.iter().map(|(_, guard)| guard.path().clone());
        let paths = self.waiting.iter().take(examined).flat_map(conflict::dependencies).chain(of_logs).collect();
        (Conflicted { sent, examined, log_guards }, paths)
    }

    /// Answers the requests that cannot commit, and keeps the others in their order.
    pub(super) fn diagnose(
        &mut self,
        Conflicted { sent, examined, log_guards }: &Conflicted,
        evidence: &Evidence,
    ) -> Remedy {
        let mut remedy = Remedy { missing_dirs: BTreeSet::new(), is_explained: false };
        for (key, _) in log_guards.iter().filter(|(_, guard)| !evidence.holds(guard)) {
            self.tails.remove(key);
            remedy.is_explained = true;
        }
        let mut kept = Vec::new();
        for (position, mut write) in self.waiting.drain(..*examined).enumerate() {
            let diagnosis = evidence.diagnose(&mut write);
            remedy.is_explained |= position < *sent && !matches!(diagnosis, Diagnosis::Sound);
            match diagnosis {
                Diagnosis::Rejected(rejection) => write.finish(Err(rejection)),
                Diagnosis::NeedsDirs(missing) => {
                    remedy.missing_dirs.extend(missing);
                    kept.push(write);
                }
                Diagnosis::Sound | Diagnosis::Mended => kept.push(write),
            }
        }
        kept.into_iter().rev().for_each(|write| self.waiting.push_front(write));
        remedy.missing_dirs.iter().for_each(|(_, dir)| _ = self.known_shards.remove(dir));
        remedy
    }

    /// Counts an unexplained conflict against each request that was sent. The cause of a conflict can vanish before it is
    /// read, but a cause that is never found must not hold up the lane for ever.
    pub(super) fn strike(&mut self, conflicted: &Conflicted) {
        tracing::debug!("a conflict's cause was gone before it could be read");
        self.waiting.iter_mut().take(conflicted.sent).for_each(|write| write.strikes += 1);
        if let Some(write) = self.take_first_if(|write| write.strikes >= STRIKES_TO_FAIL) {
            let cause = "the store keeps refusing this change; were the queue's nodes changed by hand?";
            let queue = write.request.changes.first().map(|change| tracing::field::display(change.queue()));
            tracing::error!(queue, "{cause}");
            write.finish(Err(Rejection::Failed(Error::new(ErrorKind::Unreadable, cause))));
        }
    }

    /// Moves the large settles to the back, because the store has no space for them. Returns whether any other request is
    /// waiting.
    pub(super) fn let_small_requests_pass(&mut self) -> bool {
        let is_large = |write: &PendingWrite| write.large_settle_bytes().is_some();
        self.waiting.make_contiguous().sort_by_key(is_large);
        !self.waiting.front().is_some_and(is_large)
    }

    /// Handles a failed step. Settles are tried again for as long as the client is open. Other requests are tried again
    /// only after a transient error.
    pub(super) fn failed(&mut self, error: &Error, is_closing: bool) -> Resume {
        let rejection = Rejection::Failed(error.clone());
        match error.kind() {
            _ if error.is_transient() => {}
            _ if is_closing => self.refuse_all(&rejection),
            // A settle waits for space, and nobody else should wait behind it.
            ErrorKind::StoreFull => self.refuse(|write| !write.is_insistent(), &rejection),
            _ => {
                // Only the first request fails. The others may be about other queues, or may succeed without it.
                if let Some(write) = self.take_first_if(|write| !write.is_insistent()) {
                    write.finish(Err(rejection));
                }
                if !self.waiting.front().is_some_and(PendingWrite::is_insistent) {
                    return Resume::AtOnce;
                }
            }
        }
        Resume::AfterBackoff
    }

    pub(super) fn refuse_all(&mut self, rejection: &Rejection) {
        self.refuse(|_| true, rejection);
    }

    fn refuse(&mut self, picks: impl Fn(&PendingWrite) -> bool, rejection: &Rejection) {
        let (refused, others) = self.waiting.drain(..).partition(picks);
        self.waiting = others;
        refused.into_iter().for_each(|write: PendingWrite| write.finish(Err(rejection.clone())));
    }

    fn take_first_if(&mut self, condition: impl FnOnce(&PendingWrite) -> bool) -> Option<PendingWrite> {
        self.waiting.front().is_some_and(condition).then(|| self.waiting.pop_front())?
    }
}

fn too_large() -> Error {
    let cause = "it has too many bytes or conditions for one transaction of the store; split it, or use fewer queues, keys or titles";
    Error::new(ErrorKind::TooLarge, cause)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::base::MutexExt;
    use crate::commit::request::WriteRequest;
    use crate::commit::ticket::WriteOutcome;
    use crate::commit::ticket::{OrderedGroup, Ticket};
    use crate::config::Config;
    use crate::message::Change;
    use crate::store::memory::{Memory, MemoryServer};
    use crate::store::{Node, Version};
    use crate::transcripts::{self, Command};

    const QUEUE: QueueId = QueueId(1);

    /// Each request creates one node, which has the request's name.
    struct Scene {
        lane: LaneState,
        in_flight: Option<BatchPlan>,
        ordered_group: OrderedGroup,
        tickets: Vec<(String, Ticket)>,
        settle_answers: Arc<Mutex<Vec<String>>>,
    }

    fn scene() -> Scene {
        let config = Config::parse("memory://").unwrap();
        let store = Arc::new(Memory::connect(MemoryServer::named(None), &config));
        let lane = LaneState::new(Arc::new(Context::new(store, config, String::new())));
        Scene {
            lane,
            in_flight: None,
            ordered_group: OrderedGroup::default(),
            tickets: Vec::new(),
            settle_answers: Arc::default(),
        }
    }

    fn describe(name: &str, outcome: &WriteOutcome) -> String {
        match outcome {
            Ok(_) => format!("{name} committed"),
            Err(Rejection::Failed(error)) => format!("{name} {:?}", error.kind()),
            Err(rejection) => format!("{name} {}", transcripts::variant(rejection)),
        }
    }

    fn path(name: &str) -> Path {
        Path::root().join(name)
    }

    impl Scene {
        fn submit(&mut self, command: &Command<'_>) {
            let (name, data) = (command.words[0].to_owned(), vec![0; command.number("kib") as usize * 1024].into());
            let change =
                Change::of_ops(QUEUE, [Op::Create { path: path(command.value("node").unwrap_or(&name)), data }]);
            let request = if command.has("unhurried") { WriteRequest::unhurried(change) } else { change.into() };
            let request = if command.has("alone") { request.alone() } else { request };
            if command.verb == "settle" {
                let answers = self.settle_answers.clone();
                self.lane.push(PendingWrite::insistent(request, move |outcome| {
                    answers.locked().push(describe(&name, &outcome))
                }));
            } else {
                let (write, ticket) =
                    PendingWrite::with_ticket(request, command.has("ordered").then(|| self.ordered_group.clone()));
                self.lane.push(write);
                self.tickets.push((name, ticket));
            }
        }

        fn send(&mut self) -> String {
            self.in_flight =
                self.lane.next_batch(&LaneCounts::default(), &Tails::new(), |_| true).map(|(_, plan)| plan);
            let Some(plan) = &self.in_flight else { return "nothing".to_owned() };
            let nodes = plan.writes.iter().flat_map(|(write, _)| write.request.all_ops()).map(|op| op.path().split().1);
            format!("[{}]", Vec::from_iter(nodes).join(" "))
        }

        /// The command names the nodes that exist when the lane looks for the cause.
        fn conflict(&mut self, command: &Command<'_>) -> &'static str {
            let (conflicted, paths) = self.lane.conflicted(self.in_flight.take().unwrap());
            let is_there = |path: &Path| {
                if *path == QUEUE.settings() { !command.has("queue-gone") } else { command.has(path.split().1) }
            };
            let node =
                |path: &Path| is_there(path).then(|| Node { data: "".into(), version: Version::default(), commit: 1 });
            let evidence = Evidence(paths.into_iter().map(|path| (path.clone(), node(&path))).collect());
            if self.lane.diagnose(&conflicted, &evidence).is_explained {
                return "explained";
            }
            self.lane.strike(&conflicted);
            "unexplained"
        }

        fn run(&mut self, command: &Command<'_>) -> String {
            let said = match command.verb {
                "request" | "settle" => {
                    self.submit(command);
                    "ok".to_owned()
                }
                "withdraw" => {
                    self.tickets.retain(|(name, _)| !command.has(name));
                    "ok".to_owned()
                }
                "linger?" => self.lane.should_linger().to_string(),
                "send" => self.send(),
                "commit" => {
                    self.lane.committed(self.in_flight.take().unwrap(), 1, None, false);
                    "ok".to_owned()
                }
                "conflict" => self.conflict(command).to_owned(),
                "refuse" => match self.lane.not_applied(self.in_flight.take().unwrap(), command.error()) {
                    Ok(()) => "AtOnce".to_owned(),
                    Err(error) => format!("{:?}", self.lane.failed(&error, command.has("closing"))),
                },
                verb => panic!("unknown command {verb}"),
            };
            let mut lines = vec![said];
            self.tickets.retain_mut(|(name, ticket)| {
                ticket.try_outcome().map(|outcome| lines.push(describe(name, &outcome))).is_none()
            });
            lines.append(&mut self.settle_answers.locked());
            lines.join("; ")
        }
    }

    #[test]
    fn transcript() {
        transcripts::check("lane", scene, Scene::run);
    }
}
