//! Checks that nodes, watches and memory do not grow over a long run.

use super::cluster::Cluster;
use crate::config::Server;
use crate::suite::common::{Counts, PATIENCE};
use crate::{Client, Job, Raw};

on_own_clusters!(long_five_million_messages_leave_everything_flat);

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim_end_matches("kB").trim().parse().ok()).unwrap()
}

async fn long_five_million_messages_leave_everything_flat(server: Server) {
    const ROUND: u64 = 25_000;
    let (option, compact) = match server {
        Server::ZooKeeper => ("4lw.commands.whitelist=srvr,mntr", ""),
        Server::Etcd => ("--auto-compaction-retention=0", "compact=20s"),
    };
    let cluster = Cluster::new(server, 3).start(&[option.into()]).await;
    let connect = async || Client::connect(cluster.url(compact)).await.unwrap().raw_queue("q").unwrap();
    let queue = connect().await;
    queue.configure(|settings| settings.min_backoff = std::time::Duration::from_millis(1)).await.unwrap();
    for _ in 0..2 {
        // Some messages are retried, so that logs other than the ready log are used.
        let handler = |job: Job<Raw>| async move {
            if fastrand::u8(..) == 0 && job.attempt() == 1 { Err("again".into()) } else { Ok(()) }
        };
        let consumer = connect().await;
        let worker = consumer.client.worker().handle(&consumer, handler).concurrency(64);
        tokio::spawn(async { println!("a worker has stopped: {:?}", worker.run_until(std::future::pending()).await) });
    }
    let total = async |names| {
        let mut sum = 0.0;
        for member in 0..3 {
            sum += cluster.figure(member, names).await.unwrap().parse::<f64>().unwrap();
        }
        sum as u64
    };
    let mut samples = Vec::new();
    for round in 1..=200 {
        queue.publish_all((0..ROUND).map(|_| [0; 256])).await.into_iter().for_each(|outcome| _ = outcome.unwrap());
        let started = std::time::Instant::now();
        let drained = Counts { ready: 0, running: 0, completed: round * ROUND };
        while Counts::of(&queue).await != drained {
            assert!(started.elapsed() < PATIENCE, "round {round}: {:?}", queue.stats().await);
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        if round % 20 == 0 {
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
            let watches = total(["zk_watch_count", "etcd_debugging_mvcc_watcher_total "]).await;
            let nodes = crate::suite::site::tree(&*queue.client.engine.ctx.store).await;
            // Shards are left out of the count. They are created on first use, and their number is fixed.
            let nodes = nodes.iter().filter(|path| !crate::schema::layout::is_shard(path)).count() as u64;
            let all = total(["zk_znode_count", "etcd_debugging_mvcc_keys_total "]).await / 3;
            samples.push([nodes, watches, resident_kib()]);
            println!(
                "{}: {} messages, {nodes} nodes ({all} by the server), {watches} watches, {} KiB",
                server.name(),
                round * ROUND,
                resident_kib()
            );
        }
    }
    let (early, last) = (samples[1], samples[samples.len() - 1]);
    assert!(early.iter().zip(last).all(|(early, last)| last <= early + early / 4 + 8), "{samples:?}");
}
