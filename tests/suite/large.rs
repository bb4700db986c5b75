//! A long backlog, with buckets of their real size.

use std::sync::atomic::Ordering::SeqCst;

use super::site::{Site, counts, next, number, publish_numbers, seconds, text};
use crate::{Amended, StreamExt};

on_every_store!(
    a_backlog_of_200_000_is_counted_listed_and_drained_in_small_pieces,
    a_hundred_thousand_for_later_hold_up_nothing_and_then_all_come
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
    assert_eq!(counts(&queue).await, (BACKLOG as u64, 0, 0));

    let listed =
        queue.list().stream().enumerate().map(|(index, info)| assert_eq!(number(&info.unwrap().payload), index));
    assert_eq!(listed.count().await, BACKLOG);
    let mut subscription = queue.subscribe().until_empty().await.unwrap().enumerate();
    while let Some((index, delivery)) = subscription.next().await {
        let delivery = delivery.unwrap();
        assert_eq!(number(delivery.payload()), index);
        drop(delivery.ack());
    }
    assert_eq!(counts(&queue).await, (0, 0, BACKLOG as u64));
    assert!(rig.faults.largest_reply.load(SeqCst) < 100_000);
    rig.client.close().await.unwrap();
    site.assert_tidy().await;
}

async fn a_hundred_thousand_for_later_hold_up_nothing_and_then_all_come(mut site: Site) {
    site.bucket_size = 1000;
    let (publisher, rig) = (site.queue().await, site.rig("").await);
    publisher.publish_all(std::iter::repeat_n([0; 256], 100_000)).delay(seconds(24 * 3600)).await;
    publisher.publish("now").await.unwrap();
    let mut subscription = rig.queue().subscribe().await.unwrap();
    let delivery = next(&mut subscription).await;
    assert_eq!((&*text(delivery.payload()), publisher.stats().await.unwrap().scheduled), ("now", 100_000));
    delivery.ack().await.unwrap();
    assert!(rig.faults.largest_reply.load(SeqCst) < 100_000, "it read their payloads");

    publisher.publish_all((0..20_000).map(|number| number.to_string())).delay(seconds(1)).await;
    for expected in 0..20_000 {
        let delivery = next(&mut subscription).await;
        assert_eq!(number(delivery.payload()), expected);
        drop(delivery.ack());
    }
    publisher.destroy().await.unwrap();
}
