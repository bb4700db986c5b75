//! The first page: whether all is well, and each queue in a row.

use askama::Template;
use coordq::{State, Stats};

use super::chart::Chart;
use super::page::{Page, Rendered};
use super::sampler::{Sample, Series};
use super::{Shared, links, show};
use crate::text::{age, size};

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
/// On etcd, publishing stops at 70.
const WARN_AT_PERCENT: u64 = 55;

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
    warnings.extend(
        sample.space.map(|(used, quota)| used * 100 / quota.max(1)).filter(|&full| full >= WARN_AT_PERCENT).map(
            |full| {
                let text = format!(
                    "The store is {full}% full, and publishing stops at 70%. Compact it, or clear some backlog."
                );
                Warning { is_grave: full >= 70, text, link: None }
            },
        ),
    );
    warnings.sort_by_key(|warning| !warning.is_grave);
    let live = Overview { sample: &sample, warnings, charts: Chart::both(&sample.total) }.render()?;
    Page { title: "Queues".into(), section: "Queues", live, source: Some(".".into()), ..Page::default() }.html()
}

pub fn warnings(queue: &str, stats: &Stats) -> Vec<Warning> {
    let (name, work) = (show::text(queue), stats.ready + stats.retrying);
    let warn = |is_grave, text, link| Warning { is_grave, text, link: Some(link) };
    let all = [
        (work > 0 && stats.consumers == 0 && !stats.paused).then(|| {
            warn(
                true,
                format!("{name} has {} to run and no consumer.", show::some(work, "message")),
                links::queue(queue),
            )
        }),
        stats.is_full.then(|| warn(true, format!("{name} is full, and refuses new messages."), links::queue(queue))),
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

    /// In use, the limit on publishing, and that in words.
    fn room(&self) -> Option<(u64, u64, String)> {
        let (used, quota) = self.sample.space?;
        let limit = quota / 100 * 70;
        Some((
            used,
            limit,
            format!(
                "{} left before publishing stops; {} of {} in use",
                size(limit.saturating_sub(used)),
                size(used),
                size(quota)
            ),
        ))
    }
}
