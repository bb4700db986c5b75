//! The usher: ends the wait of messages whose turn on their key has come, or whose parents have ended.
//!
//! Publishers only append to the waiting log, and settles only leave notes, so neither can conflict. The usher puts the
//! [`arrivals`] in [`lines`], and moves those on by the notes. Each round is one transaction, conditional on one node
//! that every other change to a waiting message touches. So any client may be the usher, and several may try.

mod arrivals;
mod budget;
mod dependents;
mod lines;
mod turns;

use std::time::Duration;

use futures::future::select_all;
use tokio::time::{sleep, timeout};

use self::arrivals::Arrivals;
use self::budget::Budget;
use self::lines::Lines;
pub(crate) use self::lines::{awaited_parent, key_holder};
use super::{Helper, Setbacks};
use crate::codec;
use crate::context::LOOK_ANYWAY;
use crate::error::{Error, Result};
use crate::layout::{Log, Place};
use crate::log::open_bucket;
use crate::message::{Change, MessageId, Note, Stored, transition};
use crate::owner::Rejection;
use crate::rules::{Notices, Rules};
use crate::store::{Child, Freshness, Op, Path, Target, Watch};

/// How much longer each consumer waits than the one ranked before it, up to the third.
const RANK_LAG: Duration = Duration::from_millis(100);
const NOTES_PER_READ: usize = 32;
const NOTES_AT_ONCE: usize = 256;
const ENDS_AT_ONCE: usize = 1024;

pub(crate) struct Usher<'a> {
    helper: Helper<'a>,
    /// The guard's commit as of which `lines` and `arrivals` hold.
    known_at: Option<u64>,
    lines: Lines,
    arrivals: Arrivals,
    /// About how many messages a round can admit, and so should read.
    appetite: usize,
    /// Whether the last round only passed over messages that were removed, and has more of that to do.
    pub is_skipping: bool,
}

/// One transaction in the making.
struct Round<'a> {
    change: Change,
    budget: Budget<'a>,
    /// Still to be done. What is left goes in a note of its own.
    work: Note,
    /// The messages that it makes dead, and why.
    buried: Vec<(MessageId, String)>,
    now_ms: u64,
}

impl Round<'_> {
    fn has_enough_work(&self) -> bool {
        self.work.ends.len() + self.work.dependents.len() >= ENDS_AT_ONCE
    }

    fn admit(&mut self, helper: Helper<'_>, message: &Stored, turn: Option<u64>) {
        self.end_wait(helper, message, transition::admit(message, turn, self.now_ms));
    }

    fn bury(&mut self, helper: Helper<'_>, message: &Stored, reason: String) {
        self.end_wait(helper, message, transition::bury_waiting(message, &reason, &helper.ctx.host, self.now_ms));
        self.buried.push((message.id(), reason));
    }

    fn end_wait(&mut self, helper: Helper<'_>, message: &Stored, change: Change) {
        self.budget.spend_on(&change);
        self.change.join(change);
        helper.trimmer.note(&message.slot.bucket);
    }
}

/// Sets one of the queue's notices, unless it is set, and has the consumers read them again.
async fn give_notice(Helper { ctx, queue, .. }: Helper<'_>, notice: fn(&mut Notices) -> &mut bool) -> Result<()> {
    loop {
        let mut rules =
            Rules::read(&*ctx.store, queue).await?.ok_or_else(|| Error::unavailable("the queue is gone"))?;
        if std::mem::replace(notice(&mut rules.notices), true)
            || ctx.store.try_commit(&[rules.update(queue), Op::touch(queue.wake())]).await?
        {
            return Ok(());
        }
    }
}

impl<'a> Usher<'a> {
    pub(crate) fn new(helper: Helper<'a>) -> Self {
        Self {
            helper,
            known_at: None,
            lines: Lines::new(helper.queue),
            arrivals: Arrivals::default(),
            appetite: 256,
            is_skipping: false,
        }
    }

    /// `rank` is how many consumers come before this one. It steps in only if none of them does.
    pub(crate) async fn run(&mut self, rank: impl Fn() -> usize, mut setbacks: Setbacks<'_>) {
        loop {
            setbacks.note(self.work_and_wait(&rank).await).await;
        }
    }

    async fn work_and_wait(&mut self, rank: &impl Fn() -> usize) -> Result<()> {
        let Helper { ctx, queue, .. } = self.helper;
        if rank() > 0 {
            let guard = async || ctx.store.read(&queue.ends(), Freshness::Monotonic).await;
            let before = guard().await?;
            sleep(RANK_LAG * rank().min(3) as u32).await;
            if guard().await? != before {
                return Ok(());
            }
        }
        if self.catch_up(rank).await? {
            let watches = self.arm().await?;
            if self.catch_up(rank).await? {
                let _ = timeout(LOOK_ANYWAY, select_all(watches)).await;
            }
        }
        Ok(())
    }

    /// `false` if it has lost a race to one that is ranked before it, and must not go on racing.
    async fn catch_up(&mut self, rank: &impl Fn() -> usize) -> Result<bool> {
        while self.run_once().await? {
            if self.known_at.is_none() && rank() > 0 {
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn arm(&self) -> Result<Vec<Watch>> {
        let Helper { ctx, queue, .. } = self.helper;
        let (store, log) = (&ctx.store, queue.log(Log::Waiting));
        let (notes, roll) = tokio::try_join!(biased; store.watch(Target::Additions(queue.ends())), store.watch(Target::Node(log.clone())))?;
        let mut watches = vec![notes, roll];
        if let Some(Ok(bucket)) = store.read(&log, Freshness::Monotonic).await?.map(|head| open_bucket(&log, &head)) {
            watches.push(
                store.watch(Target::Additions(queue.bucket(Place { log: Log::Waiting, bucket }).messages)).await?,
            );
        }
        Ok(watches)
    }

    /// One round. Returns whether there was anything to do.
    pub(crate) async fn run_once(&mut self) -> Result<bool> {
        let Helper { ctx, queue, presence, .. } = self.helper;
        let nodes = [queue.ends(), queue.lines(), queue.wake()];
        let ([Some(guard), Some(cursor), Some(_)], [notes]) =
            ctx.store.view(nodes, [queue.ends()], Freshness::Monotonic).await?
        else {
            return Ok(false);
        };
        if self.known_at.take() != Some(guard.commit) {
            (self.lines, self.arrivals) = (Lines::new(queue), Arrivals::from(&queue.lines(), &cursor));
        }
        let mut round = Round {
            change: Change::new(queue),
            budget: Budget::new(&*ctx.store),
            work: Note::default(),
            buried: Vec::new(),
            now_ms: ctx.env.now_ms(),
        };
        self.take_notes(&notes, &mut round).await?;
        let cursor = self.arrivals.line_up(self.helper, &mut self.lines, &mut round).await?;
        if round.change.ops.is_empty() && cursor.is_none() {
            self.known_at = Some(guard.commit);
            return Ok(false);
        }
        self.lines.load_for(&*ctx.store, &round.work.ends).await?;
        dependents::call_up(&mut self.lines, &mut round);
        dependents::review(self.helper, &mut self.lines, &mut round).await?;
        turns::pass(self.helper, &mut self.lines, &mut round, &mut self.appetite).await?;

        let Round { mut change, work, buried, .. } = round;
        self.is_skipping = change.appends.is_none() && !work.ends.is_empty();
        change.ops.push(Op::Update { path: queue.ends(), data: guard.data, version: Some(guard.version) });
        change.ops.extend(cursor.map(|data| Op::WriteOwned { path: queue.lines(), data, is_new: false }));
        change.ops.extend(self.lines.flush().into_iter().chain(work.leave(queue, &*ctx.env)));
        change.makes_dirs = true;
        ctx.room_to_claim.open(&*ctx.store).await?;
        ctx.room_to_claim.spend(change.ops.len() / 2, change.parts().map(Change::stored_bytes).sum());
        match presence.owner().await?.publish(change, None).outcome().await {
            Ok(applied) => {
                self.known_at = Some(applied.commit);
                buried.iter().for_each(|(id, reason)| tracing::warn!(%id, reason, "a message is dead"));
            }
            Err(Rejection::Failed(error)) => return Err(error),
            Err(_) => tracing::trace!("lost a race to usher"),
        }
        Ok(true)
    }

    /// Those that cannot be read stay, and hold up no others.
    async fn take_notes(&self, listing: &[Child], round: &mut Round<'_>) -> Result<()> {
        let Helper { ctx, queue, .. } = self.helper;
        for children in listing.chunks(NOTES_PER_READ) {
            let paths: Vec<Path> = children.iter().map(|child| queue.ends().join(&child.name)).collect();
            for (path, node) in paths.iter().zip(ctx.store.read_all(&paths, Freshness::Monotonic).await?) {
                let note = node
                    .filter(|_| !round.has_enough_work())
                    .and_then(|node| codec::or_report(codec::decode::<Note>(path, &node)));
                let Some(Note { ends, dependents }) = note else { continue };
                round.work.ends.extend(ends);
                round.work.dependents.extend(dependents);
                let delete = Op::DeleteOwned { path: path.clone() };
                round.budget.spend_on_op(&delete, 0);
                round.change.ops.push(delete);
            }
            if round.has_enough_work() || round.change.ops.len() >= NOTES_AT_ONCE {
                break;
            }
        }
        Ok(())
    }
}
