//! Cron schedules, which are stored with their queue. The queue's consumers publish a message for each tick.

use std::future::IntoFuture;
use std::time::SystemTime;

use bytes::Bytes;
use futures::future::BoxFuture;

use super::builders::Publish;
use crate::api::payload::Raw;
use crate::api::queue::Queue;
use crate::base::env::time_from_ms;
use crate::base::{Error, ErrorKind, Result};
use crate::context::Context;
use crate::counts::budget::SCHEDULE_BYTES;
use crate::maintenance::budget::check_budget;
use crate::message::Schedule;
use crate::publish::schedules;
use crate::schema::{Name, QueueId, codec};
use crate::store::{Attempt, Freshness, Op};

/// The limit for one queue, since every consumer periodically reads all of the queue's schedules.
const MAX_SCHEDULES: usize = 256;
const TICKS_SHOWN: usize = 3;

/// A builder for a schedule: add options, then await it. If the future is dropped, the schedule may or may not be stored.
///
/// An existing schedule of the same name is replaced. If its times stay the same, replacing it neither loses nor repeats a
/// tick, so a program can add its schedules each time it starts.
#[must_use = "nothing is stored until this is awaited"]
#[derive(Debug)]
pub struct AddCron {
    publish: Publish,
    schedule: Schedule,
}

/// A schedule as it was when it was read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CronInfo {
    /// The schedule's name, which is unique within its queue.
    pub name: String,
    /// The cron expression, as it was given.
    pub expression: String,
    /// The time zone of the expression.
    pub zone: String,
    /// How many missed ticks the schedule makes up for.
    pub catch_up: u32,
    /// Whether a tick is skipped while the previous tick's message is unfinished.
    pub skips_if_unfinished: bool,
    /// The last tick that published a message.
    pub last_tick: Option<SystemTime>,
    /// Whether a tick is due, and waits for a consumer or for room.
    pub is_due: bool,
    /// The next three ticks.
    pub next_ticks: Vec<SystemTime>,
    /// The kind of the messages that the schedule publishes.
    pub kind: Option<String>,
    /// The payload of the messages that the schedule publishes.
    pub payload: Raw,
}

impl Publish {
    /// Stores a schedule that publishes this message once for each tick, instead of publishing it now. Each tick is
    /// published once however many consumers the queue has. `expression` has cron's five fields, or six with the seconds
    /// first, or is a word such as `@hourly`. Times are in UTC unless [`zone`](AddCron::zone) is set.
    ///
    /// Weekdays are `SUN` to `SAT`, or 0 to 7, where 0 and 7 are Sunday. If both the day of the month and the weekday are
    /// restricted, the schedule ticks on days that match either. With `+` before the weekday, a day must match both. An
    /// expression that could be taken to mean other times, such as `*/90 * * * *`, is refused with an `InvalidArgument`
    /// error that gives the form to use.
    ///
    /// Each message has the headers `coordq-cron`, with the schedule's name, and `coordq-tick`. The payload is at most 16
    /// KiB, and the options that suit only a single message are refused.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
    /// # let reports = coordq::Client::connect("memory://").await?.raw_queue("reports")?;
    /// reports.publish("sales").cron("nightly", "30 2 * * *").zone("Europe/Paris").await?;
    /// # Ok(()) }
    /// ```
    pub fn cron(self, name: &str, expression: &str) -> AddCron {
        let mut schedule = Schedule::default();
        (schedule.name, schedule.expression) = (name.to_owned(), expression.trim().to_owned());
        (schedule.zone, schedule.catch_up) = ("UTC".to_owned(), 1);
        AddCron { publish: self.untraced(), schedule }
    }
}

impl AddCron {
    /// The time zone, by its IANA name, such as `Europe/Paris`: UTC unless set. Abbreviations and offsets are refused.
    pub fn zone(mut self, zone: &str) -> Self {
        zone.trim().clone_into(&mut self.schedule.zone);
        self
    }

    /// How many missed ticks to publish after a time with no consumer, keeping the latest: 1 unless set, and at most 100.
    pub fn catch_up(mut self, ticks: u32) -> Self {
        self.schedule.catch_up = ticks;
        self
    }

    /// Skips a tick unless the previous tick's message is completed, dead or deleted. To do this, each message gets the
    /// schedule's name as its title.
    pub fn skip_if_unfinished(mut self) -> Self {
        self.schedule.skips_if_unfinished = true;
        self
    }
}

impl IntoFuture for AddCron {
    type Output = Result<CronInfo>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (client, name, draft) = self.publish.into_parts()?;
            let (ctx, queue) = (client.context()?, Queue::new(client.clone(), name));
            if let Err(refusal) = self.schedule.check_is_clear() {
                // A program that adds its schedules at each start must still start if an earlier release stored them.
                if !is_stored(&queue, &self.schedule).await? {
                    return Err(refusal);
                }
                tracing::warn!(schedule = ?self.schedule.name, "keeping the stored times, though {refusal}");
            }
            let mut schedule = self.schedule.publishing(&draft)?;
            schedule.done_until_ms = ctx.env.now_ms();
            if schedule.calendar()?.ticks_after(schedule.done_until_ms).next().is_none() {
                return Err(Error::invalid(format_args!("{:?} would never tick", schedule.expression)));
            }
            describe(ctx, store(&queue, &schedule).await?)
        })
    }
}

/// Whether the queue has a schedule with this name and these times.
async fn is_stored(handle: &Queue<()>, schedule: &Schedule) -> Result<bool> {
    let (ctx, Ok(_)) = (handle.client.context()?, schedule.calendar()) else { return Ok(false) };
    let Some(queue) = handle.find().await? else { return Ok(false) };
    let path = queue.cron(&schedule.name()?);
    let node = ctx.retry_transient(|| ctx.store.read(&path, Freshness::Latest)).await?;
    Ok(node.is_some_and(|node| codec::decode(&path, &node).is_ok_and(|stored| schedule.has_times_of(&stored))))
}

/// Stores the schedule, creating the queue if it does not exist. Returns the schedule as it was stored.
pub(crate) async fn store(handle: &Queue<()>, new: &Schedule) -> Result<Schedule> {
    let ctx = handle.client.context()?;
    loop {
        let queue = handle.find_or_create().await?;
        if let Some(stored) = ctx.retry_transient(|| try_store(ctx, queue, new)).await.map_err(Error::in_doubt)? {
            return Ok(stored);
        }
    }
}

async fn try_store(ctx: &Context, queue: QueueId, new: &Schedule) -> Result<Option<Schedule>> {
    let (dir, path, mut new) = (queue.crons(), queue.cron(&new.name()?), new.clone());
    let ([dir_node, node], [all]) =
        ctx.store.view([dir.clone(), path.clone()], [dir.clone()], Freshness::Monotonic).await?;
    if let Some(old) = node.as_ref().map(|node| codec::decode::<Schedule>(&path, node)).transpose()? {
        let has_same_times = new.has_times_of(&old);
        new.done_until_ms = if has_same_times { old.done_until_ms } else { old.done_until_ms.max(new.done_until_ms) };
        new.last_tick_ms = old.last_tick_ms;
        if new == old {
            return Ok(Some(new));
        }
    } else if all.len() >= MAX_SCHEDULES {
        return Err(Error::new(ErrorKind::TooLarge, format_args!("a queue has at most {MAX_SCHEDULES} schedules")));
    }
    let data = codec::encode(&new);
    if node.is_none() {
        check_budget(ctx, queue, None, SCHEDULE_BYTES).await?;
    }
    ctx.take_space_to_publish(data.len()).await?;
    let mut ops = match dir_node {
        Some(dir_node) => {
            vec![
                Op::exists(queue.wake()),
                Op::Update { path: dir, data: Bytes::new(), version: Some(dir_node.version) },
            ]
        }
        None => vec![Op::touch(queue.wake()), Op::create_dir(dir)],
    };
    ops.push(Op::replace(path, node.as_ref(), data));
    Ok(ctx.store.try_commit(&ops).await?.is_committed().then_some(new))
}

fn describe(ctx: &Context, schedule: Schedule) -> Result<CronInfo> {
    let (calendar, now_ms) = (schedule.calendar()?, ctx.env.now_ms());
    Ok(CronInfo {
        payload: Raw(schedule.draft(0)?.payload),
        is_due: calendar.ticks_after(schedule.done_until_ms).next().is_some_and(|tick_ms| tick_ms <= now_ms),
        next_ticks: calendar
            .ticks_after(now_ms.max(schedule.done_until_ms))
            .take(TICKS_SHOWN)
            .map(time_from_ms)
            .collect(),
        last_tick: schedule.last_tick_ms.map(time_from_ms),
        name: schedule.name,
        expression: schedule.expression,
        zone: schedule.zone,
        catch_up: schedule.catch_up,
        skips_if_unfinished: schedule.skips_if_unfinished,
        kind: schedule.kind,
    })
}

impl<T> Queue<T> {
    /// The queue's [schedules](Publish::cron), in the order of their names. Dropping the future has no effect.
    pub async fn crons(&self) -> Result<Vec<CronInfo>> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(Vec::new()) };
        ctx.retry_transient(|| schedules(&*ctx.store, queue))
            .await?
            .into_iter()
            .map(|schedule| describe(ctx, schedule))
            .collect()
    }

    /// Removes a schedule, and returns whether it existed. The schedule publishes nothing afterwards, and the messages that
    /// it has published stay. If the future is dropped, the schedule may or may not be removed.
    pub async fn remove_cron(&self, name: &str) -> Result<bool> {
        let (ctx, name) = (self.client.context()?, Name::new("schedule name", name)?);
        let Some(queue) = self.find().await? else { return Ok(false) };
        let ops = [Op::touch(queue.crons()), Op::Delete { path: queue.cron(&name), version: None }];
        ctx.retry_transient(|| ctx.store.try_commit(&ops)).await.map(Attempt::is_committed).map_err(Error::in_doubt)
    }
}
