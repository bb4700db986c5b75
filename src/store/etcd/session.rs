//! Keeps a lease alive on whichever member answers. The client library neither renews leases nor fails over.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::member::{Member, NO_LEASE, REFUSED_LEASE};
use super::refusals::Refusals;
use crate::base::{Error, ErrorKind, Result};
use crate::store::credentials::Credentials;
use crate::store::host::Host;
use crate::store::session::Session;
use crate::store::shared_connection::{GOODBYE_TIMEOUT, Reporter, pause_after};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// The time allowed for a login. Checking a password is slow by design, and slower when a whole fleet reconnects.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(8);

/// The background task that chooses a member, and renews the session's lease on it.
pub(super) struct Renewer {
    /// Any key under the root: reading it shows that a member has a leader.
    probe_key: String,
    ttl: Duration,
    lease: Arc<AtomicI64>,
    /// The highest revision in any reply.
    seen: Arc<AtomicI64>,
    refusals: Arc<Refusals>,
    reporter: Reporter<Arc<Member>>,
}

impl Renewer {
    pub(super) fn new(probe_key: String, ttl: Duration, seen: Arc<AtomicI64>, reporter: Reporter<Arc<Member>>) -> Self {
        Self { probe_key, ttl, lease: Arc::default(), seen, refusals: Arc::default(), reporter }
    }

    pub(super) async fn keep(self, hosts: Vec<Host>, mut credentials: Credentials) {
        let members = async {
            for host in hosts.iter().cycle() {
                for host in &host.members().await {
                    let Err(cause) = self.serve(host, &credentials).await;
                    let pause = pause_after(&cause, RETRY_PAUSE);
                    self.reporter.disconnected(if cause.is_transient() { cause.during(host) } else { cause });
                    sleep(pause).await;
                    credentials.reload();
                }
            }
        };
        self.reporter.stop.run_until_cancelled(members).await;
        self.give_up_lease().await;
    }

    /// Revokes the lease. If the member does not answer, the lease is left to expire.
    async fn give_up_lease(&self) {
        let (member, lease) = (self.reporter.withdraw(), self.lease.swap(NO_LEASE, Ordering::SeqCst));
        if let Some(member) = member.filter(|_| ![NO_LEASE, REFUSED_LEASE].contains(&lease)) {
            let _ = timeout(GOODBYE_TIMEOUT, member.revoke(lease)).await;
        }
    }

    /// Reads through the leader, and reports a rollback if the leader's revision is below one that this client has seen.
    async fn probe(&self, member: &Member) -> Result<()> {
        let seen = self.seen.load(Ordering::SeqCst);
        let reply = member.kv.clone().get(&*self.probe_key, None).await.map_err(|error| member.translate(error))?;
        if let Some(revision) = reply.header().map(|header| header.revision()).filter(|&revision| revision < seen) {
            self.seen.store(revision, Ordering::SeqCst);
            self.reporter.session.send_modify(Session::rolled_back);
        }
        Ok(())
    }

    /// Uses one member until it fails.
    async fn serve(&self, host: &Host, credentials: &Credentials) -> Result<std::convert::Infallible> {
        let member = Arc::new(Member::new(host, credentials.clone(), self.refusals.clone(), self.lease.clone()).await?);
        let probe = || self.probe(&member);
        // The first probe has no token. It shows quickly whether the member answers, and whether the member requires a
        // login.
        match self.promptly(probe()).await {
            Err(cause) if !cause.is_transient() && credentials.login.is_some() => {
                let log_in = async {
                    member.log_in(0).await?;
                    member.authorised(probe).await
                };
                timeout(LOGIN_TIMEOUT, log_in)
                    .await
                    .map_err(|_| Error::unavailable("etcd did not answer a login"))??;
            }
            outcome => outcome?,
        }
        let mut is_shared = false;
        loop {
            match self.promptly(self.renew(&member)).await {
                // A full store grants no lease, but can still be read.
                Err(cause) if cause.kind() == ErrorKind::StoreFull => self.lease.store(REFUSED_LEASE, Ordering::SeqCst),
                renewed => renewed?,
            }
            if !std::mem::replace(&mut is_shared, true) {
                self.refusals.record_admitted();
                self.reporter.connected(member.clone());
            }
            sleep(RETRY_PAUSE).await;
            tokio::select! {
                biased;
                () = self.reporter.replace.notified() => {
                    self.give_up_lease().await;
                    is_shared = false;
                }
                // The probe's result is ignored, because the next renewal decides whether to keep using the member.
                () = member.check_now.notified() => drop(timeout(self.granted() / 16, member.authorised(probe)).await),
                () = sleep(self.granted() / 8) => {}
            }
        }
    }

    /// Renews the lease, or takes a new lease if the old one is gone. Only an answered renewal proves the session alive,
    /// and the lease's time is counted from when the request was sent.
    async fn renew(&self, member: &Member) -> Result<()> {
        let sent = Instant::now();
        if let Ok(lease) = member.session_lease()
            && !member.renew(lease).await?
        {
            tracing::warn!("the etcd lease has expired; taking a new one");
            self.lease.store(NO_LEASE, Ordering::SeqCst);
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

    /// Runs `request` with a timeout that is short enough to try two more members before the lease runs out.
    async fn promptly<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let patience = (self.granted() / 4).clamp(Duration::from_secs(1), Duration::from_secs(3));
        timeout(patience, request).await.unwrap_or_else(|_| Err(Error::unavailable("etcd did not answer")))
    }
}
