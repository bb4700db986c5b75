//! The dashboard's actions on messages and queues, and the page that asks for confirmation.

use std::time::{Duration, SystemTime};

use askama::Template;
use axum::body::Bytes;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use coordq::{Amended, ErrorKind, List, MessageId, Queue, Raw, State, StreamExt};
use futures::stream::{self, BoxStream};
use futures::{TryFutureExt, TryStreamExt};
use serde::Deserialize;

use super::page::{Fault, Page};
use super::selection::Selection;
use super::site::Shared;
use super::{links, show};
use crate::commands::bulk::entered_by;
use crate::input::maybe::Maybe;

const CHANGES_AT_ONCE: usize = 16;
const CANCEL_REASON: &str = "cancelled from the dashboard";

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Retry,
    Hold,
    Unhold,
    Cancel,
    Delete,
    Pause,
    Resume,
}

/// The form that an action's button submits.
#[derive(Default)]
struct Form {
    action: String,
    ids: Vec<MessageId>,
    /// Whether the action applies to every message that matches the filters, instead of to `ids`.
    is_for_all: bool,
    /// When the confirmation page was shown, in Unix milliseconds. Messages that entered the state later are left
    /// alone.
    confirmed_at: Option<u64>,
    is_from_message: bool,
}

/// The outcome of an action, carried in the next page's URL. No text from the URL is shown, so a crafted link cannot
/// put words on the page.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Report {
    did: String,
    changed: u64,
    unchanged: u64,
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct Question<'a> {
    action: Action,
    what: String,
    form: &'a Form,
    selection: &'a Selection,
    now_ms: u128,
}

impl Action {
    const ALL: [Self; 7] =
        [Self::Retry, Self::Hold, Self::Unhold, Self::Cancel, Self::Delete, Self::Pause, Self::Resume];

    pub fn on(state: State) -> Vec<Self> {
        match state {
            State::Ready => vec![Self::Hold, Self::Cancel, Self::Delete],
            State::Waiting => vec![Self::Hold, Self::Unhold, Self::Cancel, Self::Delete],
            State::Running => vec![Self::Cancel],
            State::Scheduled | State::Retrying => vec![Self::Retry, Self::Hold, Self::Cancel, Self::Delete],
            State::Held => vec![Self::Unhold, Self::Cancel, Self::Delete],
            State::Dead => vec![Self::Retry, Self::Delete],
            _ => vec![Self::Delete],
        }
    }

    /// The label on the action's button, and the past tense for reporting it.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Retry => ("Retry", "Retried"),
            Self::Hold => ("Hold", "Held"),
            Self::Unhold => ("Unhold", "Removed the hold on"),
            Self::Cancel => ("Cancel", "Cancelled"),
            Self::Delete => ("Delete", "Deleted"),
            Self::Pause => ("Pause", "Paused"),
            Self::Resume => ("Resume", "Resumed"),
        }
    }

    pub fn label(self) -> &'static str {
        self.words().0
    }

    /// The warning to show before an action that cannot be undone.
    pub fn warning(self) -> Option<&'static str> {
        match self {
            Self::Cancel => Some(
                "A handler that is running is stopped wherever it has got to. The message is then dead, and can be retried.",
            ),
            Self::Delete => {
                Some("This cannot be undone. Whatever is waiting for a deleted message goes ahead without it.")
            }
            _ => None,
        }
    }

    fn parse(label: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|action| action.label().eq_ignore_ascii_case(label))
    }

    /// Applies the action to one message, and returns whether the message changed.
    async fn on_one(self, queue: Queue<Raw>, id: MessageId) -> coordq::Result<bool> {
        let amended = match self {
            Self::Retry => queue.retry(id).await,
            Self::Hold => queue.hold(id).await,
            Self::Unhold => queue.unhold(id).await,
            Self::Cancel => queue.cancel(id, CANCEL_REASON).await,
            Self::Delete => queue.delete(id).await,
            Self::Pause | Self::Resume => Ok(Amended::Unchanged),
        };
        match amended {
            Err(error) if matches!(error.kind(), ErrorKind::Running | ErrorKind::Duplicate) => Ok(false),
            amended => amended.map(|amended| amended == Amended::Done),
        }
    }

    fn on_all(self, list: List) -> BoxStream<'static, coordq::Result<bool>> {
        let changed = match self {
            Self::Retry => list.retry(),
            Self::Hold => list.hold(),
            Self::Unhold => list.unhold(),
            Self::Cancel => list.cancel(CANCEL_REASON),
            Self::Delete => list.delete(),
            Self::Pause | Self::Resume => stream::empty().boxed(),
        };
        changed.map_ok(|_| true).boxed()
    }
}

impl Form {
    fn parse(body: &[u8]) -> Result<Self, Fault> {
        let mut form = Self::default();
        for (name, value) in url::form_urlencoded::parse(body) {
            match &*name {
                "action" => form.action = value.into_owned(),
                "all" => (form.action, form.is_for_all) = (value.into_owned(), true),
                "id" => form.ids.push(value.parse()?),
                "confirmed" => form.confirmed_at = Some(value.parse().map_err(Fault::wrong)?),
                "message" => form.is_from_message = true,
                _ => return Err(Fault::wrong(format_args!("The form has no field {name:?}."))),
            }
        }
        Ok(form)
    }
}

pub async fn act(site: Shared, Query(selection): Query<Selection>, body: Bytes) -> Result<Response, Fault> {
    if site.is_read_only {
        return Err(Fault::new(
            StatusCode::FORBIDDEN,
            "This dashboard is read-only",
            "It was started with --read-only.",
        ));
    }
    let (queue, form) = (site.queue(&selection.queue)?, Form::parse(&body)?);
    let action = Action::parse(&form.action).ok_or_else(|| Fault::wrong("There is no such action."))?;
    if !queue.exists().await? {
        return Err(Fault::missing(format_args!("There is no queue “{}”.", queue.name())));
    }
    let needs_consent = form.is_for_all || action.warning().is_some() && !form.ids.is_empty();
    if needs_consent && form.confirmed_at.is_none() {
        return ask(&queue, action, &form, &selection).await.map(IntoResponse::into_response);
    }
    let state = selection.state()?;
    let asked = form.confirmed_at.map(|ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms));
    let changes = match action {
        Action::Pause | Action::Resume => {
            let switch =
                async move { if action == Action::Pause { queue.pause().await } else { queue.resume().await } };
            stream::once(switch.map_ok(|()| true)).boxed()
        }
        _ if form.is_for_all => action.on_all(selection.list(&queue)?.maybe(asked, entered_by)),
        _ => {
            let shown = queue.as_seen(state, asked.unwrap_or_else(SystemTime::now));
            stream::iter(form.ids.clone())
                .map(move |id| action.on_one(shown.clone(), id))
                .buffered(CHANGES_AT_ONCE)
                .boxed()
        }
    };
    // The changes run in their own task, so that leaving the page does not stop them halfway.
    let counted = tokio::spawn(count(changes)).await;
    site.cache.clear();
    site.sampler.catch_up().await;
    let [unchanged, changed] =
        counted.map_err(|error| Fault::new(StatusCode::INTERNAL_SERVER_ERROR, "That did not work", error))??;
    let (queue, did) = (&selection.queue, action.label());
    tracing::info!(queue, action = did, %state, all = form.is_for_all, changed, unchanged, "an operator has acted");
    let back = match &form.ids[..] {
        [id] if form.is_from_message && action != Action::Delete => links::message(&selection.queue, id),
        _ => selection.link("queue"),
    };
    Ok(Redirect::to(&format!("{back}&did={did}&changed={changed}&unchanged={unchanged}")).into_response())
}

/// Returns the numbers of unchanged and of changed messages, in that order.
async fn count(mut changes: BoxStream<'static, coordq::Result<bool>>) -> Result<[u64; 2], Fault> {
    let mut counts = [0, 0];
    while let Some(change) = changes.next().await {
        let stopped = |error| {
            Fault::new(
                StatusCode::BAD_GATEWAY,
                "That did not finish",
                format_args!("{error}. {} were changed before that.", counts[1]),
            )
        };
        counts[usize::from(change.map_err(stopped)?)] += 1;
    }
    Ok(counts)
}

async fn ask(
    queue: &Queue<Raw>,
    action: Action,
    form: &Form,
    selection: &Selection,
) -> Result<impl IntoResponse + use<>, Fault> {
    let state = selection.state()?;
    // Read the time before counting, so that the count includes every message that the action will apply to.
    let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();

    let what = match (form.is_for_all, selection.is_filtered()) {
        (false, _) => show::some(form.ids.len() as u64, "message"),
        (true, false) => format!("all {}", show::some(queue.stats().await?.count(state), &format!("{state} message"))),
        (true, true) => format!("every {state} message{}", selection.describe()),
    };
    let still = Question { action, what, form, selection, now_ms }.render()?;
    Page { title: format!("{}?", action.label()), section: "Queues", still, ..Page::default() }.html()
}

impl Report {
    pub fn notice(&self) -> Option<String> {
        let (action, did) = Action::parse(&self.did).map(|action| (action, action.words().1))?;
        Some(match (self.changed, self.unchanged) {
            _ if matches!(action, Action::Pause | Action::Resume) => format!("{did} the queue."),
            (0, 0) => "No message was picked, so nothing was changed.".to_owned(),
            (changed, 0) => format!("{did} {}.", show::some(changed, "message")),
            (changed, unchanged) => format!(
                "{did} {}, and left {} unchanged: running, gone, in another state by now, or with a title that is taken.",
                show::some(changed, "message"),
                show::count(unchanged)
            ),
        })
    }
}
