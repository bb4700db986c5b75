//! Ten thousand clients, each with a connection of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};

use super::cluster::Cluster;
use crate::config::{Config, Server};
use crate::context::Context;
use crate::schema::layout;
use crate::suite::common::{Counts, eventually};
use crate::suite::faulty::Faulty;
use crate::{Client, store};

on_own_clusters!(long_ten_thousand_clients_alive_or_dead_stop_nothing);

const CLIENTS: usize = 10_000;

/// Prints the median time that a new client takes to connect, do one thing and close, as a command does.
async fn time_commands(url: &str, among: &str) {
    const RUNS: usize = 101;
    let mut medians = Vec::new();
    // A large publish always asks how full the store is, which a client's first small publish may skip.
    for payload_bytes in [Some(0), Some(4096), None] {
        let mut times = Vec::new();
        for _ in 0..RUNS {
            let (started, client) = (Instant::now(), Client::connect(url).await.unwrap());
            let queue = client.raw_queue("timed").unwrap();
            match payload_bytes {
                Some(bytes) => drop(queue.publish(vec![0; bytes]).await.unwrap()),
                None => drop(queue.stats().await.unwrap()),
            }
            client.close().await.unwrap();
            times.push(started.elapsed());
        }
        medians.push(*times.select_nth_unstable(RUNS / 2).1);
    }
    let [small, large, stats]: [Duration; 3] = medians.try_into().unwrap();
    println!("among {among}: a small publish takes {small:.1?}, a publish of 4 KiB {large:.1?}, and stats {stats:.1?}");
}

async fn long_ten_thousand_clients_alive_or_dead_stop_nothing(server: Server) {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let cluster = Cluster::new(server, 1).start(&[]).await;
    // ZooKeeper limits the size of a request, which the longest root makes its largest.
    let root = if server == Server::ZooKeeper { "r".repeat(199) } else { "coordq".into() };
    // With shorter sessions, renewing them all would take the cores that a small machine has for the server.
    let url = cluster.url("session_timeout=5m").replace("/app/queues", &format!("/{root}"));
    let start = async |_| {
        let config = Config::parse(&url).unwrap();
        let connection = Arc::new(Faulty::new(store::open(&config).await.unwrap()));
        let client = Client::start(Context::new(connection.clone(), config, "tester".into()));
        client.raw_queue("q").unwrap().publish("").await.unwrap();
        (client, connection)
    };
    let mut crowd: Vec<_> = stream::iter(0..10).then(start).collect().await;
    time_commands(&url, "10 clients").await;
    crowd.extend(stream::iter(10..CLIENTS).map(start).buffer_unordered(2).collect::<Vec<_>>().await);
    time_commands(&url, "10,000 clients").await;
    if server == Server::Etcd {
        // A listing on etcd also walks the keys that were deleted since the last compaction.
        cluster.compact().await;
        time_commands(&url, "10,000 clients, after a compaction").await;
    }
    let queue = Client::connect(&url).await.unwrap().raw_queue("q").unwrap();
    assert_eq!(Counts::of(&queue).await.ready, CLIENTS as u64);
    assert_eq!(queue.client.workers().await.unwrap().len(), CLIENTS);
    assert!(queue.client.audit().await.unwrap().is_empty());

    crowd.iter().for_each(|(_, connection)| connection.go_dead());
    stream::iter(crowd).for_each_concurrent(16, async |(_, connection)| connection.kill().await).await;
    time_commands(&url, "10,000 dead clients").await;
    assert_eq!(Counts::of(&queue).await.ready, CLIENTS as u64);
    let started = Instant::now();
    queue.publish("").await.unwrap();
    for left in (0..10).rev().map(|tenths| 1 + CLIENTS * tenths / 10) {
        let owners = async || queue.client.engine.ctx.store.counts([layout::owners()]).await.unwrap()[0];
        eventually("a publisher removes the dead", async || owners().await <= left).await;
    }
    println!("one publisher removed them in {:.0?}", started.elapsed());
    assert_eq!(Counts::of(&queue).await.ready, CLIENTS as u64 + 1);
}
