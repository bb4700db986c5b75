//! A connection to one member of the cluster, and the login that goes with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::Duration;

use etcd_client::{
    Certificate, Channel, ConnectOptions, Identity, KvClient, LeaseGrantResponse, TlsOptions, WatchClient,
};
use tokio::sync::{Mutex, Notify};
use tonic::transport::{Endpoint, Uri};

use super::errors::{says_any, translate};
use super::metrics::MetricsPage;
use super::refusals::Refusals;
use crate::base::{Error, ErrorKind, Result};
use crate::store::Space;
use crate::store::credentials::Credentials;
use crate::store::host::Host;
use crate::store::probe::DirectHost;
use crate::store::txn::CommitError;

/// The limit on a reply's size. Callers keep their replies far smaller, but the client library's default of 4 MiB is not
/// enough for a batch of large payloads.
const MAX_REPLY_BYTES: usize = 256 << 20;
/// The lease id that means "no lease", as it does in etcd's own protocol.
pub(super) const NO_LEASE: i64 = 0;
/// The lease id that means that etcd refused to grant a lease because it is full.
pub(super) const REFUSED_LEASE: i64 = -1;

pub(super) struct Member {
    pub client: etcd_client::Client,
    pub kv: KvClient,
    pub watch: WatchClient,
    pub metrics: MetricsPage,
    credentials: Credentials,
    /// How many logins have been made, and a lock that allows one login at a time.
    logins: (AtomicU64, Mutex<()>),
    refusals: Arc<Refusals>,
    session_lease: Arc<AtomicI64>,
    /// Asks for the member to be checked now rather than at the next renewal.
    pub check_now: Notify,
}

/// An error type that [`Member::authorised`] can retry, because it shows whether the request's token was refused before
/// anything was done.
pub(super) trait RequestError {
    fn is_of_token(&self) -> bool;
    fn unsent(cause: Error) -> Self;
}

impl RequestError for Error {
    fn is_of_token(&self) -> bool {
        self.kind() == ErrorKind::LoginFailed
    }

    fn unsent(cause: Error) -> Self {
        cause
    }
}

impl RequestError for CommitError {
    fn is_of_token(&self) -> bool {
        matches!(self, Self::NotApplied(cause) if cause.is_of_token())
    }

    fn unsent(cause: Error) -> Self {
        Self::NotApplied(cause)
    }
}

impl Member {
    /// Sets up the connection, without contacting the server yet.
    pub(super) async fn new(
        host: &Host,
        credentials: Credentials,
        refusals: Arc<Refusals>,
        session_lease: Arc<AtomicI64>,
    ) -> Result<Self> {
        // Without `require_leader`, a member that is cut off keeps its watches open and silent.
        let options = ConnectOptions::new().with_require_leader(true);
        let client =
            async { etcd_client::Client::from_channel(channel(host, &credentials)?, Some(options)).await }.await;
        let client = client.map_err(|error| translate(error, &credentials))?;
        Ok(Self {
            kv: client.kv_client().max_decoding_message_size(MAX_REPLY_BYTES),
            watch: client.watch_client().max_decoding_message_size(MAX_REPLY_BYTES),
            metrics: MetricsPage::new(DirectHost { host: host.clone(), tls: credentials.tls.clone() }),
            client,
            credentials,
            logins: Default::default(),
            refusals,
            session_lease,
            check_now: Notify::new(),
        })
    }

    /// Makes a request. For as long as the request's token is refused, logs in again and repeats the request. Tokens
    /// expire, and also become invalid whenever a user or a role changes, which the client library's own renewal does not
    /// handle.
    pub(super) async fn authorised<T, E: RequestError, F>(&self, request: impl Fn() -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
    {
        let mut pause = Duration::ZERO;
        loop {
            let logins = self.logins.0.load(SeqCst);
            // A client that has only a certificate retries once. Its request is refused if it was in flight when
            // authentication was turned on.
            let may_retry = self.credentials.login.is_some() || (self.credentials.has_identity() && pause.is_zero());
            match request().await {
                Err(failure) if failure.is_of_token() && may_retry => {
                    tokio::time::sleep(std::mem::replace(&mut pause, Duration::from_millis(100))).await;
                    self.log_in(logins).await.map_err(E::unsent)?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Logs in, unless another task has done so since the count of logins was `logins`. A login is slow by design.
    pub(super) async fn log_in(&self, logins: u64) -> Result<()> {
        let _one_at_a_time = self.logins.1.lock().await;
        if self.logins.0.load(SeqCst) != logins {
            return Ok(());
        }
        let mut credentials = self.credentials.clone();
        credentials.reload();
        let Some(login) = credentials.login else { return Ok(()) };
        self.refusals.check(&login)?;
        let mut client = self.client.clone();
        let outcome = match client.update_user(Some((login.user.clone(), login.password.0.clone()))).await {
            // A client may be given a login before the cluster turns authentication on, and may keep it after the cluster
            // turns authentication off.
            Err(error) if says_any(&error, &["authentication is not enabled"]) => client.update_user(None).await,
            outcome => outcome,
        };
        outcome.map_err(|error| match says_any(&error, &["authentication failed"]) {
            true => self.refusals.record_refused(&login, self.failed(error)),
            false => self.failed(error),
        })?;
        self.logins.0.fetch_add(1, SeqCst);
        Ok(())
    }

    pub(super) fn translate(&self, error: etcd_client::Error) -> Error {
        translate(error, &self.credentials)
    }

    /// Translates the error, and asks for the member to be checked.
    pub(super) fn failed(&self, error: etcd_client::Error) -> Error {
        self.check_now.notify_one();
        self.translate(error)
    }

    pub(super) fn session_lease(&self) -> Result<i64> {
        match self.session_lease.load(SeqCst) {
            NO_LEASE => Err(Error::unavailable("etcd has not granted a lease")),
            REFUSED_LEASE => Err(Space::alarm()),
            lease => Ok(lease),
        }
    }

    /// Whether etcd has refused to grant a lease, as it does under its NOSPACE alarm.
    pub(super) fn was_refused_a_lease(&self) -> bool {
        self.session_lease.load(SeqCst) == REFUSED_LEASE
    }

    /// Returns `false` if the lease is gone.
    pub(super) async fn renew(&self, lease: i64) -> Result<bool> {
        let renew = || async {
            match self.client.lease_client().keep_alive(lease).await {
                Ok(_) => Ok(true),
                Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(false),
                Err(error) => Err(self.translate(error)),
            }
        };
        self.authorised(renew).await
    }

    pub(super) async fn revoke(&self, lease: i64) -> Result<()> {
        let revoke = || async { self.client.lease_client().revoke(lease).await.map_err(|error| self.translate(error)) };
        self.authorised(revoke).await.map(drop)
    }

    pub(super) async fn grant(&self, ttl: Duration) -> Result<LeaseGrantResponse> {
        let seconds = ttl.as_millis().div_ceil(1000).max(1) as i64;
        self.authorised(|| async {
            self.client.lease_client().grant(seconds, None).await.map_err(|e| self.translate(e))
        })
        .await
    }
}

/// A channel to the host's address. TLS and the requests use the host's name, which a proxy may need for routing.
fn channel(host: &Host, credentials: &Credentials) -> Result<Channel, etcd_client::Error> {
    let scheme = if credentials.tls.is_some() { "https" } else { "http" };
    let uri = |authority: &str| format!("{scheme}://{authority}").parse::<Uri>();
    // Renewals notice a dead connection, so there are no HTTP/2 pings, which the server barely tolerates.
    let mut endpoint = Endpoint::from(uri(&host.target())?).origin(uri(&host.name)?);
    if let Some(tls) = &credentials.tls {
        let trusting =
            TlsOptions::new().ca_certificate(Certificate::from_pem(&tls.ca)).domain_name(host.name_without_port());
        let identity = tls.identity.iter().map(|(cert, key)| Identity::from_pem(cert, &key.0));
        endpoint = endpoint.tls_config(identity.fold(trusting, TlsOptions::identity))?;
    }
    Ok(Channel::Tonic(endpoint.connect_lazy()))
}
