//! The store on etcd. A tree is laid over its flat keys, and a lease is the session.

mod errors;
mod history;
mod keys;
mod member;
mod metrics;
mod padding;
mod read;
mod refusals;
mod room;
mod session;
mod write;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use etcd_client::{GetOptions, WatchFilterType, WatchOptions, WatchResponse};
use futures::FutureExt;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use self::history::History;
use self::keys::Keys;
use self::member::Member;
use self::padding::Padding;
use self::room::Room;
use super::credentials::Credentials;
use super::keeper::Keeper;
use super::probe::{Greeter, field, seconds_ahead};
use super::{
    Child, CommitError, Committed, Description, Freshness, Host, Load, Op, Path, Session, Snapshot, Space, Store,
    Target, Version, Watch, in_order,
};
use crate::config::{Cluster, Config, Server};
use crate::error::{Error, ErrorKind, Result};

/// The server takes 1.5 MiB; the rest is a margin for its own framing.
const MAX_REQUEST_BYTES: usize = 1400 * 1024;

pub(super) struct Etcd {
    keeper: Arc<Keeper<Arc<Member>>>,
    history: History,
    room: Room,
    padding: Padding,
    greeter: Greeter,
    _compactor: Option<AbortOnDropHandle<()>>,
    keys: Keys,
    max_txn_ops: usize,
    /// The highest revision in any reply. A member that is behind it may not answer a read by itself.
    seen: Arc<AtomicI64>,
}

impl Etcd {
    pub(super) fn start(hosts: &[Host], cluster: &Cluster, config: &Config, credentials: Credentials) -> Self {
        let (keeper, reporter) = Keeper::new(config.request_timeout);
        let (keeper, keys) = (Arc::new(keeper), Keys::new(&cluster.root));
        let greeter = Greeter { host: hosts[0].clone(), tls: credentials.tls.clone() };
        let seen = Arc::<AtomicI64>::default();
        let renewer = session::Renewer::new(keys.node(""), config.session_timeout, seen.clone(), reporter);
        tokio::spawn(renewer.keep(hosts.to_vec(), credentials));
        let compactor = config.compact.map(|age| history::compact_regularly(keeper.clone(), keys.node(""), age));
        Self {
            keeper,
            history: History::new(config),
            room: Room::new(config.quota),
            padding: Padding::new(keys.node("/padding")),
            greeter,
            _compactor: compactor.map(|task| AbortOnDropHandle::new(tokio::spawn(task))),
            keys,
            max_txn_ops: config.max_txn_ops,
            seen,
        }
    }

    async fn arm(&self, member: &Member, target: &Target) -> Result<Watch> {
        let (key, options) = match target {
            Target::Node(path) => (self.keys.of(path), WatchOptions::new()),
            Target::Children(dir) => (self.keys.children(dir), WatchOptions::new().with_prefix()),
            Target::Additions(dir) => {
                (self.keys.children(dir), WatchOptions::new().with_prefix().with_filters([WatchFilterType::NoDelete]))
            }
        };
        let prefix = matches!(target, Target::Additions(_)).then_some(key.len());
        let mut stream = member.watch.clone().watch(&*key, Some(options)).await.map_err(|e| member.failed(e))?;
        match stream.message().await.map_err(|error| member.failed(error))? {
            Some(reply) if reply.created() && !reply.canceled() => {
                self.observe(reply.header());
                // An event, a cancellation and a broken stream all mean: look again.
                Ok(async move { added(stream.message().await.ok().flatten(), prefix) }.boxed())
            }
            reply => match reply.as_ref().map_or("the stream ended", |reply| reply.cancel_reason()) {
                // etcd can say "permission denied" to a watch whose token has lapsed. A read of the same keys tells
                // the two apart, and if the read is allowed then only the token was at fault.
                reason if errors::is_about_access(reason) => {
                    let one = GetOptions::new().with_keys_only().with_limit(1);
                    let same_keys = if !matches!(target, Target::Node(_)) { one.with_prefix() } else { one };
                    member.kv.clone().get(key, Some(same_keys)).await.map_err(|error| member.failed(error))?;
                    Err(Error::new(ErrorKind::LoginFailed, format_args!("etcd refused a watch: {reason}")))
                }
                reason => Err(Error::unavailable(format_args!("etcd did not start a watch: {reason}"))),
            },
        }
    }

    /// Notes the revision of a reply, and returns it.
    fn observe(&self, header: Option<&etcd_client::ResponseHeader>) -> i64 {
        let revision = header.map_or(0, etcd_client::ResponseHeader::revision);
        self.seen.fetch_max(revision, Ordering::SeqCst);
        revision
    }
}

#[async_trait]
impl Store for Etcd {
    async fn transact(&self, ops: &[Op], then_read: &[Path]) -> Result<Committed, CommitError> {
        let size = write::Size::of(&self.keys, ops, then_read);
        self.room.note_written(size.bytes);
        let transact = |member: Arc<Member>| async move {
            let write = member.authorised(|| self.write(&member, ops, then_read));
            tokio::join!(biased; write, self.padding.follow(&member, size)).0
        };
        self.keeper.call(transact).await?
    }

    fn fits(&self, load: Load) -> bool {
        load.bytes <= MAX_REQUEST_BYTES && write::fits(load, self.max_txn_ops)
    }

    fn next_version(&self, _: Version) -> Option<Version> {
        None
    }

    fn reuses_versions(&self) -> bool {
        false
    }

    async fn snapshot(&self, nodes: &[Path], dirs: &[Path], freshness: Freshness) -> Result<Snapshot> {
        let read =
            |member: Arc<Member>| async move { member.authorised(|| self.read(&member, nodes, dirs, freshness)).await };
        self.keeper.call(read).await?
    }

    async fn count(&self, dirs: &[Path]) -> Result<Vec<usize>> {
        self.keeper.call(|member| async move { member.authorised(|| self.count_on(&member, dirs)).await }).await?
    }

    /// Each watch starts from now. One from an earlier revision would wait for the server's catch-up loop, and could
    /// have been compacted away.
    async fn watch(&self, target: Target) -> Result<Watch> {
        let arm = |member: Arc<Member>| async move { member.authorised(|| self.arm(&member, &target)).await };
        self.keeper.watch(arm).await
    }

    /// Keys carry no time, so the node names a lease that nobody renews. A change of leader only prolongs it.
    async fn stamp(&self, path: &Path, age: Duration) -> Result<bool> {
        let store: &dyn Store = self;
        if let Some(left) = self.stamp_left(path, age).await? {
            return Ok(left.is_zero());
        }
        let grant = |member: Arc<Member>| async move { member.grant(age).await };
        let lease = self.keeper.call(grant).await??.id();
        let create = Op::Create { path: path.clone(), data: lease.to_be_bytes().to_vec().into() };
        Ok(store.try_commit(&[create]).await? && age.is_zero())
    }

    async fn stamp_left(&self, path: &Path, _: Duration) -> Result<Option<Duration>> {
        let Some(node) = <dyn Store>::read(self, path, Freshness::Latest).await? else { return Ok(None) };
        let lease = node.data.as_ref().try_into().map_or(0, i64::from_be_bytes);
        let ask = |member: Arc<Member>| async move {
            let ask =
                || async { member.client.lease_client().time_to_live(lease, None).await.map_err(|e| member.failed(e)) };
            member.authorised(ask).await
        };
        let reply = self.keeper.call(ask).await??;
        // What is left is rounded down, and only a lease that is gone has no grant.
        Ok(Some(if reply.granted_ttl() > 0 {
            Duration::from_secs(reply.ttl().max(0) as u64 + 1)
        } else {
            Duration::ZERO
        }))
    }

    async fn describe(&self, spare: &Path) -> Result<Description> {
        let (asked, reply) = (SystemTime::now(), self.greeter.greet(Server::Etcd).await);
        // It is rounded down to the second.
        let date = field(&reply, "Date:").and_then(|date| httpdate::parse_http_date(date).ok());
        let clock_ahead_s = date.map(|date| seconds_ahead(date, asked) + 0.5);
        let ask = |member: Arc<Member>| async move {
            let status = room::status(&member).await?;
            Ok(Description {
                version: status.as_ref().map(|status| status.version().to_owned()),
                is_leader: status.and_then(|status| Some(status.header()?.member_id() == status.leader())),
                clock_ahead_s,
                is_compacted: Some(history::is_compacted(&member, &self.keys.node(spare.as_str()), 1).await?),
                may_compact: Some(history::may_compact(&member).await?),
            })
        };
        self.keeper.call(ask).await?
    }

    async fn space(&self, freshness: Freshness) -> Result<Option<Space>> {
        self.keeper.call(|member| async move { self.space_on(&member, freshness).await }).await?
    }

    /// Its quota bounds it. Where its use cannot be seen, only the budget keeps a backlog within that.
    async fn default_budget(&self) -> Result<Option<u64>> {
        if self.room.is_use_told() {
            return Ok(None);
        }
        Ok(self.space(Freshness::Monotonic).await?.filter(|space| space.is_use_estimated).map(|space| space.quota / 4))
    }

    /// The root is only a prefix of the keys.
    async fn create_root(&self) -> Result<()> {
        Ok(())
    }

    fn session(&self) -> watch::Receiver<Session> {
        self.keeper.session()
    }

    fn replace_session(&self) {
        self.keeper.replace_session();
    }

    async fn close(&self) {
        self.keeper.close().await;
    }
}

/// The keys that a watch's reply shows being created, if it watches the children under `prefix`.
fn added(reply: Option<WatchResponse>, prefix: Option<usize>) -> Vec<Child> {
    let Some((reply, prefix)) = reply.zip(prefix) else { return Vec::new() };
    let created = reply.events().iter().filter_map(|event| event.kv()).filter(|key| key.version() == 1);
    in_order(created.map(|key| read::child(key, prefix)))
}
