//! What a client of etcd keeps between requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use tokio_util::task::AbortOnDropHandle;

use super::compaction_lag::CompactionLag;
use super::history::{self, History};
use super::keys::Keys;
use super::member::Member;
use super::padding::Padding;
use super::session;
use super::usage::Usage;
use crate::config::{Cluster, Config};
use crate::store::credentials::Credentials;
use crate::store::host::Host;
use crate::store::probe::DirectHost;
use crate::store::shared_connection::SharedConnection;

pub(crate) struct Etcd {
    pub(super) connection: Arc<SharedConnection<Arc<Member>>>,
    pub(super) history: History,
    pub(super) usage: Usage,
    pub(super) padding: Padding,
    pub(super) compaction_lag: CompactionLag,
    pub(super) direct_host: DirectHost,
    _compactor: Option<AbortOnDropHandle<()>>,
    pub(super) keys: Keys,
    pub(super) max_txn_ops: usize,
    /// The highest revision in any reply so far. If a member is behind this revision, a read is repeated through the
    /// leader.
    pub(super) seen: Arc<AtomicI64>,
}

impl Etcd {
    pub(crate) fn start(hosts: &[Host], cluster: &Cluster, config: &Config, credentials: Credentials) -> Self {
        let (connection, reporter) = SharedConnection::new(config.request_timeout);
        let (connection, keys) = (Arc::new(connection), Keys::new(&cluster.root));
        let direct_host = DirectHost { host: hosts[0].clone(), tls: credentials.tls.clone() };
        let seen = Arc::<AtomicI64>::default();
        let renewer = session::Renewer::new(keys.node(""), config.session_timeout, seen.clone(), reporter);
        tokio::spawn(renewer.keep(hosts.to_vec(), credentials));
        let compactor = config.compact.map(|age| history::compact_regularly(connection.clone(), keys.node(""), age));
        Self {
            connection,
            history: History::new(config),
            usage: Usage::new(config.quota),
            padding: Padding::new(keys.node("/padding")),
            compaction_lag: CompactionLag::new(config.request_timeout),
            direct_host,
            _compactor: compactor.map(|task| AbortOnDropHandle::new(tokio::spawn(task))),
            keys,
            max_txn_ops: config.max_txn_ops,
            seen,
        }
    }

    /// Records the revision of a reply in `seen`, and returns that revision.
    pub(super) fn observe(&self, header: Option<&etcd_client::ResponseHeader>) -> i64 {
        let revision = header.map_or(0, etcd_client::ResponseHeader::revision);
        self.seen.fetch_max(revision, Ordering::SeqCst);
        revision
    }
}
