//! Stored settings, full queues, a full store, and how long completed messages are kept.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::common::{PATIENCE, eventually, soon};
use super::faulty::Fault;
use super::site::{Site, assert_error, close, drain, next, number, publish_numbers, seconds, text};
use crate::base::MutexExt;
use crate::store::Space;
use crate::{Amended, ErrorKind, Settings, State, Unique};

on_every_store!(
    a_store_that_is_nearly_full_refuses_publishes_and_then_claims,
    digests_that_outlast_their_messages_are_limited_too,
    publishes_keep_their_order_across_a_change_of_settings,
    settings_are_stored_checked_and_never_lost_to_a_race,
    a_full_queue_says_what_takes_the_room_and_refuses_only_publishes,
    a_lower_limit_applies_at_once_to_a_client_that_has_already_published,
    a_publish_can_wait_for_room,
    completions_are_kept_by_count_and_age,
    kept_completions_make_way_for_new_messages,
);

async fn settings_are_stored_checked_and_never_lost_to_a_race(site: Site) {
    let queues = join_all((0..4).map(|_| site.queue())).await;
    let error = queues[0].configure(|settings| settings.max_attempts = 0).await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, "max_attempts");
    assert_eq!(queues[0].settings().await.unwrap(), Settings::default());
    assert_eq!(site.tree().await.len(), 0);
    join_all(queues.iter().map(|queue| queue.configure(|settings| settings.max_attempts += 1))).await;
    assert_eq!(queues[0].settings().await.unwrap(), Settings { max_attempts: 29, ..Settings::default() });
}

async fn a_full_queue_says_what_takes_the_room_and_refuses_only_publishes(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| (settings.max_messages, settings.max_bytes) = (50, 1000)).await.unwrap();
    let held = queue.publish("held").title("t").hold().await.unwrap().id();
    let outcomes = queue.publish_all(["x"; 60]).await;
    assert!(outcomes[..49].iter().all(Result::is_ok));
    assert!(outcomes[49..].iter().all(Result::is_err));
    let error = outcomes[49].as_ref().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::QueueFull);
    assert!(
        error
            .to_string()
            .ends_with("max_messages is 50, and it holds 49 ready or running (49 bytes), 1 held (4 bytes)"),
        "{error}"
    );

    assert_eq!(queue.publish("again").title("t").await.unwrap().id(), held);

    let delivery = queue.poll().await.unwrap().unwrap();
    let dead = delivery.id();
    delivery.reject("y".repeat(1000)).await.unwrap();
    assert_eq!(queue.unhold(held).await.unwrap(), Amended::Done);
    assert_eq!(queue.retry(dead).await.unwrap(), Amended::Done);
    assert_eq!(queue.delete(held).await.unwrap(), Amended::Done);
    assert!(queue.publish("x").await.unwrap_err().to_string().contains("max_bytes is 1000"));
    assert_eq!(drain(&queue).await.len(), 49);
    assert_eq!(queue.publish([0; 1001]).await.unwrap_err().kind(), ErrorKind::QueueFull);
    queue.publish([0; 1000]).await.unwrap();
}

async fn a_lower_limit_applies_at_once_to_a_client_that_has_already_published(site: Site) {
    let (queue, operator) = (site.queue().await, site.queue().await);
    publish_numbers(&queue, 0..2).await;
    operator.configure(|settings| settings.max_messages = 5).await.unwrap();
    assert_eq!(queue.publish_all(["x"; 100]).await.iter().filter(|outcome| outcome.is_ok()).count(), 3);
}

async fn a_publish_can_wait_for_room(site: Site) {
    let (queue, consumer) = (site.queue().await, site.queue().await);
    queue.configure(|settings| settings.max_messages = 10).await.unwrap();
    publish_numbers(&queue, 0..10).await;
    let impatient = queue.publish("x").wait_for_room(Duration::from_millis(200));
    assert_eq!(soon(impatient).await.unwrap_err().kind(), ErrorKind::QueueFull);

    let consume = async {
        let mut subscription = consumer.subscribe().await.unwrap();
        for expected in 0..50 {
            let delivery = next(&mut subscription).await;
            assert_eq!(number(delivery.payload()), expected);
            delivery.ack().await.unwrap();
        }
    };
    let publish = queue.publish_all((10..50).map(|n| n.to_string())).wait_for_room(PATIENCE).into_future();
    assert_eq!(tokio::join!(publish, consume).0.iter().filter(|outcome| outcome.is_ok()).count(), 40);
}

async fn completions_are_kept_by_count_and_age(site: Site) {
    let queues = [site.queue().await, site.queue().await];
    queues[0].configure(|settings| (settings.keep_completed, settings.max_completed) = (true, 5)).await.unwrap();
    publish_numbers(&queues[0], 0..150).await;
    join_all(queues.iter().map(drain)).await;
    for queue in &queues {
        close(queue).await;
    }
    let queue = site.queue().await;
    let (stats, kept) = (queue.stats().await.unwrap(), queue.list().state(State::Completed).await.unwrap());
    assert_eq!(stats.completed, 150);
    assert_eq!(stats.kept, 5);
    assert_eq!(kept.len(), 5);

    sleep(seconds(1)).await;
    queue.configure(|settings| settings.max_completed_age = Duration::from_millis(500)).await.unwrap();
    eventually("the completed messages are evicted for their age", async || queue.stats().await.unwrap().kept == 0)
        .await;
    close(&queue).await;
    assert_eq!(site.nodes("moved", 5).await, []);
    assert_eq!(site.nodes("completed", 4).await.len(), 1);
}

async fn kept_completions_make_way_for_new_messages(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| (settings.keep_completed, settings.max_messages) = (true, 10)).await.unwrap();
    publish_numbers(&queue, 0..10).await;
    drain(&queue).await;
    publish_numbers(&queue, 10..14).await;
    let kept = queue.list().state(State::Completed).await.unwrap();
    assert!(kept.iter().map(|info| number(&info.payload)).eq(4..10));
}

async fn a_store_that_is_nearly_full_refuses_publishes_and_then_claims(site: Site) {
    let rig = site.rig("").await;
    let queue = rig.queue();
    let fill_to_percent = async |percent: u64| {
        *rig.faults.space.locked() = Some(Space::known(percent << 20, 100 << 20));
        tokio::time::sleep(seconds(1)).await;
    };
    fill_to_percent(71).await;
    assert_eq!(queue.publish("refused").await.unwrap_err().kind(), ErrorKind::StoreFull);
    assert!(site.tree().await.is_empty(), "a refused publish writes nothing");
    fill_to_percent(69).await;
    queue.publish("first").title("title").await.unwrap();
    queue.publish("second").await.unwrap();

    fill_to_percent(89).await;
    assert!(queue.publish("again").title("title").await.unwrap().is_duplicate());
    let running = queue.poll().await.unwrap().unwrap();
    fill_to_percent(91).await;
    assert_eq!(queue.poll().await.unwrap_err().kind(), ErrorKind::StoreFull);
    let ready = queue.list().state(State::Ready).await.unwrap()[0].id;
    assert_eq!(queue.hold(ready).await.unwrap_err().kind(), ErrorKind::StoreFull);
    running.ack().await.unwrap();
    let mut subscription = queue.subscribe().await.unwrap();
    assert!(tokio::time::timeout(seconds(1), next(&mut subscription)).await.is_err());
    fill_to_percent(10).await;
    assert_eq!(text(next(&mut subscription).await.payload()), "second");
}

async fn digests_that_outlast_their_messages_are_limited_too(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_messages = 2).await.unwrap();
    let publish = |title: &str, period| queue.publish("").title(title).unique(Unique::For(period)).into_future();
    for (title, period) in [("brief", seconds(1) / 100), ("first", seconds(3600)), ("second", seconds(3600))] {
        publish(title, period).await.unwrap();
        let _ = queue.clear(State::Ready).await.unwrap();
        tokio::time::sleep(seconds(1) / 20).await;
    }
    let error = publish("third", seconds(3600)).await.unwrap_err();
    assert_error(&error, ErrorKind::QueueFull, "remembers 2");
    assert!(publish("first", seconds(3600)).await.unwrap().is_duplicate());
    queue.publish("plain").await.unwrap();
}

async fn publishes_keep_their_order_across_a_change_of_settings(site: Site) {
    let rig = site.rig("").await;
    let (queue, gate) = (rig.queue(), tokio_util::sync::CancellationToken::new());
    queue.configure(|settings| settings.max_messages = 4).await.unwrap();
    publish_numbers(&queue, 0..1).await;
    // The stalled publish uses up the publisher's share of the room, so the next publish is planned under the new settings.
    rig.faults.trap_nth(0, Fault::Stall(gate.clone()));
    let meddle = async {
        rig.faults.sprung.cancelled().await;
        site.queue().await.configure(|settings| settings.max_messages = 100).await.unwrap();
        let open = async {
            tokio::time::sleep(seconds(1) / 4).await;
            gate.cancel();
        };
        tokio::join!(publish_numbers(&queue, 2..3), open);
    };
    tokio::join!(publish_numbers(&queue, 1..2), meddle);
    assert_eq!(drain(&queue).await, ["0", "1", "2"]);
}
