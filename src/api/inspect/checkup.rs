//! Checking the health of the cluster's members, and auditing and repairing the stored data.

use std::time::Duration;

use futures::future::join_all;

use crate::api::client::{Client, Connect};
use crate::audit::{Auditor, Finding};
use crate::base::Result;
use crate::catalog::queues;
use crate::config::{Cluster, Config, Location};
use crate::schema::layout;
use crate::store::{self, Description, Freshness, Host, Space};

/// How long to wait for each member. A healthy member answers far sooner, and several members may be down.
const PATIENCE: Duration = Duration::from_secs(5);

/// The status of one member of a cluster. A field is `None` if that kind of server cannot report it, or will not report it
/// to this client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemberInfo {
    /// The server's version.
    pub version: Option<String>,
    /// Whether the member is the cluster's leader.
    pub is_leader: Option<bool>,
    /// The time of the fastest of three reads through the leader.
    pub round_trip: Duration,
    /// The session timeout that the URL asks for.
    pub session_timeout_asked: Duration,
    /// The session timeout that the member grants.
    pub session_timeout: Duration,
    /// By how many seconds the member's clock is ahead of this machine's. On etcd this is accurate to half a second. On
    /// ZooKeeper it is measured on the leader's clock, and is known only once the root exists.
    pub clock_ahead_s: Option<f64>,
    /// On etcd, how full the member is.
    pub space: Option<Space>,
    /// On etcd, whether the member's history has ever been compacted.
    pub is_compacted: Option<bool>,
    /// On etcd, whether this client has the right to compact.
    pub may_compact: Option<bool>,
    /// Whether the URL has `compact=`.
    pub is_asked_to_compact: bool,
}

impl Connect {
    /// Asks each of the URL's hosts for its status, instead of connecting. If a host name has several addresses, each
    /// address is asked. Returns each host with its status or its error, however many hosts are down. This stores nothing,
    /// and dropping the future has no effect.
    pub async fn members(self) -> Result<Vec<(String, Result<MemberInfo>)>> {
        let config = self.config?;
        let Location::Cluster(cluster) = &config.location else { return Ok(Vec::new()) };
        let (connect_timeout, request_timeout) =
            (config.connect_timeout.min(PATIENCE), config.request_timeout.min(PATIENCE));
        let brief = Config { connect_timeout, request_timeout, compact: None, ..config.clone() };
        let hosts = Host::members_of(&Host::all_named(&cluster.hosts)).await;
        let answers = join_all(hosts.iter().map(|host| examine(host, cluster, &brief, config.compact.is_some()))).await;
        let well: Vec<&Host> =
            hosts.iter().zip(&answers).filter(|(_, answer)| answer.is_ok()).map(|(host, _)| host).collect();
        let in_use = hosts.iter().zip(answers).filter(|(host, _)| !is_in_unused_family(host, &well));
        Ok(in_use.map(|(host, answer)| (host.to_string(), answer)).collect())
    }
}

/// Whether only addresses of the other IP version answered for this host's name. A name can have IPv6 or IPv4 addresses that
/// this machine has no route to, and those addresses are not members that are down.
fn is_in_unused_family(host: &Host, well: &[&Host]) -> bool {
    let is_ipv4 = |host: &Host| host.address.map(|address| address.is_ipv4());
    let mut of_same_name = well.iter().filter(|other| other.name == host.name).peekable();
    of_same_name.peek().is_some() && of_same_name.all(|other| is_ipv4(other) != is_ipv4(host))
}

async fn examine(host: &Host, cluster: &Cluster, config: &Config, is_asked_to_compact: bool) -> Result<MemberInfo> {
    let store = store::open_on(std::slice::from_ref(host), cluster, config).await?;
    let ask = async {
        let mut round_trip = Duration::MAX;
        for _ in 0..3 {
            let sent = tokio::time::Instant::now();
            store.read(&layout::queues(), Freshness::Latest).await?;
            round_trip = round_trip.min(sent.elapsed());
        }
        let Description { version, is_leader, clock_ahead_s, is_compacted, may_compact } =
            store.describe(&layout::alive()).await?;
        let mut space = store.space(Freshness::Monotonic).await?;
        if space.is_some_and(|space| space.used > space.quota / 4) {
            space = store.space(Freshness::Latest).await?;
        }
        Ok(MemberInfo {
            version,
            is_leader,
            round_trip,
            session_timeout_asked: config.session_timeout,
            session_timeout: store.session().borrow().timeout,
            clock_ahead_s,
            space,
            is_compacted,
            may_compact,
            is_asked_to_compact,
        })
    };
    let answer = ask.await;
    store.close().await;
    answer
}

/// These methods read every message's header, one queue at a time, and keep about 40 bytes in memory for each message of
/// that queue. They are safe on busy queues, and report only what work under way cannot explain. If the future is dropped,
/// each repair is made whole or not at all.
impl Client {
    /// Searches everything under the root for damage: locks with no client or no message, digests and payloads whose message
    /// is gone, counts that disagree with a recount, and nodes that cannot be read.
    pub async fn audit(&self) -> Result<Vec<Finding>> {
        self.run_audit(false).await
    }

    /// Like [`audit`](Self::audit), and mends what it safely can. It never deletes a message.
    pub async fn repair(&self) -> Result<Vec<Finding>> {
        self.run_audit(true).await
    }

    async fn run_audit(&self, repairs: bool) -> Result<Vec<Finding>> {
        let ctx = self.context()?;
        let mut auditor = Auditor::new(ctx, repairs);
        auditor.check_root().await?;
        for name in ctx.retry_transient(|| queues::names(ctx)).await? {
            auditor.check_queue(&name, ctx.retry_transient(|| queues::find(ctx, &name)).await).await?;
        }
        Ok(auditor.findings)
    }
}
