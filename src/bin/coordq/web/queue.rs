//! One queue: its counts, and a page of its messages.

use askama::Template;
use axum::extract::Query;
use coordq::{Bookmark, List, MessageId, MessageInfo, Queue, Raw, State};
use serde::Deserialize;

use super::actions::{Action, Report};
use super::chart::Chart;
use super::overview::{STATES, Warning, warnings};
use super::page::{Fault, Page, Rendered};
use super::{Shared, links, show};
use crate::maybe::Maybe;

const PAGE_SIZE: usize = 50;
/// Stands where a state does, for the dead that block their keys.
const BLOCKING: &str = "blocking";

/// Which messages, as an address says it.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub queue: String,
    state: String,
    kind: String,
    key: String,
    error: String,
    /// An id or a title.
    find: String,
    from: String,
    /// Only the counts, for a page that is keeping those up to date.
    head: bool,
}

#[derive(Template)]
#[template(path = "queue_head.html")]
struct Head<'a> {
    selection: &'a Selection,
    is_paused: bool,
    is_read_only: bool,
    facts: String,
    warnings: Vec<Warning>,
    charts: [Chart; 2],
    /// Each a state, its label and its count.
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

impl Selection {
    pub fn state(&self) -> Result<State, Fault> {
        let name = match &*self.state {
            "" => "ready",
            BLOCKING => "dead",
            name => name,
        };
        STATES
            .into_iter()
            .find(|state| state.as_str() == name)
            .ok_or_else(|| Fault::wrong(format_args!("{name:?} is not a state.")))
    }

    pub fn list(&self, queue: &Queue<Raw>) -> Result<List, Fault> {
        let list = queue
            .list()
            .state(self.state()?)
            .maybe(given(&self.kind), List::kind)
            .maybe(given(&self.key), List::key)
            .maybe(given(&self.error), List::error_contains);
        Ok(if self.state == BLOCKING { list.blocking() } else { list })
    }

    pub fn is_filtered(&self) -> bool {
        [&self.kind, &self.key, &self.error, &self.find].iter().any(|text| !text.is_empty()) || self.state == BLOCKING
    }

    /// Its filters, in words.
    pub fn describe(&self) -> String {
        let filters = [("of the kind", &self.kind), ("with the key", &self.key), ("whose last error has", &self.error)];
        let filters = filters
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(what, text)| format!(" {what} “{}”", show::text(text)));
        filters.chain((self.state == BLOCKING).then(|| " that blocks its key".to_owned())).collect()
    }

    pub fn link(&self, page: &str) -> String {
        self.link_from(page, &self.from)
    }

    fn link_from(&self, page: &str, from: &str) -> String {
        let Self { queue, state, kind, key, error, find, .. } = self;
        links::to(
            page,
            [
                ("queue", &**queue),
                ("state", state),
                ("kind", kind),
                ("key", key),
                ("error", error),
                ("find", find),
                ("from", from),
            ],
        )
    }

    fn is_on(&self, tab: &str) -> bool {
        self.state == tab || self.state.is_empty() && tab == "ready"
    }

    fn tab(&self, tab: &str) -> String {
        links::to("queue", [("queue", &*self.queue), ("state", tab)])
    }
}

/// A form sends a field that was left empty too.
fn given(field: &str) -> Option<&str> {
    (!field.is_empty()).then_some(field)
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
    let oldest =
        stats.oldest_ready.map(|oldest| format!(" · oldest ready {}", crate::text::age(oldest))).unwrap_or_default();
    let (consumers, bytes) = (show::some(stats.consumers as u64, "consumer"), crate::text::size(stats.bytes));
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
    // What is found by its id or title may be in any state, and its buttons are for that one.
    let state = messages.first().map_or(state, |message| message.state);
    if !selection.find.is_empty() {
        selection.state = state.to_string();
    }
    Ok(Listing { selection, messages, next, actions: if is_read_only { Vec::new() } else { Action::on(state) } }
        .render()?)
}

impl Listing {
    /// The time that matters most in its state.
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
