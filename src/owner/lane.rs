//! Group commit. A lane has one transaction in flight, and whatever waits when it ends goes in the next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::batch::{Batch, LogKey, Plan};
use super::conflict::{Finding, Findings, STRIKES_TO_GO_ALONE};
use super::ledger::Ledger;
use super::ticket::{Applied, Member, Rejection};
use super::writer::{Verdict, Writer};
use crate::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::log::Tail;
use crate::message::Change;
use crate::store::{Committed, Op, Path};
use crate::token::Generation;

/// How many waiting members are examined after a conflict, so that a run of duplicates is shed at once.
const EXAMINED: usize = 1024;
const STRIKES_TO_FAIL: u8 = 12;
/// Tails are only a cache, which must not grow with the number of queues ever used.
const MAX_TAILS: usize = 4096;
const DIRS_AT_ONCE: usize = 64;

pub(super) struct Lane {
    ctx: Arc<Context>,
    writer: Writer,
    incoming: mpsc::UnboundedReceiver<Member>,
    waiting: VecDeque<Member>,
    tails: BTreeMap<LogKey, Tail>,
    locks: Arc<AtomicI64>,
    fenced: CancellationToken,
}

impl Lane {
    /// The lane cancels `fenced` when it finds its node gone, and stops when anyone else does.
    pub(super) fn new(
        ctx: Arc<Context>,
        writer: Writer,
        locks: Arc<AtomicI64>,
        fenced: CancellationToken,
    ) -> (mpsc::UnboundedSender<Member>, Self) {
        let (sender, incoming) = mpsc::unbounded_channel();
        (sender, Self { ctx, writer, incoming, waiting: VecDeque::new(), tails: BTreeMap::new(), locks, fenced })
    }

    pub(super) async fn run(mut self, draining: CancellationToken) {
        let mut backoff = None;
        while self.gather(&draining).await {
            let Err(error) = self.step().await else {
                backoff = None;
                continue;
            };
            if !error.is_transient() {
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

    /// Waits until there is something to commit. `false` means that there never will be.
    async fn gather(&mut self, draining: &CancellationToken) -> bool {
        loop {
            if draining.is_cancelled() {
                self.incoming.close();
            }
            self.waiting.extend(std::iter::from_fn(|| self.incoming.try_recv().ok()));
            while self.take_first_if(|member| member.is_withdrawn()).is_some() {}
            if self.fenced.is_cancelled() || !self.waiting.is_empty() {
                return !self.fenced.is_cancelled();
            }
            tokio::select! {
                biased;
                member = self.incoming.recv() => match member {
                    Some(member) => self.waiting.push_back(member),
                    None => return false,
                },
                () = self.fenced.cancelled() => {}
                () = draining.cancelled(), if !self.incoming.is_closed() => {}
            }
        }
    }

    fn take_first_if(&mut self, condition: impl FnOnce(&Member) -> bool) -> Option<Member> {
        self.waiting.front().is_some_and(condition).then(|| self.waiting.pop_front())?
    }

    /// Commits the first waiting member and as many after it as fit, or removes one obstacle to that.
    async fn step(&mut self) -> Result<()> {
        let Some(first) = self.waiting.front() else { return Ok(()) };
        let queue = first.change.queue;
        if !self.writer.ledger.has_room_for(queue) {
            return self.fold().await;
        }
        if let Some(key) = log_of(&first.change).filter(|key| !self.tails.contains_key(key)) {
            return self.open_tail(key).await;
        }
        let (ops, plan) = self.assemble();
        if plan.members.is_empty() {
            return Ok(());
        }
        let then_read: Vec<Path> =
            plan.members.iter().flat_map(|(member, _)| &member.change.then_read).cloned().collect();
        match self.writer.send(ops, &then_read, plan.ledger.clone()).await {
            Verdict::Committed { number, details } => self.committed(plan, number, details).await,
            Verdict::Conflict => {
                let sent = self.put_back(plan.members);
                self.diagnose(sent, plan.tails.into_keys().collect()).await
            }
            Verdict::NotApplied(error) => {
                let sent = self.put_back(plan.members);
                if error.kind() == ErrorKind::Refused && !self.waiting.iter().take(sent).any(Member::is_insistent) {
                    self.waiting.drain(..sent).for_each(|member| member.finish(Err(Rejection::Failed(error.clone()))));
                    return Ok(());
                }
                Err(error)
            }
            Verdict::FencedInDoubt => {
                self.fenced.cancel();
                let rejection = Rejection::unknown("the reply was lost, and this client was then given up for dead");
                plan.members.into_iter().for_each(|(member, _)| member.finish(Err(rejection.clone())));
                Ok(())
            }
        }
    }

    fn assemble(&mut self) -> (Vec<Op>, Plan) {
        let mut batch = Batch::new(&*self.ctx.store, self.ctx.bucket_size, self.writer.ledger.clone());
        while let Some(next) = self.waiting.front() {
            let goes_alone = next.strikes >= STRIKES_TO_GO_ALONE;
            let tail = log_of(&next.change).map(|key| self.tails.get(&key));
            if matches!(tail, Some(None)) || (goes_alone && !batch.is_empty()) {
                break;
            }
            let is_first = batch.is_empty() && self.writer.ledger.has_room_for(next.change.queue);
            match self.waiting.pop_front().and_then(|member| batch.add(member, tail.flatten())) {
                Some(member) if is_first => {
                    let error = Error::new(ErrorKind::TooLarge, "the change is too large for one transaction");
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
        batch.finish()
    }

    /// Returns how many there were.
    fn put_back(&mut self, members: Vec<(Member, u64)>) -> usize {
        let count = members.len();
        for (member, _) in members.into_iter().rev() {
            member.mark_waiting();
            self.waiting.push_front(member);
        }
        count
    }

    async fn committed(&mut self, mut plan: Plan, commit: u64, mut details: Option<Committed>) -> Result<()> {
        self.locks.fetch_add(plan.members.iter().map(|(member, _)| member.change.tally.locks).sum(), Ordering::SeqCst);
        let mut nodes = details.as_mut().and_then(|details| details.read.take()).map(Vec::into_iter);
        for (member, bucket) in plan.members {
            let read = nodes.as_mut().map(|nodes| nodes.take(member.change.then_read.len()).collect());
            member.finish(Ok(Applied { commit, bucket, read }));
        }
        let Some(details) = details else {
            self.tails.retain(|key, _| !plan.tails.contains_key(key));
            return Ok(());
        };
        for (key, &version) in plan.rolled.iter().zip(&details.updated) {
            plan.tails.entry(*key).and_modify(|tail| tail.rolled_to(version));
        }
        for (key, mut tail) in plan.tails {
            let filled = details.appended.iter().find(|(dir, _)| *dir == tail.bucket.messages);
            tail.counted(filled.map_or(0, |&(_, filled)| filled));
            // Closing a full bucket along with the next appends saves a write. But there may be none, and if others
            // append here too, all but one of those large transactions would be lost.
            let is_busy = !self.waiting.is_empty() || !self.incoming.is_empty();
            if tail.filled >= self.ctx.bucket_size && (tail.is_shared || !is_busy) {
                self.tails.remove(&key);
                let mut ops = tail.roll().0.to_vec();
                ops.push(Op::exists(key.0.wake()));
                // If this fails, whoever appends next sees the bucket full.
                let _ = self.ctx.store.commit(&ops).await;
            } else {
                self.tails.insert(key, tail);
            }
        }
        Ok(())
    }

    async fn open_tail(&mut self, key: LogKey) -> Result<()> {
        if self.tails.len() >= MAX_TAILS {
            self.tails.clear();
        }
        if let Some(tail) = Tail::open(&*self.ctx.store, key.0, key.1).await? {
            self.tails.insert(key, tail);
            return Ok(());
        }
        let (gone, others) = self.waiting.drain(..).partition(|member| member.change.queue == key.0);
        self.waiting = others;
        gone.into_iter().for_each(|member: Member| member.finish(Err(Rejection::QueueGone)));
        Ok(())
    }

    /// Empties the ledger into the queues' totals.
    async fn fold(&mut self) -> Result<()> {
        let ops = self.writer.ledger.fold(&*self.ctx.store).await?;
        match self.writer.send(ops, &[], Ledger::default()).await {
            Verdict::Committed { .. } => {}
            Verdict::Conflict => self.diagnose(0, Vec::new()).await?,
            Verdict::NotApplied(error) => return Err(error),
            Verdict::FencedInDoubt => self.fenced.cancel(),
        }
        Ok(())
    }

    /// Deals with the causes of a conflict in a transaction of the first `sent` members, which appended to `logs`.
    async fn diagnose(&mut self, sent: usize, logs: Vec<LogKey>) -> Result<()> {
        let guards: Vec<(LogKey, Op)> =
            logs.into_iter().filter_map(|key| Some((key, self.tails.get(&key)?.guard()))).collect();
        let extra: Vec<Path> = guards.iter().map(|(_, op)| op.path()).chain([&self.writer.path]).cloned().collect();
        let is_last_resort = self.waiting.front().is_some_and(|member| member.strikes >= STRIKES_TO_GO_ALONE);
        let examined = if is_last_resort { sent } else { EXAMINED.min(self.waiting.len()) };
        let findings = Findings::read(&*self.ctx.store, self.waiting.iter().take(examined), extra).await?;
        if !self.writer.owns(findings.node(&self.writer.path)) {
            self.fenced.cancel();
            return Ok(());
        }

        let mut is_explained = false;
        for (key, _) in guards.iter().filter(|(_, guard)| !findings.holds(guard)) {
            self.tails.remove(key);
            is_explained = true;
        }
        let (mut kept, mut dirs) = (Vec::new(), BTreeSet::new());
        for (position, mut member) in self.waiting.drain(..examined).enumerate() {
            let finding = findings.judge(&mut member);
            is_explained |= position < sent && !matches!(finding, Finding::Sound);
            match finding {
                Finding::Rejected(rejection) => member.finish(Err(rejection)),
                Finding::NeedsDirs(missing) => {
                    dirs.extend(missing.into_iter().map(|dir| (member.change.queue, dir)));
                    kept.push(member);
                }
                Finding::Sound | Finding::Mended => kept.push(member),
            }
        }
        kept.into_iter().rev().for_each(|member| self.waiting.push_front(member));
        let has_made_dirs = self.make_dirs(dirs.into_iter().collect()).await?;
        if !is_explained || !has_made_dirs {
            self.strike(sent);
        }
        Ok(())
    }

    /// `false` if not even one could be made.
    async fn make_dirs(&self, dirs: Vec<(Generation, Path)>) -> Result<bool> {
        let mut has_progressed = dirs.is_empty();
        for dirs in dirs.chunk_by(|a, b| a.0 == b.0).flat_map(|dirs| dirs.chunks(DIRS_AT_ONCE)) {
            let creates = dirs.iter().map(|(_, dir)| Op::create_dir(dir.clone()));
            let ops: Vec<Op> = creates.chain([Op::exists(dirs[0].0.wake())]).collect();
            has_progressed |= self.ctx.store.try_commit(&ops).await?;
        }
        Ok(has_progressed)
    }

    /// A cause can vanish before it is read. One that is never found must not hold up the lane for ever.
    fn strike(&mut self, sent: usize) {
        self.waiting.iter_mut().take(sent).for_each(|member| member.strikes += 1);
        if let Some(member) = self.take_first_if(|member| member.strikes >= STRIKES_TO_FAIL) {
            let cause = "the store keeps refusing this change; were the queue's nodes changed by hand?";
            tracing::error!(queue = %member.change.queue, "{cause}");
            member.finish(Err(Rejection::Failed(Error::new(ErrorKind::Unreadable, cause))));
        }
    }
}

fn log_of(change: &Change) -> Option<LogKey> {
    change.append.as_ref().map(|append| (change.queue, append.log))
}
