//! The home page: warnings, charts, and a row for each queue.

use std::time::Duration;

use askama::Template;
use coordq::{Space, State, Stats};

use super::chart::Chart;
use super::page::{Page, Rendered};
use super::sampler::{Sample, Series};
use super::site::Shared;
use super::{links, show};
use crate::output::fullness::{WARN_AT_PERCENT_OF_BUDGET, WARN_AT_PERCENT_OF_QUOTA};
use crate::output::text::{age, size};

/// In the order of a message's life.
pub const STATES: [State; 8] = [
    State::Ready,
    State::Running,
    State::Waiting,
    State::Scheduled,
    State::Retrying,
    State::Held,
    State::Dead,
    State::Completed,
];

/// How long a message may stay ready, while its queue's consumers run nothing, before a warning is shown.
const PASSED_OVER_AFTER: Duration = Duration::from_secs(30);

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    sample: &'a Sample,
    warnings: Vec<Warning>,
    charts: [Chart; 2],
}

pub struct Warning {
    pub is_grave: bool,
    pub text: String,
    pub link: Option<String>,
}

pub async fn show(site: Shared) -> Rendered {
    let sample = site.sample()?;
    let mut warnings = Vec::from_iter(sample.queues.iter().flat_map(|(name, series)| warnings(name, &series.stats)));
    warnings.extend(sample.space.and_then(space_warning));
    let budget_percent = sample.budget.map(|(used, limit)| used.saturating_mul(100).div_ceil(limit.max(1)));
    warnings.extend(budget_percent.filter(|&full| full >= WARN_AT_PERCENT_OF_BUDGET).map(|full| Warning {
        is_grave: full >= 100,
        text: format!(
            "The queues take {full}% of the root's budget, at which publishing stops. Drain them, or raise it with coordq config max_bytes=SIZE."
        ),
        link: None,
    }));
    warnings.extend(sample.unreadable.iter().map(|name| Warning {
        is_grave: true,
        text: format!("{} cannot be read. Run coordq doctor.", show::text(name)),
        link: None,
    }));
    warnings.extend(sample.overdue.iter().map(|name| Warning {
        is_grave: true,
        text: format!("{} has a schedule that is due, and no consumer to start it.", show::text(name)),
        link: Some("schedules".into()),
    }));
    warnings.sort_by_key(|warning| !warning.is_grave);
    let live = Overview { sample: &sample, warnings, charts: Chart::both(&sample.total) }.render()?;
    Page { title: "Queues".into(), section: "Queues", live, source: Some(".".into()), ..Page::default() }.html()
}

fn space_warning(space: Space) -> Option<Warning> {
    let [used, allocated] = [space.used, space.allocated].map(|bytes| bytes / (space.quota / 100).max(1));
    let (is_grave, text) = if space.is_alarmed {
        (true, "etcd has raised its NOSPACE alarm, and takes no writes from anyone. Run coordq doctor.".into())
    } else if used >= WARN_AT_PERCENT_OF_QUOTA {
        let limit = Space::MOST_USED_PERCENT;
        (
            used >= limit,
            format!("The store is {used}% full, and publishing stops at {limit}%. Compact it, or clear some backlog."),
        )
    } else if allocated >= Space::MOST_ALLOCATED_PERCENT {
        (true, "etcd's file is near its quota, so values of over 2 KiB are not written. Defragment it.".into())
    } else {
        return None;
    };
    Some(Warning { is_grave, text, link: None })
}

pub fn warnings(queue: &str, stats: &Stats) -> Vec<Warning> {
    let (name, work) = (show::text(queue), stats.ready + stats.running + stats.retrying);
    let is_unattended = stats.consumers == 0 && !stats.paused;
    let is_passed_over = stats.consumers > 0 && stats.running == 0 && !stats.paused;
    let warn = |is_grave, text, link| Warning { is_grave, text, link: Some(link) };
    let all = [
        (is_unattended && work > 0).then(|| {
            warn(
                true,
                format!("{name} has {} to run and no consumer.", show::some(work, "message")),
                links::queue(queue),
            )
        }),
        (is_unattended && work == 0 && stats.scheduled > 0).then(|| {
            let text = format!("{name} has {} and no consumer.", show::some(stats.scheduled, "scheduled message"));
            warn(false, text, links::state(queue, State::Scheduled))
        }),
        stats.is_full.then(|| warn(true, format!("{name} is full, and refuses new messages. Drain it, or raise max_messages or max_bytes with coordq config."), links::queue(queue))),
        (stats.blocked_keys > 0).then(|| {
            warn(
                true,
                format!("{name} has {} blocked by a dead message.", show::some(stats.blocked_keys, "key")),
                links::blocked(queue),
            )
        }),
        (stats.dead > stats.blocked_keys).then(|| {
            warn(
                false,
                format!("{name} has {}.", show::some(stats.dead, "dead message")),
                links::state(queue, State::Dead),
            )
        }),
        stats.oldest_ready.filter(|&oldest| is_passed_over && oldest > PASSED_OVER_AFTER).map(|oldest| {
            let text = format!("{name} has had a message ready for {}, and runs none. Does a worker take its kind?", age(oldest));
            warn(false, text, links::queue(queue))
        }),
        stats.paused.then(|| warn(false, format!("{name} is paused."), links::queue(queue))),
    ];
    all.into_iter().flatten().collect()
}

impl Overview<'_> {
    fn throughput(series: &Series) -> String {
        series.rates().map_or("–".into(), |point| show::rate(point.completed))
    }

    fn oldest(stats: &Stats) -> String {
        stats.oldest_ready.map_or("–".into(), age)
    }

    /// The bytes in use, the level at which publishing stops, and a description of both. Reports on the store's quota
    /// or the root's budget, whichever has less left.
    fn room(&self) -> Option<(u64, u64, String)> {
        let of_quota =
            self.sample.space.map(|Space { used, quota, .. }| (used, quota / 100 * Space::MOST_USED_PERCENT, quota));
        let of_budget = self.sample.budget.map(|(used, limit)| (used, limit, limit));
        let left = |&(used, limit, _): &(u64, u64, u64)| limit.saturating_sub(used);
        let nearer @ (used, limit, whole) = of_quota.into_iter().chain(of_budget).min_by_key(left)?;
        let words =
            format!("{} left before publishing stops; {} of {} in use", size(left(&nearer)), size(used), size(whole));
        Some((used, limit, words))
    }
}
