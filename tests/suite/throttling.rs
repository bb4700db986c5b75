//! The limits that hold across all workers of a queue: `max_running` and `rate`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::common::{Counts, soon};
use super::site::{Kind, Site, next, publish_numbers};
use crate::base::MutexExt;
use crate::{Job, Queue, Rate, Raw};

on_every_store!(
    max_running_holds_across_workers,
    a_permit_comes_back_after_a_crash_and_a_new_limit_is_picked_up,
    a_rate_holds_across_workers,
    only_messages_that_start_use_up_the_rate,
);

async fn max_running_holds_across_workers(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_running = Some(3)).await.unwrap();
    publish_numbers(&queue, 0..60).await;
    let (now, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let work = async |queue: Queue<Raw>| {
        let (now, most) = (now.clone(), most.clone());
        let handler = move |job: Job<Raw>| {
            let (now, most) = (now.clone(), most.clone());
            async move {
                most.fetch_max(now.fetch_add(1, SeqCst) + 1, SeqCst);
                // The first two jobs wait until three jobs run at once, which shows that all the permits can be used.
                while super::site::number(job.payload()) < 2 && most.load(SeqCst) < 3 {
                    sleep(Duration::from_millis(5)).await;
                }
                sleep(Duration::from_millis(5)).await;
                now.fetch_sub(1, SeqCst);
                Ok(())
            }
        };
        soon(queue.client.worker().handle(&queue, handler).concurrency(4).run_until_empty()).await.unwrap();
    };
    join_all([site.queue().await, site.queue().await, site.queue().await].map(&work)).await;
    assert_eq!(most.load(SeqCst), 3);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 60 });
}

async fn a_permit_comes_back_after_a_crash_and_a_new_limit_is_picked_up(site: Site) {
    let (rig, queue) = (site.rig("orphan_grace=0s").await, site.queue().await);
    publish_numbers(&queue, 0..4).await;
    let _held = rig.queue().poll().await.unwrap().unwrap();
    queue.configure(|settings| settings.max_running = Some(1)).await.unwrap();
    assert!(queue.poll().await.unwrap().is_none());
    let mut deliveries = queue.subscribe().await.unwrap();
    rig.faults.kill().await;
    let recovered = next(&mut deliveries).await;
    assert_eq!(recovered.crashes(), 1);
    assert!(queue.poll().await.unwrap().is_none());
    let raise = async { queue.configure(|settings| settings.max_running = Some(2)).await.unwrap() };
    let (_second, _) = tokio::join!(next(&mut deliveries), raise);
    let start = Instant::now();
    let (_third, acked) = tokio::join!(next(&mut deliveries), async {
        sleep(Duration::from_millis(200)).await;
        recovered.ack().await
    });
    assert!(acked.is_ok());
    assert!(site.kind != Kind::Memory || start.elapsed() < Duration::from_millis(300));
    assert_eq!(Counts::of(&queue).await, Counts { ready: 1, running: 2, completed: 1 });
}

async fn a_rate_holds_across_workers(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.rate = Some(Rate::per_second(10))).await.unwrap();
    publish_numbers(&queue, 0..21).await;
    let (starts, start) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
    let work = async |queue: Queue<Raw>| {
        let starts = starts.clone();
        let handler = move |_: Job<Raw>| {
            starts.locked().push(start.elapsed().as_millis());
            std::future::ready(Ok(()))
        };
        soon(queue.client.worker().handle(&queue, handler).concurrency(4).run_until_empty()).await.unwrap();
    };
    join_all([site.queue().await, site.queue().await].map(&work)).await;
    let starts = starts.locked();
    assert_eq!(starts.len(), 21, "{starts:?}");
    assert!(starts.iter().zip(0..).all(|(&at, before)| at + 2 >= before * 100), "{starts:?}");
    // An upper bound on time is reliable only with the memory store's paused clock.
    assert!(site.kind != Kind::Memory || starts[20] < 2200, "{starts:?}");
}

async fn only_messages_that_start_use_up_the_rate(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.rate = Some("1/h".parse().unwrap())).await.unwrap();
    queue.publish_all(["expired"; 3]).expires_in(Duration::from_millis(1)).await.all().unwrap();
    tokio::time::sleep(Duration::from_millis(5)).await;
    publish_numbers(&queue, 0..2).await;
    let worker = queue.client.worker().handle(&queue, |_| async { Ok(()) }).stop_when_idle();
    assert_eq!(soon(worker.run_until(std::future::pending())).await.unwrap().processed, 1);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 1, running: 0, completed: 1 });
    assert_eq!(queue.stats().await.unwrap().dead, 3);
}
