//! Delayed messages, held messages, and paused queues.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::common::{Counts, eventually, soon};
use super::faulty::Fault;
use super::site::{Kind, Site, close, drain, info, next, number, publish_numbers, seconds, text};
use crate::store::Op;
use crate::{Amended, State, StreamExt};

on_every_store!(
    delayed_messages_come_on_time_and_never_early,
    poll_promotes_what_is_due_in_the_order_of_its_times,
    messages_due_at_one_time_keep_their_order,
    racing_consumers_promote_each_message_once,
    a_message_deleted_during_its_promotion_stays_deleted,
    future_messages_are_neither_read_nor_listed_twice,
    a_held_message_waits_until_it_is_let_go,
    a_paused_queue_delivers_nothing_and_takes_publishes,
);

async fn delayed_messages_come_on_time_and_never_early(site: Site) {
    let (queue, publisher) = (site.queue().await, site.queue().await);
    let mut subscription = queue.subscribe().await.unwrap();
    publisher.publish("far").delay(seconds(3600)).await.unwrap();
    // The messages span several buckets, and each is published while the consumer waits for a message that is due later.
    let delay = |n: usize| Duration::from_millis(3000 - 50 * n as u64);
    let publish = async {
        let mut published = Vec::new();
        for n in 0..40 {
            published.push(Instant::now());
            publisher.publish(n.to_string()).delay(delay(n)).await.unwrap();
        }
        published
    };
    let consume = async {
        let mut arrivals = Vec::new();
        for _ in 0..40 {
            let delivery = next(&mut subscription).await;
            arrivals.push((number(delivery.payload()), Instant::now()));
            drop(delivery.ack());
        }
        arrivals
    };
    let (published, arrivals) = tokio::join!(publish, consume);
    for (n, arrived) in arrivals {
        let late = (arrived - published[n]).checked_sub(delay(n)).expect("it came early");
        // An upper bound on time is reliable only with the memory store's paused clock.
        assert!(site.kind != Kind::Memory || late < Duration::from_millis(25), "{late:?}");
    }
    assert_eq!(queue.stats().await.unwrap().scheduled, 1);
}

async fn poll_promotes_what_is_due_in_the_order_of_its_times(site: Site) {
    let queue = site.queue().await;
    for (payload, delay) in [("third", 3), ("first", 1), ("never", 3600), ("second", 2)] {
        queue.publish(payload).delay(seconds(delay)).await.unwrap();
    }
    queue.publish("past").at(SystemTime::UNIX_EPOCH).priority(0).await.unwrap();
    queue.publish("for ever").delay(Duration::MAX).await.unwrap();
    sleep(seconds(4)).await;
    let mut order = Vec::new();
    while let Some(delivery) = queue.poll().await.unwrap() {
        order.push(text(delivery.payload()));
        delivery.ack().await.unwrap();
    }
    assert_eq!(order, ["first", "second", "third", "past"]);
}

async fn messages_due_at_one_time_keep_their_order(mut site: Site) {
    site.bucket_size = 700;
    let queue = site.queue().await;
    let mut subscription = queue.subscribe().await.unwrap();
    queue.publish_all((0..2000).map(|n| n.to_string())).delay(seconds(1)).await.all().unwrap();
    let mut order = Vec::new();
    while order.len() < 2000 {
        let delivery = next(&mut subscription).await;
        order.push(number(delivery.payload()));
        drop(delivery.ack());
    }
    assert!(order.is_sorted());
}

async fn racing_consumers_promote_each_message_once(site: Site) {
    let queues = join_all((0..4).map(|_| site.queue())).await;
    for priority in [2, 6] {
        let numbers = (0..150).map(|n| (n * 10 + usize::from(priority)).to_string());
        queues[0].publish_all(numbers).priority(priority).delay(Duration::from_millis(300)).await.all().unwrap();
    }
    sleep(seconds(1)).await;
    let taken = join_all(queues.iter().map(drain)).await.concat();
    assert_eq!(taken.len(), 300);
    assert_eq!(taken.iter().collect::<BTreeSet<_>>().len(), 300);
    assert_eq!(queues[0].stats().await.unwrap().scheduled, 0);
    for queue in &queues {
        close(queue).await;
    }
    // An empty bucket may remain, if its last consumer looked at it before the others had finished. A new consumer removes it.
    let last = site.queue().await;
    drain(&last).await;
    close(&last).await;
    site.assert_tidy().await;
}

async fn a_message_deleted_during_its_promotion_stays_deleted(site: Site) {
    let (operator, rig, gate) = (site.queue().await, site.rig("").await, CancellationToken::new());
    let receipts = operator.publish_all(["deleted", "merged"]).delay(Duration::from_millis(50)).await;
    let [deleted, merged] = [0, 1].map(|index| receipts[index].as_ref().unwrap().id());
    sleep(Duration::from_millis(100)).await;
    rig.faults.trap(|ops| ops.iter().any(|op| matches!(op, Op::Append { .. })), Fault::Stall(gate.clone()));
    let meddle = async {
        rig.faults.sprung.cancelled().await;
        assert_eq!(operator.delete(deleted).await.unwrap(), Amended::Done);
        assert_eq!(operator.merge(merged, &serde_json::json!({ "a": 1 })).await.unwrap(), Amended::Done);
        gate.cancel();
    };
    let queue = rig.queue();
    let delivery = soon(async { tokio::join!(queue.poll(), meddle) }).await.0.unwrap().unwrap();
    assert_eq!(delivery.id(), merged);
    assert_eq!(delivery.fields()["a"], 1);
    assert_eq!(operator.list().await.unwrap().len(), 1);
    assert_eq!(Counts::of(&operator).await, Counts { ready: 0, running: 1, completed: 0 });
}

async fn future_messages_are_neither_read_nor_listed_twice(site: Site) {
    let publisher = site.queue().await;
    publisher.publish_all(vec![[0; 1000]; 800]).delay(seconds(24 * 3600)).await.all().unwrap();
    let poll_cost = async || {
        publish_numbers(&publisher, 0..1).await;
        let rig = site.rig("").await;
        rig.queue().poll().await.unwrap().unwrap().ack().await.unwrap();
        assert!(rig.faults.largest_reply.load(SeqCst) < 1000, "the poll read a scheduled message's payload");
        rig.faults.reads.load(SeqCst)
    };
    assert!(poll_cost().await > 50, "the first poll lists each of the 50 buckets");
    assert!(poll_cost().await < 25);
}

async fn a_held_message_waits_until_it_is_let_go(site: Site) {
    let queue = site.queue().await;
    let born_held = queue.publish("born held").hold().await.unwrap().id();
    let timed = queue.publish("timed").delay(seconds(3600)).await.unwrap().id();
    let ready = queue.publish("ready").await.unwrap().id();
    let due_at = info(&queue, timed).await.due_at;
    for (id, expected) in [(born_held, Amended::Unchanged), (timed, Amended::Done), (ready, Amended::Done)] {
        assert_eq!(queue.hold(id).await.unwrap(), expected);
    }
    assert_eq!(queue.stats().await.unwrap().held, 3);
    assert_eq!(drain(&queue).await.len(), 0);

    let mut subscription = queue.subscribe().await.unwrap();
    for id in [timed, ready, born_held] {
        assert_eq!(queue.unhold(id).await.unwrap(), Amended::Done);
    }
    assert_eq!([next(&mut subscription).await.id(), next(&mut subscription).await.id()], [ready, born_held]);
    let timed = info(&queue, timed).await;
    assert_eq!(timed.state, State::Scheduled);
    assert_eq!(timed.due_at, due_at);
    assert_eq!(queue.unhold(timed.id).await.unwrap(), Amended::Unchanged);
}

async fn a_paused_queue_delivers_nothing_and_takes_publishes(site: Site) {
    let (queue, operator) = (site.queue().await, site.queue().await);
    publish_numbers(&queue, 0..3).await;
    let mut subscription = queue.subscribe().await.unwrap();
    let running = next(&mut subscription).await;
    operator.pause().await.unwrap();
    publish_numbers(&queue, 3..4).await;
    assert!(operator.stats().await.unwrap().paused);
    assert!(operator.poll().await.unwrap().is_none());
    running.ack().await.unwrap();
    assert!(timeout(seconds(1), subscription.next()).await.is_err());
    let idle = operator.client.worker().handle(&operator, |_| async { Ok(()) }).stop_when_idle();
    assert_eq!(soon(idle.run_until(std::future::pending())).await.unwrap().processed, 0);

    eventually("only the subscriber is registered", async || operator.stats().await.unwrap().consumers == 1).await;
    operator.resume().await.unwrap();
    let mut rest = BTreeSet::new();
    while rest.len() < 3 {
        let delivery = next(&mut subscription).await;
        rest.insert(number(delivery.payload()));
        delivery.ack().await.unwrap();
    }
    assert_eq!(rest, BTreeSet::from([1, 2, 3]));
}
