//! Workers: running handlers, sharing work, and shutting down.

use std::future::pending;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::{Barrier, mpsc};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::common::{Counts, eventually, soon};
use super::site::{Site, assert_error, close, number, publish_numbers, seconds, text};
use crate::base::MutexExt;
use crate::{ErrorKind, Failure, Job, Queue, Raw, Worker};

on_every_store!(
    eight_racing_workers_run_each_job_once_and_leave_nothing,
    concurrency_is_used_and_never_exceeded,
    a_failure_or_panic_runs_again_and_holds_up_nothing,
    no_job_waits_behind_a_busy_worker,
    the_share_of_a_stuck_worker_is_taken_over,
    queues_and_kinds_share_the_slots,
    shutdown_lets_handlers_finish_and_claims_no_more,
    handlers_that_outlast_the_shutdown_are_cancelled_and_released,
    until_empty_waits_for_what_runs_elsewhere_and_until_idle_does_not,
    a_misconfigured_worker_is_refused,
);

type Seen = Arc<Mutex<Vec<usize>>>;

/// A worker whose handler adds each payload's number to `seen`, and succeeds.
fn recording(queue: &Queue<Raw>, seen: &Seen) -> Worker {
    let seen = seen.clone();
    queue.client.worker().handle(queue, move |job| {
        seen.locked().push(number(job.payload()));
        async { Ok(()) }
    })
}

async fn done(_: Job<Raw>) -> Result<(), Failure> {
    Ok(())
}

async fn eight_racing_workers_run_each_job_once_and_leave_nothing(mut site: Site) {
    site.bucket_size = 100;
    let (queues, seen, stop) =
        (join_all((0..8).map(|_| site.queue())).await, Seen::default(), CancellationToken::new());
    publish_numbers(&queues[0], 0..4000).await;
    let workers =
        join_all(queues.iter().map(|queue| recording(queue, &seen).concurrency(4).run_until(stop.cancelled())));
    let check = async {
        publish_numbers(&queues[1], 4000..5000).await;
        eventually("all messages are completed", async || {
            Counts::of(&queues[0]).await == Counts { ready: 0, running: 0, completed: 5000 }
        })
        .await;
        eventually("no lock is left", async || site.locks().await.is_empty()).await;
        stop.cancel();
    };
    let logs = tokio::join!(workers, check).0;
    assert_eq!(logs.into_iter().map(|log| log.unwrap().processed).sum::<u64>(), 5000);
    seen.locked().sort_unstable();
    assert!(seen.locked().iter().copied().eq(0..5000));
    for queue in &queues {
        close(queue).await;
    }
    site.assert_tidy().await;
}

async fn concurrency_is_used_and_never_exceeded(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..40).await;
    let (together, running) = (Arc::new(Barrier::new(5)), Arc::new(AtomicUsize::new(0)));
    let handler = move |_| {
        let (together, running) = (together.clone(), running.clone());
        async move {
            assert!(running.fetch_add(1, SeqCst) < 5);
            together.wait().await;
            sleep(Duration::from_millis(5)).await;
            running.fetch_sub(1, SeqCst);
            Ok(())
        }
    };
    let log = soon(queue.client.worker().handle(&queue, handler).concurrency(5).run_until_empty()).await.unwrap();
    assert_eq!(log.processed, 40);
    assert_eq!(log.failed, 0);
}

async fn a_failure_or_panic_runs_again_and_holds_up_nothing(site: Site) {
    let (queue, seen) = (site.queue().await, Seen::default());
    publish_numbers(&queue, 0..4).await;
    let runs = seen.clone();
    let handler = move |job: Job<Raw>| {
        let (n, runs) = (number(job.payload()), &mut *runs.locked());
        // The first three jobs keep failing until the fourth has run.
        let fails = n < 3 && !runs.contains(&3);
        runs.push(n);
        assert!(!(fails && n == 0), "a panic before the future exists");
        async move {
            assert!(!(fails && n == 1), "a panic in the future");
            if fails { Err("an error".into()) } else { Ok(()) }
        }
    };
    let log = soon(queue.client.worker().handle(&queue, handler).run_until_empty()).await.unwrap();
    assert!(log.failed >= 3, "{log:?}");
    assert_eq!(log.processed, log.failed + 4, "{log:?}");
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 4 });
}

async fn no_job_waits_behind_a_busy_worker(site: Site) {
    let queues = [site.queue().await, site.queue().await];
    let together = Arc::new(Barrier::new(2));
    let work = |queue: &Queue<Raw>| {
        let together = together.clone();
        let handler = move |_| {
            let together = together.clone();
            async move {
                together.wait().await;
                Ok(())
            }
        };
        queue.client.worker().handle(queue, handler).limit(6).run_until(pending())
    };
    // Every second UID goes to another queue, which makes both messages of a pair prefer the same worker.
    let publish = async {
        for round in 1..=6 {
            for _ in 0..2 {
                queues[0].publish("long").await.unwrap();
                queues[0].client.raw_queue("other").unwrap().publish("").await.unwrap();
            }
            eventually("both jobs ran at once", async || Counts::of(&queues[0]).await.completed == 2 * round).await;
        }
    };
    let (logs, ()) = soon(async { tokio::join!(join_all(queues.iter().map(work)), publish) }).await;
    assert!(logs.into_iter().all(|log| log.unwrap().processed == 6));
}

async fn the_share_of_a_stuck_worker_is_taken_over(site: Site) {
    let (stuck, busy, seen) = (site.queue().await, site.queue().await, Seen::default());
    let _never_polled = stuck.subscribe().await.unwrap();
    eventually("the stuck consumer is registered", async || stuck.stats().await.unwrap().consumers == 1).await;
    publish_numbers(&busy, 0..400).await;
    let runs = seen.clone();
    let handler = move |job: Job<Raw>| {
        runs.locked().push(number(job.payload()));
        async {
            sleep(Duration::from_millis(250)).await;
            Ok(())
        }
    };
    // The busy worker's own share would last far longer than this run, but the worker must still take the oldest messages.
    soon(busy.client.worker().handle(&busy, handler).limit(24).run_until(pending())).await.unwrap();
    assert!((0..4).all(|oldest| seen.locked().contains(&oldest)), "{seen:?}");
    soon(recording(&busy, &seen).run_until_empty()).await.unwrap();
    assert_eq!(seen.locked().len(), 400);
}

async fn queues_and_kinds_share_the_slots(site: Site) {
    let client = site.client().await;
    let (flood, hooks) = (client.raw_queue("flood").unwrap(), client.raw_queue("hooks").unwrap());
    publish_numbers(&flood, 0..300).await;
    hooks.publish("stripe").kind("stripe").await.unwrap();
    hooks.publish("unknown").kind("unknown").await.unwrap();
    let (sender, mut ran) = mpsc::unbounded_channel();
    let handler = |name: &'static str| {
        let sender = sender.clone();
        move |job: Job<Raw>| {
            sender.send((name, text(job.payload()))).unwrap();
            async {
                sleep(Duration::from_millis(30)).await;
                Ok(())
            }
        }
    };
    let worker = client.worker().handle(&flood, handler("flood")).handle(&hooks, handler("any hook"));
    soon(worker.handle_kind(&hooks, "stripe", handler("stripe")).limit(100).concurrency(2).run_until(pending()))
        .await
        .unwrap();
    let mut hooks: Vec<_> = std::iter::from_fn(|| ran.try_recv().ok()).filter(|(name, _)| *name != "flood").collect();
    hooks.sort();
    assert_eq!(hooks, [("any hook", "unknown".to_owned()), ("stripe", "stripe".to_owned())]);
}

/// Runs a worker on five queues of three messages each, and tells it to stop once its four slots are taken. Each job
/// then needs `job_time` to finish. Returns the worker's log, and the sum of the queues' counts.
async fn stop_while_busy(site: &Site, job_time: Duration, shutdown_timeout: Duration) -> (crate::WorkLog, Counts) {
    let client = site.client().await;
    let queues: Vec<_> = (0..5).map(|n| client.raw_queue(&n.to_string()).unwrap()).collect();
    let (busy, stopping) = (Arc::new(Barrier::new(5)), CancellationToken::new());
    let mut worker = client.worker().concurrency(4).shutdown_timeout(shutdown_timeout);
    for queue in &queues {
        publish_numbers(queue, 0..3).await;
        let (busy, stopping) = (busy.clone(), stopping.clone());
        worker = worker.handle(queue, move |_| {
            let (busy, stopping) = (busy.clone(), stopping.clone());
            async move {
                busy.wait().await;
                stopping.cancelled().await;
                sleep(job_time).await;
                Ok(())
            }
        });
    }
    let shutdown = async {
        busy.wait().await;
        stopping.cancel();
    };
    let log = soon(worker.run_until(shutdown)).await.unwrap();
    let mut total = Counts::default();
    for counts in join_all(queues.iter().map(Counts::of)).await {
        total.ready += counts.ready;
        total.running += counts.running;
        total.completed += counts.completed;
    }
    (log, total)
}

async fn shutdown_lets_handlers_finish_and_claims_no_more(site: Site) {
    let (log, counts) = stop_while_busy(&site, seconds(1), seconds(3600)).await;
    assert_eq!(log.processed, 4);
    assert_eq!(log.cancelled, 0);
    assert_eq!(counts, Counts { ready: 11, running: 0, completed: 4 });
}

async fn handlers_that_outlast_the_shutdown_are_cancelled_and_released(site: Site) {
    let (log, counts) = stop_while_busy(&site, seconds(3600), Duration::from_millis(200)).await;
    assert_eq!(log.processed, 0);
    assert_eq!(log.cancelled, 4);
    assert_eq!(counts, Counts { ready: 15, running: 0, completed: 0 });
}

async fn until_empty_waits_for_what_runs_elsewhere_and_until_idle_does_not(site: Site) {
    let (queue, elsewhere, seen) = (site.queue().await, site.queue().await, Seen::default());
    publish_numbers(&queue, 0..3).await;
    let held = elsewhere.poll().await.unwrap().unwrap();
    soon(recording(&queue, &seen).stop_when_idle().run_until(pending())).await.unwrap();
    assert_eq!(*seen.locked(), [1, 2]);
    let release = async {
        sleep(seconds(1)).await;
        held.release().await.unwrap();
    };
    tokio::join!(soon(recording(&queue, &seen).run_until_empty()), release).0.unwrap();
    assert_eq!(*seen.locked(), [1, 2, 0]);
}

async fn a_misconfigured_worker_is_refused(site: Site) {
    let (queue, foreign) = (site.queue().await, site.queue().await);
    let worker = || queue.client.worker();
    for (worker, cause) in [
        (worker(), "at least one handler"),
        (worker().handle(&queue, done).concurrency(0), "concurrency"),
        (worker().handle(&queue, done).handle(&queue, done), "two handlers"),
        (worker().handle_kind(&queue, "k", done).handle_kind(&queue, "k", done), "two handlers"),
        (worker().handle(&foreign, done), "another client"),
    ] {
        let error = worker.run_until_empty().await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, cause);
    }
}
