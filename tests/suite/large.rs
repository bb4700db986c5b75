//! A long backlog, with buckets of their real size.

use std::sync::atomic::Ordering::SeqCst;

use super::common::Counts;
use super::dependencies::{fan_out, sum_of_doubles};
use super::site::{Site, next, number, publish_numbers, seconds, text};
use crate::{Amended, StreamExt};

on_every_store!(
    a_backlog_of_200_000_is_counted_listed_and_drained_in_small_pieces,
    a_hundred_thousand_scheduled_messages_delay_neither_ready_nor_due_ones,
    a_hundred_thousand_keyed_messages_cost_no_more_than_a_few,
    one_child_reads_the_results_of_ten_thousand_parents,
);

async fn a_backlog_of_200_000_is_counted_listed_and_drained_in_small_pieces(mut site: Site) {
    const BACKLOG: usize = 200_000;
    site.bucket_size = 1000;
    let rig = site.rig("").await;
    let queue = rig.queue();
    let reads_to_inspect = async || {
        let id = queue.publish("extra").await.unwrap().id();
        let before = rig.faults.reads.load(SeqCst);
        queue.stats().await.unwrap();
        assert_eq!(queue.delete(id).await.unwrap(), Amended::Done);
        rig.faults.reads.load(SeqCst) - before
    };
    publish_numbers(&queue, 0..100).await;
    let when_short = reads_to_inspect().await;
    publish_numbers(&queue, 100..BACKLOG).await;
    // Background duties may add a read or two.
    assert!(reads_to_inspect().await <= when_short + 4);
    assert_eq!(Counts::of(&queue).await, Counts { ready: BACKLOG as u64, running: 0, completed: 0 });

    let listed =
        queue.list().stream().enumerate().map(|(index, info)| assert_eq!(number(&info.unwrap().payload), index));
    assert_eq!(listed.count().await, BACKLOG);
    let mut subscription = queue.subscribe().until_empty().await.unwrap().enumerate();
    while let Some((index, delivery)) = subscription.next().await {
        let delivery = delivery.unwrap();
        assert_eq!(number(delivery.payload()), index);
        drop(delivery.ack());
    }
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: BACKLOG as u64 });
    assert!(rig.faults.largest_reply.load(SeqCst) < 100_000);
    rig.client.close().await.unwrap();
    site.assert_tidy().await;
}

async fn a_hundred_thousand_scheduled_messages_delay_neither_ready_nor_due_ones(mut site: Site) {
    site.bucket_size = 1000;
    let (publisher, rig) = (site.queue().await, site.rig("").await);
    publisher.publish_all(std::iter::repeat_n([0; 256], 100_000)).delay(seconds(24 * 3600)).await.all().unwrap();
    publisher.publish("now").await.unwrap();
    let mut subscription = rig.queue().subscribe().await.unwrap();
    let delivery = next(&mut subscription).await;
    assert_eq!(text(delivery.payload()), "now");
    assert_eq!(publisher.stats().await.unwrap().scheduled, 100_000);
    delivery.ack().await.unwrap();
    assert!(rig.faults.largest_reply.load(SeqCst) < 100_000, "the consumer read the scheduled messages' payloads");

    publisher.publish_all((0..20_000).map(|number| number.to_string())).delay(seconds(1)).await.all().unwrap();
    for expected in 0..20_000 {
        let delivery = next(&mut subscription).await;
        assert_eq!(number(delivery.payload()), expected);
        drop(delivery.ack());
    }
    publisher.destroy().await.unwrap();
}

async fn a_hundred_thousand_keyed_messages_cost_no_more_than_a_few(mut site: Site) {
    site.bucket_size = 1000;
    for (name, keys) in [("one key", 1), ("all different", usize::MAX)] {
        let (queue, rig) = (site.client().await.raw_queue(name).unwrap(), site.rig("").await);
        let publish = |n: usize| queue.publish(n.to_string()).key(&(n % keys).to_string()).into_future();
        futures::stream::iter(0..100_000)
            .map(publish)
            .buffered(4000)
            .for_each(async |stored| _ = stored.unwrap())
            .await;
        queue.client.close().await.unwrap();
        for expected in 0..20 {
            let before = rig.faults.reads.load(SeqCst);
            let delivery = rig.client.raw_queue(name).unwrap().poll().await.unwrap().unwrap();
            assert_eq!(number(delivery.payload()), expected);
            delivery.ack().await.unwrap();
            // A pass over the backlog would take a hundred reads. The bound allows for the wait scheduler's background reads.
            assert!(site.kind != super::site::Kind::Memory || rig.faults.reads.load(SeqCst) - before < 60);
        }
        assert!(rig.faults.largest_reply.load(SeqCst) < 512 * 1024);
        rig.client.raw_queue(name).unwrap().destroy().await.unwrap();
    }
}

async fn one_child_reads_the_results_of_ten_thousand_parents(mut site: Site) {
    site.bucket_size = 1000;
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_completed = 100).await.unwrap();
    assert_eq!(sum_of_doubles(&queue, &fan_out(&queue, 10_000).await).await, 10_000 * 9_999);
}
