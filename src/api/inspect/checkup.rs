//! Checking the cluster's members, and the tree.

use std::time::Duration;

use futures::future::join_all;

use crate::api::client::{Client, Connect};
use crate::audit::{Auditor, Finding};
use crate::base::Result;
use crate::catalog::queues;
use crate::config::{Cluster, Config, Location};
use crate::schema::layout;
use crate::store::{self, Description, Freshness, Host, Space};

/// A member that is well answers far sooner, and several may be down.
const PATIENCE: Duration = Duration::from_secs(5);

/// What one member of a cluster says. It leaves out what its kind of server cannot tell, or will not tell this client.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemberInfo {
    /// The server's version.
    pub version: Option<String>,
    /// Whether it leads the cluster.
    pub is_leader: Option<bool>,
    /// The shortest of three reads that the leader had a part in.
    pub round_trip: Duration,
    /// The session timeout that the URL asks for.
    pub session_timeout_asked: Duration,
    /// The one that the member grants.
    pub session_timeout: Duration,
    /// By how many seconds its clock is ahead of this machine's. On etcd that is to half a second. On ZooKeeper it is the
    /// leader's clock, which is known once the root exists.
    pub clock_ahead_s: Option<f64>,
    /// On etcd, how full it is.
    pub space: Option<Space>,
    /// On etcd, whether its history has ever been compacted.
    pub is_compacted: Option<bool>,
    /// On etcd, whether this client has the right to compact.
    pub may_compact: Option<bool>,
    /// Whether the URL has `compact=`.
    pub is_asked_to_compact: bool,
}

impl Connect {
    /// In place of connecting, asks each of the URL's hosts how it is, and each address of a name that has several. This
    /// works however many are down, and gives each with its answer or the reason for none. It stores nothing, and
    /// dropping the future has no effect.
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

/// A name can have IPv6 addresses that this machine has no route to, or IPv4 ones. Those are not members that are down.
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

/// These read every message's header, and hold 40 bytes or so for each of one queue. They are safe on busy queues, and
/// report only what work under way cannot explain. If the future is dropped, each repair is made whole or not at all.
impl Client {
    /// Looks through all that is under the root for what should not be: locks with no owner or no message, digests and
    /// payloads whose message is gone, counts that a recount disagrees with, and nodes that cannot be read.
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
