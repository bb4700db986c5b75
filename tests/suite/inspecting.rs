//! Counting, listing, deleting and destroying.

use std::time::{Duration, SystemTime};

use super::common::{Counts, eventually, soon};
use super::faulty::Fault;
use super::site::{Site, close, drain, next, number, publish_numbers, text};
use crate::store::Op;
use crate::{Amended, ErrorKind, MessageId, State, Stats, StreamExt};

on_every_store!(
    looking_at_a_missing_queue_makes_nothing,
    counts_add_up_across_clients_open_and_closed,
    a_listing_shows_each_message_in_the_order_of_delivery,
    deleting_frees_the_title_and_is_refused_while_running,
    destroying_ends_subscribers_and_leaves_nothing,
    nothing_from_before_a_destroy_reaches_the_new_queue,
    an_interrupted_destroy_is_finished_by_the_next,
    as_seen_leaves_alone_a_message_whose_state_has_changed_since,
    a_serialized_message_has_the_json_fields_of_a_listing,
);

async fn looking_at_a_missing_queue_makes_nothing(site: Site) {
    let queue = site.queue().await;
    let id: MessageId = "r4-0-0000000000000000".parse().unwrap();
    assert_eq!(queue.stats().await.unwrap(), Stats::default());
    assert!(queue.list().await.unwrap().is_empty());
    assert!(queue.client.queue_names().await.unwrap().is_empty());
    assert!(!queue.exists().await.unwrap());
    assert_eq!(queue.delete(id).await.unwrap(), Amended::NotFound);
    assert!(!queue.destroy().await.unwrap());
    assert_eq!(queue.client.health().await.unwrap().session_timeout.as_secs(), 30);
    close(&queue).await;
    assert_eq!(site.tree().await, []);
}

async fn counts_add_up_across_clients_open_and_closed(site: Site) {
    let (publisher, consumer, operator) = (site.queue().await, site.queue().await, site.queue().await);
    publish_numbers(&publisher, 0..10).await;
    consumer.poll().await.unwrap().unwrap().ack().await.unwrap();
    let held = consumer.poll().await.unwrap().unwrap();
    assert_eq!(Counts::of(&operator).await, Counts { ready: 8, running: 1, completed: 1 });
    close(&publisher).await;
    let stats = operator.stats().await.unwrap();
    assert_eq!(stats.ready, 8);
    assert_eq!(stats.running, 1);
    assert_eq!(stats.bytes, 9);
    assert!(stats.oldest_ready.is_some());
    held.ack().await.unwrap();
    drain(&consumer).await;
    close(&consumer).await;
    assert_eq!(operator.stats().await.unwrap(), Stats { published: 10, completed: 10, ..Stats::default() });
}

async fn a_listing_shows_each_message_in_the_order_of_delivery(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..200).await;
    let large = "x".repeat(5000);
    let urgent = queue.publish(&large).priority(8).title("t").kind("k").await.unwrap().id();
    let _running = queue.poll().await.unwrap().unwrap();

    let all = queue.list().await.unwrap();
    let first = &all[0];
    assert_eq!(first.id, urgent);
    assert_eq!(first.state, State::Running);
    assert_eq!(first.priority, 8);
    assert_eq!(text(&first.payload), large);
    assert_eq!(first.title.as_deref(), Some("t"));
    assert_eq!(first.kind.as_deref(), Some("k"));
    assert_eq!(first.worker.as_deref(), Some("tester"));
    let age = queue.client.engine.ctx.env.now().duration_since(first.published_at).unwrap();
    assert!(first.host.is_some());
    assert!(age.as_secs() < 600);
    assert!(all[1..].iter().map(|info| (number(&info.payload), info.state)).eq((0..200).map(|n| (n, State::Ready))));
    assert_eq!(queue.list().state(State::Ready).await.unwrap().len(), 200);
    assert_eq!(queue.list().state(State::Running).await.unwrap().len(), 1);
    assert_eq!(queue.only_kinds(["k"]).unwrap().list().await.unwrap().len(), 1);
}

async fn deleting_frees_the_title_and_is_refused_while_running(site: Site) {
    let (queue, operator) = (site.queue().await, site.queue().await);
    let id = queue.publish(vec![0; 5000]).title("t").await.unwrap().id();
    let running = queue.poll().await.unwrap().unwrap();
    assert_eq!(operator.delete(id).await.unwrap_err().kind(), ErrorKind::Running);
    running.release().await.unwrap();
    assert_eq!(operator.id_of("t").await.unwrap(), Some(id));
    assert_eq!(operator.delete(id).await.unwrap(), Amended::Done);
    assert_eq!(operator.delete(id).await.unwrap(), Amended::NotFound);
    assert_eq!(operator.id_of("t").await.unwrap(), None);

    // A subscriber that listed the messages before they were deleted takes only the message that is left.
    let receipts = queue.publish_all((0..40).map(|n| n.to_string())).await;
    let mut subscription = queue.subscribe().await.unwrap();
    let first = next(&mut subscription).await;
    for receipt in &receipts[1..39] {
        assert_eq!(operator.delete(receipt.as_ref().unwrap().id()).await.unwrap(), Amended::Done);
    }
    first.ack().await.unwrap();
    let last = next(&mut subscription).await;
    assert_eq!(number(last.payload()), 39);
    last.ack().await.unwrap();
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 2 });
    close(&queue).await;
    close(&operator).await;
    site.assert_tidy().await;
}

async fn destroying_ends_subscribers_and_leaves_nothing(site: Site) {
    let (queue, operator) = (site.queue().await, site.queue().await);
    publish_numbers(&queue, 0..50).await;
    queue.publish(vec![0; 5000]).title("t").priority(1).await.unwrap();
    let mut busy = queue.subscribe().await.unwrap();
    let held = next(&mut busy).await;
    let mut idle = queue.only_kinds(["none"]).unwrap().subscribe().await.unwrap();
    eventually("both consumers are registered", async || operator.stats().await.unwrap().consumers == 2).await;

    assert!(operator.destroy().await.unwrap());
    for subscription in [&mut busy, &mut idle] {
        let error = soon(subscription.next()).await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::QueueDestroyed);
        assert_eq!(error.to_string(), "the queue \"q\" was destroyed");
        assert!(subscription.next().await.is_none());
    }
    soon(held.lost()).await;
    assert_eq!(held.ack().await.unwrap_err().kind(), ErrorKind::QueueDestroyed);
    close(&queue).await;
    site.assert_has_no_queue().await;
}

async fn nothing_from_before_a_destroy_reaches_the_new_queue(site: Site) {
    let (queue, operator) = (site.queue().await, site.queue().await);
    queue.publish("old").title("t").await.unwrap();
    let held = queue.poll().await.unwrap().unwrap();
    operator.destroy().await.unwrap();
    publish_numbers(&queue, 0..40).await;
    assert!(!queue.publish("40").title("t").await.unwrap().is_duplicate());
    assert_eq!(held.ack().await.unwrap_err().kind(), ErrorKind::QueueDestroyed);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 41, running: 0, completed: 0 });
    assert!(drain(&queue).await.into_iter().eq((0..=40).map(|n| n.to_string())));
}

async fn an_interrupted_destroy_is_finished_by_the_next(site: Site) {
    let (queue, rig) = (site.queue().await, site.rig("request_timeout=2s").await);
    publish_numbers(&queue, 0..50).await;
    close(&queue).await;
    rig.faults.trap(|ops| matches!(ops[0], Op::DeleteOwned { .. }), Fault::DieAfter);
    assert!(rig.queue().destroy().await.unwrap_err().to_string().contains("destroy it again"));
    assert!(!site.queue().await.destroy().await.unwrap());
    site.assert_has_no_queue().await;
}

async fn as_seen_leaves_alone_a_message_whose_state_has_changed_since(site: Site) {
    let queue = site.queue().await;
    let id = queue.publish("x").await.unwrap().id();
    let long_ago = SystemTime::UNIX_EPOCH;
    let much_later = SystemTime::now() + Duration::from_secs(3600);

    let in_another_state = queue.as_seen(State::Dead, much_later).delete(id).await.unwrap();
    assert_eq!(in_another_state, Amended::Unchanged);
    let before_it_was_ready = queue.as_seen(State::Ready, long_ago).delete(id).await.unwrap();
    assert_eq!(before_it_was_ready, Amended::Unchanged);
    let as_it_is = queue.as_seen(State::Ready, much_later).delete(id).await.unwrap();
    assert_eq!(as_it_is, Amended::Done);
}

async fn a_serialized_message_has_the_json_fields_of_a_listing(site: Site) {
    let queue = site.queue().await;
    let id = queue.publish([0xff]).title("report").await.unwrap().id();
    let json = serde_json::to_value(queue.get(id).await.unwrap().unwrap()).unwrap();
    assert_eq!(json["id"], id.to_string());
    assert_eq!(json["state"], "ready");
    assert_eq!(json["title"], "report");
    assert_eq!(json["payload_base64"], "/w==");
}

/// A debug build copies a future on the stack several times, and a Tokio thread has only 2 MiB of stack.
#[tokio::test]
async fn the_futures_of_common_calls_are_small() {
    let queue = crate::Client::connect("memory://").await.unwrap().raw_queue("q").unwrap();
    let sizes = [
        ("poll", size_of_val(&queue.poll())),
        ("poll_timeout", size_of_val(&queue.poll_timeout(Duration::ZERO))),
        ("subscribe", size_of_val(&queue.subscribe())),
        ("stats", size_of_val(&queue.stats())),
        ("destroy", size_of_val(&queue.destroy())),
        ("run_until_empty", size_of_val(&queue.client.worker().run_until_empty())),
    ];
    for (call, bytes) in sizes {
        assert!(bytes <= 16 << 10, "the future of {call} takes {bytes} bytes");
    }
}
