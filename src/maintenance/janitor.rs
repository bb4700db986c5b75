//! The janitor: the background task that does a client's [chores](super::chores).

use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::chores::{Chore, Chores};
use super::completed::evict;
use super::duty::{DutyPass, QueueContext};
use super::waiting::WaitScheduler;
use super::{budget, cancels, tombstones};
use crate::base::{Error, ErrorKind};
use crate::context::Context;
use crate::counts::QueueCounts;
use crate::log;
use crate::owner::Presence;
use crate::schema::QueueId;
use crate::schema::codec::warn_once;

/// The least pause before a pass. It is long enough that a bucket which is being drained is checked once or twice, and
/// not once for each message.
const PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Janitor<'a> {
    pub ctx: &'a Context,
    pub presence: &'a Presence,
    pub chores: &'a Chores,
}

impl Janitor<'_> {
    /// Does chores as they are added. Once `stop` is cancelled, returns between passes.
    pub(crate) async fn run(&self, stop: &CancellationToken) {
        let mut pause = PAUSE;
        let next_pass = async |pause| {
            self.chores.added().await;
            tokio::time::sleep(pause).await;
        };
        while stop.run_until_cancelled(next_pass(pause)).await.is_some() {
            let began = Instant::now();
            self.tidy_up().await;
            // Skipping many completed messages whose results are still needed is slow, and must not take most of the
            // time.
            pause = (began.elapsed() * 4).clamp(PAUSE, 8 * PAUSE);
            let mut queues = self.take_queues_with_waiting();
            stop.run_until_cancelled(self.move_unattended(&mut queues)).await;
            // If `stop` interrupted the work, the remaining queues get the round that the client makes when it closes.
            queues.into_iter().for_each(|queue| self.chores.add(queue, Chore::MoveWaiting));
        }
    }

    /// Does every chore that needs no lane, which is all but [`Chore::MoveWaiting`].
    pub(crate) async fn tidy_up(&self) {
        let (ctx, store) = (self.ctx, &*self.ctx.store);
        let mut chores = self.chores.take(|chore| chore != Chore::MoveWaiting);
        while let Some((chore, queue)) = chores.pop_first() {
            let (what, outcome) = match chore {
                Chore::KeepToBudget => ("keep to the root's budget", budget::account_for_growth(ctx, queue).await),
                Chore::EvictCompleted => {
                    let evicted = evict(ctx, queue, 0).await;
                    chores.extend((!matches!(evicted, Ok(0))).then_some((Chore::TrimTombstones, queue)));
                    ("evict old completed messages", evicted.map(drop))
                }
                Chore::TrimTombstones => {
                    ("trim the record of removed messages", tombstones::run_once(ctx, queue).await)
                }
                Chore::ForgetCancels => ("clean up after cancelled messages", cancels::run_once(store, queue).await),
                Chore::RemoveBucket(place) => {
                    ("clean up after messages that have left the queue", log::trim(store, &queue.bucket(place)).await)
                }
                Chore::MoveWaiting => continue,
            };
            if outcome.inspect_err(|error| report(what, error)).is_err_and(|error| error.is_transient()) {
                self.chores.add(queue, chore);
            }
        }
    }

    /// Runs about one round of the wait scheduler in each queue that needs it. A closing client calls this, so that the
    /// messages which a short-lived client has published or ended show in the counts.
    pub(crate) async fn move_waiting_once(&self) {
        for queue in self.take_queues_with_waiting() {
            let mut wait_scheduler = self.wait_scheduler(queue);
            while one_round(&mut wait_scheduler).await == DutyPass::FoundWork && wait_scheduler.is_skipping {}
        }
    }

    /// Runs the wait scheduler in those of `queues` that have no consumer. Each queue is removed from `queues` once it
    /// has been dealt with, so a caller that cancels this knows which are left.
    async fn move_unattended(&self, queues: &mut Vec<QueueId>) {
        while let Some(&queue) = queues.last() {
            let mut wait_scheduler = self.wait_scheduler(queue);
            let is_unattended =
                async || matches!(QueueCounts::take(self.ctx, queue).await, Ok(Some(QueueCounts { consumers: 0, .. })));
            while is_unattended().await && one_round(&mut wait_scheduler).await == DutyPass::FoundWork {}
            queues.pop();
        }
    }

    fn take_queues_with_waiting(&self) -> Vec<QueueId> {
        self.chores.take(|chore| chore == Chore::MoveWaiting).into_iter().map(|(_, queue)| queue).collect()
    }

    fn wait_scheduler(&self, queue: QueueId) -> WaitScheduler<'_> {
        WaitScheduler::new(QueueContext { ctx: self.ctx, presence: self.presence, chores: self.chores, queue })
    }
}

async fn one_round(wait_scheduler: &mut WaitScheduler<'_>) -> DutyPass {
    wait_scheduler
        .run_once()
        .await
        .inspect_err(|error| report("let waiting messages move on", error))
        .unwrap_or(DutyPass::Idle)
}

/// Logs the error of a chore. An outage is left out, because it has a warning of its own. Any other error would recur at
/// every pass, so it is logged once.
fn report(what: &str, error: &Error) {
    if !error.is_transient() && error.kind() != ErrorKind::Closed {
        warn_once(&format!("cannot {what}"), error);
    }
}
