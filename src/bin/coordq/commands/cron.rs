//! `coordq cron`.

use std::ffi::OsString;
use std::time::SystemTime;

use coordq::{AddCron, Client, CronInfo, Queue, Raw};
use jiff::tz::{Offset, TimeZone};
use serde_json::json;

use crate::input::existing;
use crate::input::maybe::Maybe;
use crate::input::options::{Traits, with_traits};
use crate::output::exit::{Code, Exit, Result};
use crate::output::stdout::{Output, with_bytes};
use crate::output::text::{DOUBTFUL, PLAIN, or_dash, table, timestamp};

const HEADER: &[&str] = &["QUEUE", "NAME", "EXPRESSION", "ZONE", "LAST", "NEXT", "THEN"];

/// Publish messages on a schedule; the queue's consumers do the publishing
#[derive(clap::Subcommand)]
pub enum Command {
    /// Add a schedule, or replace the schedule with that name, and show its next times
    Add(Box<Add>),
    /// List the schedules with their next times
    Ls {
        /// The queue [default: all]
        queue: Option<String>,
    },
    /// Remove a schedule; exit with 3 if it does not exist
    Rm {
        /// The queue
        queue: String,
        /// The schedule's name
        name: String,
    },
}

#[derive(clap::Args)]
pub struct Add {
    /// The queue, which is created if needed
    queue: String,
    /// A name for the schedule
    name: String,
    /// A quoted cron expression, "[SECOND] MINUTE HOUR DAY MONTH WEEKDAY", or a shorthand such as @hourly
    expression: String,
    /// The payload of each message, of at most 16 KiB [default: empty]
    payload: Option<OsString>,
    /// The time zone, such as Europe/Paris [default: UTC]
    #[arg(long, visible_alias = "tz")]
    zone: Option<String>,
    /// After a period with no consumer, publish up to this many of the most recent missed ticks
    #[arg(long, value_name = "N", default_value_t = 1)]
    catch_up: u32,
    /// Skip a tick if the previous tick's message is unfinished
    #[arg(long)]
    skip_if_unfinished: bool,
    #[command(flatten)]
    traits: Traits,
}

impl Command {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let crons = match self {
            Self::Add(add) => vec![(add.queue.clone(), add.run(client).await?)],
            Self::Ls { queue } => list(client, queue).await?,
            Self::Rm { queue, name } => {
                let was_there = existing::queue(client, &queue, Code::NothingToDo).await?.remove_cron(&name).await?;
                let missing = || Exit::new(Code::NothingToDo, format_args!("{queue:?} has no schedule {name:?}"));
                return was_there.then_some(()).ok_or_else(missing);
            }
        };
        if output.is_json {
            crons.iter().for_each(|(queue, cron)| output.json(&object(queue, cron)));
        } else {
            output.line(table(
                HEADER,
                crons.into_iter().map(|(queue, cron)| (if cron.is_due { DOUBTFUL } else { PLAIN }, row(queue, cron))),
            ));
        }
        output.flush().await
    }
}

impl Add {
    async fn run(self, client: &Client) -> Result<CronInfo> {
        let queue = existing::or_new(client, &self.queue).await?;
        let zone = match &self.zone {
            Some(zone) => Some(zone.clone()),
            None => stored_local_zone(&queue, &self.name).await?,
        };
        let publish = with_traits!(self.traits, queue.publish(self.payload.unwrap_or_default().into_encoded_bytes()));
        let add = publish.cron(&self.name, &self.expression).catch_up(self.catch_up);
        let add = add.maybe(zone.as_deref(), AddCron::zone);
        let cron = if self.skip_if_unfinished { add.skip_if_unfinished() } else { add }.await?;
        if zone.is_none() && differs_from_local_time(&cron) {
            crate::output::log::say("the schedule is in UTC, not in this machine's time zone; --zone sets another");
        }
        Ok(cron)
    }
}

/// Returns this machine's time zone if the schedule is already stored with that zone. Release 0.1 used the local zone
/// by default, and a script that adds its schedules again must not shift their ticks.
async fn stored_local_zone(queue: &Queue<Raw>, name: &str) -> Result<Option<String>> {
    let (stored, local) = (queue.crons().await?.into_iter().find(|cron| cron.name == name), TimeZone::system());
    Ok(stored.map(|cron| cron.zone).filter(|zone| local.iana_name() == Some(zone)))
}

/// Whether local time differs from UTC at any of the schedule's next ticks.
fn differs_from_local_time(cron: &CronInfo) -> bool {
    let mut ticks = cron.next_ticks.iter().filter_map(|&tick| jiff::Timestamp::try_from(tick).ok());
    ticks.any(|tick| TimeZone::system().to_offset(tick) != Offset::UTC)
}

async fn list(client: &Client, queue: Option<String>) -> Result<Vec<(String, CronInfo)>> {
    let names = match queue {
        Some(name) => existing::queue(client, &name, Code::Failed).await.map(|_| vec![name])?,
        None => client.queue_names().await?,
    };
    let mut crons = Vec::new();
    for name in names {
        crons.extend(client.raw_queue(&name)?.crons().await?.into_iter().map(|cron| (name.clone(), cron)));
    }
    Ok(crons)
}

pub fn in_its_zone(cron: &CronInfo, time: &SystemTime) -> String {
    let zoned =
        jiff::Timestamp::try_from(*time).and_then(|time| Ok(time.to_zoned_datetime(TimeZone::get(&cron.zone)?)));
    zoned.map_or_else(|_| timestamp(*time), |zoned| zoned.strftime("%Y-%m-%dT%H:%M:%S%:z").to_string())
}

fn row(queue: String, cron: CronInfo) -> Vec<String> {
    let show = |time| in_its_zone(&cron, time);
    let mut next = cron.is_due.then(|| "due".to_owned()).into_iter().chain(cron.next_ticks.iter().map(show));
    let times = [cron.last_tick.as_ref().map(show), next.next(), next.next()].map(or_dash);
    [queue, cron.name, cron.expression, cron.zone].into_iter().chain(times).collect()
}

fn object(queue: &str, cron: &CronInfo) -> serde_json::Value {
    let object = json!({
        "queue": queue,
        "name": cron.name,
        "expression": cron.expression,
        "zone": cron.zone,
        "catch_up": cron.catch_up,
        "skip_if_unfinished": cron.skips_if_unfinished,
        "last": cron.last_tick.map(timestamp),
        "due": cron.is_due,
        "next": Vec::from_iter(cron.next_ticks.iter().copied().map(timestamp)),
        "kind": cron.kind,
    });
    with_bytes(object, "payload", &cron.payload)
}
