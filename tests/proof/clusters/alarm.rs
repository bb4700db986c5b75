//! etcd's NOSPACE alarm: coordq never raises it, and the documented recovery works when another client has.

use futures::future::join_all;

use super::cluster::Cluster;
use super::manual::way_out_of_the_alarm;
use super::reticent::{Reticent, Tells};
use super::space::{fill, is_alarmed, says};
use crate::config::Server;
use crate::suite::common::{Counts, eventually};
use crate::suite::reporting::Warnings;
use crate::suite::site::{drain, next, publish_numbers, seconds, text};
use crate::{Client, ErrorKind, Job, MAX_PAYLOAD_BYTES, Queue, Raw, Result, State};

const QUOTA: usize = 64 << 20;

async fn etcd_with(quota: usize) -> Cluster {
    let flags = [format!("--quota-backend-bytes={quota}"), "--auto-compaction-retention=0".into()];
    Cluster::new(Server::Etcd, 1).start(&flags).await
}

async fn queue_at(host: &str, name: &str) -> Queue<Raw> {
    Client::connect(format!("etcd://{host}?session_timeout=30s")).await.unwrap().raw_queue(name).unwrap()
}

async fn publish_until_refused(queue: &Queue<Raw>, bytes: usize) {
    let payload = vec![0; bytes];
    loop {
        let outcomes = queue.publish_all(std::iter::repeat_n(&payload, 8_000_000 / (bytes + 500))).await;
        if let Some(refusal) = outcomes.into_iter().find(Result::is_err) {
            let error = refusal.unwrap_err();
            assert!(error.kind() == ErrorKind::StoreFull && !error.to_string().contains("NOSPACE"), "{error:?}");
            return;
        }
    }
}

/// Asserts that another client can write, and that the store was not left so full that this write raises the alarm.
async fn assert_others_can_write(cluster: &Cluster) {
    tokio::time::sleep(seconds(1) / 4).await;
    cluster.etcd(0).await.put("other", vec![0; 100_000], None).await.unwrap();
    assert!(!is_alarmed(cluster).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn no_number_of_publishers_raises_the_alarm_at_64_mib() {
    for (publishers, bytes) in [(1, 256), (1, MAX_PAYLOAD_BYTES), (24, 5000), (24, MAX_PAYLOAD_BYTES)] {
        let cluster = etcd_with(QUOTA).await;
        let (host, names) = (cluster.address(1), ["a", "b", "c"]);
        let queues = join_all((0..publishers).map(|number| queue_at(&host, names[number % 3]))).await;
        join_all(queues.iter().map(|queue| publish_until_refused(queue, bytes))).await;
        assert_others_can_write(&cluster).await;
        let stored: u64 = queues[0].client.stats().await.unwrap().iter().map(|(_, stats)| stats.bytes).sum();
        assert!(stored > QUOTA as u64 / 5, "{publishers} publishers of {bytes} bytes stored only {stored}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn large_results_do_not_raise_the_alarm() {
    let cluster = etcd_with(QUOTA).await;
    let queue = queue_at(&cluster.address(1), "q").await;
    publish_numbers(&queue, 0..500).await;
    let handler = |_: Job<Raw>| async { Ok(Raw::from(vec![0; MAX_PAYLOAD_BYTES])) };
    let worker = queue.client.worker().handle(&queue, handler).concurrency(200);
    let _worker = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(worker.run_until(std::future::pending())));
    eventually("the worker has stalled", async || {
        let before = Counts::of(&queue).await.completed;
        tokio::time::sleep(seconds(3)).await;
        before > 50 && Counts::of(&queue).await.completed == before
    })
    .await;
    assert_others_can_write(&cluster).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn large_payloads_do_not_grow_a_fragmented_file_to_the_alarm() {
    let cluster = etcd_with(QUOTA).await;
    let (kept, cleared) = (queue_at(&cluster.address(1), "kept").await, queue_at(&cluster.address(1), "cleared").await);
    let some = || vec![vec![0; 8000]; 25];
    while kept.publish_all(some()).await.all().is_ok() && cleared.publish_all(some()).await.all().is_ok() {}
    cleared.clear_all().await.unwrap();
    cluster.compact().await;
    kept.publish("").wait_for_room(seconds(60)).await.unwrap();
    let refusal = loop {
        if let refusal @ Err(_) = kept.publish(vec![0; 500_000]).await {
            break refusal;
        }
    };
    says(refusal, ErrorKind::StoreFull, "etcdctl defrag");
    assert_others_can_write(&cluster).await;
}

#[tokio::test]
#[ignore = "starts etcd: run scripts/test"]
async fn an_etcd_that_keeps_its_figures_back_gets_no_alarm_and_the_client_says_so_once() {
    let (warnings, _listening) = Warnings::listen();
    let cases = [(true, false, [0, 0]), (false, true, [1, 0]), (false, false, [1, 1])];
    for (metrics, status, warnings_so_far) in cases {
        let cluster = etcd_with(QUOTA).await;
        let front = Reticent::before(cluster.address(1), Tells { metrics, status }).await;
        let queue = queue_at(&front.address, "q").await;
        publish_until_refused(&queue, 20_000).await;
        assert_others_can_write(&cluster).await;
        assert_eq!(["64MiB is assumed", "how full it is"].map(|words| warnings.count(words)), warnings_so_far);

        assert!(queue.clear_all().await.unwrap() > 500);
        cluster.compact().await;
        queue.publish(vec![0; 20_000]).wait_for_room(seconds(60)).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn under_the_alarm_backlogs_can_be_removed_and_the_manuals_way_out_works() {
    let (quota, cluster) = (QUOTA / 4, etcd_with(QUOTA / 4).await);
    let host = cluster.address(1);
    let (cleared, destroyed) = (queue_at(&host, "cleared").await, queue_at(&host, "destroyed").await);
    let parent = cleared.publish("parent").await.unwrap().id();
    cleared.publish("spared").hold().await.unwrap();
    cleared.publish_all(["has the turn", "waits for it"]).key("k").await.all().unwrap();
    eventually("the first has the turn", async || Counts::of(&cleared).await.ready == 2).await;
    for queue in [&cleared, &destroyed] {
        queue.publish_all(vec![[0; 1500]; 1200]).await.all().unwrap();
    }
    fill(&cluster, quota * 2).await;
    eventually("the alarm is raised", async || is_alarmed(&cluster).await).await;

    // The rest uses new clients, as the `coordq` commands would.
    let (cleared, destroyed) = (queue_at(&host, "cleared").await, queue_at(&host, "destroyed").await);
    says(cleared.publish("refused").await, ErrorKind::StoreFull, "alarm disarm");
    assert_eq!(cleared.clear(State::Ready).await.unwrap(), 1202);
    assert!(destroyed.destroy().await.unwrap());
    assert_eq!(cleared.client.queue_names().await.unwrap(), ["cleared"]);
    let stats = cleared.stats().await.unwrap();
    assert_eq!((stats.ready, stats.held, stats.waiting, stats.bytes), (0, 1, 1, 18));
    let findings = cleared.client.audit().await.unwrap();
    assert!(matches!(&findings[..], [only] if only.problem.contains("cleared under")), "{findings:?}");

    cluster.shell(way_out_of_the_alarm()).await;
    let mut subscription = cleared.subscribe().await.unwrap();
    let waited = next(&mut subscription).await;
    assert_eq!(text(waited.payload()), "waits for it");
    waited.ack().await.unwrap();
    cleared.publish("after").wait_for_room(seconds(60)).await.unwrap();
    next(&mut subscription).await.ack().await.unwrap();
    subscription.unsubscribe().await.unwrap();
    cleared.publish("child").after([parent]).await.unwrap();
    assert!(drain(&cleared).await.is_empty(), "a parent that was cleared does not pass for completed");
    assert!(cleared.client.audit().await.unwrap().is_empty());
    assert_others_can_write(&cluster).await;
    assert!(cluster.etcd(0).await.status().await.unwrap().db_size() < quota as i64 / 8);
}
