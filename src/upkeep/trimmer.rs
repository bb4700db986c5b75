//! Tidies up after messages have moved: deletes buckets that are closed and empty, keeps completions and tombstones in bounds, forgets
//! cancels, and ushers in queues that have no consumer to do that.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::pins::Pins;
use super::{Helper, Usher, budget};
use crate::codec::warn_once;
use crate::context::Context;
use crate::error::{ErrorKind, Result};
use crate::layout::{Bucket, Log, Place};
use crate::log;
use crate::message::{Change, NODE_BYTES};
use crate::owner::{Census, Presence};
use crate::sync::Lock;
use crate::token::Generation;

/// Long enough that a bucket being drained is looked at once or twice, not once per message.
const PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Trimmer {
    ctx: Arc<Context>,
    noted: Mutex<BTreeSet<(Generation, Place)>>,
    with_completions: Mutex<BTreeSet<Generation>>,
    with_tombstones: Mutex<BTreeSet<Generation>>,
    with_cancels: Mutex<BTreeSet<Generation>>,
    with_waiting: Mutex<BTreeSet<Generation>>,
    with_growth: Mutex<BTreeSet<Generation>>,
    has_work: Notify,
}

impl Trimmer {
    pub(crate) fn new(ctx: Arc<Context>) -> Self {
        Self {
            ctx,
            noted: Mutex::default(),
            with_completions: Mutex::default(),
            with_tombstones: Mutex::default(),
            with_cancels: Mutex::default(),
            with_waiting: Mutex::default(),
            with_growth: Mutex::default(),
            has_work: Notify::new(),
        }
    }

    /// Something left this bucket, or it was seen empty. If this client dies first, the next reader notes it again.
    pub(crate) fn note(&self, bucket: &Bucket) {
        if self.noted.locked().insert((bucket.queue, bucket.place)) {
            self.has_work.notify_one();
        }
    }

    /// Notes all that a client which died may have left undone.
    pub(crate) async fn note_sweep(&self, queue: Generation) -> Result<()> {
        self.note_completions(queue);
        self.note_tombstones(queue);
        self.note_cancels(queue);
        Pins::new(queue).remove_lapsed_reservations(&self.ctx).await?;
        self.note_some_unread(queue).await
    }

    /// No consumer reads the held, the dead and the waiting, so nobody would come by a bucket there that a dead client emptied.
    async fn note_some_unread(&self, queue: Generation) -> Result<()> {
        const AT_ONCE: usize = 8;
        for log in [Log::Held, Log::Dead, Log::Waiting] {
            let buckets = log::buckets(&*self.ctx.store, queue, log).await?;
            let closed = buckets.iter().rev().skip(1);
            let first = self.ctx.env.random() as usize % buckets.len().max(1);
            closed
                .cycle()
                .skip(first)
                .take(AT_ONCE)
                .for_each(|&bucket| self.note(&queue.bucket(Place { log, bucket })));
        }
        Ok(())
    }

    /// The queue may have more or older completions than it is to keep.
    pub(crate) fn note_completions(&self, queue: Generation) {
        self.note_in(&self.with_completions, queue);
    }

    pub(crate) fn note_tombstones(&self, queue: Generation) {
        self.note_in(&self.with_tombstones, queue);
    }

    pub(crate) fn note_cancels(&self, queue: Generation) {
        self.note_in(&self.with_cancels, queue);
    }

    pub(crate) fn note_waiting(&self, queue: Generation) {
        self.note_in(&self.with_waiting, queue);
    }

    /// A settle has made a message larger by `bytes`. Over the budget, one that shrinks a message counts too, so that
    /// this client learns when the root has room again.
    pub(crate) fn note_growth(&self, queue: Generation, bytes: u64) {
        let least = if self.ctx.is_over_budget() { NODE_BYTES } else { 0 };
        if budget::is_time_to_account(&self.ctx, bytes.max(least)) {
            self.note_in(&self.with_growth, queue);
        }
    }

    /// What a change that is about to be sent may leave to do, but for its buckets.
    pub(crate) fn note_change(&self, change: &Change) {
        for part in change.parts() {
            if part.tally.published == 0 && part.queue != Generation::NONE {
                self.note_growth(part.queue, part.tally.growth());
            }
            if part.log() == Some(Log::Completed) {
                self.note_completions(part.queue);
            }
            if part.stirs_waiting() {
                self.note_waiting(part.queue);
            }
        }
    }

    fn note_in(&self, queues: &Mutex<BTreeSet<Generation>>, queue: Generation) {
        if queues.locked().insert(queue) {
            self.has_work.notify_one();
        }
    }

    /// Returns between passes, once `stop` is cancelled.
    pub(crate) async fn run(&self, presence: &Presence, stop: &CancellationToken) {
        let mut pause = PAUSE;
        let next_pass = async |pause| {
            self.has_work.notified().await;
            tokio::time::sleep(pause).await;
        };
        while stop.run_until_cancelled(next_pass(pause)).await.is_some() {
            let began = tokio::time::Instant::now();
            self.run_once().await;
            // Passing over many pinned completions takes a while, and must not take most of the time.
            pause = (began.elapsed() * 4).clamp(PAUSE, 8 * PAUSE);
            stop.run_until_cancelled(self.usher_unattended(presence)).await;
        }
    }

    async fn usher_unattended(&self, presence: &Presence) {
        let queues = self.with_waiting.locked().clone();
        for queue in queues {
            self.with_waiting.locked().remove(&queue);
            // Put back if this is cut short, for the round that closing makes.
            let mut unfinished = Unfinished(Some((self, queue)));
            let mut usher = Usher::new(Helper { ctx: &self.ctx, presence, trimmer: self, queue });
            let is_unattended =
                async || matches!(Census::take(&self.ctx, queue).await, Ok(Some(Census { consumers: 0, .. })));
            while is_unattended().await && has_ushered(usher.run_once().await) {}
            unfinished.0 = None;
        }
    }

    /// A round or so in each queue, so that what a short-lived client has published or ended shows in the counts.
    pub(crate) async fn usher_once(&self, presence: &Presence) {
        let queues = std::mem::take(&mut *self.with_waiting.locked());
        for queue in queues {
            let mut usher = Usher::new(Helper { ctx: &self.ctx, presence, trimmer: self, queue });
            while has_ushered(usher.run_once().await) && usher.is_skipping {}
        }
    }

    pub(crate) async fn run_once(&self) {
        let queues = std::mem::take(&mut *self.with_growth.locked());
        for queue in queues {
            if must_repeat("keep to the root's budget", budget::account_for_growth(&self.ctx, queue).await) {
                self.note_in(&self.with_growth, queue);
            }
        }
        let queues = std::mem::take(&mut *self.with_completions.locked());
        for queue in queues {
            let evicted = super::evict(&self.ctx, queue, 0).await;
            if !matches!(evicted, Ok(0)) {
                self.note_tombstones(queue);
            }
            if must_repeat("evict kept completions", evicted) {
                self.note_completions(queue);
            }
        }
        let queues = std::mem::take(&mut *self.with_tombstones.locked());
        for queue in queues {
            if must_repeat("trim the record of removed messages", super::tombstones::run_once(&self.ctx, queue).await) {
                self.note_tombstones(queue);
            }
        }
        let queues = std::mem::take(&mut *self.with_cancels.locked());
        for queue in queues {
            if must_repeat("forget cancels that are done", super::cancels::run_once(&*self.ctx.store, queue).await) {
                self.note_cancels(queue);
            }
        }
        let noted = std::mem::take(&mut *self.noted.locked());
        for (queue, place) in noted {
            let bucket = queue.bucket(place);
            if must_repeat("remove an empty bucket", log::trim(&*self.ctx.store, &bucket).await) {
                self.note(&bucket);
            }
        }
    }
}

/// Any error but an outage would come again, so it is reported instead.
fn must_repeat<T>(chore: &str, outcome: Result<T>) -> bool {
    let Err(error) = outcome else { return false };
    if !error.is_transient() && error.kind() != ErrorKind::Closed {
        warn_once(&format!("cannot {chore}"), &error);
    }
    error.is_transient()
}

fn has_ushered(outcome: Result<bool>) -> bool {
    let has_ushered = matches!(outcome, Ok(true));
    must_repeat("let waiting messages move on", outcome);
    has_ushered
}

struct Unfinished<'a>(Option<(&'a Trimmer, Generation)>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some((trimmer, queue)) = self.0 {
            trimmer.note_waiting(queue);
        }
    }
}
