//! Finds the bodies, results, index nodes and digests whose message was removed by hand.

use std::collections::BTreeSet;
use std::time::Duration;

use super::auditor::{Auditor, REPAIR};
use crate::base::Result;
use crate::maintenance::{ReapLimits, Reaper};
use crate::message::Pointer;
use crate::schema::layout::shards;
use crate::schema::{QueueId, Uid};
use crate::store::{Freshness, Op, Path};

/// The UIDs of the messages that have nodes apart from the message's own.
#[derive(Default)]
pub(super) struct Parts {
    pub bodies: BTreeSet<Uid>,
    /// The messages that have a result, a list of parents or an index node.
    others: BTreeSet<Uid>,
}

impl Auditor<'_> {
    pub(super) async fn shards(&mut self, parent: &Path) -> Result<Vec<Path>> {
        let possible: BTreeSet<Path> = shards(parent).collect();
        self.names(parent, |name| Some(parent.join(name)).filter(|shard| possible.contains(shard))).await
    }

    pub(super) async fn list_parts(&mut self, queue: QueueId) -> Result<Parts> {
        let mut parts = Parts::default();
        for shard in self.shards(&queue.bodies()).await? {
            let parse = |name: &str| {
                name.strip_suffix("-result")
                    .or(name.strip_suffix("-parents"))
                    .map_or(Uid::parse(name).zip(Some(true)), |uid| Uid::parse(uid).zip(Some(false)))
            };
            for (uid, is_body) in self.names(&shard, parse).await? {
                if is_body {
                    parts.bodies.insert(uid)
                } else {
                    parts.others.insert(uid)
                };
            }
        }
        for shard in self.shards(&queue.indexes()).await? {
            parts.others.extend(self.names(&shard, Uid::parse).await?);
        }
        Ok(parts)
    }

    /// Finds the parts whose message is gone. A message that the recount has not `seen` may only have moved, so each is
    /// checked again.
    pub(super) async fn check_parts(&mut self, queue: QueueId, parts: &Parts, seen: &BTreeSet<Uid>) -> Result<()> {
        let (mut strays, mut is_repaired) = (Vec::new(), true);
        let unseen: Vec<Uid> = parts.bodies.union(&parts.others).filter(|uid| !seen.contains(uid)).copied().collect();
        for uid in unseen {
            let deletes = self.ctx.retry_transient(|| self.stray_parts(queue, uid)).await?;
            if !deletes.is_empty() {
                strays.push(deletes[0].path().clone());
                is_repaired &= self.is_repaired_by(&deletes).await?;
            }
        }
        self.add_finding_for_paths(
            "payloads",
            "payloads or index nodes whose message is gone",
            &strays,
            REPAIR,
            is_repaired,
        );
        Ok(())
    }

    /// The steps that delete the parts of `uid`, or no steps if its message may still exist. A message that has moved has
    /// an index node, and one snapshot shows whether the message is where that node says.
    async fn stray_parts(&self, queue: QueueId, uid: Uid) -> Result<Vec<Op>> {
        let (store, paths) =
            (&self.ctx.store, [queue.index(uid), queue.body(uid), queue.result(uid), queue.parents(uid)]);
        let index = store.read(&paths[0], Freshness::Monotonic).await?;
        let dir = match index.as_ref().map(|index| Pointer::decode(&paths[0], index)) {
            Some(Ok((now_at, _))) => Some(queue.bucket(now_at.origin).messages),
            Some(Err(_)) => return Ok(Vec::new()),
            None => None,
        };
        let snapshot = store.snapshot(&paths, dir.as_slice(), Freshness::Monotonic).await?;
        let is_there = snapshot.dirs.iter().flatten().any(|child| child.name.starts_with(&uid.to_string()));
        if is_there || snapshot.nodes[0] != index {
            return Ok(Vec::new());
        }
        let mut deletes: Vec<Op> = paths
            .iter()
            .zip(snapshot.nodes)
            .filter_map(|(path, node)| Some(Op::Delete { path: path.clone(), version: Some(node?.version) }))
            .collect();
        // An import can write a body ahead of its message, and writes an index node with the body. So the deletes require
        // that there is still no index node.
        if !deletes.is_empty()
            && index.is_none()
            && store.read(&paths[0].parent(), Freshness::Monotonic).await?.is_some()
        {
            deletes.push(Op::Absent { path: paths[0].clone() });
        }
        Ok(deletes)
    }

    pub(super) async fn check_digests(&mut self, queue: QueueId, seen: BTreeSet<Uid>) -> Result<()> {
        let limits = ReapLimits { max_digests: u64::MAX, max_time: Duration::MAX, min_age: Duration::ZERO };
        let strays = Reaper::for_audit(queue, seen, self.repairs).run_once(self.ctx, &limits).await?.orphaned;
        if strays > 0 {
            let problem = format!("titles or other digests still taken by messages that are gone: {strays}");
            self.add_finding("digests", problem, REPAIR, self.repairs);
        }
        Ok(())
    }
}
