//! What goes into a queue, and what is refused.

use std::collections::HashSet;

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::common::{Counts, eventually, soon};
use super::site::{BUCKET_SIZE, Site, assert_error, close, drain, publish_numbers, text};
use crate::schema::layout;
use crate::store::Freshness;
use crate::{ErrorKind, MAX_PAYLOAD_BYTES};

on_every_store!(
    payloads_arrive_byte_for_byte,
    typed_payloads_keep_their_values,
    any_text_is_a_name,
    bad_input_is_refused_and_stores_nothing,
    one_bad_message_does_not_stop_its_neighbours,
    overlapping_publishes_commit_in_call_order,
    one_shot_publishers_keep_buckets_small,
    a_title_is_unique_until_its_message_is_completed,
    racing_publishers_store_each_title_once,
    a_publish_that_times_out_unsent_is_never_stored,
    publishes_keep_their_order_across_being_fenced,
    closing_in_an_outage_fails_what_is_waiting,
    closing_finishes_the_publishes_under_way,
    counts_survive_more_queues_than_a_lane_holds,
    order_holds_across_bucket_number_two_to_the_31,
);

async fn payloads_arrive_byte_for_byte(site: Site) {
    let queue = site.queue().await;
    let pattern = |bytes: usize| (0..bytes).map(|index| (index % 251) as u8).collect::<Vec<u8>>();
    let mut payloads = vec![Vec::new(), (0..=255).collect(), "🦀\r\n\0".into(), pattern(1024), pattern(1025)];
    payloads.extend([pattern(MAX_PAYLOAD_BYTES), pattern(MAX_PAYLOAD_BYTES - 1), pattern(MAX_PAYLOAD_BYTES - 2)]);
    let receipts = queue.publish_all(&payloads).await;
    assert_eq!(queue.stats().await.unwrap().bytes, payloads.iter().map(|payload| payload.len() as u64).sum::<u64>());
    for (payload, receipt) in payloads.iter().zip(receipts) {
        let delivery = queue.poll().await.unwrap().unwrap();
        assert!(delivery.payload()[..] == payload[..]);
        assert_eq!(delivery.id(), receipt.unwrap().id());
        delivery.ack().await.unwrap();
    }
    assert_eq!(queue.stats().await.unwrap().bytes, 0);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn typed_payloads_keep_their_values(site: Site) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Extremes(u64, i64, f64, String);

    let queue = site.client().await.queue::<Extremes>("q").unwrap();
    let value = Extremes(u64::MAX, i64::MIN, 0.1 + 0.2, "🦀".into());
    queue.publish(&value).await.unwrap();
    assert_eq!(queue.poll().await.unwrap().unwrap().payload(), &value);
}

async fn any_text_is_a_name(site: Site) {
    let (client, long) = (site.client().await, "é".repeat(100));
    let mut names = vec!["a/b", "a%2Fb", "..", ".", "é", "É", " ", "\0\n\u{1b}[2J", "zookeeper", ":#", "🦀", &long];
    for name in &names {
        client.raw_queue(name).unwrap().publish(name).title(name).kind(name).await.unwrap();
    }
    names.sort_unstable();
    assert_eq!(client.queue_names().await.unwrap(), names);
    for name in names {
        let delivery = client.raw_queue(name).unwrap().only_kinds([name]).unwrap().poll().await.unwrap().unwrap();
        assert_eq!(text(delivery.payload()), name);
        assert_eq!(delivery.title(), Some(name));
        assert_eq!(delivery.kind(), Some(name));
    }
}

async fn bad_input_is_refused_and_stores_nothing(site: Site) {
    let (queue, too_long) = (site.queue().await, "x".repeat(201));
    let unwritable = std::collections::BTreeMap::from([((1, 2), 3)]);
    for (error, kind, cause) in [
        (queue.client.raw_queue("").unwrap_err(), ErrorKind::InvalidName, "queue name"),
        (queue.client.raw_queue(&too_long).unwrap_err(), ErrorKind::InvalidName, "201"),
        (queue.publish("x").title("").await.unwrap_err(), ErrorKind::InvalidName, "title"),
        (queue.publish("x").kind(&too_long).await.unwrap_err(), ErrorKind::InvalidName, "kind"),
        (queue.publish("x").header("h", &"x".repeat(8192)).await.unwrap_err(), ErrorKind::TooLarge, "8 KiB"),
        (queue.publish("x").priority(10).await.unwrap_err(), ErrorKind::InvalidArgument, "0 to 9"),
        (queue.publish(vec![0; MAX_PAYLOAD_BYTES + 1]).await.unwrap_err(), ErrorKind::TooLarge, "524289 bytes"),
        (queue.client.queue("q").unwrap().publish(&unwritable).await.unwrap_err(), ErrorKind::Encode, "JSON"),
    ] {
        assert_error(&error, kind, cause);
    }
    assert_eq!(site.tree().await, []);
}

async fn one_bad_message_does_not_stop_its_neighbours(site: Site) {
    let queue = site.queue().await;
    let outcomes = queue.publish_all([&b"a"[..], &vec![0; MAX_PAYLOAD_BYTES + 1], b"c"]).await;
    let kinds: Vec<_> = outcomes.iter().map(|outcome| outcome.as_ref().err().map(crate::Error::kind)).collect();
    assert_eq!(kinds, [None, Some(ErrorKind::TooLarge), None]);
    assert!(queue.publish_all([""; 0]).await.is_empty());
    assert_eq!(drain(&queue).await, ["a", "c"]);
}

async fn overlapping_publishes_commit_in_call_order(site: Site) {
    let queue = site.queue().await;
    let expected: Vec<String> = (0..300).map(|number| number.to_string()).collect();
    let mut calls: Vec<_> = expected[..100].iter().map(|n| queue.publish_all([n])).collect();
    calls.extend(expected[100..].chunks(50).map(|numbers| queue.publish_all(numbers)));
    let receipts = join_all(calls.into_iter().map(IntoFuture::into_future)).await;
    let ids: HashSet<_> = receipts.into_iter().flatten().map(|receipt| receipt.unwrap().id()).collect();
    assert_eq!(ids.len(), 300);
    assert_eq!(drain(&queue).await, expected);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn one_shot_publishers_keep_buckets_small(site: Site) {
    // Each message is acked before the next is published, so only the count of all appends ever can close a bucket.
    let (consumer, mut last) = (site.queue().await, None);
    for _ in 0..2 * BUCKET_SIZE + 1 {
        let queue = site.queue().await;
        last = Some(queue.publish("x").await.unwrap().id());
        close(&queue).await;
        consumer.poll().await.unwrap().unwrap().ack().await.unwrap();
    }
    assert_eq!(last.unwrap().origin.bucket, 2);
    close(&consumer).await;
    site.assert_tidy().await;
}

async fn a_title_is_unique_until_its_message_is_completed(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..BUCKET_SIZE as usize).await;
    let first = queue.publish("first").title("t").priority(9).await.unwrap();
    let assert_taken = async || {
        let again = queue.publish("again").title("t").await.unwrap();
        assert!(again.is_duplicate());
        assert_eq!(again.id(), first.id());
    };
    assert!(!first.is_duplicate());
    assert_taken().await;
    assert!(!queue.client.raw_queue("other").unwrap().publish("x").title("t").await.unwrap().is_duplicate());
    let delivery = queue.poll().await.unwrap().unwrap();
    assert_taken().await;
    delivery.ack().await.unwrap();
    let second = queue.publish("second").title("t").await.unwrap();
    assert!(!second.is_duplicate());
    assert_eq!(queue.publish("third").title("t").await.unwrap().id(), second.id());
}

async fn racing_publishers_store_each_title_once(site: Site) {
    let queues = join_all((0..4).map(|_| site.queue())).await;
    let publish = |queue: &crate::Queue<_>, n: usize| queue.publish(n.to_string()).title(&n.to_string()).into_future();
    let receipts = join_all(queues.iter().flat_map(|queue| (0..150).map(move |n| publish(queue, n % 50)))).await;
    let receipts: Vec<_> = receipts.into_iter().map(Result::unwrap).collect();
    assert_eq!(receipts.iter().filter(|receipt| !receipt.is_duplicate()).count(), 50);
    assert_eq!(receipts.iter().map(|receipt| receipt.id()).collect::<HashSet<_>>().len(), 50);
    assert_eq!(drain(&queues[0]).await.into_iter().collect::<HashSet<_>>().len(), 50);
    assert_eq!(Counts::of(&queues[0]).await, Counts { ready: 0, running: 0, completed: 50 });
}

async fn a_publish_that_times_out_unsent_is_never_stored(site: Site) {
    let rig = site.rig("request_timeout=3s").await;
    rig.queue().publish("before").await.unwrap();
    rig.cut();
    let mut session = crate::store::Store::session(&*rig.faults);
    soon(session.wait_for(|session| session.trouble.is_some())).await.unwrap();
    let outcomes = soon(rig.queue().publish_all(std::iter::repeat_n("during", 10_000))).await;
    assert!(outcomes.into_iter().all(|outcome| outcome.unwrap_err().kind() == ErrorKind::Unavailable));
    assert_eq!(rig.client.health().await.unwrap_err().kind(), ErrorKind::Unavailable);

    rig.heal();
    soon(session.wait_for(|session| session.trouble.is_none())).await.unwrap();
    rig.queue().publish("after").await.unwrap();
    assert_eq!(drain(&site.queue().await).await, ["before", "after"]);
}

async fn publishes_keep_their_order_across_being_fenced(site: Site) {
    let (rig, consumer) = (site.rig("session_timeout=2s&orphan_grace=0s").await, site.queue().await);
    let (queue, subscription) = (rig.queue(), consumer.subscribe().await.unwrap());
    publish_numbers(&queue, 0..1).await;
    rig.cut();
    eventually("the cut-off owner is recovered", async || site.children(&layout::owners()).await.len() == 1).await;
    let calls = (1..200).map(|n| {
        let (queue, rig) = (&queue, &rig);
        async move {
            tokio::time::sleep(std::time::Duration::from_millis(10 * n)).await;
            if n == 100 {
                rig.heal();
            }
            let called = CALLS.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
            queue.publish(called.to_string()).await.unwrap();
        }
    });
    static CALLS: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
    join_all(calls).await;
    subscription.unsubscribe().await.unwrap();
    assert!(drain(&consumer).await.iter().map(|text| text.parse::<usize>().unwrap()).is_sorted());
}

async fn closing_in_an_outage_fails_what_is_waiting(site: Site) {
    let rig = site.rig("request_timeout=1h").await;
    publish_numbers(&rig.queue(), 0..1).await;
    rig.cut();
    let publish = rig.queue().publish_all(std::iter::repeat_n("x", 5000)).into_future();
    let (outcomes, closed) = soon(async { tokio::join!(biased; publish, rig.client.close()) }).await;
    assert_eq!(closed.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(outcomes[4999].as_ref().unwrap_err().kind(), ErrorKind::Closed);
}

async fn closing_finishes_the_publishes_under_way(site: Site) {
    let queue = site.queue().await;
    tokio::join!(biased; publish_numbers(&queue, 0..100), close(&queue));
    assert_eq!(queue.publish("late").await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(queue.poll().await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(site.children(&layout::owners()).await, []);
    assert_eq!(Counts::of(&site.queue().await).await, Counts { ready: 100, running: 0, completed: 0 });
}

async fn counts_survive_more_queues_than_a_lane_holds(site: Site) {
    let client = site.client().await;
    let queues: Vec<_> = (0..140).map(|n| client.raw_queue(&n.to_string()).unwrap()).collect();
    for outcomes in join_all(queues.iter().map(|queue| queue.publish_all(["a", "b"]).into_future())).await {
        assert!(outcomes.iter().all(Result::is_ok));
    }
    for queue in &queues[..70] {
        queue.poll().await.unwrap().unwrap().ack().await.unwrap();
    }
    client.close().await.unwrap();
    assert_eq!(site.children(&layout::owners()).await, []);
    let client = site.client().await;
    for n in 0..140 {
        let expected = if n < 70 {
            Counts { ready: 1, running: 0, completed: 1 }
        } else {
            Counts { ready: 2, running: 0, completed: 0 }
        };
        assert_eq!(Counts::of(&client.raw_queue(&n.to_string()).unwrap()).await, expected, "queue {n}");
    }
}

async fn order_holds_across_bucket_number_two_to_the_31(site: Site) {
    let queue = site.queue().await;
    let queue_id = queue.find_or_create().await.unwrap();
    let log = layout::Log::Ready(Default::default());
    let mut tail = crate::log::Tail::open(&*site.store, queue_id, log).await.unwrap().unwrap();
    tail.bucket.place.bucket = (1 << 31) - 3;
    site.store.commit(&tail.roll().0).await.unwrap();

    publish_numbers(&queue, 0..80).await;
    let last = queue_id.bucket(layout::Place { log, bucket: (1 << 31) + 2 }).messages;
    assert_eq!(site.store.list(&last, Freshness::Latest).await.unwrap().len(), 16);
    assert!(drain(&queue).await.into_iter().eq((0..80).map(|number| number.to_string())));
}
