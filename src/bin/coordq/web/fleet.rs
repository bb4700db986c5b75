//! The pages that span all queues: workers, schedules and topics.

use askama::Template;
use coordq::{CronInfo, Liveness, Raw, StreamExt, WorkerInfo};
use futures::{TryStreamExt, stream};

use super::page::{Fault, Page, Rendered};
use super::site::Shared;
use super::{links, show};
use crate::output::text::age;

const READS_AT_ONCE: usize = 16;
const SHOWN_RUNNING: usize = 3;

#[derive(Template)]
#[template(path = "workers.html")]
struct Workers {
    workers: Vec<WorkerInfo>,
}

#[derive(Template)]
#[template(path = "schedules.html")]
struct Schedules {
    queues: Vec<(String, Vec<CronInfo>)>,
}

#[derive(Template)]
#[template(path = "topics.html")]
struct Topics {
    topics: Vec<(String, Vec<String>)>,
}

async fn page(
    site: &Shared,
    section: &'static str,
    render: impl Future<Output = Result<String, Fault>> + Send + 'static,
) -> Rendered {
    site.sample()?;
    let live = site.cache.get(section.to_owned(), render).await?;
    Page { title: section.to_owned(), section, live, source: Some(section.to_lowercase()), ..Page::default() }.html()
}

pub async fn workers(site: Shared) -> Rendered {
    let client = site.client.clone();
    let render = async move {
        let mut workers = client.workers().await?;
        workers.sort_by_key(|worker| worker.liveness == Liveness::Alive);
        Ok(Workers { workers }.render()?)
    };
    page(&site, "Workers", render).await
}

pub async fn schedules(site: Shared) -> Rendered {
    let client = site.client.clone();
    let render = async move {
        let read = |name: String| {
            let queue = client.raw_queue(&name);
            async move { queue?.crons().await.map(|crons| (name, crons)) }
        };
        let mut queues: Vec<_> =
            stream::iter(client.queue_names().await?).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        queues.retain(|(_, crons)| !crons.is_empty());
        Ok(Schedules { queues }.render()?)
    };
    page(&site, "Schedules", render).await
}

pub async fn topics(site: Shared) -> Rendered {
    let client = site.client.clone();
    let render = async move {
        let read = |name: String| {
            let topic = client.topic::<Raw>(&name);
            async move { topic?.queues().await.map(|queues| (name, queues)) }
        };
        let topics = stream::iter(client.topic_names().await?).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(Topics { topics }.render()?)
    };
    page(&site, "Topics", render).await
}

impl Workers {
    /// The name of the worker's state, and a phrase that explains it.
    fn state(worker: &WorkerInfo) -> (&'static str, String) {
        match worker.liveness {
            Liveness::Alive => ("alive", String::new()),
            Liveness::Suspect { grace_left: Some(left) } => {
                ("suspect", format!("{} of its grace of {} left", age(left), age(worker.grace)))
            }
            Liveness::Suspect { grace_left: None } => {
                ("suspect", format!("its grace of {} begins when a consumer notices", age(worker.grace)))
            }
            _ => ("dead", "its messages are being released".into()),
        }
    }
}
