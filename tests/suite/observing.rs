//! Pages, changes in bulk, spans and trace context: what a dashboard and a monitor build on.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use futures::stream::BoxStream;
use tracing_subscriber::Registry;
use tracing_subscriber::registry::LookupSpan;

use super::common::{Counts, soon};
use super::site::{Site, drain, info, number, publish_numbers, seconds};
use crate::base::MutexExt;
use crate::{Amended, Client, ErrorKind, Job, MessageId, Propagator, Raw, Result, State};

on_every_store!(
    a_messages_age_counts_from_when_it_entered_its_state,
    pages_show_each_message_once_while_messages_are_deleted,
    a_listing_can_be_held_unheld_or_cancelled
);

async fn pages_show_each_message_once_while_messages_are_deleted(site: Site) {
    let queue = site.queue().await;
    for start in (0..60).step_by(10) {
        publish_numbers(&queue, start..start + 10).await;
    }
    let (mut seen, mut start) = (Vec::new(), None);
    loop {
        let page = queue.list().page(start, 7).await.unwrap();
        assert!(page.messages.len() <= 7);
        for message in &page.messages {
            seen.push(number(&message.payload));
            if seen.len() % 3 > 0 {
                assert_eq!(queue.delete(message.id).await.unwrap(), Amended::Done);
            }
        }
        let Some(next) = page.next else { break };
        start = Some(next.to_string().parse().unwrap());
    }
    assert_eq!(seen, Vec::from_iter(0..60));
    assert_eq!(queue.client.list().page(None, 7).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
}

async fn a_messages_age_counts_from_when_it_entered_its_state(site: Site) {
    let queue = site.queue().await;
    let id = queue.publish("held").hold().await.unwrap().id();
    let published = info(&queue, id).await.entered_at;
    tokio::time::sleep(seconds(1)).await;
    assert_eq!(queue.unhold(id).await.unwrap(), Amended::Done);
    let age = queue.stats().await.unwrap().oldest_ready.unwrap();
    let now = queue.client.engine.ctx.env.now();
    assert!(published + seconds(1) + age <= now + std::time::Duration::from_millis(2));
    assert_eq!(queue.list().published(..=published).await.unwrap().len(), 1);
    assert!(queue.list().entered(..=published).await.unwrap().is_empty());
}

async fn a_listing_can_be_held_unheld_or_cancelled(site: Site) {
    let count = async |changed: BoxStream<'_, Result<MessageId>>| changed.try_collect::<Vec<_>>().await.unwrap().len();
    let queue = site.queue().await;
    publish_numbers(&queue, 0..20).await;
    queue.publish("odd").kind("odd").await.unwrap();
    let running = queue.poll().await.unwrap().unwrap();
    assert_eq!(count(queue.list().hold()).await, 20);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 1, completed: 0 });
    let narrow = queue.only_kinds(["odd", "even"]).unwrap();
    assert_eq!(count(narrow.list().kind("even").delete()).await, 0);
    assert_eq!(narrow.list().kind("other").await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(count(narrow.list().kind("odd").cancel("why")).await, 1);
    assert_eq!(count(queue.list().unhold()).await, 19);
    assert_eq!(count(queue.list().state(State::Running).cancel("why")).await, 1);
    assert!(running.ack().await.is_err());
    assert_eq!(drain(&queue).await, Vec::from_iter((1..20).map(|number| number.to_string())));
    let dead = queue.list().state(State::Dead).await.unwrap();
    assert_eq!(dead.len(), 2);
    for message in &dead {
        assert!(message.is_cancelled);
        assert_eq!(message.errors[0].text, "why");
    }
}

#[tokio::test]
async fn a_handler_runs_in_a_span_that_gets_its_publishers_trace_context() {
    struct Recording(Arc<Mutex<Vec<(String, tracing::Id)>>>);
    impl Propagator for Recording {
        fn inject(&self, headers: &mut BTreeMap<String, String>) {
            headers.insert("trace".into(), "ambient".into());
        }

        fn extract(&self, headers: &BTreeMap<String, String>, span: &tracing::Span) {
            self.0.locked().push((headers["trace"].clone(), span.id().unwrap()));
        }
    }
    // With only one subscriber, `tracing` would disable the span for all threads if another test's thread reached it first.
    let _second = tracing::Dispatch::new(Registry::default());
    let _subscriber = tracing::subscriber::set_default(Registry::default());
    let extracted = Arc::new(Mutex::default());
    let client = Client::connect("memory://").propagate(Recording(extracted.clone())).await.unwrap();
    let queue = client.raw_queue("q").unwrap();
    queue.publish("ambient").await.unwrap();
    queue.publish("own").header("trace", "own").await.unwrap();
    let handler = move |job: Job<Raw>| {
        let extracted = extracted.clone();
        async move {
            let span = tracing::Span::current();
            assert!(extracted.locked().contains(&(super::site::text(job.payload()), span.id().unwrap())));
            let fields = span.with_subscriber(|(id, dispatch)| {
                let span = dispatch.downcast_ref::<Registry>().unwrap().span(id).unwrap();
                Vec::from_iter(span.fields().iter().map(|field| field.name()))
            });
            assert_eq!(fields.unwrap(), ["queue", "id", "kind", "attempt"]);
            Ok(())
        }
    };
    let log = soon(client.worker().handle(&queue, handler).run_until_empty()).await.unwrap();
    assert_eq!(log.processed, 2);
    assert_eq!(log.failed, 0);
}
