//! The transactions by which an owner registers, and later shows that it is still alive.

use crate::base::{Error, ErrorKind, Result};
use crate::counts::LaneCounts;
use crate::schema::{OwnerId, OwnerRecord, codec, create_top_dirs};
use crate::store::{Attempt, CommitError, Freshness, Op, Path, Store, Version};

/// Creates the record, the ephemeral node and the lanes, and returns the lanes' versions.
///
/// Within one session, this can be repeated with the same id and record. A copy of the request that arrives late then
/// finds that the nodes exist, or that the session is over.
pub(super) async fn register(store: &(dyn Store + 'static), id: OwnerId, record: &OwnerRecord) -> Result<Vec<Version>> {
    let lanes: Vec<Path> = record.lanes(id).collect();
    let mut ops = vec![Op::Create { path: id.record(), data: codec::encode(record) }];
    ops.extend([Op::Ephemeral { path: id.alive(record.revision) }, Op::create_dir(id.index_mark())]);
    ops.extend(lanes.iter().map(|path| Op::Create { path: path.clone(), data: LaneCounts::default().encode(0) }));
    match store.commit(&ops).await {
        Ok(committed) => Ok(vec![committed.created; lanes.len()]),
        Err(CommitError::NotApplied(error) | CommitError::Unknown(error)) => Err(error),
        Err(CommitError::Conflict) => {
            let nodes = store.read_all(&lanes, Freshness::Latest).await?;
            if let Some(versions) = nodes.into_iter().map(|node| Some(node?.version)).collect() {
                return Ok(versions);
            }
            create_top_dirs(store).await?;
            Err(Error::new(ErrorKind::Unavailable, "the root was not set up"))
        }
    }
}

/// Rewrites the record and replaces the ephemeral node, which ends every orphan monitor's wait for this owner. Returns the
/// new revision, or `None` if the owner has been fenced.
pub(super) async fn reassert(store: &(dyn Store + 'static), id: OwnerId, record: &OwnerRecord) -> Result<Option<u64>> {
    let path = id.record();
    let ([Some(node)], [stamps]) = store.view([path.clone()], [path.clone()], Freshness::Latest).await? else {
        return Ok(None);
    };
    let Some(old) = codec::or_report(codec::decode::<OwnerRecord>(&path, &node)).filter(|old| !old.is_fenced) else {
        return Ok(None);
    };
    let revision = old.revision.wrapping_add(1);
    let data = codec::encode(&OwnerRecord { revision, ..record.clone() });
    let mut ops = vec![Op::Update { path: path.clone(), data, version: Some(node.version) }];
    ops.push(Op::Ephemeral { path: id.alive(revision) });
    // The ephemeral node of the last session may still exist.
    let old_alive = store.read(&id.alive(old.revision), Freshness::Monotonic).await?.map(|_| id.alive(old.revision));
    let stale = stamps
        .iter()
        .filter(|child| OwnerId::is_stamp(&child.name))
        .map(|stamp| path.join(&stamp.name))
        .chain(old_alive);
    ops.extend(stale.map(|path| Op::DeleteOwned { path }));
    match store.try_commit(&ops).await? {
        Attempt::Committed => Ok(Some(revision)),
        Attempt::Conflict => Err(Error::unavailable("this client's registration changed while it was being rewritten")),
    }
}
