//! Polling and subscribing.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::common::{Counts, PATIENCE, eventually, soon};
use super::site::{Site, close, drain, next, number, publish_numbers, seconds, text};
use crate::context::LOOK_ANYWAY;
use crate::store::Op;
use crate::{ErrorKind, StreamExt};

on_every_store!(
    polls_come_in_order_across_buckets,
    a_subscriber_keeps_order_while_messages_arrive,
    polling_nothing_writes_nothing,
    a_waiting_poll_wakes_on_a_publish,
    a_released_message_keeps_its_place_and_gets_a_higher_token,
    racing_pollers_get_each_message_once,
    higher_priorities_go_first_even_when_they_come_later,
    a_consumer_of_some_kinds_leaves_the_other_kinds_alone,
    a_slow_subscriber_hands_back_what_it_prefetched_and_keeps_order,
    unsubscribing_releases_prefetched_messages_but_not_delivered_ones,
    a_limit_claims_no_more_than_it_delivers,
    a_dropped_poll_leaves_nothing_claimed,
    an_idle_subscriber_writes_nothing,
    unreadable_messages_are_passed_over_and_left_intact,
    an_ack_survives_nodes_removed_by_hand,
    closing_ends_subscriptions_and_releases_deliveries,
    dropping_the_last_handle_closes_the_client,
);

async fn polls_come_in_order_across_buckets(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..50).await;
    for expected in 0..50 {
        let delivery = queue.poll().await.unwrap().unwrap();
        assert_eq!(number(delivery.payload()), expected);
        if expected == 0 {
            assert_eq!(site.locks().await.len(), 1);
        }
        delivery.ack().await.unwrap();
    }
    assert!(queue.poll().await.unwrap().is_none());
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_subscriber_keeps_order_while_messages_arrive(site: Site) {
    let (publishers, consumer) = ([site.queue().await, site.queue().await], site.queue().await);
    let mut subscription = consumer.subscribe().await.unwrap();
    let publish = async {
        for (turn, first) in (0..420).step_by(7).enumerate() {
            publish_numbers(&publishers[turn % 2], first..first + 7).await;
        }
    };
    let consume = async {
        for expected in 0..420 {
            let delivery = next(&mut subscription).await;
            assert_eq!(number(delivery.payload()), expected);
            drop(delivery.ack());
        }
    };
    tokio::join!(publish, consume);
}

async fn polling_nothing_writes_nothing(site: Site) {
    let rig = site.rig("").await;
    assert!(rig.queue().poll().await.unwrap().is_none());
    assert_eq!(site.tree().await, []);
    let other = site.queue().await;
    publish_numbers(&other, 0..1).await;
    drain(&other).await;
    assert!(rig.queue().poll().await.unwrap().is_none());
    assert_eq!(rig.faults.writes.load(SeqCst), 0);

    // An empty poll also writes nothing when the client is an owner, and has claimed from the queue before.
    let queues = ["a", "b"].map(|name| rig.client.raw_queue(name).unwrap());
    for queue in &queues {
        publish_numbers(queue, 0..1).await;
        queue.poll().await.unwrap().unwrap().ack().await.unwrap();
    }
    let writes = rig.faults.writes.load(SeqCst);
    for queue in queues.iter().chain([&rig.queue()]).cycle().take(9) {
        assert!(queue.poll().await.unwrap().is_none());
    }
    assert_eq!(rig.faults.writes.load(SeqCst), writes);
}

async fn a_waiting_poll_wakes_on_a_publish(site: Site) {
    let (queue, publisher, start) = (site.queue().await, site.queue().await, Instant::now());
    assert!(queue.poll_timeout(Duration::from_millis(200)).await.unwrap().is_none());
    assert!(start.elapsed() >= Duration::from_millis(200));
    // The first message creates the log. The second message is only an append to that log.
    for payload in ["first", "second"] {
        let publish = sleep(Duration::from_millis(300)).then(|()| publisher.publish(payload).into_future());
        // The wait ends before the fallback timer fires, so only the watch can wake the poll.
        let (delivery, _) = tokio::join!(queue.poll_timeout(LOOK_ANYWAY - seconds(1)), publish);
        let delivery = delivery.unwrap().unwrap();
        assert_eq!(text(delivery.payload()), payload);
        delivery.ack().await.unwrap();
    }
    publisher.publish("ready").await.unwrap();
    queue.poll_timeout(Duration::ZERO).await.unwrap().unwrap().release().await.unwrap();
    assert!(queue.poll_timeout(Duration::MAX).await.unwrap().is_some());
}

async fn a_released_message_keeps_its_place_and_gets_a_higher_token(site: Site) {
    let (queue, other) = (site.queue().await, site.queue().await);
    publish_numbers(&queue, 0..40).await;
    let mut token = 0;
    for queue in [&queue, &other].repeat(15) {
        let delivery = queue.poll().await.unwrap().unwrap();
        assert_eq!(number(delivery.payload()), 0);
        assert!(delivery.token() > token);
        assert_eq!(delivery.crashes(), 0);
        token = delivery.token();
        delivery.release().await.unwrap();
    }

    // A subscriber that has moved on by some buckets comes back for a released message.
    let held = other.poll().await.unwrap().unwrap();
    let mut subscription = queue.subscribe().await.unwrap();
    for _ in 1..40 {
        next(&mut subscription).await.ack().await.unwrap();
    }
    held.release().await.unwrap();
    let again = timeout(LOOK_ANYWAY - seconds(5), next(&mut subscription)).await.unwrap();
    assert_eq!(number(again.payload()), 0);
}

async fn racing_pollers_get_each_message_once(site: Site) {
    let queues = join_all((0..5).map(|_| site.queue())).await;
    publish_numbers(&queues[0], 0..100).await;
    let poll_all = async |queue: &crate::Queue<crate::Raw>| {
        let mut taken = Vec::new();
        while let Some(delivery) = queue.poll().await.unwrap() {
            taken.push(number(delivery.payload()));
            delivery.ack().await.unwrap();
        }
        close(queue).await;
        taken
    };
    let mut taken = join_all(queues.iter().map(poll_all)).await.concat();
    taken.sort_unstable();
    assert_eq!(taken, Vec::from_iter(0..100));
    assert_eq!(site.locks().await, []);
    assert_eq!(Counts::of(&site.queue().await).await, Counts { ready: 0, running: 0, completed: 100 });
}

async fn higher_priorities_go_first_even_when_they_come_later(site: Site) {
    let queue = site.queue().await;
    for (payload, priority) in [("low", 0), ("normal", 4), ("high", 9), ("normal too", 4)] {
        queue.publish(payload).priority(priority).await.unwrap();
    }
    let mut subscription = queue.subscribe().await.unwrap();
    let mut held = vec![next(&mut subscription).await];
    queue.publish("new level").priority(7).await.unwrap();
    queue.publish("high again").priority(9).await.unwrap();
    // This is long enough for the watches to fire.
    sleep(seconds(1)).await;
    for _ in 0..5 {
        held.push(next(&mut subscription).await);
    }
    let order: Vec<_> = held.iter().map(|delivery| (text(delivery.payload()), delivery.priority())).collect();
    let expected = [("high", 9), ("high again", 9), ("new level", 7), ("normal", 4), ("normal too", 4), ("low", 0)];
    assert_eq!(order, expected.map(|(payload, priority)| (payload.to_owned(), priority)));
}

async fn a_consumer_of_some_kinds_leaves_the_other_kinds_alone(site: Site) {
    let queue = site.queue().await;
    queue.publish_all(["new"; 40]).kind("new").await.all().unwrap();
    queue.publish("plain").await.unwrap();
    queue.publish("old").kind("old").await.unwrap();
    let rig = site.rig("").await;
    assert!(rig.queue().only_kinds(["other"]).unwrap().poll().await.unwrap().is_none());
    assert_eq!(rig.faults.writes.load(SeqCst), 0);
    assert_eq!(drain(&queue.only_kinds(["old", "other"]).unwrap()).await, ["old"]);
    assert_eq!(drain(&queue.only_kinds(["new"]).unwrap()).await.len(), 40);
    assert_eq!(drain(&queue).await, ["plain"]);
}

/// Acks messages quickly until the subscription has begun to prefetch, and returns how many messages were acked.
async fn until_prefetching(
    queue: &crate::Queue<crate::Raw>,
    subscription: &mut crate::Subscription<crate::Raw>,
) -> usize {
    for taken in 0.. {
        let delivery = next(subscription).await;
        assert_eq!(number(delivery.payload()), taken);
        delivery.ack().await.unwrap();
        if taken % 10 == 9 && Counts::of(queue).await.running > 1 {
            return taken + 1;
        }
    }
    unreachable!()
}

async fn a_slow_subscriber_hands_back_what_it_prefetched_and_keeps_order(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..1000).await;
    let mut subscription = queue.subscribe().await.unwrap();
    let taken = until_prefetching(&queue, &mut subscription).await;
    let slow = next(&mut subscription).await;
    eventually("only the delivered message is claimed", async || Counts::of(&queue).await.running == 1).await;
    slow.ack().await.unwrap();
    for expected in taken + 1..1000 {
        let delivery = next(&mut subscription).await;
        assert_eq!(number(delivery.payload()), expected);
        drop(delivery.ack());
    }
}

async fn unsubscribing_releases_prefetched_messages_but_not_delivered_ones(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..1000).await;
    let mut subscription = queue.subscribe().await.unwrap();
    let taken = until_prefetching(&queue, &mut subscription).await as u64;
    assert_eq!(queue.stats().await.unwrap().consumers, 1);
    let held = next(&mut subscription).await;
    subscription.unsubscribe().await.unwrap();
    assert_eq!(Counts::of(&queue).await, Counts { ready: 999 - taken, running: 1, completed: taken });
    held.ack().await.unwrap();
    eventually("the registration is removed", async || queue.stats().await.unwrap().consumers == 0).await;
}

async fn a_limit_claims_no_more_than_it_delivers(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..100).await;
    let (mut subscription, mut acks) = (queue.subscribe().limit(30).await.unwrap(), Vec::new());
    while let Some(delivery) = soon(subscription.next()).await {
        acks.push(delivery.unwrap().ack());
    }
    assert!(join_all(acks).await.iter().all(Result::is_ok));
    assert_eq!(Counts::of(&queue).await, Counts { ready: 70, running: 0, completed: 30 });
}

async fn a_dropped_poll_leaves_nothing_claimed(site: Site) {
    let rig = site.rig("").await;
    publish_numbers(&rig.queue(), 0..1).await;
    let gate = tokio_util::sync::CancellationToken::new();
    rig.faults
        .trap(|ops| ops.iter().any(|op| matches!(op, Op::CreateRun { .. })), super::faulty::Fault::Stall(gate.clone()));
    let queue = rig.queue();
    assert!(rig.faults.sprung.run_until_cancelled(queue.poll()).await.is_none());
    let writes = rig.faults.writes.load(SeqCst);
    gate.cancel();
    eventually("the claim lands and is given back", async || rig.faults.writes.load(SeqCst) > writes).await;
    assert!(site.queue().await.poll_timeout(PATIENCE).await.unwrap().is_some());
}

async fn an_idle_subscriber_writes_nothing(site: Site) {
    let rig = site.rig("").await;
    publish_numbers(&rig.queue(), 0..40).await;
    let mut subscription = rig.queue().subscribe().await.unwrap();
    for _ in 0..40 {
        next(&mut subscription).await.ack().await.unwrap();
    }
    eventually("the empty buckets go", async || site.nodes("locks", 4).await.len() == 1).await;
    let (writes, reads) = (rig.faults.writes.load(SeqCst), rig.faults.reads.load(SeqCst));
    assert!(timeout(LOOK_ANYWAY + seconds(2), subscription.next()).await.is_err());
    assert_eq!(rig.faults.writes.load(SeqCst), writes);
    assert!(rig.faults.reads.load(SeqCst) - reads < 40, "the idle subscriber keeps reading");
}

async fn unreadable_messages_are_passed_over_and_left_intact(site: Site) {
    let raw = site.queue().await;
    raw.publish_all(["1", "5", "2", "3", "4"]).await.all().unwrap();
    let messages = site.nodes("r4", 5).await;
    let overwrite = |index: usize, data| Op::Update {
        path: messages[index].clone(),
        data: Bytes::from_static(data),
        version: None,
    };
    let foreign = Op::Append { dir: messages[0].parent(), label: "foreign".into(), data: Bytes::new() };
    site.store.commit(&[overwrite(2, b"\x02newer format"), overwrite(3, b"\x01\xff\xff"), foreign]).await.unwrap();

    let typed = raw.client.queue::<u32>("q").unwrap();
    let mut numbers = BTreeSet::new();
    while let Some(delivery) = typed.poll().await.unwrap() {
        numbers.insert(*delivery.payload());
        delivery.ack().await.unwrap();
    }
    assert_eq!(numbers, BTreeSet::from([1, 4, 5]));
    assert!(soon(typed.subscribe().until_empty().await.unwrap().next()).await.is_none());
    assert_eq!(site.nodes("r4", 5).await.len(), 3);
    assert_eq!(site.locks().await.len(), 0);
}

async fn an_ack_survives_nodes_removed_by_hand(site: Site) {
    let queue = site.queue().await;
    queue.publish("a").title("a").await.unwrap();
    queue.publish("b").await.unwrap();
    let deliveries = [queue.poll().await.unwrap().unwrap(), queue.poll().await.unwrap().unwrap()];
    site.store.commit(&[Op::DeleteOwned { path: site.nodes("digests", 5).await.remove(0) }]).await.unwrap();
    assert!(join_all(deliveries.map(crate::Delivery::ack)).await.iter().all(Result::is_ok));
    close(&queue).await;
    site.assert_tidy().await;
}

async fn closing_ends_subscriptions_and_releases_deliveries(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..2).await;
    let mut subscription = queue.subscribe().await.unwrap();
    let held = next(&mut subscription).await;
    close(&queue).await;
    assert_eq!(subscription.next().await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
    assert!(subscription.next().await.is_none());
    soon(held.lost()).await;
    assert_eq!(held.ack().await.unwrap_err().kind(), ErrorKind::Closed);
    let other = site.queue().await;
    assert_eq!(Counts::of(&other).await, Counts { ready: 2, running: 0, completed: 0 });
    assert_eq!(other.poll().await.unwrap().unwrap().crashes(), 0);
}

async fn dropping_the_last_handle_closes_the_client(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..1).await;
    let delivery = queue.poll().await.unwrap().unwrap();
    drop(queue);
    sleep(Duration::from_millis(200)).await;
    delivery.ack().await.unwrap();
    eventually("the client's owner is removed", async || {
        site.children(&crate::schema::layout::owners()).await.is_empty()
    })
    .await;
    site.assert_tidy().await;
}
