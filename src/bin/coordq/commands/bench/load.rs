//! Publishing a backlog and draining it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Instant, SystemTime};

use coordq::{Client, Failure, Job, PublishAll, Queue, Raw, StreamExt, WorkLog};
use futures::future::try_join_all;
use futures::stream;
use tokio_util::sync::CancellationToken;

use super::args::Args;
use crate::output::exit::{Exit, Result};

const BYTES_PER_CALL: usize = 2 << 20;
const MESSAGES_PER_CALL: usize = 4096;

/// The clients, queues and payload that a benchmark works with.
pub struct Load<'a> {
    pub args: &'a Args,
    pub messages: usize,
    pub clients: Vec<Client>,
    /// For each client, a handle on every queue.
    pub queues: Vec<Vec<Queue<Raw>>>,
    pub payload: Vec<u8>,
}

pub fn per_second(count: usize, start: Instant) -> f64 {
    count as f64 / start.elapsed().as_secs_f64()
}

impl Load<'_> {
    pub fn queue(&self) -> &Queue<Raw> {
        &self.queues[0][0]
    }

    pub fn messages_per_call(&self) -> usize {
        (BYTES_PER_CALL / self.payload.len().max(1)).min(MESSAGES_PER_CALL)
    }

    /// Publishes all messages, spreading the calls evenly over the publishers and the queues. Returns the rate.
    pub async fn publish(&self, due: Option<SystemTime>) -> Result<f64> {
        let (start, total) = (Instant::now(), self.messages);
        let (publishers, queues) = (usize::from(self.args.publishers), usize::from(self.args.queues));
        let per_call = self.messages_per_call().min(total.div_ceil(publishers.max(queues)));
        let call = |(number, sent): (usize, usize)| {
            let payloads = std::iter::repeat_n(&self.payload[..], per_call.min(total - sent));
            let publish = self.queues[number % publishers][number % queues].publish_all(payloads);
            due.into_iter().fold(publish, PublishAll::at).into_future()
        };
        let in_flight = 2 * publishers.max(self.messages_per_call() / per_call);
        let mut calls = stream::iter((0..total).step_by(per_call).enumerate()).map(call).buffer_unordered(in_flight);
        while let Some(outcomes) = calls.next().await {
            outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        }
        Ok(per_second(total, start))
    }

    /// Runs one worker per consumer on all queues. Returns once `done` is cancelled and the last acks are confirmed.
    pub async fn work<F>(
        &self,
        handler: impl Fn(Job<Raw>) -> F + Clone + Send + Sync + 'static,
        done: &CancellationToken,
    ) -> Result<Vec<WorkLog>>
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let run = |(client, queues): (&Client, &Vec<Queue<Raw>>)| {
            let worker = client.worker().concurrency(self.args.concurrency.into());
            queues
                .iter()
                .fold(worker, |worker, queue| worker.handle(queue, handler.clone()))
                .run_until(done.cancelled())
        };
        Ok(try_join_all(self.clients.iter().zip(&self.queues).take(self.args.consumers.into()).map(run)).await?)
    }

    pub async fn drain(&self) -> Result<(f64, Vec<WorkLog>)> {
        let (start, done, handler_time) = (Instant::now(), CancellationToken::new(), self.args.handler);
        let (left, all_started) = (Arc::new(AtomicUsize::new(self.messages)), done.clone());
        let handler = move |_| {
            if left.fetch_sub(1, Ordering::Relaxed) == 1 {
                all_started.cancel();
            }
            async move {
                if !handler_time.is_zero() {
                    tokio::time::sleep(handler_time).await;
                }
                Ok(())
            }
        };
        let logs = self.work(handler, &done).await?;
        let rate = per_second(self.messages, start);
        let (handled, mut left) = (logs.iter().map(|log| log.processed).sum::<u64>(), 0);
        for queue in &self.queues[0] {
            left += queue.stats().await.map(|stats| stats.ready + stats.running)?;
        }
        if handled != self.messages as u64 || left > 0 {
            let total = self.messages;
            return Err(Exit::failed(format_args!("of {total} messages, {handled} were handled and {left} are left")));
        }
        Ok((rate, logs))
    }
}

/// Measurements as pairs of a name and a value. A name ends in the unit, if there is one.
pub type Figures = Vec<(&'static str, f64)>;
