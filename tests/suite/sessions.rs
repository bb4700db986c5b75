//! Lost sessions, the orphan grace, and recovery.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use futures::FutureExt;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::common::{Counts, eventually, soon};
use super::faulty::Fault;
use super::site::{Kind, Site, close, drain, next, number, publish_numbers, seconds};
use crate::schema::layout;
use crate::store::Op;
use crate::{ErrorKind, Job, Raw, StreamExt};

on_every_store!(
    a_job_that_outlasts_ten_timeouts_and_graces_starts_once,
    an_owner_that_is_back_within_the_grace_keeps_its_claims,
    an_owner_that_stays_away_is_recovered_and_its_settles_refused,
    a_cut_off_worker_stops_its_handler_before_another_starts_it,
    a_handler_stopped_in_doubt_runs_again_if_nobody_took_over,
    polls_alone_recover_a_dead_owner_after_its_grace,
    an_orphan_monitor_that_was_cut_off_waits_for_the_whole_grace_again,
    a_stalled_recovery_cannot_undo_a_later_claim,
    a_recovery_that_dies_at_any_write_is_finished_by_another,
    a_dead_owners_title_stays_taken_until_its_message_ends,
    an_idle_subscriber_catches_up_after_losing_its_session,
);

async fn a_job_that_outlasts_ten_timeouts_and_graces_starts_once(site: Site) {
    let (rig, idle) = (site.rig("session_timeout=3s&orphan_grace=1s").await, site.queue().await);
    publish_numbers(&idle, 0..1).await;
    let delivery = rig.queue().poll().await.unwrap().unwrap();
    assert!(idle.poll_timeout(seconds(40)).await.unwrap().is_none());
    assert!(delivery.lost().now_or_never().is_none());
    delivery.ack().await.unwrap();
}

async fn an_owner_that_is_back_within_the_grace_keeps_its_claims(site: Site) {
    let (rig, other) = (site.rig("session_timeout=2s&orphan_grace=15s").await, site.queue().await);
    publish_numbers(&other, 0..1).await;
    let delivery = rig.queue().poll().await.unwrap().unwrap();
    let mut waiting = other.subscribe().await.unwrap();
    let away = async {
        rig.cut();
        eventually("the session expires", async || site.alive().await == 1).await;
        eventually("the absent owner is stamped", async || !site.nodes("owners", 3).await.is_empty()).await;
        rig.heal();
        eventually("the owner returns", async || site.alive().await == 2).await;
        // Sleep past the end of the grace that the other client's orphan monitor had begun to wait for.
        sleep(seconds(16)).await;
    };
    tokio::select! {
        () = away => {}
        again = waiting.next() => panic!("delivered twice: {again:?}"),
        () = delivery.lost() => panic!("the claim was given up"),
    }
    delivery.ack().await.unwrap();
    rig.client.close().await.unwrap();
    close(&other).await;
    site.assert_tidy().await;
}

async fn an_owner_that_stays_away_is_recovered_and_its_settles_refused(site: Site) {
    let (rig, other) = (site.rig("session_timeout=2s&orphan_grace=3s").await, site.queue().await);
    publish_numbers(&other, 0..2).await;
    let zombies = [rig.queue().poll().await.unwrap().unwrap(), rig.queue().poll().await.unwrap().unwrap()];
    let mut waiting = other.subscribe().await.unwrap();
    let cut_at = Instant::now();
    rig.cut();
    let successors = [next(&mut waiting).await, next(&mut waiting).await];
    assert!(cut_at.elapsed() >= seconds(3));
    // An upper bound on time is reliable only with the memory store's paused clock.
    assert!(site.kind != Kind::Memory || cut_at.elapsed() < seconds(2 + 3 + 1));
    for (zombie, successor) in zombies.iter().zip(&successors) {
        assert!(zombie.lost().now_or_never().is_some());
        assert_eq!(successor.id(), zombie.id());
        assert!(successor.token() > zombie.token());
        assert_eq!(successor.crashes(), 1);
    }

    rig.heal();
    let [acked, released] = zombies;
    assert_eq!(acked.ack().await.unwrap_err().kind(), ErrorKind::ClaimLost);
    assert_eq!(released.release().await.unwrap_err().kind(), ErrorKind::ClaimLost);
    assert_eq!(Counts::of(&other).await, Counts { ready: 0, running: 2, completed: 0 });
    assert_eq!(site.locks().await.len(), 2);
    for successor in successors {
        successor.ack().await.unwrap();
    }
    // The fenced client carries on as a new owner.
    publish_numbers(&rig.queue(), 2..3).await;
    next(&mut waiting).await.ack().await.unwrap();
    assert_eq!(Counts::of(&other).await, Counts { ready: 0, running: 0, completed: 3 });
    rig.client.close().await.unwrap();
    close(&other).await;
    site.assert_tidy().await;
}

async fn a_cut_off_worker_stops_its_handler_before_another_starts_it(site: Site) {
    let (rig, other) = (site.rig("session_timeout=3s&orphan_grace=0s").await, site.queue().await);
    publish_numbers(&other, 0..1).await;
    let (started, mut starts) = mpsc::unbounded_channel();
    let handler = move |_| {
        let stopped = CancellationToken::new();
        started.send(stopped.clone()).unwrap();
        let on_drop = stopped.drop_guard();
        pending::<Result<(), crate::Failure>>().inspect(|_| drop(on_drop))
    };
    let worker = tokio::spawn(rig.client.worker().handle(&rig.queue(), handler).run_until(pending()));
    let stopped = soon(starts.recv()).await.unwrap();
    let mut waiting = other.subscribe().await.unwrap();
    rig.cut();
    next(&mut waiting).await.ack().await.unwrap();
    assert!(stopped.is_cancelled());

    // The same worker takes new work once it has reconnected.
    drop(waiting);
    rig.heal();
    publish_numbers(&other, 1..2).await;
    soon(starts.recv()).await.unwrap();
    worker.abort();
}

async fn a_handler_stopped_in_doubt_runs_again_if_nobody_took_over(site: Site) {
    let rig = Arc::new(site.rig("session_timeout=2s&orphan_grace=1s").await);
    publish_numbers(&rig.queue(), 0..1).await;
    let (runs, breaker) = (AtomicUsize::new(0), rig.clone());
    let handler = move |job: Job<Raw>| {
        let (is_first, breaker) = (runs.fetch_add(1, SeqCst) == 0, breaker.clone());
        async move {
            if is_first {
                breaker.cut();
                tokio::spawn(job.lost().map(move |()| breaker.heal()));
                pending::<()>().await;
            }
            Ok(())
        }
    };
    let log = soon(rig.client.worker().handle(&rig.queue(), handler).run_until_empty()).await.unwrap();
    assert_eq!(log.processed, 1);
    assert_eq!(log.cancelled, 1);
}

/// Leaves `count` messages locked by an owner whose session has ended.
async fn die_holding(site: &Site, options: &str, count: usize) {
    let rig = site.rig(options).await;
    let mut subscription = rig.queue().subscribe().await.unwrap();
    let mut held = Vec::new();
    while held.len() < count {
        held.push(next(&mut subscription).await);
    }
    rig.faults.kill().await;
    eventually("the killed client's session ends", async || {
        site.children(&layout::owners()).await.len() > site.alive().await
    })
    .await;
}

async fn polls_alone_recover_a_dead_owner_after_its_grace(site: Site) {
    publish_numbers(&site.queue().await, 0..1).await;
    die_holding(&site, "orphan_grace=3s", 1).await;
    let died = Instant::now();
    let poll_once = async || {
        let queue = site.queue().await;
        let delivery = queue.poll().await.unwrap();
        let was_delivered = delivery.is_some();
        if let Some(delivery) = delivery {
            delivery.ack().await.unwrap();
        }
        close(&queue).await;
        sleep(seconds(1) / 4).await;
        was_delivered
    };
    eventually("a poll gets the message", poll_once).await;
    assert!(died.elapsed() >= seconds(3));
    site.assert_tidy().await;
}

async fn an_orphan_monitor_that_was_cut_off_waits_for_the_whole_grace_again(site: Site) {
    publish_numbers(&site.queue().await, 0..1).await;
    die_holding(&site, "orphan_grace=6s", 1).await;
    let rescuer = site.rig("").await;
    let mut waiting = rescuer.queue().subscribe().await.unwrap();
    eventually("the wait for the grace has begun", async || !site.nodes("owners", 3).await.is_empty()).await;
    assert!(timeout(seconds(1), waiting.next()).await.is_err());
    rescuer.cut();
    sleep(seconds(6)).await;
    rescuer.heal();
    let back = Instant::now();
    drop(next(&mut waiting).await);
    assert!(back.elapsed() >= seconds(6));
}

async fn a_stalled_recovery_cannot_undo_a_later_claim(site: Site) {
    let other = site.queue().await;
    publish_numbers(&other, 0..1).await;
    die_holding(&site, "orphan_grace=0s", 1).await;
    let (stalled, gate) = (site.rig("").await, CancellationToken::new());
    let deletes_a_lock = |op: &Op| matches!(op, Op::DeleteOwned { path } if path.as_str().contains("/locks/"));
    stalled.faults.trap(move |ops| ops.iter().any(deletes_a_lock), Fault::Stall(gate.clone()));
    let overtake = async {
        stalled.faults.sprung.cancelled().await;
        let delivery = other.poll().await.unwrap().unwrap();
        gate.cancel();
        delivery
    };
    let queue = stalled.queue();
    let (late, delivery) = soon(async { tokio::join!(queue.poll(), overtake) }).await;
    assert!(late.unwrap().is_none());
    assert_eq!(Counts::of(&other).await, Counts { ready: 0, running: 1, completed: 0 });
    assert_eq!(site.locks().await.len(), 1);
    assert_eq!(delivery.crashes(), 1);
    delivery.ack().await.unwrap();
}

async fn a_recovery_that_dies_at_any_write_is_finished_by_another(site: Site) {
    // A recovery has four writes: the fence, two batches of locks, and the deletion of the owner's record.
    for write in 0..4 {
        let site = site.another().await;
        let queue = site.queue().await;
        publish_numbers(&queue, 0..100).await;
        die_holding(&site, "orphan_grace=0s", 100).await;
        let rescuer = site.rig("orphan_grace=0s").await;
        rescuer.faults.trap_nth(write, Fault::DieAfter);
        assert!(soon(rescuer.faults.sprung.run_until_cancelled(rescuer.queue().poll())).await.is_none());

        let mut subscription = queue.subscribe().await.unwrap();
        for expected in 0..100 {
            let delivery = next(&mut subscription).await;
            assert_eq!(number(delivery.payload()), expected);
            assert_eq!(delivery.crashes(), 1);
            drop(delivery.ack());
        }
        subscription.unsubscribe().await.unwrap();
        assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 100 });
        close(&queue).await;
        site.assert_tidy().await;
    }
}

async fn a_dead_owners_title_stays_taken_until_its_message_ends(site: Site) {
    let queue = site.queue().await;
    let id = queue.publish("first").title("t").await.unwrap().id();
    die_holding(&site, "orphan_grace=1s", 1).await;
    assert_eq!(queue.publish("second").title("t").await.unwrap().id(), id);
    assert_eq!(drain(&queue).await, ["first"]);
    assert!(!queue.publish("third").title("t").await.unwrap().is_duplicate());
}

async fn an_idle_subscriber_catches_up_after_losing_its_session(site: Site) {
    let (rig, publisher) = (site.rig("session_timeout=2s").await, site.queue().await);
    publish_numbers(&publisher, 0..1).await;
    let mut subscription = rig.queue().subscribe().await.unwrap();
    next(&mut subscription).await.ack().await.unwrap();
    let disturb = async {
        rig.cut();
        publish_numbers(&publisher, 1..20).await;
        eventually("the session expires", async || site.alive().await == 1).await;
        publish_numbers(&publisher, 20..40).await;
        rig.heal();
        publish_numbers(&publisher, 40..60).await;
    };
    let consume = async {
        for expected in 1..60 {
            let delivery = next(&mut subscription).await;
            assert_eq!(number(delivery.payload()), expected);
            delivery.ack().await.unwrap();
        }
    };
    tokio::join!(biased; disturb, consume);
}
