//! The page that shows one message, and the download of its payload or result.

use askama::Template;
use axum::extract::Query;
use axum::http::header;
use axum::response::IntoResponse;
use coordq::{MessageId, MessageInfo, Queue, Raw, State};
use serde::Deserialize;

use super::actions::{Action, Report};
use super::page::{Fault, Page, Rendered};
use super::site::Shared;
use super::{links, show};
use crate::output::text::{moment, size};

const SHOWN_BYTES: usize = 32 * 1024;
const SHOWN_AWAITED: usize = 10;

/// The query parameters that identify a message.
#[derive(Deserialize)]
pub struct Address {
    queue: String,
    id: String,
    /// For a download: `result`, or else the payload.
    #[serde(default)]
    part: String,
}

#[derive(Template)]
#[template(path = "message.html")]
struct View {
    message: MessageInfo,
    /// The messages that this message waits for, with dead messages first.
    awaited: Vec<(MessageId, State)>,
    actions: Vec<Action>,
}

pub async fn show(site: Shared, Query(address): Query<Address>, Query(report): Query<Report>) -> Rendered {
    let (queue, id, is_read_only) = (site.queue(&address.queue)?, address.id.parse()?, site.is_read_only);
    let link = links::message(queue.name(), &id);
    let render = async move {
        let message = read(&queue, id).await?;
        let mut awaited = if message.state == State::Waiting { queue.waits_for(id).await? } else { Vec::new() };
        awaited.sort_by_key(|&(_, state)| state != State::Dead);
        let actions = if is_read_only { Vec::new() } else { Action::on(message.state) };
        Ok(View { message, awaited, actions }.render()?)
    };
    let live = site.cache.get(link.clone(), render).await?;
    Page {
        title: id.to_string(),
        section: "Queues",
        notice: report.notice(),
        live,
        source: Some(link),
        ..Page::default()
    }
    .html()
}

pub async fn download(site: Shared, Query(address): Query<Address>) -> Result<impl IntoResponse, Fault> {
    let message = read(&site.queue(&address.queue)?, address.id.parse()?).await?;
    let (part, bytes) = if address.part == "result" {
        ("result", message.result.unwrap_or_default())
    } else {
        ("payload", message.payload)
    };
    let name = format!("attachment; filename=\"{}.{part}\"", message.id);
    Ok((
        [(header::CONTENT_TYPE, "application/octet-stream".to_owned()), (header::CONTENT_DISPOSITION, name)],
        bytes.to_vec(),
    ))
}

async fn read(queue: &Queue<Raw>, id: MessageId) -> Result<MessageInfo, Fault> {
    let missing = || {
        Fault::missing(format_args!("{id} is not in “{}”: it was completed and not kept, or removed.", queue.name()))
    };
    queue.get(id).await?.ok_or_else(missing)
}

impl View {
    fn facts(&self) -> Vec<(&'static str, String)> {
        let (message, count) = (&self.message, |count: usize| (count > 0).then(|| show::count(count as u64)));
        let facts = [
            ("Title", message.title.clone()),
            ("Kind", message.kind.clone()),
            ("Key", crate::output::message::key_of(message)),
            ("Priority", Some(message.priority.to_string())),
            ("Attempts spent", Some(message.attempts.to_string())),
            ("Crashes", count(message.crashes as usize)),
            ("Parents", count(message.parents.len())),
            ("Progress", message.progress.as_ref().map(crate::output::message::plain)),
            ("Host", message.host.clone()),
            ("Worker", message.worker.clone()),
            ("Published", Some(moment(message.published_at))),
            ("Due", message.due_at.map(moment)),
            ("Expires", message.expires_at.map(moment)),
            ("Started", message.started_at.map(moment)),
            ("Ended", message.ended_at.map(moment)),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name, show::text(&value?)))).collect()
    }

    /// For the result and the payload: the name, the size, the start as text, and the download link.
    fn parts(&self) -> Vec<(&'static str, String, String, String)> {
        let MessageInfo { queue, id, result, payload, .. } = &self.message;
        let part = |(name, bytes): (&'static str, &Raw)| {
            let cut = if bytes.len() > SHOWN_BYTES { ", of which this is the start" } else { "" };
            let link = links::to("download", [("queue", &**queue), ("id", &id.to_string()), ("part", name)]);
            (name, size(bytes.len() as u64) + cut, show::block(&bytes[..bytes.len().min(SHOWN_BYTES)]), link)
        };
        result.iter().map(|result| ("result", result)).chain([("payload", payload)]).map(part).collect()
    }

    fn fields(&self) -> String {
        show::block(format!("{:#}", serde_json::Value::from(self.message.fields.clone())).as_bytes())
    }

    fn act_link(&self) -> String {
        links::to("act", [("queue", &*self.message.queue), ("state", self.message.state.as_str())])
    }
}
