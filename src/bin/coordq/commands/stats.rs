//! `coordq stats`.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use anstyle::Style;
use coordq::{Client, ErrorKind, Stats};
use serde_json::json;
use tokio::time::{Instant, MissedTickBehavior};

use crate::input::existing;
use crate::input::parse;
use crate::output::exit::{Code, Exit, Result};
use crate::output::stdout::{Destination, Output};
use crate::output::text::{self, age, or_dash, size, table, timestamp};

const HEADER: &[&str] = &[
    "QUEUE",
    "READY",
    "RUNNING",
    "SCHEDULED",
    "RETRYING",
    "WAITING",
    "HELD",
    "DEAD",
    "COMPLETED",
    "BYTES",
    "OLDEST",
    "CONSUMERS",
];
const RATES: &[&str] = &["PUBLISHED/S", "COMPLETED/S"];
const TOTAL: &str = "(total)";
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Count the messages in each state, for one queue or for every queue
#[derive(clap::Args)]
pub struct Args {
    /// The queue [default: all]
    queue: Option<String>,
    /// Keep counting until Ctrl-C, and also show the rates of publishing and completing
    #[arg(long)]
    watch: bool,
    /// The time between counts
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, default_value = "1s", requires = "watch", value_parser = parse::positive_duration)]
    interval: Duration,
    /// Stop after counting this many times
    #[arg(long, value_name = "N", requires = "watch")]
    count: Option<u64>,
}

/// Messages published per second and completed per second, if known.
type Rates = Option<[f64; 2]>;

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        if !self.watch {
            self.print(self.read(client).await?, |_, _| None, output);
            return output.flush().await;
        }
        tokio::select! {
            watched = self.watch(client, output) => watched,
            () = crate::process::signal::shutdown_signal() => Ok(()),
        }
    }

    async fn read(&self, client: &Client) -> Result<Vec<(String, Stats)>> {
        Ok(match &self.queue {
            Some(name) => vec![(name.clone(), existing::queue(client, name, Code::Failed).await?.stats().await?)],
            None => client.stats().await?,
        })
    }

    async fn watch(&self, client: &Client, output: &mut Output) -> Result {
        let (mut ticks, mut last) =
            (tokio::time::interval(self.interval), (Instant::now(), HashMap::<String, Stats>::new()));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            ticks.tick().await;
            if output.destination == Destination::Terminal && !output.is_json {
                output.line(format_args!(
                    "{CLEAR_SCREEN}{}",
                    text::moment(SystemTime::now()).split(" (").next().unwrap_or_default()
                ));
            }
            // The health check fails at once during an outage, so old figures do not stay on the screen as if they were
            // new.
            let queues = match client.health().await {
                Err(error) if error.kind() == ErrorKind::Unavailable => Err(Exit::from(error)),
                _ => self.read(client).await,
            };
            match queues {
                Ok(queues) => {
                    let (seconds, earlier) = (last.0.elapsed().as_secs_f64(), last.1);
                    last = (Instant::now(), queues.iter().cloned().collect());
                    let rates = |name: &str, now: &Stats| {
                        let (then, rate) =
                            (earlier.get(name)?, |now: u64, then| now.saturating_sub(then) as f64 / seconds);
                        Some([rate(now.published, then.published), rate(now.completed, then.completed)])
                    };
                    self.print(queues, rates, output);
                    output.flush().await?;
                }
                Err(error) if last.1.is_empty() && self.queue.is_some() => return Err(error),
                Err(error) => {
                    output.flush().await?;
                    crate::output::log::say(error.message);
                }
            }
        }
        Ok(())
    }

    fn print(&self, queues: Vec<(String, Stats)>, rates: impl Fn(&str, &Stats) -> Rates, output: &mut Output) {
        let mut rows: Vec<(String, Rates, Stats)> =
            queues.into_iter().map(|(name, stats)| (name.clone(), rates(&name, &stats), stats)).collect();
        if output.is_json {
            return rows.iter().for_each(|(name, rates, stats)| output.json(&self.object(name, *rates, stats)));
        }
        let blocked = rows.iter().filter(|(.., stats)| stats.blocked_keys > 0).map(|(name, _, stats)| {
            format!(
                "{name:?} has keys that a dead message blocks: {}. `coordq ls --blocking` shows them",
                stats.blocked_keys
            )
        });
        let blocked: Vec<String> = blocked.collect();
        if rows.len() > 1 {
            let mut total: Stats = rows.iter().map(|(.., stats)| stats).sum();
            total.paused = false;
            let rates = rows.iter().filter_map(|(_, rates, _)| *rates).reduce(|a, b| [a[0] + b[0], a[1] + b[1]]);
            rows.push((TOTAL.to_owned(), rates, total));
        }
        let header = [HEADER, if self.watch { RATES } else { &[] }].concat();
        output.line(table(&header, rows.into_iter().map(|(name, rates, stats)| self.row(name, rates, &stats))));
        blocked.iter().for_each(|warning| output.line(text::painted(warning, text::BAD)));
    }

    fn object(&self, name: &str, rates: Rates, stats: &Stats) -> serde_json::Value {
        let mut object = json!({
            "queue": name,
            "ready": stats.ready,
            "running": stats.running,
            "scheduled": stats.scheduled,
            "retrying": stats.retrying,
            "waiting": stats.waiting,
            "blocked_keys": stats.blocked_keys,
            "held": stats.held,
            "dead": stats.dead,
            "published": stats.published,
            "completed": stats.completed,
            "kept": stats.kept,
            "bytes": stats.bytes,
            "oldest_ready_s": stats.oldest_ready.map(|age| age.as_secs_f64()),
            "consumers": stats.consumers,
            "paused": stats.paused,
        });
        if self.watch {
            object["at"] = timestamp(SystemTime::now()).into();
            object["published_per_s"] = rates.map(|rates| rates[0]).into();
            object["completed_per_s"] = rates.map(|rates| rates[1]).into();
        }
        object
    }

    fn row(&self, name: String, rates: Rates, stats: &Stats) -> (Style, Vec<String>) {
        let Stats { ready, running, scheduled, retrying, waiting, held, dead, completed, .. } = *stats;
        let counts =
            [ready, running, scheduled, retrying, waiting, held, dead, completed].map(|count| count.to_string());
        let consumers = format!("{}{}", stats.consumers, if stats.paused { " (paused)" } else { "" });
        let rest = [size(stats.bytes), or_dash(stats.oldest_ready.map(age)), consumers];
        let rates =
            (0..if self.watch { 2 } else { 0 }).map(|index| or_dash(rates.map(|rates| format!("{:.1}", rates[index]))));
        let is_stuck = stats.paused || ready > 0 && stats.consumers == 0;
        let style = if dead > 0 {
            text::BAD
        } else if is_stuck {
            text::DOUBTFUL
        } else {
            text::PLAIN
        };
        (style, [name].into_iter().chain(counts).chain(rest).chain(rates).collect())
    }
}
