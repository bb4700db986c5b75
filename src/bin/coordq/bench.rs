//! `coordq bench`.

use std::future::IntoFuture;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use coordq::{Client, Job, MAX_PAYLOAD_BYTES, Queue, Raw, StreamExt, WorkLog};
use futures::future::{join_all, try_join_all};
use futures::stream;
use hdrhistogram::Histogram;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::exit::{Exit, Result};
use crate::output::Output;

const LATENCY_SAMPLES: usize = 300;
/// Lets the consumer go back to waiting between two samples.
const LATENCY_PAUSE: Duration = Duration::from_millis(10);
const BYTES_PER_CALL: usize = 2 << 20;
const MESSAGES_PER_CALL: usize = 4096;

/// Time publishing, draining and latency, with default settings, on a queue of its own that it removes
#[derive(clap::Args)]
#[command(after_help = "It publishes and drains twice, and reports the second round: the first warms the servers.")]
pub struct Args {
    /// How many messages to publish and drain
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    messages: u32,
    /// The size of each payload
    #[arg(long, value_name = "B", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=MAX_PAYLOAD_BYTES as i64))]
    bytes: u32,
    /// How many workers drain the queue, each with a connection of its own
    #[arg(long, value_name = "C", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    consumers: u16,
}

impl Args {
    pub async fn run(&self, url: &str, output: &mut Output) -> Result {
        let clients = try_join_all((0..self.consumers).map(|_| Client::connect(url).into_future())).await?;
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let queue = clients[0].raw_queue(&format!("bench-{started}-{}", std::process::id()))?;
        let measured = tokio::select! {
            biased;
            () = coordq::shutdown_signal() => Err(Exit::failed("interrupted")),
            measured = self.measure(&clients, &queue, output) => measured,
        };
        let destroyed = queue.destroy().await;
        let closed: coordq::Result<()> = join_all(clients.iter().map(Client::close)).await.into_iter().collect();
        measured?;
        destroyed?;
        Ok(closed?)
    }

    async fn measure(&self, clients: &[Client], queue: &Queue<Raw>, output: &mut Output) -> Result {
        let payload = vec![b'x'; self.bytes as usize];
        self.publish(queue, &payload).await?;
        self.drain(clients, queue.name()).await?;
        let publish_per_s = self.publish(queue, &payload).await?;
        let (drain_per_s, logs) = self.drain(clients, queue.name()).await?;
        let (claims, lost_races) =
            logs.iter().fold((0, 0), |(all, lost), log| (all + log.claims, lost + log.lost_races));
        let micros = latency(&clients[0], queue, &payload).await?;
        let [p50, p99] = [0.5, 0.99].map(|quantile| micros.value_at_quantile(quantile) as f64 / 1e3);

        let text = format!(
            "publish  {publish_per_s} a second\n\
             drain    {drain_per_s} a second; {lost_races} of {claims} claims lost a race\n\
             latency  p50 {p50:.2} ms, p99 {p99:.2} ms"
        );
        output.result(text, || {
            json!({
                "publish_per_s": publish_per_s,
                "drain_per_s": drain_per_s,
                "latency_p50_ms": p50,
                "latency_p99_ms": p99,
                "claims": claims,
                "lost_races": lost_races,
            })
        });
        output.flush().await
    }

    fn per_second(&self, start: Instant) -> u64 {
        (f64::from(self.messages) / start.elapsed().as_secs_f64()) as u64
    }

    async fn publish(&self, queue: &Queue<Raw>, payload: &[u8]) -> Result<u64> {
        let (start, total) = (Instant::now(), self.messages as usize);
        let per_call = (BYTES_PER_CALL / payload.len().max(1)).min(MESSAGES_PER_CALL);
        let call = |sent| queue.publish_all(std::iter::repeat_n(payload, per_call.min(total - sent))).into_future();
        let mut calls = stream::iter((0..total).step_by(per_call)).map(call).buffered(2);
        while let Some(outcomes) = calls.next().await {
            outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        }
        Ok(self.per_second(start))
    }

    /// A worker returns once its last ack is confirmed.
    async fn drain(&self, clients: &[Client], name: &str) -> Result<(u64, Vec<WorkLog>)> {
        let (start, left, done) =
            (Instant::now(), Arc::new(AtomicUsize::new(self.messages as usize)), CancellationToken::new());
        let work = async |client: &Client| {
            let (left, all_handled) = (left.clone(), done.clone());
            let handler = move |_: Job<Raw>| {
                if left.fetch_sub(1, Ordering::Relaxed) == 1 {
                    all_handled.cancel();
                }
                std::future::ready(Ok(()))
            };
            client.worker().handle(&client.raw_queue(name)?, handler).run_until(done.cancelled()).await
        };
        let logs = try_join_all(clients.iter().map(work)).await?;
        let per_second = self.per_second(start);
        let (handled, stats) =
            (logs.iter().map(|log| log.processed).sum::<u64>(), clients[0].raw_queue(name)?.stats().await?);
        if handled != u64::from(self.messages) || stats.ready + stats.running > 0 {
            let left = stats.ready + stats.running;
            return Err(Exit::failed(format_args!(
                "of {} messages, {handled} were handled and {left} are left",
                self.messages
            )));
        }
        Ok((per_second, logs))
    }
}

/// From calling `publish` to the start of the handler, in microseconds.
async fn latency(client: &Client, queue: &Queue<Raw>, payload: &[u8]) -> Result<Histogram<u64>> {
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let handler = move |_: Job<Raw>| std::future::ready(arrived.send(Instant::now()).map_err(Into::into));
    let mut micros = Histogram::new(3).map_err(Exit::failed)?;
    let done = CancellationToken::new();
    let sample = async {
        for _ in 0..LATENCY_SAMPLES {
            tokio::time::sleep(LATENCY_PAUSE).await;
            let start = Instant::now();
            queue.publish(payload).await?;
            let arrival = arrivals.recv().await.ok_or_else(|| Exit::failed("the worker stopped"))?;
            micros.record((arrival - start).as_micros() as u64).map_err(Exit::failed)?;
        }
        done.cancel();
        Ok(())
    };
    let work = async { client.worker().handle(queue, handler).run_until(done.cancelled()).await.map_err(Exit::from) };
    tokio::try_join!(work, sample)?;
    Ok(micros)
}
