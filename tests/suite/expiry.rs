//! Messages that expire, and what becomes of their titles and keys.

use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use super::common::{eventually, soon};
use super::site::{Kind, Site, assert_error, close, drain, info, next, publish_numbers, seconds, text};
use crate::{Amended, ErrorKind, MessageId, Queue, Raw, State};

on_every_store!(
    a_message_that_has_expired_is_dead_until_it_is_retried,
    no_attempt_starts_after_the_expiry_however_the_last_one_ended,
    a_message_that_could_never_run_is_refused,
    an_expired_message_gives_up_its_title,
    an_expired_message_gives_up_its_key_wherever_it_is,
    a_poll_frees_the_key_of_an_expired_message,
    a_dead_message_blocks_its_key_only_until_it_expires,
);

const BRIEF: Duration = Duration::from_millis(20);
/// A lifetime that is long enough for a message to start before it expires, even on a busy machine.
const LIFETIME: Duration = seconds(5);

async fn assert_expired(queue: &Queue<Raw>, id: MessageId) {
    let dead = info(queue, id).await;
    assert_eq!(dead.state, State::Dead, "{dead:?}");
    assert!(!dead.blocks_key, "{dead:?}");
    assert!(dead.errors.last().unwrap().text.contains("expired"), "{dead:?}");
}

async fn a_message_that_has_expired_is_dead_until_it_is_retried(site: Site) {
    let queue = site.queue().await;
    let late = queue.publish("late").expires_in(BRIEF).await.unwrap().id();
    queue.publish("in time").expires_in(seconds(3600)).await.unwrap();
    sleep(2 * BRIEF).await;
    assert_eq!(drain(&queue).await, ["in time"]);
    assert_expired(&queue, late).await;
    assert_eq!(queue.retry(late).await.unwrap(), Amended::Done);
    assert_eq!(drain(&queue).await, ["late"]);
}

async fn no_attempt_starts_after_the_expiry_however_the_last_one_ended(site: Site) {
    let (queue, rig) = (site.queue().await, site.rig("orphan_grace=0s").await);
    queue.configure(|settings| settings.min_backoff = BRIEF).await.unwrap();
    let ids = queue.publish_all(["x"; 6]).expires_in(LIFETIME).await.all().unwrap();
    let poll = async |queue: &Queue<Raw>| queue.poll().await.unwrap().unwrap();
    let _crashed = poll(&rig.queue()).await;
    let [released, failed, snoozed, snoozed_too_long, finished] =
        [poll(&queue).await, poll(&queue).await, poll(&queue).await, poll(&queue).await, poll(&queue).await];
    failed.fail("no").await.unwrap();
    snoozed.snooze(BRIEF).await.unwrap();
    let settled = snoozed_too_long.settled();
    snoozed_too_long.snooze(seconds(3600)).await.unwrap();
    assert_eq!(settled.await.unwrap(), State::Dead);
    rig.faults.kill().await;
    sleep(LIFETIME + BRIEF).await;
    released.release().await.unwrap();
    finished.ack().await.unwrap();

    assert!(drain(&queue).await.is_empty());
    for receipt in &ids[..5] {
        assert_expired(&queue, receipt.id()).await;
    }
    assert_eq!(queue.stats().await.unwrap().completed, 1, "an attempt that began in time may end later");
}

#[tokio::test(start_paused = true)]
async fn a_message_that_expires_while_it_is_prefetched_does_not_start() {
    let queue = Site::new(Kind::Memory).await.queue().await;
    publish_numbers(&queue, 0..30).await;
    let late = queue.publish("late").expires_in(2 * BRIEF).await.unwrap().id();
    queue.publish("next").await.unwrap();
    let mut deliveries = queue.subscribe().await.unwrap();
    for _ in 0..30 {
        next(&mut deliveries).await.ack().await.unwrap();
    }
    sleep(BRIEF).await;
    assert_eq!(info(&queue, late).await.state, State::Running);
    sleep(2 * BRIEF).await;
    let delivery = next(&mut deliveries).await;
    assert_eq!(text(delivery.payload()), "next");
    delivery.ack().await.unwrap();
    assert_expired(&queue, late).await;
}

async fn a_message_that_could_never_run_is_refused(site: Site) {
    let queue = site.queue().await;
    let publish = || queue.publish("x");
    for (refused, cause) in [
        (publish().delay(seconds(3)).expires_in(seconds(2)), "before it is due"),
        (publish().delay(seconds(2)).expires_in(seconds(2)), "before it is due"),
        (publish().at(SystemTime::now() + seconds(7200)).expires_in(seconds(3600)), "before it is due"),
        (publish().expires_at(SystemTime::UNIX_EPOCH), "has passed"),
        (publish().expires_in(Duration::ZERO), "has passed"),
    ] {
        let error = refused.await.unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, cause);
    }
    assert!(!queue.exists().await.unwrap());
}

async fn an_expired_message_gives_up_its_title(site: Site) {
    let queue = site.queue().await;
    let dead = queue.publish("retried").title("retried").await.unwrap().id();
    assert_eq!(queue.cancel(dead, "not yet").await.unwrap(), Amended::Done);
    let old = |title| queue.publish("old").title(title).expires_in(BRIEF);
    let mut expired = Vec::new();
    for old in [
        old("ready"),
        old("held").hold(),
        old("in a transaction"),
        old("retried"),
        old("period").unique(crate::Unique::For(seconds(3600))),
    ] {
        expired.push(old.await.unwrap().id());
    }
    sleep(2 * BRIEF).await;

    for title in ["ready", "held", "period"] {
        assert!(!queue.publish(title).title(title).await.unwrap().is_duplicate());
    }
    let mut transaction = queue.client.transaction();
    transaction.publish(queue.publish("in a transaction").title("in a transaction"));
    transaction.commit().await.unwrap();
    assert_eq!(queue.retry(dead).await.unwrap(), Amended::Done);
    assert_eq!(info(&queue, dead).await.state, State::Ready);
    for id in expired {
        assert_expired(&queue, id).await;
    }
    assert_eq!(drain(&queue).await, ["ready", "held", "period", "in a transaction", "retried"]);
}

async fn an_expired_message_gives_up_its_key_wherever_it_is(site: Site) {
    let queue = site.queue().await;
    let mut deliveries = queue.only_kinds(["served"]).unwrap().subscribe().await.unwrap();
    let old = |key| queue.publish("old").key(key).expires_in(seconds(1));
    let mut expired = Vec::new();
    for old in [old("held").hold(), old("of another kind"), old("waiting"), old("waiting")] {
        expired.push(old.await.unwrap().id());
    }
    for key in ["held", "of another kind", "waiting"] {
        queue.publish("new").kind("served").key(key).await.unwrap();
    }
    for _ in 0..3 {
        next(&mut deliveries).await.ack().await.unwrap();
    }
    for id in expired {
        assert_expired(&queue, id).await;
    }
    assert_eq!(queue.client.audit().await.unwrap(), []);
    soon(deliveries.unsubscribe()).await.unwrap();
    queue.clear_all().await.unwrap();
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_poll_frees_the_key_of_an_expired_message(site: Site) {
    let queue = site.queue().await;
    let old = queue.publish("old").key("k").hold().expires_in(seconds(1)).await.unwrap().id();
    queue.publish("new").key("k").await.unwrap();
    eventually("the old message has its turn", async || info(&queue, old).await.state != State::Waiting).await;
    sleep(seconds(1) + BRIEF).await;
    assert_eq!(text(queue.poll().await.unwrap().unwrap().payload()), "new");
    assert_expired(&queue, old).await;
}

async fn a_dead_message_blocks_its_key_only_until_it_expires(site: Site) {
    let queue = site.queue().await;
    let old = queue.publish("old").key("k").expires_in(LIFETIME).await.unwrap().id();
    queue.publish("new").key("k").await.unwrap();
    let mut deliveries = queue.subscribe().await.unwrap();
    next(&mut deliveries).await.reject("no").await.unwrap();
    let expiry = info(&queue, old).await.expires_at.unwrap();
    assert_eq!(text(next(&mut deliveries).await.payload()), "new");
    assert!(queue.client.engine.ctx.env.now() >= expiry);
    let dead = info(&queue, old).await;
    assert_eq!(dead.state, State::Dead);
    assert!(!dead.blocks_key);
    assert_eq!(dead.errors[0].text, "no");
}
