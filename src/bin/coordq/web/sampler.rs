//! A background task that counts the queues at a steady pace. All requests share its samples.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use coordq::{Budget, Client, ErrorKind, Space, Stats};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::process::telemetry;

pub const INTERVAL: Duration = Duration::from_secs(2);
pub const HISTORY: Duration = Duration::from_secs(300);
/// The time limit for counting. Counts that took longer would be stale when they arrived.
const COUNT_TIMEOUT: Duration = Duration::from_secs(10);

const READS_AT_ONCE: usize = 16;

pub struct Sampler {
    latest: watch::Receiver<Result<Arc<Sample>, String>>,
    hurry: Arc<Notify>,
}

/// The latest counts of all queues and of the store's space, with recent history.
#[derive(Clone)]
pub struct Sample {
    pub taken: Instant,
    /// When this sample becomes stale, because the next sample is overdue.
    good_until: Instant,
    pub queues: BTreeMap<String, Series>,
    pub unreadable: Vec<String>,
    /// The queues with no consumer and a schedule that is due.
    pub overdue: Vec<String>,
    pub total: Series,
    /// `None` if the store does not tell how full it is.
    pub space: Option<Space>,
    /// What the queues take of the root's budget, and that budget, if the root has one.
    pub budget: Option<(u64, u64)>,
}

/// The latest stats and the recent history of one queue, or of all queues together.
#[derive(Clone, Default)]
pub struct Series {
    pub stats: Stats,
    /// Oldest first.
    pub points: VecDeque<Point>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub at: Instant,
    pub backlog: f64,
    /// Messages published per second. `completed` is also per second.
    pub published: f64,
    pub completed: f64,
    /// Whether the previous sample is missing, so that this point's rates are unknown.
    pub follows_gap: bool,
    /// The total numbers of messages ever published and completed.
    counts: [u64; 2],
}

impl Sampler {
    pub async fn start(client: Client) -> Self {
        let mut sample = Sample {
            taken: Instant::now(),
            good_until: Instant::now(),
            queues: BTreeMap::new(),
            unreadable: Vec::new(),
            overdue: Vec::new(),
            total: Series::default(),
            space: None,
            budget: None,
        };
        let (sender, latest) = watch::channel(sample.renew(&client, true).await);
        let hurry = Arc::new(Notify::new());
        let hurried = hurry.clone();
        tokio::spawn(async move {
            let mut took = Duration::ZERO;
            loop {
                // With many queues, counting must not take most of the time.
                let _ = timeout(INTERVAL.max(2 * took), hurried.notified()).await;
                let (began, follows_gap) = (Instant::now(), sender.borrow().is_err());
                let renewed = sample.renew(&client, follows_gap).await;
                took = if renewed.is_ok() { began.elapsed() } else { Duration::ZERO };
                drop(sender.send_replace(renewed));
            }
        });
        Self { latest, hurry }
    }

    /// Returns the latest sample, or the reason that the store cannot be reached.
    pub fn latest(&self) -> Result<Arc<Sample>, String> {
        let sample = self.latest.borrow().clone()?;
        if Instant::now() < sample.good_until { Ok(sample) } else { Err("it is slow to answer".into()) }
    }

    /// Waits a moment for counts that include a change which has just been made.
    pub async fn catch_up(&self) {
        let (mut latest, now) = (self.latest.clone(), Instant::now());
        self.hurry.notify_one();
        let _ =
            timeout(INTERVAL / 2, latest.wait_for(|sample| sample.as_ref().is_ok_and(|sample| sample.taken >= now)))
                .await;
    }
}

impl Sample {
    async fn renew(&mut self, client: &Client, follows_gap: bool) -> Result<Arc<Self>, String> {
        let taken = Instant::now();
        telemetry::check(client).await?;
        let counted =
            timeout(COUNT_TIMEOUT, async { tokio::try_join!(count(client), client.space(), client.budget()) }).await;
        let (Counts { queues, unreadable, overdue }, space, Budget { used, max_bytes, .. }) =
            counted.map_err(|_| "it did not answer within 10 s")?.map_err(|error| error.to_string())?;
        let mut earlier = std::mem::take(&mut self.queues);
        self.total.add(queues.iter().map(|(_, stats)| stats).sum(), taken, follows_gap);
        for (name, stats) in queues {
            let series = earlier.remove(&name).unwrap_or_default();
            self.queues.entry(name).or_insert(series).add(stats, taken, follows_gap);
        }
        (self.taken, self.unreadable, self.overdue) = (taken, unreadable, overdue);
        self.space = space.filter(|space| !space.is_use_estimated);
        self.budget = max_bytes.map(|limit| (used, limit));
        self.good_until = Instant::now() + 4 * INTERVAL + 4 * taken.elapsed();
        Ok(Arc::new(self.clone()))
    }
}

struct Counts {
    queues: Vec<(String, Stats)>,
    unreadable: Vec<String>,
    overdue: Vec<String>,
}

async fn count(client: &Client) -> coordq::Result<Counts> {
    let count_one = async |name: String| match client.raw_queue(&name)?.stats().await {
        Err(error) if error.kind() != ErrorKind::Unreadable => Err(error),
        stats => Ok((name, stats.ok())),
    };
    let counts = Vec::from_iter(client.queue_names().await?.into_iter().map(count_one));
    let (mut queues, mut unreadable) = (Vec::new(), Vec::new());
    for (name, stats) in stream::iter(counts).buffered(READS_AT_ONCE).try_collect::<Vec<_>>().await? {
        match stats {
            Some(stats) => queues.push((name, stats)),
            None => unreadable.push(name),
        }
    }
    let if_overdue = async |name: String| {
        let crons = client.raw_queue(&name)?.crons().await?;
        Ok::<_, coordq::Error>(crons.iter().any(|cron| cron.is_due).then_some(name))
    };
    let unattended = queues.iter().filter(|(_, stats)| stats.consumers == 0 && !stats.paused);
    let checks = Vec::from_iter(unattended.map(|(name, _)| if_overdue(name.clone())));
    let overdue: Vec<_> = stream::iter(checks).buffered(READS_AT_ONCE).try_collect().await?;
    Ok(Counts { queues, unreadable, overdue: overdue.into_iter().flatten().collect() })
}

impl Series {
    fn add(&mut self, stats: Stats, at: Instant, follows_gap: bool) {
        let (counts, last) = ([stats.published, stats.completed], self.points.back().copied());
        let backlog = (stats.ready + stats.running + stats.waiting + stats.retrying) as f64;
        self.stats = stats;
        // A rate over a very short interval would be mostly noise.
        if last.is_some_and(|last| at - last.at < INTERVAL / 2) {
            return;
        }
        let rate = |index: usize| {
            last.map_or(0.0, |last| {
                counts[index].saturating_sub(last.counts[index]) as f64 / (at - last.at).as_secs_f64()
            })
        };
        self.points.push_back(Point {
            at,
            backlog,
            published: rate(0),
            completed: rate(1),
            follows_gap: follows_gap || last.is_none(),
            counts,
        });
        self.points.retain(|point| at - point.at <= HISTORY);
    }

    /// The latest point, if its rates are known.
    pub fn rates(&self) -> Option<&Point> {
        self.points.back().filter(|point| !point.follows_gap)
    }
}
