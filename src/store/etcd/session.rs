//! Keeps a lease alive on whichever member answers. The client library neither renews leases nor fails over.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use etcd_client::{ConnectOptions, KvClient, LeaseClient, LeaseGrantResponse, WatchClient};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::translate;
use crate::error::{Error, Result};
use crate::store::keeper::{GOODBYE_TIMEOUT, Reporter};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Callers keep their replies far smaller; the library's own 4 MiB is not enough for a batch of large payloads.
const MAX_REPLY_BYTES: usize = 256 << 20;
/// Stands for "no lease" in etcd's own protocol too.
const NO_LEASE: i64 = 0;

/// A connection to one member of the cluster.
pub(super) struct Member {
    pub kv: KvClient,
    pub watch: WatchClient,
    pub lease: LeaseClient,
    session_lease: Arc<AtomicI64>,
    /// Asks for the member to be checked now rather than at the next renewal.
    suspected: Notify,
}

impl Member {
    async fn connect(host: &str, session_lease: Arc<AtomicI64>) -> Result<Self> {
        // Renewals notice a dead connection, so there are no HTTP/2 pings, which the server barely tolerates.
        // Without `require_leader`, a member that is cut off keeps its watches open and silent.
        let options = ConnectOptions::new().with_keep_alive_while_idle(false).with_require_leader(true);
        let client = etcd_client::Client::connect([host], Some(options)).await.map_err(|error| translate(&error))?;
        Ok(Self {
            kv: client.kv_client().max_decoding_message_size(MAX_REPLY_BYTES),
            watch: client.watch_client().max_decoding_message_size(MAX_REPLY_BYTES),
            lease: client.lease_client(),
            session_lease,
            suspected: Notify::new(),
        })
    }

    pub(super) fn failed(&self, error: etcd_client::Error) -> Error {
        self.suspected.notify_one();
        translate(&error)
    }

    pub(super) fn session_lease(&self) -> Result<i64> {
        match self.session_lease.load(Ordering::SeqCst) {
            NO_LEASE => Err(Error::unavailable("etcd has not granted a lease")),
            lease => Ok(lease),
        }
    }

    pub(super) async fn grant(&self, ttl: Duration) -> Result<LeaseGrantResponse> {
        let seconds = ttl.as_millis().div_ceil(1000).max(1) as i64;
        self.lease.clone().grant(seconds, None).await.map_err(|error| translate(&error))
    }
}

struct Renewer {
    /// Any key under the root: reading it shows that a member has a leader.
    probe_key: String,
    ttl: Duration,
    lease: Arc<AtomicI64>,
    reporter: Reporter<Arc<Member>>,
}

pub(super) async fn keep(hosts: Vec<String>, probe_key: String, ttl: Duration, reporter: Reporter<Arc<Member>>) {
    let renewer = Renewer { probe_key, ttl, lease: Arc::default(), reporter };
    let members = async {
        for host in hosts.iter().cycle() {
            let Err(cause) = renewer.serve(host).await;
            renewer.reporter.disconnected(cause.during(host));
            sleep(RETRY_PAUSE).await;
        }
    };
    renewer.reporter.stop.run_until_cancelled(members).await;
    if let Some(member) = renewer.reporter.withdraw()
        && let Ok(lease) = member.session_lease()
    {
        let _ = timeout(GOODBYE_TIMEOUT, member.lease.clone().revoke(lease)).await;
    }
}

impl Renewer {
    /// Uses one member until it fails.
    async fn serve(&self, host: &str) -> Result<std::convert::Infallible> {
        let member = Arc::new(Member::connect(host, self.lease.clone()).await?);
        let probe = async { member.kv.clone().get(self.probe_key.as_str(), None).await.map_err(|e| translate(&e)) };
        self.promptly(probe).await?;
        let mut is_lent = false;
        loop {
            match self.promptly(self.renew(&member)).await {
                Err(cause) if cause.is_transient() => return Err(cause),
                // A store that is full grants no lease, and can still be read.
                Err(cause) => tracing::warn!(%cause, "etcd grants no lease, so this client cannot write"),
                Ok(()) => {}
            }
            if !std::mem::replace(&mut is_lent, true) {
                self.reporter.connected(member.clone());
            }
            sleep(RETRY_PAUSE).await;
            let _ = timeout(self.granted() / 8, member.suspected.notified()).await;
        }
    }

    /// Renews the lease, or takes a new one if it is gone. Only an answer counts, and from when it was asked for.
    async fn renew(&self, member: &Member) -> Result<()> {
        let sent = Instant::now();
        if let Ok(lease) = member.session_lease() {
            match member.lease.clone().keep_alive(lease).await {
                Ok(_) => {}
                Err(etcd_client::Error::LeaseKeepAliveError(_)) => {
                    tracing::warn!("the etcd lease has expired; taking a new one");
                    self.lease.store(NO_LEASE, Ordering::SeqCst);
                }
                Err(error) => return Err(translate(&error)),
            }
        }
        if member.session_lease().is_err() {
            let granted = member.grant(self.ttl).await?;
            self.lease.store(granted.id(), Ordering::SeqCst);
            self.reporter.session.send_modify(|session| session.begin(Duration::from_secs(granted.ttl() as u64)));
        }
        self.reporter.session.send_modify(|session| session.alive_until = Some(sent + session.timeout));
        Ok(())
    }

    fn granted(&self) -> Duration {
        self.reporter.session.borrow().timeout.max(self.ttl)
    }

    /// Gives up on a silent member early enough to try two more before the lease runs out.
    async fn promptly<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let patience = (self.granted() / 4).clamp(Duration::from_secs(1), Duration::from_secs(3));
        timeout(patience, request).await.unwrap_or_else(|_| Err(Error::unavailable("etcd did not answer")))
    }
}
