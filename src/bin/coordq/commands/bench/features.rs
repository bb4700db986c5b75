//! The extra measurements of `coordq bench --all`: other ways to publish and consume, recovery and inspection.

use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use coordq::{Client, Failure, StreamExt};
use futures::future::{ready, try_join_all};
use futures::{TryStreamExt, stream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::load::Figures;
use super::load::{Load, per_second};
use crate::output::exit::{Exit, Result};

const KEYS: usize = 1000;
const TASKS: usize = 64;
/// The number of messages for measurements that take at least one round trip per message.
const SEQUENTIAL_MESSAGES: usize = 300;
/// The size of the small backlog. The large backlog adds twice `--messages` to it.
const SMALL_BACKLOG: usize = 100;
const MAX_ORPHANS: usize = 10_000;

pub async fn measure(load: &Load<'_>, url: &str, publish_per_s: f64) -> Result<Figures> {
    let mut figures = one_by_one(load).await?;
    figures.extend(options(load, publish_per_s).await?);
    // A session of the memory store lasts as long as its process.
    if !url.starts_with("memory:") {
        figures.push(("recovery_ms", recovery(load, url).await?.as_secs_f64() * 1e3));
    }
    figures.extend(inspection(load).await?);
    Ok(figures)
}

/// Publishes `count` messages from `tasks` tasks, each of which awaits one publish at a time. Returns the rate.
async fn publish_from_tasks(load: &Load<'_>, tasks: usize, count: usize) -> Result<f64> {
    let (start, mut running) = (Instant::now(), JoinSet::new());
    for number in 0..tasks {
        let (queue, payload) = (load.queue().clone(), load.payload.clone());
        running.spawn(async move {
            for _ in (number..count).step_by(tasks) {
                queue.publish(&payload[..]).await?;
            }
            Ok(())
        });
    }
    running.join_all().await.into_iter().collect::<coordq::Result<()>>()?;
    Ok(per_second(count, start))
}

async fn sequential_rate<T>(count: usize, step: impl AsyncFn() -> coordq::Result<T>) -> Result<f64> {
    let start = Instant::now();
    for _ in 0..count {
        step().await?;
    }
    Ok(per_second(count, start))
}

async fn one_by_one(load: &Load<'_>) -> Result<Figures> {
    let (queue, few) = (load.queue(), load.messages.min(SEQUENTIAL_MESSAGES));
    let (alone, mut figures) = (publish_from_tasks(load, 1, 2 * few).await?, Figures::new());
    let poll = async || try_join_all(queue.poll().await?.map(|delivery| delivery.ack())).await;
    let transact = async || {
        let (delivery, mut transaction) = (queue.poll().await?, load.clients[0].transaction());
        delivery.iter().for_each(|delivery| _ = transaction.ack(delivery));
        transaction.commit().await
    };
    figures.push(("publish_1_task_per_s", alone));
    figures.push(("poll_per_s", sequential_rate(few, poll).await?));
    figures.push(("poll_transact_per_s", sequential_rate(few, transact).await?));
    figures.push(("publish_64_tasks_per_s", publish_from_tasks(load, TASKS, load.messages).await?));
    let (start, subscription) = (Instant::now(), queue.subscribe().limit(load.messages as u64).await?);
    subscription
        .map_ok(|delivery| delivery.ack())
        .try_buffered(2 * load.messages_per_call())
        .try_collect::<()>()
        .await?;
    figures.push(("subscribe_per_s", per_second(load.messages, start)));
    Ok(figures)
}

/// Publishes each message in a separate call, with many calls in flight, and then drains the queue. Returns the rates
/// of publishing and of draining.
async fn round<P: IntoFuture<Output = coordq::Result<T>>, T>(
    load: &Load<'_>,
    publish: impl Fn(usize) -> P,
) -> Result<[f64; 2]> {
    let (start, calls) = (Instant::now(), (0..load.messages).map(|number| publish(number).into_future()));
    stream::iter(calls).buffered(2 * load.messages_per_call()).try_for_each(|_| ready(Ok(()))).await?;
    Ok([per_second(load.messages, start), load.drain().await?.0])
}

async fn options(load: &Load<'_>, publish_per_s: f64) -> Result<Figures> {
    let (queue, payload, topic) = (load.queue(), &load.payload[..], load.clients[0].topic(load.queue().name())?);
    let titled = round(load, |number| queue.publish(payload).title(&number.to_string())).await?;
    let keyed = round(load, |number| queue.publish(payload).key(&(number % KEYS).to_string())).await?;
    topic.bind(queue).await?;
    let [topic_per_s, plain] = round(load, |_| topic.publish(payload)).await?;
    // The due time is far enough ahead for every message to be published first, even at a quarter of the plain rate.
    let due = SystemTime::now() + Duration::from_secs_f64(2.0 + 4.0 * load.messages as f64 / publish_per_s);
    let delayed = load.publish(Some(due)).await?;
    sleep(
        due.duration_since(SystemTime::now())
            .map_err(|_| Exit::failed("the delayed messages came due before all of them were published"))?,
    )
    .await;
    Ok(vec![
        ("publish_titled_per_s", titled[0]),
        ("drain_titled_per_s", titled[1]),
        ("publish_keyed_per_s", keyed[0]),
        ("drain_keyed_per_s", keyed[1]),
        ("publish_topic_per_s", topic_per_s),
        // A fair baseline for the titled and keyed drains, because the store has built up a similar history by this
        // point.
        ("drain_plain_again_per_s", plain),
        ("publish_delayed_per_s", delayed),
        ("drain_due_per_s", load.drain().await?.0),
    ])
}

/// Measures an upper bound on the time from the end of a frozen consumer's grace until its last lock is released.
async fn recovery(load: &Load<'_>, url: &str) -> Result<Duration> {
    let (queue, count) = (load.queue(), load.messages.min(MAX_ORPHANS));
    queue
        .publish_all(std::iter::repeat_n(&load.payload[..], count))
        .await
        .into_iter()
        .try_for_each(|one| one.map(drop))?;
    let _thaw = claim_and_freeze(url.to_owned(), queue.name().to_owned(), count).await?;
    let grace = load.clients[0].workers().await?.first().map(|worker| worker.grace).unwrap_or_default();
    let _recovering_consumer = queue.only_kinds(["none"])?.subscribe().await?;
    // Polls the stats until the condition holds, and returns the span of time in which it became true.
    let until = async |holds: fn(coordq::Stats) -> bool| {
        let mut not_yet = Instant::now();
        loop {
            let asked = Instant::now();
            if holds(queue.stats().await?) {
                return Ok::<_, coordq::Error>(not_yet..Instant::now());
            }
            not_yet = asked;
            sleep(Duration::from_millis(20)).await;
        }
    };
    until(|stats| stats.consumers == 2).await?;
    let session_lost = until(|stats| stats.consumers == 1).await?;
    let recovered = until(|stats| stats.running == 0).await?;
    queue.clear_all().await?;
    Ok((recovered.end - session_lost.start).saturating_sub(grace))
}

/// Claims `count` messages on a separate runtime, and then freezes that runtime until the returned sender is dropped.
async fn claim_and_freeze(url: String, name: String, count: usize) -> Result<mpsc::Sender<()>> {
    let ((claimed, has_claimed), (thaw, thawed)) = (oneshot::channel(), mpsc::channel());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Exit::failed)?;
    let claim = async move {
        let client = Client::connect(url).await?;
        let queue = client.raw_queue(&name)?;
        let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
        let handler = move |_| {
            let _ = started.send(());
            std::future::pending::<Result<(), Failure>>()
        };
        tokio::spawn(client.worker().handle(&queue, handler).concurrency(count).run_until(std::future::pending()));
        for _ in 0..count {
            starts.recv().await;
        }
        Ok::<_, coordq::Error>(())
    };
    std::thread::spawn(move || {
        let _ = (claimed.send(runtime.block_on(claim)), thawed.recv());
    });
    has_claimed.await.map_err(Exit::failed)??;
    Ok(thaw)
}

async fn inspection(load: &Load<'_>) -> Result<Figures> {
    let (queue, payload) = (load.queue(), &load.payload[..]);
    queue.publish_all(std::iter::repeat_n(payload, SMALL_BACKLOG - 1)).await.all()?;
    let id = queue.publish(payload).await?.id();
    let (get, stats) = (async || queue.get(id).await, async || queue.stats().await);
    let mut figures = vec![("get_small_ms", median_ms(get).await?), ("stats_small_ms", median_ms(stats).await?)];
    load.publish(None).await?;
    let id = queue.publish(payload).await?.id();
    load.publish(None).await?;
    let get = async || queue.get(id).await;
    figures.extend([("get_large_ms", median_ms(get).await?), ("stats_large_ms", median_ms(stats).await?)]);
    Ok(figures)
}

async fn median_ms<T>(call: impl AsyncFn() -> coordq::Result<T>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..101 {
        let start = Instant::now();
        call().await?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[50].as_secs_f64() * 1e3)
}
