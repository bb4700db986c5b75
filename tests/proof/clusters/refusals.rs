//! Servers whose settings refuse something that coordq needs.

use std::future::{pending, ready};

use super::cluster::Cluster;
use super::logins::{does_everything, is_refused};
use super::tokens::etcd_with_users;
use crate::config::Server;
use crate::suite::common::soon;
use crate::{Client, ErrorKind, Job, MemberInfo, Raw, Result};

async fn only_member(url: &str) -> Result<MemberInfo> {
    Client::connect(url).members().await.unwrap().remove(0).1
}

/// Starts ZooKeeper with local sessions. It has a leader and a follower, because the two refuse in different ways.
async fn with_local_sessions(may_upgrade: bool) -> Cluster {
    let options = ["localSessionsEnabled=true".into(), format!("localSessionsUpgradingEnabled={may_upgrade}")];
    Cluster::new(Server::ZooKeeper, 2).start(&options).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn local_sessions_that_may_not_be_upgraded_are_named() {
    let cluster = with_local_sessions(false).await;
    let cure = "localSessionsUpgradingEnabled=true";
    for host in cluster.hosts() {
        let url = format!("zk://{host}?request_timeout=1h");
        is_refused(&url, ErrorKind::Refused, cure).await;
        let client = Client::connect(&url).await.unwrap();
        let worker = client.worker().handle(&client.raw_queue("q").unwrap(), |_: Job<Raw>| ready(Ok(())));
        for error in [only_member(&url).await.unwrap_err(), soon(worker.run_until(pending())).await.unwrap_err()] {
            assert!(error.kind() == ErrorKind::Refused && error.to_string().contains(cure), "{host}: {error:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn local_sessions_that_may_be_upgraded_work() {
    let cluster = with_local_sessions(true).await;
    only_member(&cluster.url("")).await.unwrap();
    does_everything(&Client::connect(cluster.url("")).await.unwrap().raw_queue("q").unwrap()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn a_checkup_tells_who_may_compact_and_whether_anyone_has() {
    let cluster = etcd_with_users(Cluster::new(Server::Etcd, 1), "--auto-compaction-retention=0".into()).await;
    let mut etcd = cluster.etcd(0).await;
    let revision = etcd.put("any", "", None).await.unwrap().header().unwrap().revision();
    etcd.auth_enable().await.unwrap();
    let checkup = async |user: &str| {
        only_member(&cluster.url("compact=1h").replace("://", &format!("://{user}:secret@"))).await.unwrap()
    };
    assert_eq!(checkup("root").await.may_compact, Some(true));
    let before = checkup("app").await;
    assert!(before.is_asked_to_compact);
    assert_eq!(before.is_compacted, Some(false));

    // Older servers let any user compact.
    let login = etcd_client::ConnectOptions::new().with_user("app", "secret");
    let mut as_app = etcd_client::Client::connect(cluster.hosts(), Some(login)).await.unwrap();
    let has_compacted = as_app.compact(revision, None).await.is_ok();
    assert_eq!(before.may_compact, Some(has_compacted));
    assert_eq!(checkup("app").await.is_compacted, Some(has_compacted));
}
