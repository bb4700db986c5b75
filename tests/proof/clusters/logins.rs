//! Users, passwords and permissions.

use std::time::Duration;

use etcd_client::{ConnectOptions, Permission};
use zookeeper_client as zk;

use super::cluster::Cluster;
use crate::config::Server;
use crate::suite::common::soon;
use crate::suite::site::{drain, next, publish_numbers, seconds, tree};
use crate::{Client, ErrorKind, Queue, Raw, Result};

const PASSWORD: &str = "p@ss/wörd:1";

fn url(cluster: &Cluster, login: &str, options: &str) -> String {
    // With timeouts this long, a refused login fails in time only if the client does not mistake it for an outage.
    cluster.url(&format!("connect_timeout=1h&request_timeout=1h&{options}")).replace("://", &format!("://{login}"))
}

async fn queue_of(cluster: &Cluster, user: &str, options: &str) -> Queue<Raw> {
    Client::connect(url(cluster, "", options)).login(user, PASSWORD).await.unwrap().raw_queue("q").unwrap()
}

/// Asserts that connecting and publishing fails with an error of that kind, which mentions `cause` and not the password.
pub async fn is_refused(url: &str, kind: ErrorKind, cause: &str) {
    let publish = async { Client::connect(url).await?.raw_queue("q")?.publish("refused").await };
    let outcome: Result<_> = soon(publish).await;
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(cause), "{url}: {error:?}");
    assert!(!error.to_string().contains("hunter2"), "{error}");
}

/// Makes every kind of request, including transactions of the largest size.
pub async fn does_everything(queue: &Queue<Raw>) {
    let mut subscription = queue.subscribe().await.unwrap();
    queue.publish([0; 2000]).title("title").delay(Duration::from_millis(10)).await.unwrap();
    next(&mut subscription).await.ack_with("result").await.unwrap();
    subscription.unsubscribe().await.unwrap();
    queue.publish_all(vec![[b'x'; 1000]; 2500]).await.into_iter().for_each(|outcome| _ = outcome.unwrap());
    assert_eq!(drain(queue).await.len(), 2500);
    assert!(queue.destroy().await.unwrap());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn an_etcd_user_needs_only_the_root_path_and_outlasts_its_tokens() {
    let flags = ["--auth-token-ttl=1", "--bcrypt-cost=4"].map(String::from);
    let cluster = Cluster::new(Server::Etcd, 1).start(&flags).await;
    let early = queue_of(&cluster, "app", "").await;
    publish_numbers(&early, 0..1).await;

    let mut etcd = cluster.etcd(0).await;
    let grants = [("root", None), ("app", Some(Permission::read_write("/app/queues/")))];
    let others =
        [("reader", Some(Permission::read("/app/queues/"))), ("stranger", Some(Permission::read_write("/else/")))];
    for (name, permission) in grants.into_iter().chain(others) {
        etcd.user_add(name, if name == "reader" || name == "stranger" { "hunter2" } else { PASSWORD }, None)
            .await
            .unwrap();
        etcd.role_add(name).await.unwrap();
        etcd.user_grant_role(name, name).await.unwrap();
        if let Some(permission) = permission {
            etcd.role_grant_permission(name, permission.with_prefix()).await.unwrap();
        }
    }
    etcd.auth_enable().await.unwrap();
    assert_eq!(drain(&early).await, ["0"], "a client that was connected before logs in when it is asked to");
    early.client.close().await.unwrap();

    let queue = queue_of(&cluster, "app", "").await;
    does_everything(&queue).await;
    let (mut subscription, publisher) = (queue.subscribe().await.unwrap(), queue_of(&cluster, "app", "").await);
    let root = ConnectOptions::new().with_user("root", PASSWORD);
    let as_root = async || etcd_client::Client::connect(cluster.hosts(), Some(root.clone())).await.unwrap();
    for round in 0..2 {
        publish_numbers(&publisher, 0..1).await;
        let delivery = next(&mut subscription).await;
        if round == 0 {
            tokio::time::sleep(seconds(3)).await;
        } else {
            as_root().await.role_add("another").await.unwrap();
        }
        delivery.ack().await.unwrap();
    }
    tokio::time::sleep(seconds(3)).await;
    let store = &queue.client.engine.ctx.store;
    assert!(store.watch(crate::store::Target::Node(crate::schema::layout::queues())).await.is_ok());
    queue.client.close().await.unwrap();

    let file = cluster.dir.path().join("password");
    std::fs::write(&file, PASSWORD).unwrap();
    let rotating = Client::connect(url(&cluster, "app@", &format!("password_file={}", file.display()))).await.unwrap();
    std::fs::write(&file, "rotated").unwrap();
    as_root().await.user_change_password("app", "rotated").await.unwrap();
    rotating.health().await.unwrap();

    is_refused(&url(&cluster, "app:hunter2@", ""), ErrorKind::LoginFailed, "wrong user or password").await;
    is_refused(&url(&cluster, "", ""), ErrorKind::LoginFailed, "needs a login").await;
    is_refused(&url(&cluster, "stranger:hunter2@", ""), ErrorKind::PermissionDenied, "\"stranger\"").await;
    is_refused(&url(&cluster, "reader:hunter2@", ""), ErrorKind::PermissionDenied, "readwrite").await;
    let reader = Client::connect(url(&cluster, "reader:hunter2@", "")).await.unwrap();
    assert_eq!(reader.stats().await.unwrap()[0].1.completed, 2);
}

async fn sasl_zookeeper(options: &[&str]) -> Cluster {
    let mut cluster = Cluster::new(Server::ZooKeeper, 1);
    let (jaas, module) = (cluster.dir.path().join("jaas.conf"), "org.apache.zookeeper.server.auth.DigestLoginModule");
    std::fs::write(&jaas, format!("Server {{ {module} required user_app=\"secret\" user_other=\"hunter2\"; }};"))
        .unwrap();
    cluster.env.push(("JAVA_TOOL_OPTIONS", format!("-Djava.security.auth.login.config={}", jaas.display())));
    let provider = "authProvider.1=org.apache.zookeeper.server.auth.SASLAuthenticationProvider";
    cluster.start(&options.iter().chain(&[provider]).map(|&line| line.to_owned()).collect::<Vec<_>>()).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn zookeeper_nodes_belong_to_their_creator_unless_shared() {
    let cluster = sasl_zookeeper(&["fips-mode=false"]).await;
    let queue = queue_of(&cluster, "app", "").await;
    does_everything(&queue).await;
    queue.publish([0; 2000]).title("title").await.unwrap();
    let _running = queue.poll().await.unwrap().unwrap();

    let anonymous = zk::Client::connect(&cluster.address(1)).await.unwrap();
    for path in tree(&*queue.client.engine.ctx.store).await.iter().chain([&crate::store::Path::root()]) {
        assert_eq!(
            anonymous.get_data(&format!("/app/queues{}", path.as_str())).await,
            Err(zk::Error::NoAuth),
            "{path:?}"
        );
    }
    anonymous.mkdir("/app/other", &zk::CreateMode::Persistent.with_acls(zk::Acls::anyone_all())).await.unwrap();
    is_refused(&url(&cluster, "app:hunter2@", ""), ErrorKind::PermissionDenied, "the password is wrong").await;
    is_refused(&url(&cluster, "", ""), ErrorKind::PermissionDenied, "no login").await;

    for (share, login, options) in [("sasl:other", "other:hunter2@", "auth=sasl"), ("anyone", "", "")] {
        let root = |url: String| url.replace("/app/queues", &format!("/shared{}", share.len()));
        let owner =
            Client::connect(root(url(&cluster, "app:secret@", &format!("auth=sasl&share={share}")))).await.unwrap();
        publish_numbers(&owner.raw_queue("q").unwrap(), 0..1).await;
        let guest = Client::connect(root(url(&cluster, login, options))).await.unwrap();
        assert_eq!(drain(&guest.raw_queue("q").unwrap()).await, ["0"]);
        publish_numbers(&guest.raw_queue("q").unwrap(), 1..2).await;
        assert_eq!(drain(&owner.raw_queue("q").unwrap()).await, ["1"], "the guest's nodes have the root's rights");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn a_zookeeper_that_demands_sasl_tells_each_refusal_apart() {
    let cluster = sasl_zookeeper(&["fips-mode=false", "sessionRequireClientSASLAuth=true"]).await;
    let client = Client::connect(url(&cluster, "app:secret@", "auth=sasl")).await.unwrap();
    does_everything(&client.raw_queue("q").unwrap()).await;
    is_refused(&url(&cluster, "app:hunter2@", "auth=sasl"), ErrorKind::LoginFailed, "wrong user or password").await;
    is_refused(&url(&cluster, "other:hunter2@", "auth=sasl"), ErrorKind::PermissionDenied, "not shared").await;
    is_refused(&url(&cluster, "", ""), ErrorKind::LoginFailed, "auth=sasl").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn a_zookeeper_in_fips_mode_admits_a_sasl_login_or_is_named_as_the_cause() {
    let cluster = sasl_zookeeper(&["fips-mode=true"]).await;
    let url = url(&cluster, "app:secret@", "auth=sasl");
    let version = cluster.figure(0, ["Zookeeper version:", ""]).await.unwrap();
    // Older releases have no FIPS mode, or allow DIGEST-MD5 in it.
    match Client::connect(&url).await {
        Ok(client) => publish_numbers(&client.raw_queue("q").unwrap(), 0..1).await,
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::Refused, "{version}: {error:?}");
            assert!(error.to_string().contains("-Dzookeeper.fips-mode=false"), "{version}: {error:?}");
        }
    }
}
