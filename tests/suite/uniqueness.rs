//! Unique messages, replacing a message, and the reaper, which removes stale digests.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::common::{Counts, eventually, soon};
use super::faulty::Fault;
use super::site::{Kind, Site, close, drain, next, seconds, text};
use crate::store::Op;
use crate::{Amended, DigestInfo, ErrorKind, Job, Queue, Raw, ReapLimits, Unique};

on_every_store!(
    without_a_title_equal_means_the_same_kind_and_payload,
    until_started_lets_an_equal_in_once_it_runs,
    a_message_that_was_only_prefetched_has_not_started,
    replacing_a_message_as_it_falls_due_fails_nothing,
    a_title_is_held_through_retries_and_freed_by_death,
    a_period_of_uniqueness_outlasts_completion_and_then_lapses,
    equals_that_are_unique_while_running_queue_up_and_never_overlap,
    a_dead_owners_run_lock_is_freed_with_its_message,
    a_replacement_wins_over_any_equal_that_is_not_running,
    a_replacement_wins_in_a_full_queue,
    within_a_period_a_replacement_wins_unless_the_work_is_done,
    a_digest_covers_its_key_after_an_export_too,
    a_replacement_wins_over_an_equal_that_was_only_prefetched,
    without_a_title_other_keys_and_other_parents_are_not_equal,
    a_hundred_racing_publishers_store_one_message,
    the_reaper_removes_expired_and_orphaned_digests_in_bounded_passes,
    a_stalled_reaper_cannot_remove_a_newer_digest,
);

const BRIEF: Duration = Duration::from_millis(50);

async fn digests(queue: &Queue<Raw>) -> Vec<DigestInfo> {
    queue.digests().try_collect().await.unwrap()
}

fn whole_pass() -> ReapLimits {
    ReapLimits { min_age: Duration::ZERO, max_time: seconds(3600), ..ReapLimits::default() }
}

async fn without_a_title_equal_means_the_same_kind_and_payload(site: Site) {
    let queue = site.queue().await;
    for (kind, payload, is_duplicate) in [("a", "bc", false), ("ab", "c", false), ("a", "bc", true), ("a", "b", false)]
    {
        let receipt = queue.publish(payload).kind(kind).unique(Unique::UntilEnded).await.unwrap();
        assert_eq!(receipt.is_duplicate(), is_duplicate, "kind {kind}, payload {payload}");
    }
    let bulk = queue.publish_all(["x", "y", "x"]).unique(Unique::UntilEnded).await.all().unwrap();
    let [first, different, repeated] = bulk[..] else { panic!("{bulk:?}") };
    assert!(!first.is_duplicate());
    assert!(!different.is_duplicate());
    assert!(repeated.is_duplicate());
    assert!(!queue.publish("x").await.unwrap().is_duplicate(), "a message that is not unique is never a duplicate");
    drain(&queue).await;
    close(&queue).await;
    site.assert_tidy().await;
}

async fn until_started_lets_an_equal_in_once_it_runs(site: Site) {
    let queue = site.queue().await;
    let publish = async || queue.publish("x").title("t").unique(Unique::UntilStarted).await.unwrap();
    assert!(!publish().await.is_duplicate());
    assert!(publish().await.is_duplicate());
    let first = queue.poll().await.unwrap().unwrap();
    let second = publish().await;
    assert!(!second.is_duplicate());
    first.ack().await.unwrap();
    assert_eq!(publish().await.id(), second.id(), "acking the first message must not free the second's digest");
}

async fn a_message_that_was_only_prefetched_has_not_started(site: Site) {
    let queue = site.queue().await;
    queue.publish_all((0..200).map(|n| n.to_string())).unique(Unique::UntilStarted).await.all().unwrap();
    let mut subscription = queue.subscribe().await.unwrap();
    for _ in 0..20 {
        drop(next(&mut subscription).await.ack());
    }
    subscription.unsubscribe().await.unwrap();
    assert_eq!(digests(&queue).await.len(), 180);
}

async fn replacing_a_message_as_it_falls_due_fails_nothing(site: Site) {
    let queue = site.queue().await;
    let _promoter = queue.subscribe().await.unwrap();
    let debounce = async |title: usize| {
        for round in 0..30 {
            let delay = Duration::from_millis((title as u64 + round) % 12);
            queue.publish(round.to_string()).title(&title.to_string()).delay(delay).replace().await.unwrap();
            sleep(Duration::from_millis(5)).await;
        }
    };
    join_all((0..8).map(debounce)).await;
    sleep(BRIEF).await;
    assert_eq!(drain(&queue).await, ["29"; 8]);
}

async fn a_title_is_held_through_retries_and_freed_by_death(site: Site) {
    let queue = site.queue().await;
    let publish = async || queue.publish("x").title("t").max_attempts(2).await.unwrap();
    let first = publish().await.id();
    queue.poll().await.unwrap().unwrap().fail("no").await.unwrap();
    assert_eq!(publish().await.id(), first);
    assert_eq!(queue.retry(first).await.unwrap(), Amended::Done);
    queue.poll().await.unwrap().unwrap().fail("no").await.unwrap();

    let second = publish().await;
    assert!(!second.is_duplicate());
    assert_eq!(queue.retry(first).await.unwrap_err().kind(), ErrorKind::Duplicate);
    assert_eq!(queue.retry_dead().await.unwrap(), 0);
    assert_eq!(drain(&queue).await.len(), 1);
    assert_eq!(queue.retry(first).await.unwrap(), Amended::Done);
    assert_eq!(publish().await.id(), first);

    // Deleting a dead message leaves its successor's digest alone.
    assert_eq!(queue.cancel(first, "no").await.unwrap(), Amended::Done);
    let third = publish().await.id();
    assert_eq!(queue.delete(first).await.unwrap(), Amended::Done);
    assert_eq!(publish().await.id(), third);
}

async fn a_period_of_uniqueness_outlasts_completion_and_then_lapses(site: Site) {
    let queue = site.queue().await;
    let publish = async |title, period| queue.publish("x").title(title).unique(Unique::For(period)).await.unwrap();
    let (long, short) = (publish("long", seconds(3600)).await, publish("short", BRIEF).await);
    assert_eq!(drain(&queue).await.len(), 2);
    sleep(2 * BRIEF).await;
    assert_eq!(publish("long", seconds(3600)).await.id(), long.id());
    let again = publish("short", seconds(3600)).await;
    assert!(!again.is_duplicate());
    assert!(again.id() != short.id());
    assert_eq!(publish("short", seconds(3600)).await.id(), again.id());

    // Consumers reap by themselves, but only once a minute.
    if site.kind == Kind::Memory {
        let _subscription = queue.subscribe().await.unwrap();
        sleep(seconds(3600 + 180)).await;
        assert_eq!(digests(&queue).await.len(), 0);
    }
}

async fn equals_that_are_unique_while_running_queue_up_and_never_overlap(site: Site) {
    let queues = [site.queue().await, site.queue().await];
    let payloads = (0..60).map(|n| (n % 3).to_string());
    assert!(
        queues[0]
            .publish_all(payloads)
            .unique(Unique::WhileRunning)
            .await
            .iter()
            .all(|r| !r.as_ref().unwrap().is_duplicate())
    );
    let running: Arc<[AtomicUsize; 3]> = Arc::default();
    let work = |queue: &Queue<Raw>| {
        let running = running.clone();
        let handler = move |job: Job<Raw>| {
            let running = running.clone();
            async move {
                let equals = &running[super::site::number(job.payload())];
                assert_eq!(equals.fetch_add(1, SeqCst), 0);
                sleep(Duration::from_millis(5)).await;
                equals.fetch_sub(1, SeqCst);
                Ok(())
            }
        };
        queue.client.worker().handle(queue, handler).concurrency(4).run_until_empty()
    };
    assert!(soon(join_all(queues.iter().map(work))).await.into_iter().all(|log| log.unwrap().failed == 0));
    assert_eq!(Counts::of(&queues[0]).await, Counts { ready: 0, running: 0, completed: 60 });
    assert_eq!(site.nodes("running", 4).await.len(), 0);
}

async fn a_dead_owners_run_lock_is_freed_with_its_message(site: Site) {
    let (queue, rig) = (site.queue().await, site.rig("orphan_grace=0s").await);
    queue.publish_all(["same", "same", "other"]).unique(Unique::WhileRunning).await.all().unwrap();
    let held = rig.queue().poll().await.unwrap().unwrap();
    let mut subscription = queue.subscribe().await.unwrap();
    assert_eq!(text(next(&mut subscription).await.payload()), "other");
    rig.faults.kill().await;
    // The recovered message's equal may have been listed before the recovery, and so may go first.
    let first = next(&mut subscription).await;
    let first_id = first.id();
    first.ack().await.unwrap();
    assert!([first_id, next(&mut subscription).await.id()].contains(&held.id()));
}

async fn without_a_title_other_keys_and_other_parents_are_not_equal(site: Site) {
    let queue = site.queue().await;
    let sync = || queue.publish("sync").unique(Unique::UntilStarted);
    let first = sync().key("a").await.unwrap();
    assert!(!sync().key("b").replace().await.unwrap().is_duplicate());
    assert!(!sync().replace().await.unwrap().is_duplicate());
    assert_eq!(sync().key("a").await.unwrap().id(), first.id());

    let parents = super::dependencies::fan_out(&queue, 2).await;
    let child = sync().after(parents.clone()).await.unwrap();
    assert!(!child.is_duplicate());
    assert!(!sync().after([parents[0]]).await.unwrap().is_duplicate());
    assert_eq!(sync().after([parents[1], parents[0]]).await.unwrap().id(), child.id());
    assert_eq!(drain(&queue).await.iter().filter(|payload| *payload == "sync").count(), 5);
}

async fn within_a_period_a_replacement_wins_unless_the_work_is_done(site: Site) {
    let queue = site.queue().await;
    let publish = || queue.publish("x").title("t").unique(Unique::For(seconds(3600)));
    assert_eq!(queue.delete(publish().await.unwrap().id()).await.unwrap(), Amended::Done);
    assert!(publish().await.unwrap().is_duplicate());
    assert!(!publish().replace().await.unwrap().is_duplicate());
    queue.poll().await.unwrap().unwrap().reject("no").await.unwrap();
    assert!(publish().await.unwrap().is_duplicate());
    assert!(!publish().replace().await.unwrap().is_duplicate());
    assert_eq!(drain(&queue).await, ["x"]);
    assert!(publish().replace().await.unwrap().is_duplicate());
}

async fn a_digest_covers_its_key_after_an_export_too(site: Site) {
    let (old, new) = (site.queue().await, site.another().await.queue().await);
    let sync = |queue: &Queue<Raw>| queue.publish("sync").unique(Unique::For(seconds(3600)));
    sync(&old).await.unwrap();
    drain(&old).await;
    old.publish("unrelated").await.unwrap();
    super::dependencies::import(&new, &old.export().try_collect::<Vec<_>>().await.unwrap()).await;
    assert!(sync(&new).await.unwrap().is_duplicate());
    assert!(!sync(&new).key("a").await.unwrap().is_duplicate());
}

async fn a_replacement_wins_in_a_full_queue(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| (settings.max_messages, settings.max_bytes) = (1, 4)).await.unwrap();
    queue.publish("v1").title("doc").await.unwrap();
    assert!(!queue.publish("v2").title("doc").replace().await.unwrap().is_duplicate());
    let mut transaction = queue.client.transaction();
    transaction.publish(queue.publish("v3").title("doc").replace());
    assert!(!transaction.commit().await.unwrap()[0].is_duplicate());
    for refused in [queue.publish("too large").title("doc"), queue.publish("v4").title("other")] {
        assert_eq!(refused.replace().await.unwrap_err().kind(), ErrorKind::QueueFull);
    }
    assert_eq!(drain(&queue).await, ["v3"]);
}

async fn a_replacement_wins_over_an_equal_that_was_only_prefetched(site: Site) {
    let (queue, other) = (site.queue().await, site.queue().await);
    super::site::publish_numbers(&queue, 0..30).await;
    queue.publish("stale").title("doc").await.unwrap();
    let mut deliveries = queue.subscribe().await.unwrap();
    for _ in 0..30 {
        drop(next(&mut deliveries).await.ack());
    }
    assert!(!other.publish("fresh").title("doc").replace().await.unwrap().is_duplicate());
    assert_eq!(text(next(&mut deliveries).await.payload()), "fresh");
}

async fn a_replacement_wins_over_any_equal_that_is_not_running(site: Site) {
    let queue = site.queue().await;
    let replace = |payload: &str| queue.publish(payload).title("t").replace();
    let first = replace(&"x".repeat(5000)).delay(seconds(3600)).await.unwrap();
    let second = replace("second").hold().await.unwrap();
    assert!(!second.is_duplicate());
    assert!(queue.get(first.id()).await.unwrap().is_none());
    let burst = join_all((0..20).map(|n| replace(&n.to_string()).into_future())).await;
    assert!(burst.iter().all(|receipt| !receipt.as_ref().unwrap().is_duplicate()));

    let running = queue.poll().await.unwrap().unwrap();
    assert_eq!(text(running.payload()), "19");
    assert_eq!(replace("too late").await.unwrap().id(), running.id());
    running.fail("no").await.unwrap();
    let after_failure = replace("during the back-off").await.unwrap();
    assert!(!after_failure.is_duplicate());
    queue.poll().await.unwrap().unwrap().snooze(seconds(3600)).await.unwrap();
    let after_snooze = replace("during the snooze").await.unwrap();
    assert!(!after_snooze.is_duplicate());
    assert!(queue.get(after_failure.id()).await.unwrap().is_none());
    assert_eq!(queue.delete(after_snooze.id()).await.unwrap(), Amended::Done);
    assert_eq!(queue.publish("x").replace().await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(queue.stats().await.unwrap(), crate::Stats { published: 24, ..Default::default() });
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_hundred_racing_publishers_store_one_message(site: Site) {
    let mut queues = Vec::new();
    for _ in 0..10 {
        queues.extend(join_all((0..10).map(|_| site.queue())).await);
    }
    queues[0].publish("lapsed").title("period").unique(Unique::For(BRIEF)).await.unwrap();
    drain(&queues[0]).await;
    sleep(2 * BRIEF).await;
    for (title, unique) in [("end", Unique::UntilEnded), ("period", Unique::For(seconds(3600)))] {
        let receipts =
            join_all(queues.iter().map(|queue| queue.publish(title).title(title).unique(unique).into_future())).await;
        assert_eq!(receipts.iter().map(|receipt| receipt.as_ref().unwrap().id()).collect::<HashSet<_>>().len(), 1);
        assert_eq!(receipts.iter().filter(|receipt| !receipt.as_ref().unwrap().is_duplicate()).count(), 1);
    }
    assert_eq!(drain(&queues[0]).await, ["end", "period"]);
}

async fn the_reaper_removes_expired_and_orphaned_digests_in_bounded_passes(site: Site) {
    let queue = site.queue().await;
    let payloads = |name: &'static str| (0..10).map(move |n| format!("{name}{n}"));
    queue.publish("running").unique(Unique::WhileRunning).await.unwrap();
    let _running = queue.poll().await.unwrap().unwrap();
    queue.publish_all(payloads("orphan")).unique(Unique::UntilEnded).priority(1).await.all().unwrap();
    queue.publish_all(payloads("expired")).unique(Unique::For(BRIEF)).await.all().unwrap();
    queue.publish_all(payloads("period")).unique(Unique::For(seconds(3600))).await.all().unwrap();
    let live = queue.publish_all(payloads("live")).unique(Unique::UntilEnded).await;
    assert_eq!(queue.hold(live[0].as_ref().unwrap().id()).await.unwrap(), Amended::Done);
    let by_hand =
        [site.nodes("r1", 5).await, site.locks().await].concat().into_iter().map(|path| Op::DeleteOwned { path });
    site.store.commit(&by_hand.collect::<Vec<_>>()).await.unwrap();
    sleep(2 * BRIEF).await;
    assert_eq!(digests(&queue).await.len(), 40);

    #[derive(Debug, Default, PartialEq)]
    struct Totals {
        examined: u64,
        expired: u64,
        orphaned: u64,
    }
    // A new client makes each pass, which shows that the reaper's position is kept in the store.
    // The first round spares recent digests.
    for (min_age, expected) in [
        (seconds(3600), Totals { examined: 40, expired: 10, orphaned: 1 }),
        (Duration::ZERO, Totals { examined: 30, expired: 0, orphaned: 10 }),
    ] {
        let (limits, mut totals) = (ReapLimits { max_digests: 7, min_age, ..whole_pass() }, Totals::default());
        loop {
            let reaped = site.queue().await.reap_digests(&limits).await.unwrap();
            assert!(reaped.examined <= 7);
            totals.examined += reaped.examined;
            totals.expired += reaped.expired;
            totals.orphaned += reaped.orphaned;
            if reaped.is_finished {
                break;
            }
        }
        assert_eq!(totals, expected);
    }
    assert_eq!(digests(&queue).await.len(), 20);
    assert_eq!(site.nodes("running", 4).await.len(), 0);
    let out_of_time = queue.reap_digests(&ReapLimits { max_time: Duration::ZERO, ..whole_pass() }).await.unwrap();
    assert!((1..10).contains(&out_of_time.examined));
    assert!(!out_of_time.is_finished);
}

async fn a_stalled_reaper_cannot_remove_a_newer_digest(site: Site) {
    let (queue, stalled, gate) = (site.queue().await, site.rig("").await, CancellationToken::new());
    queue.publish("old").title("t").unique(Unique::For(BRIEF)).await.unwrap();
    sleep(2 * BRIEF).await;
    stalled.faults.trap(|ops| ops.iter().any(|op| matches!(op, Op::Delete { .. })), Fault::Stall(gate.clone()));
    let overtake = async {
        stalled.faults.sprung.cancelled().await;
        eventually("another client reaps the digest", async || {
            queue.reap_digests(&whole_pass()).await.unwrap().expired == 1
        })
        .await;
        let id = queue.publish("new").title("t").await.unwrap().id();
        gate.cancel();
        id
    };
    let (late, limits) = (stalled.queue(), whole_pass());
    let (reaped, id) = soon(async { tokio::join!(late.reap_digests(&limits), overtake) }).await;
    assert_eq!(reaped.unwrap().expired, 0);
    assert_eq!(queue.id_of("t").await.unwrap(), Some(id));
}
