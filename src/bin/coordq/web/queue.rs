//! One queue: its counts, and a page of its messages.

use askama::Template;
use axum::extract::Query;
use coordq::{Bookmark, MessageId, MessageInfo, Queue, Raw, State};

use super::actions::{Action, Report};
use super::chart::Chart;
use super::overview::{STATES, Warning, warnings};
use super::page::{Fault, Page, Rendered};
use super::selection::{BLOCKING, Selection, given};
use super::site::Shared;
use super::{links, show};

const PAGE_SIZE: usize = 50;

#[derive(Template)]
#[template(path = "queue_head.html")]
struct Head<'a> {
    selection: &'a Selection,
    is_paused: bool,
    is_read_only: bool,
    facts: String,
    warnings: Vec<Warning>,
    charts: [Chart; 2],
    /// For each tab: the state, its label and its count.
    tabs: Vec<(&'static str, &'static str, u64)>,
}

#[derive(Template)]
#[template(path = "queue_list.html")]
struct Listing {
    selection: Selection,
    messages: Vec<MessageInfo>,
    next: Option<Bookmark>,
    actions: Vec<Action>,
}

pub async fn show(site: Shared, Query(selection): Query<Selection>, Query(report): Query<Report>) -> Rendered {
    let (queue, state, is_read_only) = (site.queue(&selection.queue)?, selection.state()?, site.is_read_only);
    if !site.sample()?.queues.contains_key(queue.name()) && queue.exists().await? {
        site.sampler.catch_up().await;
    }
    let sample = site.sample()?;
    let series = sample
        .queues
        .get(queue.name())
        .ok_or_else(|| Fault::missing(format_args!("There is no queue “{}”.", queue.name())))?;
    let stats = &series.stats;
    let mut tabs = Vec::from(STATES.map(|state| (state.as_str(), state.as_str(), stats.count(state))));
    tabs.extend((stats.blocked_keys > 0 || selection.state == BLOCKING).then_some((
        BLOCKING,
        "blocked keys",
        stats.blocked_keys,
    )));
    let oldest = stats
        .oldest_ready
        .map(|oldest| format!(" · oldest ready {}", crate::output::text::age(oldest)))
        .unwrap_or_default();
    let (consumers, bytes) = (show::some(stats.consumers as u64, "consumer"), crate::output::text::size(stats.bytes));
    let facts = format!("{consumers} · {bytes} · {} completed ever{oldest}", show::count(stats.completed));
    let warnings = warnings(queue.name(), stats).into_iter().filter(|warning| warning.is_grave).collect();
    let head = Head {
        selection: &selection,
        is_paused: stats.paused,
        is_read_only,
        facts,
        warnings,
        charts: Chart::both(series),
        tabs,
    };

    let mut page = Page { title: show::text(queue.name()), section: "Queues", live: head.render()?, ..Page::default() };
    (page.notice, page.source) = (report.notice(), Some(selection.link("queue") + "&head=true"));
    if !selection.head {
        page.still = site.cache.get(selection.link("queue"), list(queue, selection, state, is_read_only)).await?;
    }
    page.html()
}

async fn list(queue: Queue<Raw>, mut selection: Selection, state: State, is_read_only: bool) -> Result<String, Fault> {
    let (messages, next) = if selection.find.is_empty() {
        let start = given(&selection.from).map(str::parse).transpose()?;
        selection.list(&queue)?.page(start, PAGE_SIZE).await.map(|page| (page.messages, page.next))?
    } else {
        let id = match selection.find.parse::<MessageId>() {
            Ok(id) => Some(id),
            Err(_) => queue.id_of(&selection.find).await?,
        };
        (
            Vec::from_iter(
                futures::future::OptionFuture::from(id.map(|id| queue.get(id))).await.transpose()?.flatten(),
            ),
            None,
        )
    };
    // A message found by id or title may be in any state, and the buttons must suit that state.
    let state = messages.first().map_or(state, |message| message.state);
    if !selection.find.is_empty() {
        selection.state = state.to_string();
    }
    Ok(Listing { selection, messages, next, actions: if is_read_only { Vec::new() } else { Action::on(state) } }
        .render()?)
}

impl Listing {
    /// Describes the time that matters most in the message's state.
    fn when(message: &MessageInfo) -> String {
        let (what, time) = match message.state {
            State::Running => ("started", message.started_at),
            State::Scheduled | State::Retrying => ("due", message.due_at),
            State::Dead | State::Completed => ("ended", message.ended_at),
            _ => ("published", Some(message.published_at)),
        };
        time.map(|time| format!("{what} {}", show::distance(&time))).unwrap_or_default()
    }
}
