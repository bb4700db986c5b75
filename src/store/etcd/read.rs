//! Snapshots as etcd transactions that only read, and so bypass the raft log.

use std::sync::atomic::Ordering;

use etcd_client::{GetOptions, KeyValue, Txn, TxnOp, TxnOpResponse, TxnResponse};
use futures::future::try_join_all;

use super::member::Member;
use super::size::POSITION_BITS;
use super::state::Etcd;
use crate::base::Result;
use crate::store::path::Path;
use crate::store::{Child, Freshness, Node, Snapshot, Version, appended_number, in_order};

impl Etcd {
    pub(super) async fn read(
        &self,
        member: &Member,
        nodes: &[Path],
        dirs: &[Path],
        freshness: Freshness,
    ) -> Result<Snapshot> {
        let get = |index: usize, options: GetOptions| match nodes.get(index) {
            Some(node) => TxnOp::get(self.keys.of(node), Some(options)),
            None => {
                let prefix = self.keys.children(&dirs[index - nodes.len()]);
                TxnOp::get(prefix, Some(options.with_prefix().with_keys_only()))
            }
        };
        let mut found = self.get_all(member, nodes.len() + dirs.len(), get, freshness).await?.into_iter().map(keys_of);
        let nodes = found.by_ref().take(nodes.len()).map(|mut keys| keys.pop().map(node)).collect();
        let listing = |(keys, dir): (Vec<KeyValue>, &Path)| {
            let prefix = self.keys.children(dir).len();
            in_order(keys.iter().map(|key| child(key, prefix)))
        };
        Ok(Snapshot { nodes, dirs: found.zip(dirs).map(listing).collect() })
    }

    pub(super) async fn count_on(&self, member: &Member, dirs: &[Path]) -> Result<Vec<usize>> {
        let get = |index: usize, options: GetOptions| {
            TxnOp::get(self.keys.children(&dirs[index]), Some(options.with_prefix().with_count_only()))
        };
        let count = |reply| if let TxnOpResponse::Get(found) = reply { found.count() as usize } else { 0 };
        Ok(self.get_all(member, dirs.len(), get, Freshness::Monotonic).await?.into_iter().map(count).collect())
    }

    /// Makes `total` reads, all as of one revision, and returns the replies. `get` builds the read with a given index.
    async fn get_all(
        &self,
        member: &Member,
        total: usize,
        get: impl Fn(usize, GetOptions) -> TxnOp,
        freshness: Freshness,
    ) -> Result<Vec<TxnOpResponse>> {
        let piece = |start: usize, options: GetOptions| {
            let gets = (start..total.min(start + self.max_txn_ops)).map(|index| get(index, options.clone()));
            self.send(member, gets.collect())
        };
        let local = GetOptions::new().with_serializable();

        let seen = self.seen.load(Ordering::SeqCst);
        let mut first =
            piece(0, if freshness == Freshness::Latest { GetOptions::new() } else { local.clone() }).await?;
        if self.observe(first.header()) < seen {
            first = piece(0, GetOptions::new()).await?;
            if self.observe(first.header()) < seen {
                // The whole cluster is behind, so it may have been restored from a backup.
                member.check_now.notify_one();
            }
        }
        // A nested transaction would hold more reads, but would go through raft. So the remaining reads are sent in further
        // transactions, at the revision of the first.
        let at_revision = local.with_revision(self.observe(first.header()));
        let rest = (0..total).step_by(self.max_txn_ops).skip(1).map(|start| piece(start, at_revision.clone()));
        let rest = try_join_all(rest).await?;
        Ok(std::iter::once(&first).chain(&rest).flat_map(TxnResponse::op_responses).collect())
    }

    async fn send(&self, member: &Member, gets: Vec<TxnOp>) -> Result<TxnResponse> {
        member.kv.clone().txn(Txn::new().and_then(gets)).await.map_err(|error| member.failed(error))
    }
}

pub(super) fn keys_of(response: TxnOpResponse) -> Vec<KeyValue> {
    match response {
        TxnOpResponse::Get(mut found) => found.take_kvs(),
        _ => Vec::new(),
    }
}

pub(super) fn node(key: KeyValue) -> Node {
    // A key's own `version` restarts when the key is created again, so the revision, which never restarts, is used instead.
    let revision = key.mod_revision();
    Node { data: key.into_key_value().1.into(), version: Version(revision), commit: revision as u64 }
}

pub(super) fn child(key: &KeyValue, prefix: usize) -> Child {
    let name = String::from_utf8_lossy(&key.key()[prefix..]).into_owned();
    let position = appended_number(&name) % (1 << POSITION_BITS);
    Child { order: (key.create_revision() as u64) << POSITION_BITS | position, name }
}
