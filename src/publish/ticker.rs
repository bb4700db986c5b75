//! Publishes the ticks of a queue's schedules. Each tick is published in the same transaction that records it in the
//! schedule, so any number of consumers may try, and only one succeeds.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::timeout;

use super::admission::{self, Admission, IfUnsealed, Need};
use crate::base::Result;
use crate::commit::Rejection;
use crate::context::LOOK_ANYWAY;
use crate::maintenance::{DigestStatus, Duty, FollowUp, QueueContext, Rank, free_if_expired};
use crate::message::{Change, Pointer, Schedule, transition};
use crate::schema::{Name, QueueId, Serials, codec};
use crate::store::{Freshness, Node, Op, Path, Store, Target};

const SCHEDULES_AT_ONCE: usize = 32;
/// How much longer a consumer waits for each consumer that is ranked before it, counting at most three.
const RANK_LAG: Duration = Duration::from_millis(100);
const TRY_AGAIN_MS: u64 = 1000;

/// The queue's schedules, in the order of their names. A schedule that cannot be read is reported and left out.
pub(crate) async fn schedules(store: &(dyn Store + 'static), queue: QueueId) -> Result<Vec<Schedule>> {
    let mut names = codec::parse_names(
        &queue.crons(),
        &store.list(&queue.crons(), Freshness::Monotonic).await?,
        Name::from_escaped,
    );
    names.sort();
    let mut found = Vec::new();
    for names in names.chunks(SCHEDULES_AT_ONCE) {
        let paths: Vec<Path> = names.iter().map(|name| queue.cron(name)).collect();
        let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
        found.extend(paths.iter().zip(nodes).filter_map(|(path, node)| decode(path, &node?)));
    }
    Ok(found)
}

fn decode(path: &Path, node: &Node) -> Option<Schedule> {
    let check = |schedule: Schedule| schedule.checked().map_err(|cause| codec::unreadable(path, cause));
    codec::or_report(codec::decode(path, node).and_then(check))
}

/// The duty that publishes the ticks of one queue's schedules.
pub(crate) struct Ticker<'a> {
    queue_ctx: QueueContext<'a>,
    /// When each schedule must next be checked.
    next_ms: BTreeMap<Name, u64>,
    serials: Serials,
    is_held_up: bool,
}

impl Duty for Ticker<'_> {
    const WHAT: &'static str = "publish the ticks of schedules";

    async fn work_and_wait(&mut self, rank: &Rank) -> Result<()> {
        let QueueContext { ctx, queue, .. } = self.queue_ctx;
        let mut changed = std::pin::pin!(timeout(LOOK_ANYWAY, ctx.store.watch(Target::Node(queue.crons())).await?));
        self.read_schedules().await?;
        loop {
            let lag_ms = rank.lag(RANK_LAG).as_millis() as u64;
            self.tick_due(lag_ms).await?;
            let left =
                self.next_ms.values().min().map(|next| next.saturating_add(lag_ms).saturating_sub(ctx.env.now_ms()));
            if timeout(left.map_or(LOOK_ANYWAY, Duration::from_millis), &mut changed).await.is_ok() {
                return Ok(());
            }
        }
    }
}

impl<'a> Ticker<'a> {
    pub(crate) fn new(queue_ctx: QueueContext<'a>) -> Self {
        Self { queue_ctx, next_ms: BTreeMap::new(), serials: Serials::default(), is_held_up: false }
    }

    pub(crate) async fn run_once(&mut self) -> Result<()> {
        self.read_schedules().await?;
        self.tick_due(0).await
    }

    async fn read_schedules(&mut self) -> Result<()> {
        self.next_ms.clear();
        for schedule in schedules(&*self.queue_ctx.ctx.store, self.queue_ctx.queue).await? {
            let next = schedule.calendar()?.ticks_after(schedule.done_until_ms).next();
            self.next_ms.extend(schedule.name().ok().zip(next));
        }
        Ok(())
    }

    async fn tick_due(&mut self, lag_ms: u64) -> Result<()> {
        let cutoff = self.queue_ctx.ctx.env.now_ms().saturating_sub(lag_ms);
        while let Some(name) = self.next_ms.iter().find(|&(_, &next)| next <= cutoff).map(|(name, _)| name.clone()) {
            let next = match self.tick(&name, cutoff).await {
                Err(error) if !error.is_transient() => {
                    if !std::mem::replace(&mut self.is_held_up, true) {
                        tracing::warn!(schedule = ?name, %error, "cannot publish a tick; trying again");
                    }
                    Some(cutoff + TRY_AGAIN_MS)
                }
                next => next?,
            };
            self.next_ms.remove(&name);
            self.next_ms.extend(next.map(|next| (name, next)));
        }
        Ok(())
    }

    /// Publishes or skips the schedule's first due tick, and returns when to check the schedule again.
    async fn tick(&mut self, name: &Name, now_ms: u64) -> Result<Option<u64>> {
        let QueueContext { ctx, queue, presence, chores } = self.queue_ctx;
        let path = queue.cron(name);
        let ([Some(dir), Some(node)], []) =
            ctx.store.view([queue.crons(), path.clone()], [], Freshness::Monotonic).await?
        else {
            return Ok(None);
        };
        let Some(mut schedule) = decode(&path, &node) else { return Ok(None) };
        let calendar = schedule.calendar()?;
        let next = calendar.ticks_after(schedule.done_until_ms).next();
        if next.is_none_or(|next| next > now_ms) {
            return Ok(next);
        }
        let tick = calendar.due(schedule.done_until_ms, now_ms, schedule.catch_up as usize).pop_front();
        let published = match tick {
            Some(tick) => self.message(&schedule, tick).await?,
            None => None,
        };
        schedule.done_until_ms = tick.unwrap_or(now_ms);
        schedule.last_tick_ms = tick.filter(|_| published.is_some()).or(schedule.last_tick_ms);

        let mut change = published.unwrap_or_else(|| Change::new(queue));
        // A schedule that is removed and added again is back at its first version, so the directory's version is checked
        // too.
        let guard = Op::Check { path: queue.crons(), version: Some(dir.version) };
        change.extend([guard, Op::Update { path, data: codec::encode(&schedule), version: Some(node.version) }]);
        chores.follow_up(&FollowUp::of(&change));
        match presence.owner().await?.publish(change, None).outcome().await {
            Ok(_) => {
                self.is_held_up = false;
                Ok(calendar.ticks_after(schedule.done_until_ms).next())
            }
            Err(Rejection::Failed(error)) => Err(error),
            Err(_) => {
                tracing::trace!("lost a race for a tick");
                Ok(next)
            }
        }
    }

    /// The change that publishes a tick's message. Returns `None` if the previous tick's message is unfinished, or the
    /// queue is gone.
    async fn message(&mut self, schedule: &Schedule, tick_ms: u64) -> Result<Option<Change>> {
        let (QueueContext { ctx, queue, .. }, draft) = (self.queue_ctx, schedule.draft(tick_ms)?);
        if let Some(path) = draft.digest().map(|digest| queue.digest(digest))
            && let Some(node) = ctx.store.read(&path, Freshness::Monotonic).await?
            && let (last, digest) = Pointer::decode(&path, &node)?
            && free_if_expired(self.queue_ctx, last, &digest).await? == DigestStatus::Held
        {
            tracing::debug!(schedule = ?schedule.name, "skipping a tick, because the last is unfinished");
            return Ok(None);
        }
        ctx.take_space_to_publish(draft.bytes()).await?;
        let admitted = admission::admit(ctx, queue, Need::of(&draft), Need::default(), IfUnsealed::Admit).await?;
        let Admission::Granted(room) = admitted else { return Ok(None) };
        let (change, _) = transition::publish(queue, &draft, self.serials.next(&*ctx.env), ctx.env.now_ms(), None);
        Ok(Some(change.under(&room.control)))
    }
}
