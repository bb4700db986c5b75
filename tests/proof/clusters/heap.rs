//! What coordq leaves in the servers' memory, with their settings as they come.

use futures::{StreamExt, stream};

use super::cluster::Cluster;
use crate::config::Server;
use crate::suite::common::eventually;
use crate::suite::site::seconds;
use crate::{Client, ErrorKind, Job, MAX_PAYLOAD_BYTES, Publish, Queue, Raw, Unique};

const MIB: u64 = 1 << 20;

async fn zookeeper_with_512_mb() -> (Cluster, Client) {
    let mut cluster = Cluster::new(Server::ZooKeeper, 1);
    cluster.env.push(("COORDQ_ZK_HEAP", "512m".into()));
    let cluster = cluster.start(&[]).await;
    let client = Client::connect(cluster.url("session_timeout=30s")).await.unwrap();
    (cluster, client)
}

/// Fills one queue after another, until the root's budget refuses. Returns the queues, and how many messages they took.
async fn fill_the_root(client: &Client, message: impl Fn(&Queue<Raw>, u64) -> Publish) -> (Vec<Queue<Raw>>, u64) {
    let (mut queues, mut stored) = (Vec::new(), 0);
    loop {
        let queue = client.raw_queue(&format!("q{}", queues.len())).unwrap();

        let mut outcomes = stream::iter(0..).map(|number| message(&queue, number).into_future()).buffered(1000);
        let refusal = loop {
            match outcomes.next().await.unwrap() {
                Ok(_) => stored += 1,
                Err(error) => break error,
            }
        };
        drop(outcomes);
        queues.push(queue);
        if refusal.kind() != ErrorKind::QueueFull {
            assert!(refusal.to_string().contains("`coordq config max_bytes="), "{refusal:?}");
            return (queues, stored);
        }
    }
}

/// What is alive in the heap after a full collection, if the JDK's tools are there to tell.
fn show_heap(cluster: &Cluster, what: &str) {
    let histogram =
        std::process::Command::new("jcmd").args([&cluster.pid(0).to_string(), "GC.class_histogram"]).output();
    let bytes = histogram
        .ok()
        .and_then(|output| String::from_utf8_lossy(&output.stdout).split_whitespace().last()?.parse::<u64>().ok());
    println!("{what}: {:?} MiB are alive", bytes.map(|bytes| bytes / MIB));
}

async fn work_off(client: &Client, queues: &[Queue<Raw>], fails: bool) -> u64 {
    let handler = move |_| async move { if fails { Err("e".repeat(2000).into()) } else { Ok(()) } };
    let worker = queues.iter().fold(client.worker(), |worker, queue| worker.handle(queue, handler));
    worker.concurrency(64).run_until_empty().await.unwrap().processed
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "long: run scripts/test long_"]
async fn long_zookeeper_with_512_mb_takes_200_000_small_messages_and_then_the_budget_refuses() {
    let (cluster, client) = zookeeper_with_512_mb().await;
    let (queues, stored) = fill_the_root(&client, |queue, _| queue.publish([0; 256])).await;
    show_heap(&cluster, &format!("{stored} of 256 bytes"));
    assert!(stored >= 200_000, "{stored}");
    assert!(work_off(&client, &queues, false).await >= stored);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "long: run scripts/test long_"]
async fn long_zookeeper_with_512_mb_survives_full_queues_of_any_shape() {
    type Shape = fn(&Queue<Raw>, u64) -> Publish;
    let shapes: [(&str, Shape); 9] = [
        ("empty", |queue, _| queue.publish("")),
        ("500 bytes", |queue, _| queue.publish([0; 500])),
        ("1,100 bytes", |queue, _| queue.publish([0; 1100])),
        ("270 KB", |queue, _| queue.publish(vec![0; 270_000])),
        ("350 KB", |queue, _| queue.publish(vec![0; 350_000])),
        ("512 KiB", |queue, _| queue.publish(vec![0; MAX_PAYLOAD_BYTES])),
        ("long names", |queue, n| {
            queue.publish("").title(&format!("{n:0200}")).kind(&"k".repeat(200)).delay(seconds(1))
        }),
        ("keys", |queue, n| queue.publish("").key(&format!("{n:0200}"))),
        ("lasting digests", |queue, n| queue.publish("").title(&n.to_string()).unique(Unique::For(seconds(3600)))),
    ];
    for (shape, message) in shapes {
        let (cluster, client) = zookeeper_with_512_mb().await;
        let (queues, stored) = fill_the_root(&client, message).await;
        show_heap(&cluster, &format!("{stored} messages, {shape}"));
        for queue in &queues {
            queue.configure(|settings| settings.max_attempts = 1).await.unwrap();
        }
        work_off(&client, &queues, true).await;
        show_heap(&cluster, "when all have failed");
        for queue in &queues {
            queue.clear_all().await.unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "long: run scripts/test long_"]
async fn long_zookeeper_with_512_mb_survives_any_number_of_queues() {
    let (cluster, client) = zookeeper_with_512_mb().await;
    let publish = async |number| client.raw_queue(&format!("q{number}")).unwrap().publish([0; 2000]).title("t").await;
    let mut count = 0;
    let refusal = loop {
        match publish(count).await {
            Ok(_) => count += 1,
            Err(error) => break error,
        }
    };
    show_heap(&cluster, &format!("{count} queues"));
    assert!(refusal.to_string().contains("`coordq config max_bytes="), "{refusal:?}");
    assert_eq!(
        client.stats().await.unwrap().len().abs_diff(count),
        usize::from(client.queue_names().await.unwrap().len() > count)
    );
}

/// Passes messages through one queue on three members, and returns the most memory of its own that any member had.
async fn peak_on_etcd(rounds: u64, per_round: u64, bytes: usize) -> u64 {
    // The default snapshot count. Without compaction, the history would stop the publisher at the quota.
    let flags = ["--snapshot-count=100000", "--auto-compaction-retention=10s"];
    let cluster = Cluster::new(Server::Etcd, 3).start(&flags.map(String::from)).await;
    let client = Client::connect(cluster.url("session_timeout=30s")).await.unwrap();
    let (queue, payload, started) = (client.raw_queue("q").unwrap(), vec![0; bytes], std::time::Instant::now());
    let worker = client.worker().handle(&queue, |_: Job<Raw>| async { Ok(()) }).concurrency(64);
    let _worker = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(worker.run_until(std::future::pending())));
    let own_memory = |member| {
        let status = std::fs::read_to_string(format!("/proc/{}/status", cluster.pid(member))).unwrap();
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse::<u64>().ok());
        kib.unwrap() << 10
    };
    let mut peak = 0;
    for round in 1..=rounds {
        queue.publish_all(std::iter::repeat_n(&payload, per_round as usize)).await.all().unwrap();
        eventually("the round is drained", async || queue.stats().await.unwrap().completed == round * per_round).await;
        peak = (0..3).map(own_memory).fold(peak, u64::max);
        if round % (rounds / 10) == 0 {
            println!(
                "{} of {bytes} bytes in {:.0?}: a peak of {} MiB",
                round * per_round,
                started.elapsed(),
                peak / MIB
            );
        }
    }
    peak
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "long: run scripts/test long_"]
async fn long_etcd_stays_under_1_gib_through_2_gb_of_payloads() {
    assert!(peak_on_etcd(100, 200, 100_000).await < 1024 * MIB);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "long: run scripts/test long_"]
async fn long_etcd_stays_under_one_and_a_half_gib_through_five_million_messages() {
    assert!(peak_on_etcd(200, 25_000, 256).await < 1536 * MIB);
}
