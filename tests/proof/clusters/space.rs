//! Running out of space on an etcd that has a small quota, and does not compact by itself.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use tokio_util::task::AbortOnDropHandle;

use super::cluster::Cluster;
use crate::base::MutexExt;
use crate::config::Server;
use crate::suite::common::{Counts, eventually, soon};
use crate::suite::site::seconds;
use crate::{Client, ErrorKind, Job, MessageId, Queue, Raw, Result};

const QUOTA: usize = 16 << 20;

async fn small_etcd(options: &str) -> (Cluster, Queue<Raw>) {
    let flags = [format!("--quota-backend-bytes={QUOTA}"), "--auto-compaction-retention=0".into()];
    let cluster = Cluster::new(Server::Etcd, 1).start(&flags).await;
    let client = Client::connect(cluster.url(&format!("session_timeout=30s&{options}"))).await.unwrap();
    (cluster, client.raw_queue("q").unwrap())
}

type Handled = Arc<Mutex<HashSet<MessageId>>>;

fn work(queue: &Queue<Raw>) -> (Handled, AbortOnDropHandle<Result<crate::WorkLog>>) {
    let handled = Handled::default();
    let seen = handled.clone();
    let handler = move |job: Job<Raw>| {
        seen.locked().insert(job.id());
        std::future::ready(Ok(()))
    };
    let worker = queue.client.worker().handle(queue, handler).concurrency(16);
    (handled, AbortOnDropHandle::new(tokio::spawn(worker.run_until(std::future::pending()))))
}

pub async fn is_alarmed(cluster: &Cluster) -> bool {
    !cluster.etcd(0).await.status().await.unwrap().errors().is_empty()
}

/// Writes as another user of the cluster, until `bytes` are in use or the store refuses.
pub async fn fill(cluster: &Cluster, bytes: usize) {
    let mut etcd = cluster.etcd(0).await;
    loop {
        let missing = bytes.saturating_sub(etcd.status().await.unwrap().raft_used_db_size() as usize);
        for _ in 0..missing.div_ceil(2 * 60_000) {
            if etcd.put("other", vec![0; 60_000], None).await.is_err() {
                return;
            }
        }
        if missing == 0 {
            return;
        }
        // etcd's figure is as of the last commit to its file.
        tokio::time::sleep(seconds(1) / 4).await;
    }
}

/// Asserts that `outcome` is an error of that kind, which mentions `cause`.
pub fn says(outcome: Result<impl std::fmt::Debug>, kind: ErrorKind, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn publishing_stops_short_of_the_alarm_and_resumes_after_a_compaction() {
    let (cluster, queue) = small_etcd("").await;
    let ((handled, _worker), mut stored) = (work(&queue), HashSet::new());
    for bytes in [256, 100_000] {
        let refusal = loop {
            let outcomes = queue.publish_all(vec![vec![0; bytes]; 2_000_000 / (bytes + 500)]).await;
            stored.extend(outcomes.iter().flatten().map(|receipt| receipt.id()));
            if let Some(refusal) = outcomes.into_iter().find(Result::is_err) {
                break refusal;
            }
        };
        says(refusal, ErrorKind::StoreFull, "compact=5m");
        assert!(!is_alarmed(&cluster).await);

        let waiting = tokio::spawn(queue.publish("patient").wait_for_room(seconds(60)).into_future());
        eventually("the queue has drained, or the store is too full to go on", async || {
            let Some(space) = queue.client.engine.ctx.store.space(crate::store::Freshness::Monotonic).await.unwrap()
            else {
                return false;
            };
            *handled.locked() == stored || space.used > space.quota * 9 / 10
        })
        .await;
        cluster.compact().await;
        stored.insert(soon(waiting).await.unwrap().unwrap().id());
        eventually("all are handled", async || *handled.locked() == stored).await;
    }
    assert!(stored.len() > 10_000 && !is_alarmed(&cluster).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn near_the_quota_nothing_is_claimed_and_what_runs_is_settled() {
    // The URL states half of the real quota, so that overfilling raises no alarm.
    let (cluster, queue) = small_etcd("quota=8MiB").await;
    assert!(queue.publish_all(["running", "ready"]).await.iter().all(Result::is_ok));
    let running = queue.poll().await.unwrap().unwrap();
    // Fills well over the limit, since etcd's figure includes pages that it is about to free.
    fill(&cluster, QUOTA * 6 / 10).await;
    tokio::time::sleep(seconds(1)).await;
    says(queue.poll().await, ErrorKind::StoreFull, "over 90%");
    let (handled, _worker) = work(&queue);
    running.ack().await.unwrap();
    tokio::time::sleep(seconds(1)).await;
    assert_eq!(Counts::of(&queue).await, Counts { ready: 1, running: 0, completed: 1 });

    cluster.compact().await;
    eventually("the worker resumes", async || handled.locked().len() == 1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn with_compact_it_runs_through_many_times_the_quota() {
    let (cluster, queue) = small_etcd("compact=1h").await;
    let (handled, _worker) = work(&queue);
    for round in 1..=60 {
        queue.publish_all(vec![[0; 2000]; 400]).await.into_iter().for_each(|outcome| _ = outcome.unwrap());
        eventually("the worker keeps up", async || handled.locked().len() >= (round - 1) * 400).await;
    }
    assert!(!is_alarmed(&cluster).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn history_is_compacted_by_age_only_when_asked_for() {
    let (cluster, queue) = small_etcd("").await;
    queue.publish("a").await.unwrap();
    let mut etcd = cluster.etcd(0).await;
    let mut is_kept = async || etcd.get("any", Some(etcd_client::GetOptions::new().with_revision(1))).await.is_ok();
    assert!(is_kept().await);
    let _compacting = Client::connect(cluster.url("compact=1s")).await.unwrap();
    eventually("the history is compacted", async || !is_kept().await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn an_alarm_that_another_raised_is_named_and_outlasted() {
    let (cluster, queue) = small_etcd("request_timeout=3s").await;
    assert!(queue.publish_all(["running", "ready"]).await.iter().all(Result::is_ok));
    let running = queue.poll().await.unwrap().unwrap();
    fill(&cluster, 2 * QUOTA).await;
    eventually("the alarm is raised", async || is_alarmed(&cluster).await).await;

    says(running.ack().await, ErrorKind::OutcomeUnknown, "NOSPACE");
    let newcomer = Client::connect(cluster.url("")).await.unwrap().raw_queue("q").unwrap();
    for queue in [&queue, &newcomer] {
        says(queue.publish("refused").await, ErrorKind::StoreFull, "alarm disarm");
        says(queue.poll().await, ErrorKind::StoreFull, "NOSPACE");
        assert_eq!(Counts::of(queue).await, Counts { ready: 1, running: 1, completed: 0 });
    }
    let (handled, _worker) = work(&newcomer);

    cluster.compact().await;
    let mut etcd = cluster.etcd(0).await;
    etcd.defragment().await.unwrap();
    let mut of_member = AlarmOptions::new();
    of_member.with_member(etcd.status().await.unwrap().header().unwrap().member_id());
    etcd.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(of_member)).await.unwrap();
    queue.publish("after").wait_for_room(seconds(60)).await.unwrap();
    eventually("all goes on", async || Counts::of(&queue).await == Counts { ready: 0, running: 0, completed: 3 }).await;
    assert_eq!(handled.locked().len(), 2);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn a_client_that_publishes_once_measures_the_store_only_when_it_may_be_full() {
    const LEAST_SAFE_QUOTA: usize = 64 << 20;
    let flags = [format!("--quota-backend-bytes={LEAST_SAFE_QUOTA}"), "--auto-compaction-retention=0".into()];
    let cluster = Cluster::new(Server::Etcd, 1).start(&flags).await;
    let publish_once = async || {
        let client = Client::connect(cluster.url("session_timeout=30s")).await.unwrap();
        client.raw_queue("q").unwrap().publish("small").await
    };
    let reads_of_metrics = async || {
        let figure = cluster.figure(0, ["", r#"promhttp_metric_handler_requests_total{code="200"}"#]).await;
        figure.unwrap().parse::<u64>().unwrap()
    };

    let before = reads_of_metrics().await;
    publish_once().await.unwrap();
    assert_eq!(reads_of_metrics().await, before + 1, "only this test has read the page");

    fill(&cluster, LEAST_SAFE_QUOTA * 3 / 4).await;
    says(publish_once().await, ErrorKind::StoreFull, "over 70%");
}
