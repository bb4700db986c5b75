//! The store on ZooKeeper. A transaction is a multi, and a snapshot is a multi-read.

mod access;
mod multi;
mod reach;
mod route;
mod sasl;
mod session;
mod tunnel;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::watch;
use zookeeper_client as zk;

use self::access::{Access, EPHEMERAL_ON_LOCAL_SESSION};
use self::reach::{Reach, unconfined};
use super::credentials::Credentials;
use super::host::Host;
use super::load::Load;
use super::path::Path;
use super::probe::{DirectHost, field, seconds_ahead};
use super::session::{QuorumProofGuard, Session};
use super::shared_connection::SharedConnection;
use super::txn::{CommitError, Committed, Op};
use super::{Description, Freshness, Snapshot, Store, Target, Version, Watch};
use crate::base::Result;
use crate::base::env::time_from_ms;
use crate::config::{Cluster, Config, Server};

/// The server drops the connection, with no error code, on a request of 1 MiB. Its own log record of a multi is a
/// little larger than the request and has the same limit, so this leaves a margin.
const MAX_REQUEST_BYTES: usize = 960 * 1024;
/// The average size to which [`pad`] keeps transactions. Each member keeps its last 500 transactions in its heap, in three
/// forms, which would take 1.4 GiB if all were of [`MAX_REQUEST_BYTES`].
const AVERAGE_BYTES: usize = 48 * 1024;
/// The bytes that a root may use on a server with a heap of 512 MB. The rest of the heap is left for the last 500
/// transactions, and for messages that grow as they fail.
const DEFAULT_BUDGET: u64 = 160 << 20;
/// The size of a step's header and ACL.
const FRAMING_BYTES: usize = 64;
/// From about this size, the JVM rounds an array up to a whole MiB.
const HUMONGOUS_BYTES: usize = 500 * 1024;

pub(super) struct ZooKeeper {
    /// The shared client, which is chrooted to the root.
    connection: SharedConnection<zk::Client>,
    access: Arc<Access>,
    root: String,
    direct_host: DirectHost,
    quorum_proofs: QuorumProofGuard,
}

impl ZooKeeper {
    pub(super) fn start(hosts: &[Host], cluster: &Cluster, config: &Config, credentials: Credentials) -> Self {
        let (connection, reporter) = SharedConnection::new(config.request_timeout);
        let access = Arc::new(Access::new(&credentials));
        let direct_host = DirectHost { host: hosts[0].clone(), tls: credentials.tls.clone() };
        let (hosts, root) = (hosts.to_vec(), cluster.root.clone());
        let quorum_proofs = QuorumProofGuard::default();
        let prover = session::Prover { access: access.clone(), quorum_proofs: quorum_proofs.clone(), reporter };
        tokio::spawn(prover.keep(hosts, root, credentials, config.session_timeout));
        Self { connection, access, direct_host, quorum_proofs, root: cluster.root.clone() }
    }

    /// Fails if the session may not create ephemeral nodes. The check tries to create one below `near`, under a parent that
    /// is missing. The server checks the session before the parent, so nothing is ever created.
    async fn check_ephemerals(&self, client: &zk::Client, near: &Path) -> Result<()> {
        let parentless = near.join("missing").join("node");
        match client.create(parentless.as_str(), &[], &self.access.create(zk::CreateMode::Ephemeral)).await {
            Err(error) if error == EPHEMERAL_ON_LOCAL_SESSION => Err(self.access.translate(error)),
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Store for ZooKeeper {
    async fn transact(&self, ops: &[Op], then_read: &[Path]) -> Result<Committed, CommitError> {
        let transact = |client: zk::Client| async move {
            let reach = Reach::to(client, &self.root, ops.iter().map(Op::path));
            // A session's requests are served in order, so the read can be sent before the write is answered.
            let (write, read) = (multi::write(&reach, &self.access, ops), multi::read(&reach, then_read, &[]));
            let padding = async { pad(&reach.client, &self.root, ops) };
            let (committed, read, ()) = tokio::join!(biased; write, read, padding);
            // If a multi creates an ephemeral node on a local session, a follower reports that the session has expired. A
            // separate request shows the real cause.
            if matches!(&committed, Err(CommitError::NotApplied(cause)) if cause.is_transient())
                && let Some(ephemeral) = ops.iter().find(|op| matches!(op, Op::Ephemeral { .. }))
            {
                self.check_ephemerals(&reach.client, ephemeral.path()).await.map_err(CommitError::NotApplied)?;
            }
            Ok(Committed { read: read.ok().map(|snapshot| snapshot.nodes), ..committed? })
        };
        self.connection.call(transact).await?
    }

    fn fits(&self, load: Load) -> bool {
        load.bytes + load.steps * self.access.acl_bytes() <= MAX_REQUEST_BYTES
    }

    fn next_version(&self, version: Version) -> Option<Version> {
        multi::next_version(version)
    }

    async fn snapshot(&self, nodes: &[Path], dirs: &[Path], freshness: Freshness) -> Result<Snapshot> {
        let read = |client: zk::Client| async move {
            if freshness == Freshness::Latest {
                client.sync("/").await?;
            }
            multi::read(&Reach::to(client, &self.root, nodes.iter().chain(dirs)), nodes, dirs).await
        };
        self.connection.call(read).await?.map_err(|error| self.access.translate(error))
    }

    async fn count(&self, dirs: &[Path]) -> Result<Vec<usize>> {
        let count = |client: zk::Client| async move { multi::count(&client, dirs).await };
        self.connection.call(count).await?.map_err(|error| self.access.translate(error))
    }

    async fn watch(&self, target: Target) -> Result<Watch> {
        let arm = |client: zk::Client| async move {
            let watcher = arm(client, &self.root, &target).await.map_err(|error| self.access.translate(error))?;
            Ok(watcher.changed().map(|_| Vec::new()).boxed())
        };
        self.connection.watch(arm).await
    }

    async fn stamp(&self, path: &Path, age: Duration) -> Result<bool> {
        let stamp = |client: zk::Client| async move {
            match client.create(path.as_str(), &[], &self.access.create(zk::CreateMode::Persistent)).await {
                Ok(_) => Ok(age.is_zero()),
                // Writing to the node is the only way to read the leader's clock.
                Err(zk::Error::NodeExists) => {
                    let stat = client.set_data(path.as_str(), &[], None).await?;
                    Ok(i128::from(stat.mtime - stat.ctime) >= age.as_millis() as i128)
                }
                Err(error) => Err(error),
            }
        };
        match self.connection.call(stamp).await? {
            Err(zk::Error::NoNode) => Ok(false),
            outcome => outcome.map_err(|error| self.access.translate(error)),
        }
    }

    async fn stamp_left(&self, path: &Path, age: Duration) -> Result<Option<Duration>> {
        let stat = self.connection.call(|client| async move { client.check_stat(path.as_str()).await }).await?;
        let made =
            stat.map_err(|error| self.access.translate(error))?.map(|stat| time_from_ms(stat.ctime.max(0) as u64));
        Ok(made.map(|made| age.saturating_sub(made.elapsed().unwrap_or_default())))
    }

    async fn describe(&self, spare: &Path) -> Result<Description> {
        self.connection.call(|client| async move { self.check_ephemerals(&client, spare).await }).await??;
        let (reply, asked) = (self.direct_host.greet(Server::ZooKeeper).await, SystemTime::now());
        let touched =
            self.connection.call(|client| async move { client.set_data(spare.as_str(), &[], None).await }).await?;
        Ok(Description {
            version: field(&reply, "Zookeeper version:")
                .and_then(|text| text.split(['-', ',']).next())
                .map(str::to_owned),
            is_leader: field(&reply, "Mode:").map(|mode| matches!(mode, "leader" | "standalone")),
            clock_ahead_s: touched.ok().map(|stat| seconds_ahead(time_from_ms(stat.mtime.max(0) as u64), asked)),
            ..Description::default()
        })
    }

    async fn default_budget(&self) -> Result<Option<u64>> {
        Ok(Some(DEFAULT_BUDGET))
    }

    fn has_directories(&self) -> bool {
        true
    }

    fn check_key(&self, key: &str) -> Result<()> {
        reach::check(key)
    }

    async fn create_root(&self) -> Result<()> {
        let create = |client: zk::Client| async move {
            if client.check_stat("/").await?.is_some() {
                return self.access.inherit(&client).await;
            }
            let unconfined = unconfined(client.clone());
            // The root's ancestors do not belong to coordq, so they are created open to anyone.
            if let Some((parent, _)) = self.root.rsplit_once('/').filter(|(parent, _)| !parent.is_empty())
                && matches!(unconfined.check_stat(parent).await, Ok(None))
            {
                unconfined.mkdir(parent, &zk::CreateMode::Persistent.with_acls(zk::Acls::anyone_all())).await?;
            }
            match unconfined.create(&self.root, &[], &self.access.create(zk::CreateMode::Persistent)).await {
                Err(zk::Error::NodeExists) => self.access.inherit(&client).await,
                created => created.map(drop),
            }
        };
        self.connection.call(create).await?.map_err(|error| self.access.translate(error))
    }

    fn session(&self) -> watch::Receiver<Session> {
        self.connection.session()
    }

    fn replace_session(&self) {
        self.connection.replace_session();
    }

    fn require_quorum_proofs(&self) -> QuorumProofGuard {
        self.quorum_proofs.clone()
    }

    async fn close(&self) {
        self.connection.close().await;
    }
}

/// Follows a large transaction with empty transactions, which keep the average size down to [`AVERAGE_BYTES`]. They are not
/// awaited: they may miss the server's disk write for the large transaction, and the caller would then have to wait for a
/// second disk write.
fn pad(client: &zk::Client, root: &str, ops: &[Op]) {
    let load: Load = ops.iter().map(Op::load).sum();
    let bytes = load.bytes_with_framing(root.len() + FRAMING_BYTES);
    let in_heap = if bytes < HUMONGOUS_BYTES { bytes } else { 1 << 20 };
    (0..in_heap / AVERAGE_BYTES).for_each(|_| drop(multi::write_nothing(client)));
}

/// Starts a watch. Watches are one-shot, because the client library does not restore persistent watches after a reconnect.
async fn arm(client: zk::Client, root: &str, target: &Target) -> Result<zk::OneshotWatcher, zk::Error> {
    let (Target::Node(path) | Target::Children(path) | Target::Additions(path)) = target;
    let reach = Reach::to(client, root, std::iter::once(path));
    let (client, dir) = (&reach.client, &*reach.wire(path));
    if matches!(target, Target::Node(_)) {
        return Ok(client.check_and_watch_stat(dir).await?.1);
    }
    loop {
        match client.list_and_watch_children(dir).await {
            Err(zk::Error::NoNode) => {}
            listed => return Ok(listed?.1),
        }
        // The children of a missing directory cannot be watched. But the directory must be created before it gets any, so
        // watch for its creation.
        if let (None, watcher) = client.check_and_watch_stat(dir).await? {
            return Ok(watcher);
        }
    }
}
