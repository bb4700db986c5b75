//! Group commit. A lane has one transaction in flight on each of its nodes, and whatever waits when that ends goes
//! in the next. A lone change goes at once, and load makes the batches.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use foldhash::HashSet;
use futures::StreamExt;
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesOrdered;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::batch::{Batch, LogKey, Plan, logs_of};
use super::conflict::STRIKES_TO_GO_ALONE;
use super::large_settles;
use super::ticket::{Applied, Buckets, Member, Rejection};
use super::writer::{Conclusion, Reply, Writer};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::log::Tail;
use crate::message::Row;
use crate::store::{Committed, Op, Path};

/// Tails and known shards are only caches, which must not grow with the number of queues ever used.
const MAX_CACHED: usize = 4096;

/// A trickle of acks would cost the store a transaction for every one or two, so those wait this long after the last.
const LINGER: Duration = Duration::from_millis(8);
const TRICKLE: usize = 16;

/// How long a lane waits for more work before it counts as quiet, and the longest between tries at folding it then.
const QUIET_AFTER: Duration = Duration::from_millis(100);
const LONGEST_FOLD_PAUSE: Duration = Duration::from_secs(4);

/// This much waiting is worth a second transaction in flight, however few messages it is.
const FOLLOW_BYTES: usize = 256 * 1024;

type Tails = BTreeMap<LogKey, Tail>;
type Replies = FuturesOrdered<BoxFuture<'static, Reply>>;

pub(super) struct Lane {
    pub(super) ctx: Arc<Context>,
    /// One for each of its nodes.
    pub(super) writers: Vec<Writer>,
    incoming: mpsc::UnboundedReceiver<Member>,
    pub(super) waiting: VecDeque<Member>,
    pub(super) tails: Tails,
    pub(super) known_shards: HashSet<Path>,
    locks: Arc<AtomicI64>,
    pub(super) fenced: CancellationToken,
    /// The connection on which the store was last known not to have been rolled back.
    trusted_link: u64,
    /// Whether a large settle has had to wait since the lane was last idle.
    has_warned_of_room: bool,
}

impl Lane {
    /// The lane cancels `fenced` when it finds its node gone, and stops when anyone else does.
    pub(super) fn new(
        ctx: Arc<Context>,
        writers: Vec<Writer>,
        locks: Arc<AtomicI64>,
        fenced: CancellationToken,
    ) -> (mpsc::UnboundedSender<Member>, Self) {
        let (sender, incoming) = mpsc::unbounded_channel();
        let trusted_link = ctx.store.session().borrow().link;
        (
            sender,
            Self {
                ctx,
                writers,
                incoming,
                waiting: VecDeque::new(),
                tails: BTreeMap::new(),
                known_shards: HashSet::default(),
                locks,
                fenced,
                trusted_link,
                has_warned_of_room: false,
            },
        )
    }

    pub(super) async fn run(mut self, draining: CancellationToken) {
        let mut backoff = None;
        while self.gather(&draining).await {
            let Err(error) = self.step().await else {
                backoff = None;
                self.linger().await;
                continue;
            };
            if !error.is_transient() && draining.is_cancelled() {
                self.refuse(|_| true, &Rejection::Failed(error));
            } else if error.kind() == ErrorKind::StoreFull {
                // A settle waits for room, and nobody else should wait behind it.
                self.refuse(|member| !member.is_insistent(), &Rejection::Failed(error));
            } else if !error.is_transient() {
                // The others may be about other queues, or fine without this one.
                match self.take_first_if(|member| !member.is_insistent()) {
                    Some(member) => member.finish(Err(Rejection::Failed(error))),
                    None if backoff.is_none() => tracing::error!(%error, "cannot settle a message; trying again"),
                    None => {}
                }
                if !self.waiting.front().is_some_and(Member::is_insistent) {
                    continue;
                }
            }
            backoff.get_or_insert_with(|| self.ctx.env.backoff()).wait().await;
        }
        self.incoming.close();
        self.waiting.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()));
        self.waiting.drain(..).for_each(|member| member.finish(Err(Rejection::Fenced)));
    }

    async fn linger(&mut self) {
        let mut time_is_up = std::pin::pin!(tokio::time::sleep(LINGER));
        while (1..TRICKLE).contains(&self.waiting.len()) && self.waiting.iter().all(|member| member.change.is_unhurried)
        {
            tokio::select! {
                biased;
                () = &mut time_is_up => return,
                Some(member) = self.incoming.recv() => self.waiting.push_back(member),
            }
        }
    }

    /// Waits until there is something to commit. `false` means that there never will be.
    async fn gather(&mut self, draining: &CancellationToken) -> bool {
        let mut fold_pause = self.writers.iter().any(|writer| !writer.ledger.is_empty()).then_some(QUIET_AFTER);
        loop {
            if draining.is_cancelled() {
                self.incoming.close();
            }
            self.waiting.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()));
            while self.take_first_if(|member| member.is_withdrawn()).is_some() {}
            if self.fenced.is_cancelled() || !self.waiting.is_empty() {
                return !self.fenced.is_cancelled();
            }
            self.has_warned_of_room = false;
            tokio::select! {
                biased;
                member = self.incoming.recv() => match member {
                    Some(member) => self.waiting.push_back(member),
                    None => return false,
                },
                () = self.fenced.cancelled() => {}
                () = draining.cancelled(), if !self.incoming.is_closed() => {}
                Some(()) = OptionFuture::from(fold_pause.map(sleep)) => {
                    let must_repeat = self.fold_if_crowded().await.unwrap_or(true);
                    // Lanes that fold at once conflict over the totals, so they spread out.
                    let growth = 1.0 + (self.ctx.env.random() % 100) as f64 / 50.0;
                    let longer = fold_pause.map(|pause| pause.min(LONGEST_FOLD_PAUSE / 3).mul_f64(growth));
                    fold_pause = longer.filter(|_| must_repeat);
                }
            }
        }
    }

    pub(super) fn take_first_if(&mut self, condition: impl FnOnce(&Member) -> bool) -> Option<Member> {
        self.waiting.front().is_some_and(condition).then(|| self.waiting.pop_front())?
    }

    /// Commits waiting members for as long as all goes well, or removes one obstacle to that.
    async fn step(&mut self) -> Result<()> {
        if !self.is_link_trusted() {
            return self.look_for_rollback().await;
        }
        let Some(first) = self.waiting.front() else { return Ok(()) };
        if let Some(full) = self.writers.iter().position(|writer| !writer.ledger.has_room_for(&first.change)) {
            return self.fold(full).await;
        }
        if let Err(error) = large_settles::await_room(&self.ctx, first).await {
            return self.let_small_ones_pass(error);
        }
        let unopened = logs_of(&first.change).find(|key| !self.tails.contains_key(key));
        if let Some(key) = unopened {
            return self.open_tail(key).await;
        }
        let mut replies = FuturesOrdered::new();
        let mut next = self.depart(0, None, &mut replies);
        while let Some((writer, plan)) = next {
            let follower = self.follow(writer, &plan, &mut replies);
            let Some(reply) = replies.next().await else { break };
            next = match follower {
                // First the follower: giving up on the one ahead would move that lane, and so let the follower in.
                Some((writer, plan)) if reply.is_err() => {
                    let Some(reply) = replies.next().await else { break };
                    match self.writers[writer].conclude(reply, plan.ledger.clone()).await {
                        Conclusion::Conflict | Conclusion::NotApplied(_) => _ = self.put_back(plan.members),
                        conclusion => self.act_on(conclusion, writer, plan, true).await?,
                    }
                    None
                }
                follower => follower,
            };
            let conclusion = self.writers[writer].conclude(reply, plan.ledger.clone()).await;
            self.act_on(conclusion, writer, plan, next.is_some()).await?;
            self.waiting.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()));
        }
        Ok(())
    }

    fn is_link_trusted(&self) -> bool {
        self.ctx.store.session().borrow().link == self.trusted_link
    }

    /// Must come before any commit on a new connection. A restore may have left this lane as it was, and undone the claim
    /// that one of its settles relies on. A commit would also replace the witness's evidence of that.
    async fn look_for_rollback(&mut self) -> Result<()> {
        let link = self.ctx.store.session().borrow().link;
        if self.writers[0].witness.finds_lane_undone(&*self.ctx.store).await? {
            self.fenced.cancel();
        }
        self.trusted_link = link;
        Ok(())
    }

    /// For when a large settle has found no room. Gives the error back if only such settles are waiting.
    fn let_small_ones_pass(&mut self, error: Error) -> Result<()> {
        let is_large = |member: &Member| member.large_settle_bytes().is_some();
        if error.kind() != ErrorKind::StoreFull {
            return Err(error);
        }
        if !std::mem::replace(&mut self.has_warned_of_room, true) {
            tracing::warn!(%error, "a large result or error waits for room before its message is settled");
        }
        self.waiting.make_contiguous().sort_by_key(is_large);
        if self.waiting.front().is_some_and(is_large) { Err(error) } else { Ok(()) }
    }

    /// Sends a second transaction that can only commit after `ahead`, if the load calls for it and the store allows.
    /// ZooKeeper prepares one while it applies another. With other publishers about, it is kept busy anyway.
    fn follow(&mut self, writer: usize, ahead: &Plan, replies: &mut Replies) -> Option<(usize, Plan)> {
        let is_loaded = self.waiting.len() as u64 >= self.ctx.bucket_size / 4
            || self.waiting.iter().flat_map(|member| &member.change.ops).map(|op| op.load().bytes).sum::<usize>()
                >= FOLLOW_BYTES;
        let is_alone = ahead.tails.keys().all(|key| self.tails.get(key).is_some_and(|tail| !tail.is_shared));
        if self.writers.len() < 2 || !is_loaded || !is_alone {
            return None;
        }
        let mut tails = ahead.tails.clone();
        for key in &ahead.rolled {
            let tail = tails.get_mut(key)?;
            tail.version = self.ctx.store.next_version(tail.version)?;
        }
        let after = self.writers[writer].sent_has_committed()?;
        let follower = self.depart(1 - writer, Some((after, &tails)), replies)?;
        tracing::trace!("sent a second transaction behind the first");
        Some(follower)
    }

    /// Sends as many waiting members as fit. A follower comes with its condition, and the tails as they will then be.
    fn depart(&mut self, writer: usize, follows: Option<(Op, &Tails)>, replies: &mut Replies) -> Option<(usize, Plan)> {
        let ledger = &self.writers[writer].ledger;
        let mut batch = Batch::new(&self.ctx, &self.known_shards, ledger.clone());
        while let Some(next) = self.waiting.front() {
            if next.would_overtake() {
                self.waiting.pop_front().into_iter().for_each(|member| member.finish(Err(Rejection::Outdated)));
                continue;
            }
            let goes_alone = next.strikes >= STRIKES_TO_GO_ALONE || next.change.goes_alone;
            let tail = |key| follows.as_ref().and_then(|(_, tails)| tails.get(&key)).or(self.tails.get(&key));
            if logs_of(&next.change).any(|key| tail(key).is_none()) || (goes_alone && !batch.is_empty()) {
                break;
            }
            if !large_settles::take_room(&self.ctx, next) {
                break;
            }
            let is_first = batch.is_empty() && ledger.has_room_for(&next.change);
            match self.waiting.pop_front().and_then(|member| batch.add(member, tail)) {
                Some(member) if is_first => {
                    let error = Error::new(
                        ErrorKind::TooLarge,
                        "it does not fit one transaction of the store, which takes about 900 KiB in all and, on etcd, about 110 conditions",
                    );
                    member.finish(Err(Rejection::Failed(error)));
                }
                Some(member) => {
                    self.waiting.push_front(member);
                    break;
                }
                None if goes_alone => break,
                None => {}
            }
        }
        if batch.is_empty() {
            return None;
        }
        let (mut ops, plan) = batch.finish();
        self.ctx.meters.batch_size.record(plan.members.len() as f64);
        ops.splice(..0, follows.map(|(after, _)| after));
        let then_read = plan.members.iter().flat_map(|(member, _)| &member.change.then_read).cloned().collect();
        replies.push_back(self.writers[writer].send(ops, then_read, &plan.ledger));
        Some((writer, plan))
    }

    async fn act_on(&mut self, conclusion: Conclusion, writer: usize, plan: Plan, is_followed: bool) -> Result<()> {
        match conclusion {
            Conclusion::Committed { number, details } => self.committed(plan, number, details, is_followed).await,
            Conclusion::Conflict => {
                let sent = self.put_back(plan.members);
                self.diagnose(writer, sent, plan.tails.into_keys().collect()).await?;
            }
            Conclusion::NotApplied(error) => {
                let sent = self.put_back(plan.members);
                if error.is_transient() || self.waiting.iter().take(sent).any(Member::is_insistent) {
                    return Err(error);
                }
                self.waiting.drain(..sent).for_each(|member| member.finish(Err(Rejection::Failed(error.clone()))));
            }
            Conclusion::FencedInDoubt => {
                self.fenced.cancel();
                let rejection = Rejection::unknown("the reply was lost, and this client was then given up for dead");
                plan.members.into_iter().for_each(|(member, _)| member.finish(Err(rejection.clone())));
            }
        }
        Ok(())
    }

    /// Returns how many there were.
    fn put_back(&mut self, members: Vec<(Member, Buckets)>) -> usize {
        let count = members.len();
        for (member, _) in members.into_iter().rev() {
            member.mark_waiting();
            self.waiting.push_front(member);
        }
        count
    }

    async fn committed(&mut self, mut plan: Plan, commit: u64, mut details: Option<Committed>, is_followed: bool) {
        if self.known_shards.len() >= MAX_CACHED {
            self.known_shards.clear();
        }
        self.known_shards.extend(plan.shards);
        self.locks.fetch_add(
            plan.members
                .iter()
                .flat_map(|(member, _)| member.change.parts())
                .map(|part| part.tally.count(Row::Locks))
                .sum(),
            Ordering::SeqCst,
        );
        let mut nodes = details.as_mut().and_then(|details| details.read.take()).map(Vec::into_iter);
        for (member, buckets) in plan.members {
            let read = nodes.as_mut().map(|nodes| nodes.take(member.change.then_read.len()).collect());
            member.finish(Ok(Applied { commit, buckets, read }));
        }
        let Some(details) = details else {
            self.tails.retain(|key, _| !plan.tails.contains_key(key));
            return;
        };
        for (key, &version) in plan.rolled.iter().zip(&details.updated) {
            plan.tails.entry(*key).and_modify(|tail| tail.version = version);
        }
        for (key, mut tail) in plan.tails {
            let filled = details.appended.iter().find(|(dir, _)| *dir == tail.bucket.messages);
            tail.counted(filled.map_or(0, |&(_, filled)| filled));
            // Closing a full bucket along with the next appends saves a write. But there may be none, and if others
            // append here too, all but one of those large transactions would be lost.
            let is_busy = !self.waiting.is_empty() || !self.incoming.is_empty();
            if tail.filled >= self.ctx.bucket_size && !is_followed && (tail.is_shared || !is_busy) {
                self.tails.remove(&key);
                let mut ops = tail.roll().0.to_vec();
                ops.push(Op::exists(key.0.wake()));
                // If this fails, whoever appends next sees the bucket full.
                let _ = self.ctx.store.commit(&ops).await;
            } else {
                self.tails.insert(key, tail);
            }
        }
    }

    async fn open_tail(&mut self, key: LogKey) -> Result<()> {
        if self.tails.len() >= MAX_CACHED {
            self.tails.clear();
        }
        let rejection = match Tail::open(&*self.ctx.store, key.0, key.1).await {
            Ok(Some(tail)) => {
                self.tails.insert(key, tail);
                return Ok(());
            }
            Ok(None) => Rejection::QueueGone,
            // Not even a settle waits for a damaged log, or it would hold up those of every other.
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                tracing::error!(%error, "nothing can enter this log");
                Rejection::Failed(error)
            }
            Err(error) => return Err(error),
        };
        self.refuse(|member| logs_of(&member.change).any(|log| log == key), &rejection);
        Ok(())
    }

    fn refuse(&mut self, picks: impl Fn(&Member) -> bool, rejection: &Rejection) {
        let (refused, others) = self.waiting.drain(..).partition(picks);
        self.waiting = others;
        refused.into_iter().for_each(|member: Member| member.finish(Err(rejection.clone())));
    }

    /// Counting reads every lane that has counts. So where those are many, one that has gone quiet hands in its own.
    /// Returns whether that has to be tried again.
    async fn fold_if_crowded(&mut self) -> Result<bool> {
        let is_open = |writer: &Writer| !writer.ledger.is_empty();
        if !self.writers.iter().any(is_open) || !self.ctx.crowd.has_many_open_lanes(&*self.ctx.store).await? {
            return Ok(false);
        }
        if !self.is_link_trusted() {
            return self.look_for_rollback().await.map(|()| true);
        }
        tracing::trace!("a quiet lane hands in its counts");
        for writer in 0..self.writers.len() {
            if is_open(&self.writers[writer]) {
                self.fold(writer).await?;
            }
        }
        Ok(self.writers.iter().any(is_open))
    }

    /// Empties the ledger into the queues' totals.
    async fn fold(&mut self, writer: usize) -> Result<()> {
        match self.writers[writer].fold().await? {
            Conclusion::Committed { .. } => {}
            Conclusion::Conflict => self.diagnose(writer, 0, Vec::new()).await?,
            Conclusion::NotApplied(error) => return Err(error),
            Conclusion::FencedInDoubt => self.fenced.cancel(),
        }
        Ok(())
    }
}
