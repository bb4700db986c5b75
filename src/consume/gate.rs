//! Keeps all the consumers of a queue within its `max_running` and its `rate`.
//!
//! Under a limit, each claim updates the gate's node, on condition of the version that was read before the locks were
//! counted. So the claim commits only if no lock has been taken since the count. No permit is stored: the free permits are
//! `max_running` less the number of locks.

use std::task::Context;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::source::Source;
use crate::base::Result;
use crate::context::LOOK_ANYWAY;
use crate::counts::QueueCounts;
use crate::message::Row;
use crate::schema::{Rate, Settings, codec};
use crate::store::{Freshness, Node, Op, Path, Store, Target, Version, Watch};

/// A high rate needs more than one message in each claim, so the messages that the rate allows in this much time may start
/// at once.
const BURST_US: u64 = 50_000;

/// What the gate's node holds.
#[derive(Clone, PartialEq, prost::Message)]
struct GateRecord {
    /// When the last message was due to start, by its consumer's clock.
    #[prost(uint64, tag = "1")]
    last_start_us: u64,
}

/// One feed's view of its queue's gate.
#[derive(Default)]
pub(super) struct Gate {
    shut_until: Option<Instant>,
    /// The watch that fires when a permit comes free under `max_running`.
    vacancy: Option<Watch>,
    /// The queue's `wake` node, as of the feed's last restart.
    woken: Option<Node>,
    /// The number of the last commit to the gate's node, and when this feed first saw that commit.
    seen: Option<(u64, Instant)>,
}

/// Permission to claim up to `most` messages.
pub(super) struct Permit {
    pub most: usize,
    path: Path,
    version: Version,
    last_start_us: u64,
    interval_us: u64,
}

impl Permit {
    pub(super) fn op(&self, claimed: usize) -> Op {
        let data = codec::encode(&GateRecord { last_start_us: self.last_start_us + self.interval_us * claimed as u64 });
        Op::Update { path: self.path.clone(), data, version: Some(self.version) }
    }

    /// Corrects the gate so that only the `starting` messages count against the rate, unless another claim has committed
    /// since `commit`. Otherwise a series of expired messages would hold up the queue for one interval each.
    pub(super) async fn refund(mut self, store: &(dyn Store + 'static), commit: u64, starting: usize) -> Result<()> {
        if self.interval_us > 0
            && let Some(node) = store.read(&self.path, Freshness::Monotonic).await?.filter(|node| node.commit == commit)
        {
            self.version = node.version;
            store.try_commit(&[self.op(starting)]).await?;
        }
        Ok(())
    }
}

impl Gate {
    /// When to ask again, if the gate has refused a permit.
    pub(super) fn shut_until(&self) -> Option<Instant> {
        self.shut_until.filter(|&until| until > Instant::now())
    }

    /// The feed has gone back to the start, and `woken` is the queue's `wake` node as of then.
    pub(super) fn restart(&mut self, woken: Option<Node>) {
        (self.shut_until, self.woken) = (None, woken);
    }

    /// Whether a permit may have come free.
    pub(super) fn poll_vacancy(&mut self, cx: &mut Context<'_>) -> bool {
        let has_fired = self.vacancy.take_if(|watch| watch.poll_unpin(cx).is_ready()).is_some();
        if has_fired {
            self.shut_until = None;
        }
        has_fired
    }

    /// Asks for a permit, and returns `None` if nothing may be claimed yet. A watch for a free permit is set only if
    /// `waits` is true.
    pub(super) async fn ask(&mut self, source: &Source, settings: &Settings, waits: bool) -> Result<Option<Permit>> {
        let (store, path) = (source.store(), source.queue().gate());
        let node = store.read(&path, Freshness::Monotonic).await?.ok_or_else(|| source.destroyed())?;
        let mut permit = Permit { most: usize::MAX, version: node.version, last_start_us: 0, interval_us: 0, path };
        if let Some(rate) = settings.rate {
            self.limit_to_rate(&mut permit, rate, &node, source.engine.ctx.env.now_ms() * 1000);
        }
        if let Some(limit) = settings.max_running.filter(|_| permit.most > 0) {
            permit.most = permit.most.min(self.how_many_more_may_run(source, limit, waits).await?);
        }
        Ok((permit.most > 0).then_some(permit))
    }

    /// Lowers `permit` to the starts that the rate has allowed since the last start. If that is none, shuts the gate until the next.
    fn limit_to_rate(&mut self, permit: &mut Permit, rate: Rate, gate: &Node, now_us: u64) {
        let (now, interval_us) = (Instant::now(), rate.interval_us());
        let since = self.seen.filter(|&(commit, _)| commit == gate.commit).map_or(now, |(_, since)| since);
        self.seen = Some((gate.commit, since));
        let stored = codec::decode::<GateRecord>(&permit.path, gate).unwrap_or_default().last_start_us;
        // The last start came before this consumer heard of it, even if a clock that runs ahead recorded a later time.
        let last_us = stored.min(now_us.saturating_sub((now - since).as_micros() as u64));
        permit.last_start_us = last_us.max(now_us.saturating_sub(interval_us.max(BURST_US)));
        permit.interval_us = interval_us;
        permit.most = ((now_us - permit.last_start_us) / interval_us) as usize;
        if permit.most == 0 {
            self.shut_until = Some(now + Duration::from_micros(permit.last_start_us + interval_us - now_us));
        }
    }

    async fn how_many_more_may_run(&mut self, source: &Source, limit: u32, waits: bool) -> Result<usize> {
        let (store, queue) = (source.store(), source.queue());
        let counts = QueueCounts::take(&source.engine.ctx, queue).await?.ok_or_else(|| source.destroyed())?;
        let free = i64::from(limit).saturating_sub(counts.tally.count(Row::Locks)).max(0) as usize;
        if free == 0 {
            tracing::trace!("every permit is taken");
            match self.vacancy {
                // A permit may have come free just before the watch was set. So the gate stays open, and the feed
                // counts again.
                None if waits => self.vacancy = Some(store.watch(Target::Node(queue.vacancy())).await?),
                _ => self.shut_until = Some(Instant::now() + LOOK_ANYWAY),
            }
            return Ok(0);
        }
        // The free permit may come from a message that was released, and is back in its old place ahead of the feed's
        // candidates.
        if store.read(&queue.wake(), Freshness::Monotonic).await? != self.woken {
            source.ask_for_restart();
            return Ok(0);
        }
        Ok(free)
    }
}
