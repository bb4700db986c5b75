//! The audit and its repairs, the list of workers, and changes in bulk.

use std::time::Duration;

use futures::TryStreamExt;

use super::common::{Counts, eventually};
use super::site::{Site, close, drain, publish_numbers, seconds};
use crate::message::LockRecord;
use crate::schema::codec;
use crate::store::{Op, Path};
use crate::{Client, ErrorKind, Job, Liveness, MessageId, Raw, State};

on_every_store!(
    damage_done_by_hand_is_found_and_repaired,
    a_busy_queue_is_found_sound_and_its_quiet_states_are_still_recounted,
    workers_are_listed_with_their_messages_and_what_is_left_of_their_grace,
    a_listing_can_be_retried_or_deleted,
);

/// Each finding of an audit, as the name of its check and whether it was repaired.
async fn audit(client: &Client) -> Vec<(&'static str, bool)> {
    client.audit().await.unwrap().into_iter().map(|finding| (finding.check, finding.is_repaired)).collect()
}

/// Each finding of a repair, as the name of its check and whether it was repaired.
async fn repair(client: &Client) -> Vec<(&'static str, bool)> {
    client.repair().await.unwrap().into_iter().map(|finding| (finding.check, finding.is_repaired)).collect()
}

async fn node_of(site: &Site, id: MessageId) -> Path {
    site.tree()
        .await
        .into_iter()
        .find(|path| path.split().1.starts_with(&id.uid.to_string()) && path.as_str().contains('.'))
        .unwrap()
}

async fn damage_done_by_hand_is_found_and_repaired(site: Site) {
    let queue = site.queue().await;
    let moved = queue.publish([0; 2000]).title("moved").await.unwrap().id();
    let _ = queue.hold(moved).await.unwrap();
    let (unmoved, stuck) = (queue.publish([0; 2000]).await.unwrap().id(), queue.publish("stuck").await.unwrap().id());
    assert_eq!(audit(&queue.client).await, []);

    let queue_id = queue.find_or_create().await.unwrap();
    let locks = queue_id.bucket(stuck.origin).locks;
    let meddling = [
        Op::Delete { path: node_of(&site, moved).await, version: None },
        Op::Delete { path: node_of(&site, unmoved).await, version: None },
        Op::Create {
            path: locks.join(node_of(&site, stuck).await.split().1),
            data: codec::encode(&LockRecord::default()),
        },
    ];
    site.store.commit(&meddling).await.unwrap();
    let tree = site.tree().await;
    assert_eq!(audit(&queue.client).await, ["locks", "counts", "payloads", "digests"].map(|check| (check, false)));
    assert_eq!(site.tree().await, tree);

    // Two repairs at once must not both correct the counts.
    let other = site.client().await;
    let (first, second) = tokio::join!(repair(&queue.client), repair(&other));
    assert!(first.contains(&("counts", true)) || second.contains(&("counts", true)), "{first:?} {second:?}");
    assert_eq!(audit(&queue.client).await, []);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 1, running: 0, completed: 0 });
    assert_eq!(queue.stats().await.unwrap().bytes, 5);
    assert!(!queue.publish("again").title("moved").await.unwrap().is_duplicate());
    assert_eq!(drain(&queue).await, ["stuck", "again"]);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_busy_queue_is_found_sound_and_its_quiet_states_are_still_recounted(site: Site) {
    let (queue, doctor) = (site.queue().await, site.client().await);
    let held = queue.publish("held").hold().await.unwrap().id();
    site.store.commit(&[Op::Delete { path: node_of(&site, held).await, version: None }]).await.unwrap();
    let handler = |job: Job<Raw>| async move { if job.attempt() == 1 { Err("again".into()) } else { Ok(()) } };
    let work = queue.client.worker().handle(&queue, handler).concurrency(8).backoff(Duration::ZERO);
    let publish = async {
        for number in 0..u64::MAX {
            queue.publish([0; 1500]).title(&number.to_string()).await.unwrap();
            publish_numbers(&queue, 0..3).await;
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let audit_and_repair = async {
        eventually("the queue is busy", async || Counts::of(&queue).await.completed > 20).await;
        for _ in 0..3 {
            let findings = doctor.audit().await.unwrap();
            assert!(
                findings.iter().all(|finding| finding.problem.ends_with("(held: 1 counted, 0 found)")),
                "{findings:?}"
            );
        }
        eventually("the counts are repaired", async || repair(&doctor).await == [("counts", true)]).await;
    };
    work.run_until(async {
        tokio::select! { () = publish => {}, () = audit_and_repair => {} }
    })
    .await
    .unwrap();
    assert_eq!(audit(&doctor).await, []);
}

async fn workers_are_listed_with_their_messages_and_what_is_left_of_their_grace(site: Site) {
    let (rig, operator) = (site.rig("orphan_grace=10m").await, site.client().await);
    assert!(operator.workers().await.unwrap().is_empty());
    let id = rig.queue().publish("").delay(Duration::from_millis(1)).await.unwrap().id();
    let _running = rig.queue().poll_timeout(seconds(60)).await.unwrap().unwrap();
    let only_worker = async || operator.workers().await.unwrap().pop().unwrap();
    let worker = only_worker().await;
    assert_eq!(worker.liveness, Liveness::Alive);
    assert_eq!(worker.pid, std::process::id());
    assert_eq!(worker.name.as_deref(), Some("tester"));
    assert_eq!(worker.queues, ["q"]);
    assert_eq!(worker.running, vec![("q".to_owned(), id)]);

    rig.faults.kill().await;
    eventually("the worker is listed as a suspect", async || {
        only_worker().await.liveness == Liveness::Suspect { grace_left: None }
    })
    .await;
    assert!(operator.raw_queue("q").unwrap().poll().await.unwrap().is_none());
    let is_running_down = |left: Duration| (seconds(500)..seconds(599)).contains(&left);
    eventually(
        "the worker's grace runs down",
        async || matches!(only_worker().await.liveness, Liveness::Suspect { grace_left: Some(left) } if is_running_down(left)),
    )
    .await;
}

async fn a_listing_can_be_retried_or_deleted(site: Site) {
    let queue = site.queue().await;
    for (kind, error) in [("a", "timeout"), ("a", "bad input"), ("b", "timeout"), ("b", "timeout")] {
        let id = queue.publish(error).kind(kind).await.unwrap().id();
        let _ = queue.cancel(id, error).await.unwrap();
    }
    let ids: Vec<MessageId> = queue.list().await.unwrap().iter().map(|info| info.id).collect();
    let retried: Vec<_> = queue.list().kind("a").error_contains("time").retry().try_collect().await.unwrap();
    assert_eq!(retried, ids[..1]);
    let _running = queue.poll().await.unwrap().unwrap();
    let long_ago = std::time::SystemTime::UNIX_EPOCH;
    assert_eq!(queue.list().published(..long_ago).delete().try_collect::<Vec<_>>().await.unwrap(), []);
    assert_eq!(queue.client.list().published(long_ago..).delete().try_collect::<Vec<_>>().await.unwrap(), ids[1..]);
    let refused = queue.list().state(State::Dead).state(State::Held).retry().try_collect::<Vec<_>>().await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 1, completed: 0 });
}
