//! The store on etcd. The tree is mapped onto etcd's flat keys, and a lease serves as the session.

mod compaction_lag;
mod errors;
mod history;
mod keys;
mod member;
mod metrics;
mod padding;
mod read;
mod refusals;
mod session;
mod size;
mod space;
mod state;
mod usage;
mod watching;
mod write;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::sync::watch;

use self::member::Member;
use super::load::Load;
use super::path::Path;
use super::probe::{field, seconds_ahead};
use super::session::Session;
use super::txn::{CommitError, Committed, Op};
use super::{Description, Freshness, Snapshot, Space, Store, Target, Version, Watch};
use crate::base::Result;
use crate::config::Server;

pub(super) use self::state::Etcd;

/// The server accepts requests of up to 1.5 MiB. The difference is a margin for the server's own framing.
const MAX_REQUEST_BYTES: usize = 1400 * 1024;

#[async_trait]
impl Store for Etcd {
    async fn transact(&self, ops: &[Op], then_read: &[Path]) -> Result<Committed, CommitError> {
        let size = size::Size::of(&self.keys, ops, then_read);
        self.usage.record_written(size.bytes);
        let transact = |member: Arc<Member>| async move {
            let write = member.authorised(|| self.write(&member, ops, then_read));
            tokio::join!(biased; write, self.padding.follow(&member, size)).0
        };
        self.connection.call(transact).await?
    }

    fn fits(&self, load: Load) -> bool {
        load.bytes <= MAX_REQUEST_BYTES && size::fits(load, self.max_txn_ops)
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
        self.connection.call(read).await?
    }

    async fn count(&self, dirs: &[Path]) -> Result<Vec<usize>> {
        self.connection.call(|member| async move { member.authorised(|| self.count_on(&member, dirs)).await }).await?
    }

    /// Each watch starts from the present revision. A watch from an earlier revision would wait for the server's catch-up
    /// loop, and that revision might have been compacted away.
    async fn watch(&self, target: Target) -> Result<Watch> {
        let arm = |member: Arc<Member>| async move { member.authorised(|| self.arm(&member, &target)).await };
        self.connection.watch(arm).await
    }

    /// etcd's keys have no timestamps, so a stamp holds the id of a lease that lasts for `age` and that nobody renews. A
    /// change of leader can only prolong the lease.
    async fn stamp(&self, path: &Path, age: Duration) -> Result<bool> {
        let store: &dyn Store = self;
        if let Some(left) = self.stamp_left(path, age).await? {
            return Ok(left.is_zero());
        }
        let grant = |member: Arc<Member>| async move { member.grant(age).await };
        let lease = self.connection.call(grant).await??.id();
        let create = Op::Create { path: path.clone(), data: lease.to_be_bytes().to_vec().into() };
        Ok(store.try_commit(&[create]).await?.is_committed() && age.is_zero())
    }

    async fn stamp_left(&self, path: &Path, _: Duration) -> Result<Option<Duration>> {
        let Some(node) = <dyn Store>::read(self, path, Freshness::Latest).await? else { return Ok(None) };
        let lease = node.data.as_ref().try_into().map_or(0, i64::from_be_bytes);
        let ask = |member: Arc<Member>| async move {
            let ask =
                || async { member.client.lease_client().time_to_live(lease, None).await.map_err(|e| member.failed(e)) };
            member.authorised(ask).await
        };
        let reply = self.connection.call(ask).await??;
        // etcd rounds the remaining time down. The granted TTL is zero only if the lease is gone.
        Ok(Some(if reply.granted_ttl() > 0 {
            Duration::from_secs(reply.ttl().max(0) as u64 + 1)
        } else {
            Duration::ZERO
        }))
    }

    async fn describe(&self, spare: &Path) -> Result<Description> {
        let (asked, reply) = (SystemTime::now(), self.direct_host.greet(Server::Etcd).await);
        // The header is rounded down to the second, so half a second is added.
        let date = field(&reply, "Date:").and_then(|date| httpdate::parse_http_date(date).ok());
        let clock_ahead_s = date.map(|date| seconds_ahead(date, asked) + 0.5);
        let ask = |member: Arc<Member>| async move {
            let status = space::status(&member).await?;
            Ok(Description {
                version: status.as_ref().map(|status| status.version().to_owned()),
                is_leader: status.and_then(|status| Some(status.header()?.member_id() == status.leader())),
                clock_ahead_s,
                is_compacted: Some(history::is_compacted(&member, &self.keys.node(spare.as_str()), 1).await?),
                may_compact: Some(history::may_compact(&member).await?),
            })
        };
        self.connection.call(ask).await?
    }

    async fn space(&self, freshness: Freshness) -> Result<Option<Space>> {
        self.connection.call(|member| async move { self.space_on(&member, freshness).await }).await?
    }

    async fn let_catch_up(&self) {
        let _ = self.connection.call(|member| async move { self.compaction_lag.wait(&member).await }).await;
    }

    async fn is_far_from_full(&self) -> Result<bool> {
        self.connection.call(|member| async move { self.is_under_half_of_any_quota(&member).await }).await?
    }

    /// etcd's quota normally limits a root, so no budget is needed. But if this client cannot see how full etcd is, only a
    /// budget keeps a backlog within the quota.
    async fn default_budget(&self) -> Result<Option<u64>> {
        if self.usage.is_use_told() {
            return Ok(None);
        }
        Ok(self.space(Freshness::Monotonic).await?.filter(|space| space.is_use_estimated).map(|space| space.quota / 4))
    }

    /// The root is only a prefix of the keys.
    async fn create_root(&self) -> Result<()> {
        Ok(())
    }

    fn session(&self) -> watch::Receiver<Session> {
        self.connection.session()
    }

    fn replace_session(&self) {
        self.connection.replace_session();
    }

    async fn close(&self) {
        self.connection.close().await;
    }
}
