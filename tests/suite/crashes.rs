//! Which message is blamed when a consumer dies.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::common::{Counts, eventually, soon};
use super::site::{Rig, Site, drain, info, next, publish_numbers, text};
use crate::store::Freshness;
use crate::{Job, MessageInfo, Queue, Raw, State, StreamExt};

on_every_store!(
    a_message_that_kills_its_worker_is_dead_and_its_neighbours_are_not,
    with_max_crashes_of_1_only_the_guilty_message_dies,
    with_max_crashes_of_2_only_the_guilty_message_dies,
    a_subscription_finds_the_guilty_message_too,
    messages_that_were_only_prefetched_do_not_die,
    with_max_crashes_of_1_a_slow_job_that_ran_alone_is_not_run_again,
);

const NO_GRACE: &str = "orphan_grace=0s";

async fn limit_crashes(site: &Site, max_crashes: u32) -> Queue<Raw> {
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_crashes = max_crashes).await.unwrap();
    queue
}

/// Starts one worker after another until a worker empties the queue. Returns how many workers the payload `poison` killed.
async fn work_through_poison(site: &Site, job_time: Duration) -> usize {
    let deaths = Arc::new(AtomicUsize::new(0));
    loop {
        assert!(deaths.load(SeqCst) <= 6);
        let (rig, died) = (site.rig(NO_GRACE).await, CancellationToken::new());
        let (faults, counter, death) = (rig.faults.clone(), deaths.clone(), died.clone());
        let handler = move |job: Job<Raw>| {
            let (faults, counter, death) = (faults.clone(), counter.clone(), death.clone());
            async move {
                if &job.payload()[..] == b"poison" {
                    counter.fetch_add(1, SeqCst);
                    faults.kill().await;
                    death.cancel();
                }
                sleep(job_time).await;
                Ok(())
            }
        };
        let work = rig.client.worker().handle(&rig.queue(), handler).concurrency(8).run_until_empty();
        if soon(died.run_until_cancelled(work)).await.is_some() {
            return deaths.load(SeqCst);
        }
    }
}

/// Asserts that the poison message is dead and that no other message is left, and returns the poison message.
async fn assert_only_poison_is_left(queue: &Queue<Raw>) -> MessageInfo {
    let [dead] = <[_; 1]>::try_from(queue.list().await.unwrap()).unwrap();
    assert_eq!(text(&dead.payload), "poison");
    assert_eq!(dead.state, State::Dead);
    assert_eq!(dead.attempts, 0);
    dead
}

async fn a_message_that_kills_its_worker_is_dead_and_its_neighbours_are_not(site: Site) {
    let queue = site.queue().await;
    queue.publish_all(["a", "b", "poison", "c", "d", "e", "f"]).await.all().unwrap();
    // The other jobs take longer, so they are still running when the poison kills the worker.
    assert_eq!(work_through_poison(&site, Duration::from_millis(300)).await, 5);
    let dead = assert_only_poison_is_left(&queue).await;
    assert_eq!(dead.crashes, 5, "{dead:?}");
    assert!(dead.errors[0].text.contains("crashed 5 times"), "{dead:?}");
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 6 });
}

/// The jobs are quick, so that the poison message is prefetched among many others.
async fn only_the_guilty_message_dies(site: Site, max_crashes: u32) {
    let queue = limit_crashes(&site, max_crashes).await;
    publish_numbers(&queue, 0..40).await;
    queue.publish("poison").await.unwrap();
    publish_numbers(&queue, 40..60).await;
    let deaths = work_through_poison(&site, Duration::from_millis(1)).await as u32;
    assert!((max_crashes..=max_crashes + 1).contains(&deaths), "{deaths}");
    assert_only_poison_is_left(&queue).await;
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 60 });
}

async fn with_max_crashes_of_1_only_the_guilty_message_dies(site: Site) {
    only_the_guilty_message_dies(site, 1).await;
}

async fn with_max_crashes_of_2_only_the_guilty_message_dies(site: Site) {
    only_the_guilty_message_dies(site, 2).await;
}

async fn a_subscription_finds_the_guilty_message_too(site: Site) {
    let queue = limit_crashes(&site, 1).await;
    queue.publish_all(["a", "b", "poison", "c"]).await.all().unwrap();
    let first = site.rig(NO_GRACE).await;
    let held = first.queue().subscribe().limit(4).await.unwrap().take(4).collect::<Vec<_>>().await;
    first.faults.kill().await;
    drop(held);

    let second = site.rig(NO_GRACE).await;
    let mut deliveries = second.queue().subscribe().await.unwrap();
    loop {
        let delivery = next(&mut deliveries).await;
        if &delivery.payload()[..] == b"poison" {
            break second.faults.kill().await;
        }
        delivery.ack().await.unwrap();
    }
    drain(&queue).await;
    assert_only_poison_is_left(&queue).await;
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 3 });
}

async fn messages_that_were_only_prefetched_do_not_die(site: Site) {
    let (queue, rig) = (limit_crashes(&site, 1).await, site.rig(NO_GRACE).await);
    publish_numbers(&queue, 0..200).await;
    let mut deliveries = rig.queue().subscribe().await.unwrap();
    for _ in 0..30 {
        drop(next(&mut deliveries).await.ack());
    }
    rig.faults.kill().await;
    drain(&queue).await;
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 200 });
    assert_eq!(queue.stats().await.unwrap().dead, 0);
}

/// Whether the queue's one lock records that its message runs alone.
async fn lock_says_it_runs_alone(site: &Site, rig: &Rig) -> bool {
    let path = site.locks().await.remove(0);
    let node = rig.faults.inner.read(&path, Freshness::Latest).await.unwrap().unwrap();
    crate::schema::codec::decode::<crate::message::LockRecord>(&path, &node).unwrap().is_alone
}

async fn with_max_crashes_of_1_a_slow_job_that_ran_alone_is_not_run_again(site: Site) {
    let (queue, rig) = (limit_crashes(&site, 1).await, site.rig(NO_GRACE).await);
    let id = queue.publish("long").await.unwrap().id();
    let _running = rig.queue().poll().await.unwrap().unwrap();
    eventually("the lock records that the message runs alone", async || lock_says_it_runs_alone(&site, &rig).await)
        .await;
    rig.faults.kill().await;
    assert!(drain(&queue).await.is_empty());
    assert_eq!(info(&queue, id).await.errors[0].text, "its consumer crashed while running it");
}

#[tokio::test(start_paused = true)]
async fn a_suspect_keeps_others_waiting_only_for_a_while_and_is_then_not_blamed() {
    let site = Site::new(super::site::Kind::Memory).await;
    let queue = limit_crashes(&site, 1).await;
    queue.publish_all(["a", "b", "c"]).await.all().unwrap();
    for _ in 0..2 {
        let rig = site.rig(NO_GRACE).await;
        let mut deliveries = rig.queue().subscribe().await.unwrap();
        let held = [next(&mut deliveries).await, next(&mut deliveries).await, next(&mut deliveries).await];
        rig.faults.kill().await;
        drop(held);
    }
    assert_eq!(drain(&queue).await, ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn while_a_suspect_runs_alone_other_consumers_get_the_rest() {
    let site = Site::new(super::site::Kind::Memory).await;
    let (queue, crashing, busy) = (limit_crashes(&site, 1).await, site.rig(NO_GRACE).await, site.queue().await);
    queue.publish("suspect").await.unwrap();
    let held = crashing.queue().poll().await.unwrap().unwrap();
    crashing.faults.kill().await;
    drop(held);
    let mut deliveries = busy.subscribe().await.unwrap();
    let _alone = next(&mut deliveries).await;

    queue.publish("quick").await.unwrap();
    assert!(tokio::time::timeout(Duration::from_secs(1), deliveries.next()).await.is_err());
    assert_eq!(text(queue.poll().await.unwrap().unwrap().payload()), "quick");
}
