//! Failures, dead letters and recovery.

use std::future::pending;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::Instant;

use super::common::{PATIENCE, eventually, soon};
use super::site::{Site, close, drain, info, next, publish_numbers, seconds, text};
use crate::{Amended, ErrorKind, Failure, Job, Raw, State};

on_every_store!(
    a_message_keeps_its_id_options_and_bytes_wherever_it_goes,
    the_backoff_grows_and_the_attempts_run_out,
    only_the_last_errors_are_kept_and_each_is_bounded,
    a_dropped_delivery_has_failed_and_holds_up_nothing,
    a_handler_can_snooze_reject_release_or_run_out_of_time,
    a_payload_that_does_not_decode_is_dead_with_its_bytes_and_the_reason,
    a_panic_in_decoding_or_in_dropping_stops_no_worker,
    all_dead_messages_can_be_retried_at_once,
    large_records_are_recovered_in_pieces_that_fit,
    old_workers_leave_a_new_kind_alone_through_a_crash,
    a_shutdown_during_the_last_attempt_spends_no_attempt,
);

const BRIEF: Duration = Duration::from_millis(20);

async fn a_message_keeps_its_id_options_and_bytes_wherever_it_goes(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.min_backoff = BRIEF).await.unwrap();
    let extremes = [u64::MAX.to_le_bytes(), i64::MIN.to_le_bytes()].concat();
    for payload in [Vec::new(), extremes, "🦀".into(), (0..=255).cycle().take(5000).collect()] {
        let publish = queue.publish(&payload).title("t").kind("k").priority(7).header("h", "é").max_attempts(2);
        let id = publish.delay(BRIEF).await.unwrap().id();
        let take = async |attempt| {
            let delivery = queue.poll_timeout(PATIENCE).await.unwrap().unwrap();
            assert!(delivery.payload()[..] == payload[..]);
            assert_eq!(delivery.id(), id);
            assert_eq!(delivery.attempt(), attempt);
            assert_eq!(delivery.priority(), 7);
            assert_eq!(delivery.title(), Some("t"));
            assert_eq!(delivery.kind(), Some("k"));
            assert_eq!(delivery.headers()["h"], "é");
            delivery
        };
        take(1).await.snooze(BRIEF).await.unwrap();
        take(1).await.fail("first").await.unwrap();
        take(2).await.fail("second").await.unwrap();
        let dead = info(&queue, id).await;
        assert_eq!(dead.state, State::Dead);
        assert_eq!(dead.attempts, 2);
        assert!(dead.payload[..] == payload[..]);
        assert_eq!(queue.retry(id).await.unwrap(), Amended::Done);
        assert_eq!(queue.hold(id).await.unwrap(), Amended::Done);
        assert_eq!(queue.unhold(id).await.unwrap(), Amended::Done);
        take(1).await.ack().await.unwrap();
        assert!(queue.get(id).await.unwrap().is_none());
    }
    assert_eq!(queue.stats().await.unwrap(), crate::Stats { published: 4, completed: 4, ..Default::default() });
    close(&queue).await;
    site.assert_tidy().await;
}

async fn the_backoff_grows_and_the_attempts_run_out(site: Site) {
    let (queue, first) = (site.queue().await, Duration::from_millis(100));
    queue.configure(|settings| (settings.max_attempts, settings.min_backoff) = (4, first)).await.unwrap();
    let id = queue.publish("x").await.unwrap().id();
    let mut subscription = queue.subscribe().await.unwrap();
    let mut delivery = next(&mut subscription).await;
    for wait in [first, 2 * first, 4 * first] {
        let failed = Instant::now();
        delivery.fail("no").await.unwrap();
        delivery = next(&mut subscription).await;
        assert!(failed.elapsed() >= wait);
    }
    delivery.fail("no").await.unwrap();
    let dead = info(&queue, id).await;
    assert_eq!(dead.state, State::Dead);
    assert_eq!(dead.attempts, 4);
    assert_eq!(queue.stats().await.unwrap().dead, 1);
}

async fn only_the_last_errors_are_kept_and_each_is_bounded(site: Site) {
    let queue = site.queue().await;
    let id = queue.publish("x").await.unwrap().id();
    for attempt in 0..7 {
        queue.poll().await.unwrap().unwrap().fail(format!("{attempt}{}!", "é".repeat(5000))).await.unwrap();
        assert_eq!(queue.retry(id).await.unwrap(), Amended::Done);
    }
    let errors = info(&queue, id).await.errors;
    assert_eq!(errors.iter().map(|error| &error.text[..1]).collect::<String>(), "23456");
    assert!(errors.iter().all(|error| error.text.len() <= 1024 && error.text.ends_with('!') && !error.host.is_empty()));
    assert!(errors.is_sorted_by_key(|error| error.at));
}

async fn a_dropped_delivery_has_failed_and_holds_up_nothing(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.min_backoff = seconds(3600)).await.unwrap();
    publish_numbers(&queue, 0..2).await;
    let id = queue.poll().await.unwrap().unwrap().id();
    eventually("the message is retrying", async || info(&queue, id).await.state == State::Retrying).await;
    let failed = info(&queue, id).await;
    assert_eq!(failed.attempts, 1);
    assert!(failed.errors[0].text.contains("dropped"));
    assert!(failed.due_at > failed.ended_at);
    assert_eq!(text(queue.poll().await.unwrap().unwrap().payload()), "1");
}

async fn a_handler_can_snooze_reject_release_or_run_out_of_time(site: Site) {
    let queue = site.queue().await;
    queue.publish_all(["snooze", "reject", "hang", "release"]).max_attempts(2).await.all().unwrap();
    let has_released = std::sync::atomic::AtomicBool::new(false);
    let handler = move |job: Job<Raw>| {
        let is_first = job.payload()[..] == *b"release" && !has_released.swap(true, SeqCst);
        async move {
            match &job.payload()[..] {
                b"snooze" => Err(Failure::snooze(seconds(3600))),
                b"reject" => Err(Failure::permanent("never")),
                b"hang" => pending().await,
                _ if is_first => Err(Failure::release()),
                _ => Ok(job.attempt()),
            }
        }
    };
    let log = soon(queue.client.worker().handle(&queue, handler).timeout(BRIEF).backoff(BRIEF).run_until_empty())
        .await
        .unwrap();
    assert_eq!(log.processed, 5);
    assert_eq!(log.failed, 3);
    assert_eq!(log.cancelled, 1);
    let all = queue.list().await.unwrap();
    assert_eq!(
        Vec::from_iter(all.iter().map(|message| text(&message.payload))),
        ["snooze", "reject", "hang", "release"]
    );
    let [snoozed, rejected, timed_out, released] = &all[..] else { panic!("{all:?}") };
    assert_eq!(snoozed.state, State::Scheduled);
    assert_eq!(snoozed.attempts, 0);
    assert!(snoozed.errors.is_empty());

    assert_eq!(rejected.state, State::Dead);
    assert_eq!(rejected.attempts, 1);
    assert_eq!(rejected.errors.last().unwrap().text, "never");

    assert_eq!(timed_out.state, State::Dead);
    assert_eq!(timed_out.attempts, 2);
    assert_eq!(timed_out.errors.last().unwrap().text, "timed out after 20ms");

    assert_eq!(released.state, State::Completed);
    assert_eq!(released.attempts, 0);
    assert!(released.errors.is_empty());
}

async fn a_payload_that_does_not_decode_is_dead_with_its_bytes_and_the_reason(site: Site) {
    let raw = site.queue().await;
    raw.publish_all([&b"1"[..], b"\xffnot JSON", b"2"]).await.all().unwrap();
    let typed = raw.client.queue::<u32>("q").unwrap();
    let log =
        soon(raw.client.worker().handle(&typed, |_| async { Ok(()) }).limit(2).run_until(pending())).await.unwrap();
    let [dead] = &raw.list().await.unwrap()[..] else { panic!("one is left") };
    assert_eq!(log.processed, 2);
    assert_eq!(dead.state, State::Dead);
    assert_eq!(&dead.payload[..], &b"\xffnot JSON"[..]);
    assert!(dead.errors[0].text.contains("does not decode as u32"), "{dead:?}");
}

async fn a_panic_in_decoding_or_in_dropping_stops_no_worker(site: Site) {
    struct Touchy(u32);
    impl<'de> serde::Deserialize<'de> for Touchy {
        fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            u32::deserialize(deserializer).map(|number| if number == 0 { panic!("zero") } else { Self(number) })
        }
    }
    impl Drop for Touchy {
        fn drop(&mut self) {
            assert_ne!(self.0, 1, "dropped");
        }
    }
    let queue = site.queue().await;
    let ids = queue.publish_all(["0", "1", "2", "0"]).max_attempts(1).await.all().unwrap();
    let typed = queue.client.queue::<Touchy>("q").unwrap();
    let handler = async |job: Job<Touchy>| if job.payload().0 == 1 { pending().await } else { Ok(()) };
    let worker = queue.client.worker().handle(&typed, handler).timeout(BRIEF).limit(2);
    let log = soon(worker.run_until_empty()).await.unwrap();
    assert_eq!(log.processed, 2);
    assert_eq!(log.failed, 1);
    assert!(typed.poll().await.unwrap().is_none());
    let [undecodable, panics_on_drop, _sound, also_undecodable] = ids[..] else { panic!("{ids:?}") };
    for (receipt, reason) in [
        (undecodable, "decoding it panicked: zero"),
        (panics_on_drop, "panicked"),
        (also_undecodable, "decoding it panicked: zero"),
    ] {
        let dead = info(&queue, receipt.id()).await;
        assert_eq!(dead.state, State::Dead, "{dead:?}");
        assert!(dead.errors[0].text.contains(reason), "{dead:?}");
    }
}

async fn all_dead_messages_can_be_retried_at_once(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..300).await;
    let reject = |_| async { Err::<(), _>(Failure::permanent("no")) };
    soon(queue.client.worker().handle(&queue, reject).run_until_empty()).await.unwrap();
    assert_eq!(queue.retry_dead().await.unwrap(), 300);
    assert_eq!(queue.retry_dead().await.unwrap(), 0);
    assert!(drain(&queue).await.into_iter().eq((0..300).map(|number| number.to_string())));
    close(&queue).await;
    site.assert_tidy().await;
}

async fn large_records_are_recovered_in_pieces_that_fit(mut site: Site) {
    site.bucket_size = 1000;
    let (queue, rig) = (site.queue().await, site.rig("orphan_grace=0s").await);
    let mut held = Vec::new();
    for receipt in queue.publish_all(["x"; 96]).await {
        let merged = queue.merge(receipt.unwrap().id(), &serde_json::json!({ "notes": "x".repeat(16_000) })).await;
        held.push((merged.unwrap(), rig.queue().poll().await.unwrap().unwrap()));
    }
    rig.faults.kill().await;
    assert_eq!(drain(&queue).await.len(), 96);
}

async fn old_workers_leave_a_new_kind_alone_through_a_crash(site: Site) {
    let (old, new) = (site.queue().await.only_kinds(["old"]).unwrap(), site.rig("orphan_grace=0s").await);
    let id = old.publish("new").kind("new").await.unwrap().id();
    let mut subscription = old.subscribe().await.unwrap();
    let _held = new.queue().poll().await.unwrap().unwrap();
    new.faults.kill().await;
    eventually("the old worker recovers the message", async || info(&old, id).await.state == State::Ready).await;
    old.publish("old").kind("old").await.unwrap();
    assert_eq!(text(next(&mut subscription).await.payload()), "old");
    let delivery = old.only_kinds(["new"]).unwrap().poll().await.unwrap().unwrap();
    assert_eq!(delivery.id(), id);
    assert_eq!(delivery.attempt(), 1);
    assert_eq!(delivery.crashes(), 1);
}

async fn a_shutdown_during_the_last_attempt_spends_no_attempt(site: Site) {
    let queue = site.queue().await;
    let id = queue.publish("x").max_attempts(1).await.unwrap().id();
    let running = eventually("the message runs", async || info(&queue, id).await.state == State::Running);
    let worker = queue.client.worker().handle(&queue, |_| pending::<Result<(), Failure>>());
    soon(worker.shutdown_timeout(BRIEF).run_until(running)).await.unwrap();
    let after = info(&queue, id).await;
    assert_eq!(after.state, State::Ready);
    assert_eq!(after.attempts, 0);
    assert_eq!(after.crashes, 0);
    assert_eq!(queue.publish("x").max_attempts(0).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
}
