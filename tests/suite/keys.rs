//! Keys: messages that share a key run one at a time, in the order in which they were published.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;

use super::common::{eventually, soon};
use super::site::{Site, close, drain, info, next, number, seconds, text};
use crate::base::MutexExt;
use crate::store::Op;
use crate::{Amended, Job, MessageId, Queue, Raw, State, StreamExt};

on_every_store!(
    each_key_runs_in_order_through_retries_among_several_workers,
    a_dead_message_blocks_only_its_own_key_until_it_is_retried_or_deleted,
    a_key_can_be_set_to_move_on_past_dead_messages,
    a_key_keeps_its_order_through_a_crash,
    waiting_messages_can_be_held_cancelled_and_deleted,
    a_key_whose_first_message_was_removed_by_hand_is_repaired,
    keys_keep_their_order_and_their_blocks_through_an_export,
    a_key_that_moves_on_during_an_export_keeps_its_order,
    clearing_a_key_with_many_messages_leaves_nothing,
);

pub async fn publish_keyed(queue: &Queue<Raw>, key: &str, payloads: &[&str]) -> Vec<MessageId> {
    queue.publish_all(payloads).key(key).await.into_iter().map(|outcome| outcome.unwrap().id()).collect()
}

async fn each_key_runs_in_order_through_retries_among_several_workers(site: Site) {
    const KEYS: usize = 7;
    #[derive(Default)]
    struct KeyHistory {
        is_running: bool,
        succeeded: Vec<usize>,
    }
    let queue = site.queue().await;
    let publish =
        |n: usize| queue.publish(n.to_string()).key(&(n % KEYS).to_string()).priority((n % 3) as u8).into_future();
    join_all((0..40 * KEYS).map(publish)).await.into_iter().for_each(|outcome| _ = outcome.unwrap());
    let keys = Arc::new(Mutex::new(BTreeMap::<String, KeyHistory>::new()));
    let work = async |queue: Queue<Raw>| {
        let keys = keys.clone();
        let handler = move |job: Job<Raw>| {
            let (keys, key, n) = (keys.clone(), job.key().unwrap().to_owned(), number(job.payload()));
            async move {
                if std::mem::replace(&mut keys.locked().entry(key.clone()).or_default().is_running, true) {
                    return Err(crate::Failure::permanent("two of one key ran at once"));
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
                let (fails, mut keys) = (n % 11 == 0 && job.attempt() == 1, keys.locked());
                let history = keys.get_mut(&key).unwrap();
                history.is_running = false;
                history.succeeded.extend((!fails).then_some(n));
                if fails { Err("again".into()) } else { Ok(()) }
            }
        };
        let worker = queue.client.worker().handle(&queue, handler).concurrency(4).backoff(Duration::from_millis(5));
        soon(worker.run_until_empty()).await.unwrap();
        close(&queue).await;
    };
    join_all([site.queue().await, site.queue().await, site.queue().await].map(&work)).await;
    for key in 0..KEYS {
        assert_eq!(keys.locked()[&key.to_string()].succeeded, Vec::from_iter((key..40 * KEYS).step_by(KEYS)));
    }
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_dead_message_blocks_only_its_own_key_until_it_is_retried_or_deleted(site: Site) {
    let queue = site.queue().await;
    let ids = publish_keyed(&queue, "a", &["a1", "a2", "a3"]).await;
    publish_keyed(&queue, "b", &["b1", "b2"]).await;
    queue.poll().await.unwrap().unwrap().reject("bad").await.unwrap();
    assert_eq!(drain(&queue).await, ["b1", "b2"]);
    let stats = queue.stats().await.unwrap();
    assert_eq!(stats.dead, 1);
    assert_eq!(stats.waiting, 2);
    assert_eq!(stats.blocked_keys, 1);
    assert_eq!(queue.list().blocking().await.unwrap()[0].key.as_deref(), Some("a"));
    assert_eq!(queue.waits_for(ids[2]).await.unwrap(), [(ids[0], State::Dead)]);
    assert_eq!(queue.client.audit().await.unwrap(), []);

    assert_eq!(queue.retry(ids[0]).await.unwrap(), Amended::Done);
    let mut deliveries = queue.subscribe().await.unwrap();
    let again = next(&mut deliveries).await;
    assert_eq!(again.id(), ids[0]);
    again.ack().await.unwrap();
    next(&mut deliveries).await.reject("bad").await.unwrap();
    assert_eq!(queue.delete(ids[1]).await.unwrap(), Amended::Done);
    assert_eq!(next(&mut deliveries).await.id(), ids[2]);
    assert_eq!(queue.stats().await.unwrap().blocked_keys, 0);
}

async fn a_key_can_be_set_to_move_on_past_dead_messages(site: Site) {
    let queue = site.queue().await;
    let ids = publish_keyed(&queue, "a", &["1", "2", "3"]).await;
    queue.poll().await.unwrap().unwrap().reject("bad").await.unwrap();
    assert!(queue.poll().await.unwrap().is_none());
    queue.configure(|settings| settings.dead_blocks_key = false).await.unwrap();
    queue.poll().await.unwrap().unwrap().reject("bad").await.unwrap();
    assert_eq!(queue.stats().await.unwrap().blocked_keys, 0);
    // The dead message has given up its turn, so a retry puts it at the end of its key's wait list.
    assert_eq!(queue.retry(ids[0]).await.unwrap(), Amended::Done);
    assert_eq!(drain(&queue).await, ["3", "1"]);
}

async fn a_key_keeps_its_order_through_a_crash(site: Site) {
    let (rig, queue) = (site.rig("orphan_grace=0s").await, site.queue().await);
    publish_keyed(&queue, "a", &["1", "2"]).await;
    let _held = rig.queue().poll().await.unwrap().unwrap();
    assert!(queue.poll().await.unwrap().is_none());
    rig.faults.kill().await;
    assert_eq!(drain(&queue).await, ["1", "2"]);
}

async fn waiting_messages_can_be_held_cancelled_and_deleted(site: Site) {
    let queue = site.queue().await;
    let numbers = Vec::from_iter((0..100).map(|n| n.to_string()));
    let ids = publish_keyed(&queue, "a", &Vec::from_iter(numbers.iter().map(String::as_str))).await;
    queue.publish("late").key("a").delay(seconds(1)).await.unwrap();
    queue.publish("last").key("a").await.unwrap();
    let first = queue.poll().await.unwrap().unwrap();
    assert_eq!(queue.cancel(ids[1], "no").await.unwrap(), Amended::Done);
    assert!(
        join_all(ids[2..98].iter().map(|&id| queue.delete(id)))
            .await
            .iter()
            .all(|done| matches!(done, Ok(Amended::Done)))
    );
    assert_eq!(queue.hold(ids[99]).await.unwrap(), Amended::Done);
    assert_eq!(queue.fail(ids[98], "no").await.unwrap(), Amended::Unchanged);
    first.ack().await.unwrap();
    assert_eq!(drain(&queue).await, ["98"]);
    assert_eq!(info(&queue, ids[99]).await.state, State::Held);
    assert_eq!(queue.unhold(ids[99]).await.unwrap(), Amended::Done);
    let mut deliveries = queue.subscribe().await.unwrap();
    for payload in ["99", "late", "last"] {
        let delivery = next(&mut deliveries).await;
        assert_eq!(text(delivery.payload()), payload);
        delivery.ack().await.unwrap();
    }
}

async fn a_key_whose_first_message_was_removed_by_hand_is_repaired(site: Site) {
    let queue = site.queue().await;
    publish_keyed(&queue, "a", &["1", "2"]).await;
    // With no consumer, the publisher runs the wait scheduler.
    eventually("the first message is ready", async || queue.stats().await.unwrap().ready == 1).await;
    let path = site.nodes("r4", 5).await.remove(0);
    site.store.commit(&[Op::Delete { path, version: None }]).await.unwrap();
    assert!(queue.poll().await.unwrap().is_none());
    assert!(
        queue.client.repair().await.unwrap().iter().any(|finding| finding.check == "waiting" && finding.is_repaired)
    );
    assert_eq!(drain(&queue).await, ["2"]);
}

async fn keys_keep_their_order_and_their_blocks_through_an_export(site: Site) {
    let (old, new) = (site.queue().await, site.another().await.queue().await);
    let blocked = publish_keyed(&old, "a", &["a1", "a2"]).await;
    old.publish("child").after([blocked[1]]).await.unwrap();
    old.publish("tick").cron("yearly", "@yearly").await.unwrap();
    old.poll().await.unwrap().unwrap().reject("bad").await.unwrap();
    publish_keyed(&old, "b", &["b1", "b2", "b3"]).await;
    old.poll().await.unwrap().unwrap().release().await.unwrap();

    let (mut lines, mut import) = (old.export(), new.import());
    while let Some(line) = lines.next().await {
        import.add(line.unwrap().as_bytes()).unwrap();
    }
    assert_eq!(import.finish().await.unwrap().stored, 6);
    assert_eq!(drain(&new).await, ["b1", "b2", "b3"]);
    assert!(info(&new, blocked[0]).await.blocks_key);
    assert_eq!(new.retry_dead().await.unwrap(), 1);
    assert_eq!(drain(&new).await, ["a1", "a2", "child"]);
    assert_eq!(text(&new.crons().await.unwrap()[0].payload), "tick");
}

async fn a_key_that_moves_on_during_an_export_keeps_its_order(site: Site) {
    let (old, new) = (site.queue().await, site.another().await.queue().await);
    publish_keyed(&old, "a", &["1", "2", "3", "4"]).await;
    let first = old.poll().await.unwrap().unwrap();
    let (mut lines, mut import) = (old.export(), new.import());
    for _header_and_first in 0..2 {
        import.add(lines.next().await.unwrap().unwrap().as_bytes()).unwrap();
    }
    first.ack().await.unwrap();
    let _second = old.poll().await.unwrap().unwrap();
    while let Some(line) = lines.next().await {
        import.add(line.unwrap().as_bytes()).unwrap();
    }
    import.finish().await.unwrap();
    assert_eq!(drain(&new).await, ["1", "2", "3", "4"]);
}

async fn clearing_a_key_with_many_messages_leaves_nothing(site: Site) {
    let queue = site.queue().await;
    publish_keyed(&queue, "a", &["x"; 200]).await;
    eventually("all messages are in the wait list", async || site.nodes("lines", 5).await.len() == 7).await;
    assert_eq!(queue.clear_all().await.unwrap(), 200);
    eventually("the wait list is gone", async || site.nodes("lines", 5).await.is_empty()).await;
    close(&queue).await;
    site.assert_tidy().await;
}
