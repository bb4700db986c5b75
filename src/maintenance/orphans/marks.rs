//! Maintains the owners' marks and the `crowd` node. A *mark* is an owner's node in `indexed`, or a lane's node in
//! `open`. While the `crowd` node exists, a queue is counted from the marks alone, without listing the owners.
//!
//! A client of version 0.1.0 makes no marks, and leaves behind the marks of any owner that it recovers.

use std::collections::BTreeSet;

use crate::base::Result;
use crate::commit::sizing;
use crate::context::Context;
use crate::schema::{OwnerId, codec, layout};
use crate::store::{Child, Freshness, Node, Op};

/// The notice is created when the owners exceed this many times the threshold of a crowd, and removed at half that
/// number.
const LARGE: usize = 4;

#[derive(Clone, PartialEq, prost::Message)]
struct NoticeRecord {
    #[prost(uint64, tag = "1")]
    owners: u64,
}

/// The `crowd` node, as it was read. If it exists, the root has a large crowd, in which every owner had its mark at the
/// last review.
pub(super) struct CrowdNotice(Option<Node>);

impl CrowdNotice {
    pub(super) async fn read(ctx: &Context) -> Result<Self> {
        ctx.store.read(&layout::crowd(), Freshness::Monotonic).await.map(Self)
    }

    /// About how many owners there are, or 0 if there is no notice.
    pub(super) fn owners(&self) -> usize {
        let record =
            self.0.as_ref().map(|node| codec::or_report(codec::decode::<NoticeRecord>(&layout::crowd(), node)));
        record.map_or(0, |record| record.map_or(1, |record| record.owners.max(1) as usize))
    }

    fn is_warranted(&self, ctx: &Context, owners: usize) -> bool {
        owners > ctx.crowd.owners * if self.0.is_some() { LARGE / 2 } else { LARGE }
    }

    pub(super) fn is_outdated(&self, ctx: &Context, owners: usize) -> bool {
        match self.0 {
            Some(_) => !self.is_warranted(ctx, owners) || owners.abs_diff(self.owners()) > owners / 2,
            None => self.is_warranted(ctx, owners),
        }
    }
}

/// Compares the owners with the marks, removes stale marks, and creates, updates or removes the notice.
pub(super) async fn review(ctx: &Context, notice: &CrowdNotice) -> Result<()> {
    let dirs = [layout::owners(), layout::indexed_owners(), layout::open_lanes()];
    let ([], [owners, indexed, open]) = ctx.store.view([], dirs.clone(), Freshness::Monotonic).await?;
    let ids = |listing: &[Child]| BTreeSet::from_iter(listing.iter().filter_map(|child| OwnerId::parse(&child.name)));
    let (owners, path) = (ids(&owners), layout::crowd());
    let is_warranted = notice.is_warranted(ctx, owners.len()) && owners.is_subset(&ids(&indexed));
    let data = codec::encode(&NoticeRecord { owners: owners.len() as u64 });
    let change = match &notice.0 {
        None => is_warranted.then_some(Op::Create { path, data }),
        Some(_) if !is_warranted => Some(Op::Delete { path, version: None }),
        Some(node) => {
            notice.is_outdated(ctx, owners.len()).then_some(Op::Update { path, data, version: Some(node.version) })
        }
    };
    if let Some(change) = change {
        tracing::debug!(owners = owners.len(), is_given = is_warranted, "changing the notice of a large crowd");
        ctx.store.try_commit(&[change]).await?;
    }

    let is_stale =
        |name: &&String| name.split('-').next().and_then(OwnerId::parse).is_some_and(|id| !owners.contains(&id));
    // The lanes' marks are deleted first, because only a stale mark in `indexed` makes a client start another review.
    let stale = [(&dirs[2], &open), (&dirs[1], &indexed)]
        .into_iter()
        .flat_map(|(dir, marks)| marks.iter().map(|mark| &mark.name).filter(is_stale).map(|name| dir.join(name)));
    let deletes = Vec::from_iter(stale.take(sizing::deletes_at_once(&*ctx.store)).map(|path| Op::DeleteOwned { path }));
    if !deletes.is_empty() {
        ctx.store.try_commit(&deletes).await?;
    }
    Ok(())
}
