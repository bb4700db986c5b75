//! A running job survives every change that makes etcd refuse the worker's token.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use etcd_client::{ConnectOptions, Permission};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::cluster::Cluster;
use crate::config::Server;
use crate::schema::layout;
use crate::store::{Session, Target};
use crate::suite::common::{Counts, eventually, soon};
use crate::suite::site::seconds;
use crate::{Client, Job, Queue, Raw, Result, WorkLog};

/// Starts etcd with the users `root` and `app`, both with the password `secret`. Authentication is still off.
pub async fn etcd_with_users(cluster: Cluster, flag: String) -> Cluster {
    let cluster = cluster.start(&[flag, "--bcrypt-cost=4".into()]).await;
    let mut etcd = cluster.etcd(0).await;
    for name in ["root", "app"] {
        etcd.user_add(name, "secret", None).await.unwrap();
        etcd.role_add(name).await.unwrap();
        etcd.user_grant_role(name, name).await.unwrap();
    }
    etcd.role_grant_permission("app", Permission::read_write("/app/queues/").with_prefix()).await.unwrap();
    cluster
}

async fn etcd_with_jwts(lifetime: &str) -> Cluster {
    let cluster = Cluster::new(Server::Etcd, 1);
    let key = cluster.dir.path().join("jwt.key");
    std::fs::write(&key, "the key that signs the tokens").unwrap();
    let flag = format!("--auth-token=jwt,priv-key={},sign-method=HS256,ttl={lifetime}", key.display());
    etcd_with_users(cluster, flag).await
}

/// Logs in as `root` afresh, since each change that root makes invalidates root's previous token.
async fn as_root(cluster: &Cluster) -> etcd_client::Client {
    let login = ConnectOptions::new().with_user("root", "secret");
    etcd_client::Client::connect(cluster.hosts(), Some(login)).await.unwrap()
}

/// A worker whose jobs run until the test lets them end.
struct Working {
    queue: Queue<Raw>,
    started: Arc<AtomicUsize>,
    may_end: Arc<Semaphore>,
    worker: AbortOnDropHandle<Result<WorkLog>>,
}

impl Working {
    async fn on(cluster: &Cluster) -> Self {
        let file = cluster.dir.path().join("password");
        std::fs::write(&file, "secret").unwrap();
        // The short session timeout makes renewals frequent, and the long grace allows for a busy machine.
        let options = format!("session_timeout=4s&orphan_grace=60s&password_file={}", file.display());
        let client = Client::connect(cluster.url(&options).replace("://", "://app@")).await.unwrap();
        let (queue, started, may_end) =
            (client.raw_queue("q").unwrap(), Arc::new(AtomicUsize::new(0)), Arc::new(Semaphore::new(0)));
        let (count, gate) = (started.clone(), may_end.clone());
        let handler = move |_: Job<Raw>| {
            count.fetch_add(1, SeqCst);
            let gate = gate.clone();
            async move {
                gate.acquire().await.unwrap().forget();
                Ok(())
            }
        };
        let worker = client.worker().handle(&queue, handler).concurrency(2).run_until(std::future::pending());
        Self { queue, started, may_end, worker: AbortOnDropHandle::new(tokio::spawn(worker)) }
    }

    /// Makes the change while a job runs, and checks that the job ends as if nothing had happened.
    async fn survives(&self, what: &str, change: impl Future<Output = ()>) {
        let (earlier, mut session) = (self.started.load(SeqCst), self.queue.client.engine.ctx.store.session());
        self.queue.publish(what.to_owned()).await.unwrap();
        eventually(what, async || self.started.load(SeqCst) > earlier).await;
        change.await;
        let changed = Instant::now();
        // No other request is made first, so the lease's renewal is the request whose token is refused.
        let is_renewed = |session: &Session| session.alive_until > Some(changed + session.timeout);
        soon(session.wait_for(is_renewed)).await.unwrap();
        self.may_end.add_permits(1);
        eventually(what, async || {
            assert!(!self.worker.is_finished(), "{what}: the worker ended");
            Counts::of(&self.queue).await == Counts { ready: 0, running: 0, completed: earlier as u64 + 1 }
        })
        .await;
        assert_eq!(self.started.load(SeqCst), earlier + 1, "{what}: the job ran again");
    }
}

async fn a_job_outlasts_each_change(cluster: Cluster) {
    let (working, root) = (Working::on(&cluster).await, async || as_root(&cluster).await);
    let store = &working.queue.client.engine.ctx.store;
    working.survives("auth enable", async { _ = cluster.etcd(0).await.auth_enable().await.unwrap() }).await;
    working.survives("a new role", async { _ = root().await.role_add("other").await.unwrap() }).await;
    working.survives("a new user", async { _ = root().await.user_add("other", "x", None).await.unwrap() }).await;
    let widen = async { _ = root().await.role_grant_permission("app", Permission::read("/else")).await.unwrap() };
    working.survives("a change to its role", widen).await;

    let many_roles = async {
        for number in 0..30 {
            root().await.role_add(format!("role-{number}")).await.unwrap();
        }
    };
    let watching = async {
        loop {
            // A busy machine may cost the client its connection, which callers retry. A refusal would stop them.
            if let Err(error) = store.watch(Target::Node(layout::queues())).await {
                assert!(error.is_transient(), "{error:?}");
                sleep(seconds(1) / 20).await;
            }
        }
    };
    let watch_through_them = async {
        tokio::select! {
            () = many_roles => {}
            () = watching => {}
        }
    };
    working.survives("a run of changes", watch_through_them).await;

    let write = |password| std::fs::write(cluster.dir.path().join("password"), password).unwrap();
    let file_first = async {
        write("second");
        root().await.user_change_password("app", "second").await.unwrap();
    };
    working.survives("a password that the file has first", file_first).await;
    let server_first = async {
        root().await.user_change_password("app", "third").await.unwrap();
        let late_file = async {
            sleep(seconds(2)).await;
            write("third");
        };
        tokio::join!(working.queue.stats(), late_file).0.unwrap();
    };
    working.survives("a password that the server has first", server_first).await;
    working.survives("auth disable", async { _ = root().await.auth_disable().await.unwrap() }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn a_job_outlasts_changes_to_users_and_roles_with_jwts() {
    a_job_outlasts_each_change(etcd_with_jwts("5m").await).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn a_job_outlasts_changes_to_users_and_roles_with_simple_tokens() {
    let cluster = etcd_with_users(Cluster::new(Server::Etcd, 1), "--auth-token=simple".into()).await;
    a_job_outlasts_each_change(cluster).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts etcd: run scripts/test"]
async fn a_job_outlasts_its_jwt() {
    let cluster = etcd_with_jwts("2s").await;
    cluster.etcd(0).await.auth_enable().await.unwrap();
    Working::on(&cluster).await.survives("a JWT that lapses", sleep(seconds(5))).await;
}
