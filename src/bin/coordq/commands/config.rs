//! `coordq config`, `coordq pause` and `coordq resume`.

use std::time::Duration;

use bytesize::ByteSize;
use coordq::{Budget, Client, Settings};
use serde_json::{Map, Value, json};

use crate::input::existing;
use crate::input::parse;
use crate::output::exit::{Code, Exit, Result};
use crate::output::stdout::Output;
use crate::output::text::size;

const SETTINGS: &str = "\
Settings:
  max_messages       refuse publishes at this many messages, in all states together
  max_bytes          refuse publishes at this size, such as 64MiB
  max_attempts       how many times a message may fail before it is dead
  max_crashes        how many consumers may crash while running a message before it is dead
  min_backoff        the wait after the first failure; it doubles with each further failure
  max_backoff        the longest wait before a retry
  keep_completed     true or false; 500 keeps the last 500, and 7d keeps all for a week
  max_completed      the most completed messages to keep, or none
  max_completed_age  how long to keep completed messages, or none
  paused             true or false
  max_running        the most messages that run at once in all consumers, or none
  rate               how often a message may start, such as 10/s or 3/5m, or none
  dead_blocks_key    true or false: whether a dead message blocks later messages with its key

With no queue, `coordq config` shows the budget that all queues share, and how much of it is in use.
`coordq config max_bytes=640MiB` sets the budget, to at least 64KiB.
`max_bytes=none` removes it, and `max_bytes=default` restores the store's default.";

/// Show or change a queue's settings; a change creates the queue if needed. With no queue, show or set the budget that
/// all queues share
#[derive(clap::Args)]
#[command(after_help = SETTINGS)]
pub struct Args {
    /// The queue
    queue: Option<String>,
    /// The settings to change
    #[arg(value_name = "KEY=VALUE", value_parser = parse::pair)]
    changes: Vec<(String, String)>,
}

#[derive(clap::Args)]
pub struct Switch {
    /// The queue
    queue: String,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let Some(queue) = &self.queue else { return show_budget(client, output).await };
        let is_setting =
            |key: &str| shown(&Settings::default()).iter().any(|(setting, _)| *setting == normalize_key(key));
        match queue.split_once('=').filter(|(key, _)| is_setting(key) || self.changes.is_empty()) {
            Some((key, value)) if normalize_key(key) == "max_bytes" && self.changes.is_empty() => {
                client.set_budget(parse_budget(value.trim())?).await?;
                show_budget(client, output).await
            }
            Some(_) if !client.raw_queue(queue)?.exists().await? => Err(Exit::usage(
                "name the queue first, as in `coordq config QUEUE KEY=VALUE`, or set the root's budget with `coordq config max_bytes=SIZE` alone",
            )),
            _ => self.run_on(queue, client, output).await,
        }
    }

    async fn run_on(&self, queue: &str, client: &Client, output: &mut Output) -> Result {
        let mut changes = Vec::from_iter(self.changes.iter().map(|(key, value)| (normalize_key(key), value.trim())));
        // `keep_completed` goes first, because it sets both bounds and must not overwrite a bound that is also given.
        changes.sort_by_key(|(key, _)| key != "keep_completed");
        let names = |setting| changes.iter().any(|(key, _)| key == setting);
        let apply = |settings: &mut Settings| {
            let applied = changes.iter().try_for_each(|(key, value)| {
                set(settings, key, value)
                    .map_err(|cause| Exit::usage(format_args!("cannot set {key:?} to {value:?}: {cause}")))
            });
            lift_other_bound(settings, names("max_completed"), names("max_completed_age"));
            applied
        };
        apply(&mut Settings::default())?;
        let settings = match self.changes.is_empty() {
            true => existing::queue(client, queue, Code::Failed).await?.settings().await?,
            false => existing::or_new(client, queue).await?.configure(|settings| drop(apply(settings))).await?,
        };
        if output.is_json {
            output.json(&Map::from_iter(shown(&settings).map(|(key, value)| (key.to_owned(), value))).into());
        } else {
            for (key, value) in shown(&settings) {
                let value = if value.is_null() { "none".into() } else { value };
                output.line(format_args!("{key}={}", crate::output::message::plain(&value)));
            }
        }
        output.flush().await
    }
}

impl Switch {
    pub async fn set_paused(self, client: &Client, is_paused: bool) -> Result {
        let queue = existing::queue(client, &self.queue, Code::Failed).await?;
        Ok(if is_paused { queue.pause().await } else { queue.resume().await }?)
    }
}

fn normalize_key(key: &str) -> String {
    key.trim().to_ascii_lowercase().replace('-', "_")
}

fn means_no_limit(value: &str) -> bool {
    ["", "none", "null", "off"].contains(&&*value.to_ascii_lowercase())
}

/// Returns `None` for `default`, which means the store's default budget.
fn parse_budget(value: &str) -> Result<Option<u64>> {
    match value.parse::<ByteSize>() {
        Ok(size) => Ok(Some(size.as_u64())),
        _ if value.eq_ignore_ascii_case("default") => Ok(None),
        // An empty value probably comes from an unset shell variable, which must not remove the budget.
        _ if means_no_limit(value) && !value.is_empty() => Ok(Some(Budget::UNLIMITED)),
        _ => Err(Exit::usage(format_args!(
            "cannot set the root's \"max_bytes\" to {value:?}: expected a size such as 512MiB, none, or default"
        ))),
    }
}

async fn show_budget(client: &Client, output: &mut Output) -> Result {
    let Budget { max_bytes, used, is_default, .. } = client.budget().await?;
    if max_bytes.is_some_and(|limit| used > limit) {
        crate::output::log::say(format_args!(
            "the queues take {}, which is over the budget, so nothing can be published",
            size(used)
        ));
    }
    let limit = max_bytes.map_or("none".into(), |bytes| bytes.to_string());
    output.result(
        format_args!("max_bytes={limit}\nused_bytes={used}"),
        || json!({ "max_bytes": max_bytes, "used_bytes": used, "is_default": is_default }),
    );
    output.flush().await
}

/// If only one of the two bounds on completed messages is raised, removes the other bound if it is at its default.
/// Otherwise the default would still evict the messages that the user wants to keep.
fn lift_other_bound(settings: &mut Settings, is_count_named: bool, is_age_named: bool) {
    let defaults = Settings::default();
    let (count, age) = (settings.max_completed, settings.max_completed_age);
    match (is_count_named, is_age_named) {
        (false, true) if age > defaults.max_completed_age && count == defaults.max_completed => {
            settings.max_completed = Settings::ANY_NUMBER;
        }
        (true, false) if count > defaults.max_completed && age == defaults.max_completed_age => {
            settings.max_completed_age = Settings::FOR_EVER;
        }
        _ => {}
    }
}

fn set(settings: &mut Settings, key: &str, value: &str) -> Result<(), String> {
    fn number<N: std::str::FromStr>(value: &str) -> Result<N, String> {
        value.replace('_', "").parse().map_err(|_| "expected a whole number that is not too large".into())
    }
    let flag = || value.to_ascii_lowercase().parse::<bool>().map_err(|_| "expected true or false".to_owned());
    let limit = Some(value).filter(|value| !means_no_limit(value));
    match key {
        "max_messages" => settings.max_messages = number(value)?,
        "max_bytes" => {
            settings.max_bytes = value.parse::<ByteSize>().map_err(|_| "expected a size such as 64MiB")?.as_u64()
        }
        "max_attempts" => settings.max_attempts = number(value)?,
        "max_crashes" => settings.max_crashes = number(value)?,
        "min_backoff" => settings.min_backoff = parse::duration(value)?,
        "max_backoff" => settings.max_backoff = parse::duration(value)?,
        "max_completed" => settings.max_completed = limit.map_or(Ok(Settings::ANY_NUMBER), number)?,
        "max_completed_age" => settings.max_completed_age = limit.map_or(Ok(Settings::FOR_EVER), parse::duration)?,
        "paused" => settings.paused = flag()?,
        "max_running" => settings.max_running = limit.map(number).transpose()?,
        "rate" => {
            settings.rate = limit.map(str::parse).transpose().map_err(|error: coordq::Error| error.to_string())?
        }
        "dead_blocks_key" => settings.dead_blocks_key = flag()?,
        "keep_completed" => match (flag(), number(value), parse::duration(value)) {
            (Ok(keeps), ..) => settings.keep_completed = keeps,
            (_, Ok(0), _) => settings.keep_completed = false,
            (_, Ok(count), _) => settings.keep_last_completed(count),
            (.., Ok(age)) => settings.keep_completed_for(age),
            (.., Err(cause)) => return Err(format!("expected true, false, a number or a duration: {cause}")),
        },
        _ => return Err(format!("the settings are {}", shown(settings).map(|(key, _)| key).join(", "))),
    }
    Ok(())
}

/// Every setting with its value, in a form that `coordq config` accepts as input.
fn shown(settings: &Settings) -> [(&'static str, Value); 13] {
    let duration = |duration: Duration| humantime::format_duration(duration).to_string().replace(' ', "").into();
    [
        ("max_messages", settings.max_messages.into()),
        ("max_bytes", settings.max_bytes.into()),
        ("max_attempts", settings.max_attempts.into()),
        ("max_crashes", settings.max_crashes.into()),
        ("min_backoff", duration(settings.min_backoff)),
        ("max_backoff", duration(settings.max_backoff)),
        ("keep_completed", settings.keep_completed.into()),
        ("max_completed", Some(settings.max_completed).filter(|&count| count < Settings::ANY_NUMBER).into()),
        (
            "max_completed_age",
            Some(settings.max_completed_age).filter(|&age| age < Settings::FOR_EVER).map_or(Value::Null, duration),
        ),
        ("paused", settings.paused.into()),
        ("max_running", settings.max_running.into()),
        ("rate", settings.rate.map(|rate| rate.to_string()).into()),
        ("dead_blocks_key", settings.dead_blocks_key.into()),
    ]
}
