//! `coordq bench`.

use std::future::IntoFuture;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use coordq::{Client, Job, MAX_PAYLOAD_BYTES, PublishAll, Queue, Raw, StreamExt, WorkLog};
use futures::future::{join_all, try_join_all};
use futures::{TryStreamExt, stream};
use hdrhistogram::Histogram;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::exit::{Exit, Result};
use crate::output::Output;

const LATENCY_SAMPLES: usize = 300;
/// Lets the consumer go back to waiting between two samples.
const LATENCY_PAUSE: Duration = Duration::from_millis(10);
/// The large one is this plus twice `--messages`.
const SMALL_BACKLOG: usize = 100;
const KEYS: u32 = 1000;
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
    /// Also time titles, keys, topics, delays, messages that are all due at one instant, and `get` and `stats` at two backlogs
    #[arg(long)]
    all: bool,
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
        queue.configure(|settings| (settings.max_messages, settings.max_bytes) = (u64::MAX, u64::MAX)).await?;
        self.publish(queue, &payload, None).await?;
        self.drain(clients, queue.name()).await?;
        let publish_per_s = self.publish(queue, &payload, None).await?;
        let (drain_per_s, logs) = self.drain(clients, queue.name()).await?;
        let (claims, lost_races) =
            logs.iter().fold((0, 0), |(all, lost), log| (all + log.claims, lost + log.lost_races));
        let micros = latency(&clients[0], queue, &payload).await?;
        let [p50, p99] = [0.5, 0.99].map(|quantile| micros.value_at_quantile(quantile) as f64 / 1e3);

        let more =
            if self.all { self.measure_more(clients, queue, &payload, publish_per_s).await? } else { Vec::new() };
        let text = format!(
            "publish  {publish_per_s} a second\n\
             drain    {drain_per_s} a second; {lost_races} of {claims} claims lost a race\n\
             latency  p50 {p50:.2} ms, p99 {p99:.2} ms"
        );
        let mut object = json!({
            "publish_per_s": publish_per_s,
            "drain_per_s": drain_per_s,
            "latency_p50_ms": p50,
            "latency_p99_ms": p99,
            "claims": claims,
            "lost_races": lost_races,
        });
        more.iter().for_each(|&(name, value)| object[name] = value.into());
        output.result(more.iter().fold(text, |text, (name, value)| format!("{text}\n{name:22} {value}")), || object);
        output.flush().await
    }

    async fn measure_more(
        &self,
        clients: &[Client],
        queue: &Queue<Raw>,
        payload: &[u8],
        publish_per_s: u64,
    ) -> Result<Vec<(&str, f64)>> {
        let start = Instant::now();
        let titled = (0..self.messages).map(|number| queue.publish(payload).title(&number.to_string()).into_future());
        let in_flight = 2 * (BYTES_PER_CALL / payload.len().max(1)).min(MESSAGES_PER_CALL);
        stream::iter(titled).buffered(in_flight).try_for_each(|_| std::future::ready(Ok(()))).await?;
        let titled = self.per_second(start);
        self.drain(clients, queue.name()).await?;

        let start = Instant::now();
        let keyed =
            (0..self.messages).map(|number| queue.publish(payload).key(&(number % KEYS).to_string()).into_future());
        stream::iter(keyed).buffered(in_flight).try_for_each(|_| std::future::ready(Ok(()))).await?;
        let (keyed, keyed_drain) = (self.per_second(start), self.drain(clients, queue.name()).await?.0);

        let topic = clients[0].topic(queue.name())?;
        topic.bind(queue).await?;
        let start = Instant::now();
        let fanned = (0..self.messages).map(|_| topic.publish(payload).into_future());
        stream::iter(fanned).buffered(in_flight).try_for_each(|_| std::future::ready(Ok(()))).await?;
        let fanned = self.per_second(start);
        self.drain(clients, queue.name()).await?;

        // Far enough ahead for all to be published first, even at a third of the plain rate.
        let due = SystemTime::now() + Duration::from_secs(1 + 3 * u64::from(self.messages) / publish_per_s.max(1));
        let delayed = self.publish(queue, payload, Some(due)).await?;
        tokio::time::sleep(due.duration_since(SystemTime::now()).unwrap_or_default()).await;
        let due_drain = self.drain(clients, queue.name()).await?.0;

        queue.publish_all(std::iter::repeat_n(payload, SMALL_BACKLOG - 1)).await;
        let id = queue.publish(payload).await?.id();
        let small = [median_ms(async || queue.get(id).await).await?, median_ms(async || queue.stats().await).await?];
        self.publish(queue, payload, None).await?;
        self.publish(queue, payload, None).await?;
        let large = [median_ms(async || queue.get(id).await).await?, median_ms(async || queue.stats().await).await?];
        Ok(vec![
            ("publish_titled_per_s", titled as f64),
            ("publish_keyed_per_s", keyed as f64),
            ("drain_keyed_per_s", keyed_drain as f64),
            ("publish_topic_per_s", fanned as f64),
            ("publish_delayed_per_s", delayed as f64),
            ("drain_due_per_s", due_drain as f64),
            ("get_small_ms", small[0]),
            ("get_large_ms", large[0]),
            ("stats_small_ms", small[1]),
            ("stats_large_ms", large[1]),
        ])
    }

    fn per_second(&self, start: Instant) -> u64 {
        (f64::from(self.messages) / start.elapsed().as_secs_f64()) as u64
    }

    async fn publish(&self, queue: &Queue<Raw>, payload: &[u8], due: Option<SystemTime>) -> Result<u64> {
        let (start, total) = (Instant::now(), self.messages as usize);
        let per_call = (BYTES_PER_CALL / payload.len().max(1)).min(MESSAGES_PER_CALL);
        let call = |sent| {
            let publish = queue.publish_all(std::iter::repeat_n(payload, per_call.min(total - sent)));
            due.into_iter().fold(publish, PublishAll::at).into_future()
        };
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

async fn median_ms<T>(call: impl AsyncFn() -> coordq::Result<T>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..101 {
        let start = Instant::now();
        call().await?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[50].as_micros() as f64 / 1e3)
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
