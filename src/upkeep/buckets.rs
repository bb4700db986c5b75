//! Tidies up after messages have moved: deletes buckets that are closed and empty, and keeps completions in bounds.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::error::Result;
use crate::layout::{Bucket, Log, Place};
use crate::log;
use crate::sync::Lock;
use crate::token::Generation;

/// Long enough that a bucket being drained is looked at once or twice, not once per message.
const PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Trimmer {
    ctx: Arc<Context>,
    noted: Mutex<BTreeSet<(Generation, Place)>>,
    with_completions: Mutex<BTreeSet<Generation>>,
    has_work: Notify,
}

impl Trimmer {
    pub(crate) fn new(ctx: Arc<Context>) -> Self {
        Self { ctx, noted: Mutex::default(), with_completions: Mutex::default(), has_work: Notify::new() }
    }

    /// Something left this bucket, or it was seen empty. If this client dies first, the next reader notes it again.
    pub(crate) fn note(&self, bucket: &Bucket) {
        if self.noted.locked().insert((bucket.queue, bucket.place)) {
            self.has_work.notify_one();
        }
    }

    /// No consumer reads the held and the dead, so nobody would come by a bucket there that a dead client emptied.
    pub(crate) async fn note_some_unread(&self, queue: Generation) -> Result<()> {
        const AT_ONCE: usize = 8;
        for log in [Log::Held, Log::Dead] {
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
        if self.with_completions.locked().insert(queue) {
            self.has_work.notify_one();
        }
    }

    /// Returns between passes, once `stop` is cancelled.
    pub(crate) async fn run(&self, stop: &CancellationToken) {
        let next_pass = || async {
            self.has_work.notified().await;
            tokio::time::sleep(PAUSE).await;
        };
        while stop.run_until_cancelled(next_pass()).await.is_some() {
            self.run_once().await;
        }
    }

    pub(crate) async fn run_once(&self) {
        let queues = std::mem::take(&mut *self.with_completions.locked());
        for queue in queues {
            if super::evict(&self.ctx, queue, 0).await.is_err_and(|error| error.is_transient()) {
                self.note_completions(queue);
            }
        }
        let noted = std::mem::take(&mut *self.noted.locked());
        for (queue, place) in noted {
            let bucket = queue.bucket(place);
            if log::trim(&*self.ctx.store, &bucket).await.is_err_and(|error| error.is_transient()) {
                self.note(&bucket);
            }
        }
    }
}
