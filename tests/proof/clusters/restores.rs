//! A store that is restored from a backup under running clients.

use super::cluster::Cluster;
use crate::config::Server;
use crate::suite::common::{Counts, eventually, soon};
use crate::suite::reporting::Warnings;
use crate::suite::site::{drain, next, publish_numbers, text};
use crate::{Client, ErrorKind};

/// Backs the cluster up and restores it under running clients, and checks that the clients recover.
async fn ride_out(server: Server, back_up: impl AsyncFn(&Cluster), restore: impl AsyncFn(&Cluster)) {
    let (warnings, _listening) = Warnings::listen();
    let cluster = Cluster::new(server, 1).start(&[]).await;
    let connect = async || {
        Client::connect(cluster.url("session_timeout=10s&orphan_grace=1s")).await.unwrap().raw_queue("q").unwrap()
    };
    let (publisher, worker, idle) = (connect().await, connect().await, connect().await);
    let mut of_one_kind = idle.only_kinds(["rare"]).unwrap().subscribe().await.unwrap();
    let mut subscription = worker.only_kinds(["usual"]).unwrap().subscribe().await.unwrap();
    publisher.publish("running at the backup").kind("usual").await.unwrap();
    let before = next(&mut subscription).await;
    back_up(&cluster).await;

    before.ack().await.unwrap();
    // These are enough messages to move every reader on to later buckets.
    publish_numbers(&publisher, 0..2500).await;
    publisher.publish("lost").kind("usual").await.unwrap();
    let undone = next(&mut subscription).await;
    restore(&cluster).await;

    soon(undone.lost()).await;
    assert_eq!(undone.ack().await.unwrap_err().kind(), ErrorKind::ClaimLost);
    let again = next(&mut subscription).await;
    assert_eq!(text(again.payload()), "running at the backup");
    again.ack().await.unwrap();
    assert!(warnings.count("from a backup") >= 2, "the worker and the publisher both say so");

    eventually("the publisher goes on", async || publisher.publish("after").kind("rare").title("t").await.is_ok())
        .await;
    let after = next(&mut of_one_kind).await;
    assert_eq!(text(after.payload()), "after");
    after.ack().await.unwrap();
    assert!(drain(&publisher).await.is_empty());
    assert_eq!(Counts::of(&publisher).await, Counts { ready: 0, running: 0, completed: 2 });
    eventually("no old owner is left", async || publisher.client.workers().await.unwrap().len() == 3).await;
    assert!(publisher.client.audit().await.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn clients_start_afresh_when_zookeepers_files_are_put_back() {
    ride_out(Server::ZooKeeper, Cluster::back_up, Cluster::restore).await;
}

#[tokio::test]
#[ignore = "starts etcd: run scripts/test"]
async fn clients_start_afresh_when_etcds_files_are_put_back() {
    ride_out(Server::Etcd, Cluster::back_up, Cluster::restore).await;
}

#[tokio::test]
#[ignore = "starts etcd: run scripts/test"]
async fn clients_start_afresh_when_an_etcd_snapshot_is_restored() {
    let back_up = async |cluster: &Cluster| cluster.shell("etcdctl snapshot save backup.db").await;
    let restore = async |cluster: &Cluster| {
        cluster.kill_all().await;
        let peer = format!("http://{}", cluster.address(11));
        let flags = format!("--name m1 --initial-cluster m1={peer} --initial-advertise-peer-urls {peer}");
        cluster
            .shell(&format!("rm -r etcd/1/data; etcdctl snapshot restore backup.db --data-dir etcd/1/data {flags}"))
            .await;
        cluster.run("revive").await;
    };
    ride_out(Server::Etcd, back_up, restore).await;
}
