//! Stored settings, full queues, and kept completions.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::common::{PATIENCE, eventually, soon};
use super::site::{Site, close, drain, next, number, publish_numbers, seconds};
use crate::{Amended, ErrorKind, Settings, State};

on_every_store!(
    settings_are_stored_checked_and_never_lost_to_a_race,
    a_full_queue_says_what_takes_the_room_and_refuses_only_publishes,
    a_lower_limit_holds_at_once_for_a_client_that_has_counted,
    a_publish_can_wait_for_room,
    completions_are_kept_by_count_and_age,
    kept_completions_make_way_for_new_messages,
);

async fn settings_are_stored_checked_and_never_lost_to_a_race(site: Site) {
    let queues = join_all((0..4).map(|_| site.queue())).await;
    let error = queues[0].configure(|settings| settings.max_attempts = 0).await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("max_attempts"));
    assert_eq!((queues[0].settings().await.unwrap(), site.tree().await.len()), (Settings::default(), 0));
    join_all(queues.iter().map(|queue| queue.configure(|settings| settings.max_attempts += 1))).await;
    assert_eq!(queues[0].settings().await.unwrap(), Settings { max_attempts: 29, ..Settings::default() });
}

async fn a_full_queue_says_what_takes_the_room_and_refuses_only_publishes(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| (settings.max_messages, settings.max_bytes) = (50, 1000)).await.unwrap();
    let held = queue.publish("held").title("t").hold().await.unwrap().id();
    let outcomes = queue.publish_all(["x"; 60]).await;
    assert!(outcomes[..49].iter().all(Result::is_ok) && outcomes[49..].iter().all(Result::is_err));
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
    assert_eq!((queue.unhold(held).await.unwrap(), queue.retry(dead).await.unwrap()), (Amended::Done, Amended::Done));
    assert_eq!(queue.delete(held).await.unwrap(), Amended::Done);
    assert!(queue.publish("x").await.unwrap_err().to_string().contains("max_bytes is 1000"));
    assert_eq!(drain(&queue).await.len(), 49);
    assert_eq!(queue.publish([0; 1001]).await.unwrap_err().kind(), ErrorKind::QueueFull);
    queue.publish([0; 1000]).await.unwrap();
}

async fn a_lower_limit_holds_at_once_for_a_client_that_has_counted(site: Site) {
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
    assert_eq!((stats.completed, stats.kept, kept.len()), (150, 5, 5));

    sleep(seconds(1)).await;
    queue.configure(|settings| settings.max_completed_age = Duration::from_millis(500)).await.unwrap();
    eventually("they are too old", async || queue.stats().await.unwrap().kept == 0).await;
    close(&queue).await;
    assert_eq!((site.nodes("moved", 5).await, site.nodes("completed", 4).await.len()), (Vec::new(), 1));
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
