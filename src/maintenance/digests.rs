//! The reaper, which removes expired digests, and digests and run locks whose message was removed by hand. Every other
//! digest or run lock is deleted in the same transaction as its message.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::base::Result;
use crate::commit::sizing;
use crate::context::Context;
use crate::counts::add_to_totals;
use crate::lookup::locate;
use crate::message::{Pointer, Row, RunLock, Tally};
use crate::schema::{QueueId, Uid, codec};
use crate::store::{Freshness, Node, Op, Path};

/// Limits on one pass of the reaper, which removes stale digests. A digest is the record by which a unique message keeps
/// its duplicates out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReapLimits {
    /// The most digests to examine. The default is 1,000.
    pub max_digests: u64,
    /// The longest that a pass may run. The default is 1 s. A pass always examines at least one digest.
    pub max_time: Duration,
    /// How old a digest must be before it is removed because its message is gone. The default is 1 minute.
    pub min_age: Duration,
}

impl Default for ReapLimits {
    fn default() -> Self {
        Self { max_digests: 1000, max_time: Duration::from_secs(1), min_age: Duration::from_secs(60) }
    }
}

/// What one pass of the reaper did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reaped {
    /// Digests examined.
    pub examined: u64,
    /// Digests removed because their period of uniqueness was over.
    pub expired: u64,
    /// Digests and run locks removed because their message was gone. A run lock keeps equal messages from running at the
    /// same time.
    pub orphaned: u64,
    /// Whether the pass reached the last digest. If not, the next pass continues from where this pass stopped.
    pub is_finished: bool,
}

/// The reaper's bookmark: the last digest examined, from which the next pass continues.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, prost::Message)]
struct ReaperPosition {
    #[prost(string, tag = "1")]
    shard: String,
    #[prost(string, tag = "2")]
    digest: String,
}

/// The names in a directory of shards or digests, sorted.
pub(crate) async fn sorted_names(ctx: &Context, dir: &Path) -> Result<Vec<String>> {
    let mut names: Vec<String> =
        ctx.store.list(dir, Freshness::Monotonic).await?.into_iter().map(|child| child.name).collect();
    names.sort_unstable();
    Ok(names)
}

/// Makes one pass, starting at the stored bookmark, and stores where the pass stopped.
pub(crate) async fn reap(ctx: &Context, queue: QueueId, limits: &ReapLimits) -> Result<Reaped> {
    let path = queue.reaper();
    let stored = ctx.store.read(&path, Freshness::Monotonic).await?;
    let bookmark = stored.as_ref().and_then(|node| codec::decode(&path, node).ok()).unwrap_or_default();
    let mut reaper = Reaper::at(queue, bookmark);
    let reaped = reaper.run_once(ctx, limits).await?;
    let data = codec::encode(&reaper.bookmark);
    let save_bookmark = match (stored, reaped.is_finished) {
        (None, true) => return Ok(reaped),
        (None, false) => Op::Create { path, data },
        (Some(_), true) => Op::Delete { path, version: None },
        (Some(_), false) => Op::Update { path, data, version: None },
    };
    ctx.store.try_commit(&[Op::exists(queue.wake()), save_bookmark]).await?;
    Ok(reaped)
}

/// A walk over one queue's digests. It keeps its bookmark in memory, so that a consumer with nothing to reap writes
/// nothing.
pub(crate) struct Reaper {
    queue: QueueId,
    bookmark: ReaperPosition,
    /// For an audit: the messages that are known to exist.
    seen: BTreeSet<Uid>,
    /// For an audit without repairs: count the stale digests, but do not remove them.
    only_counts: bool,
}

impl Reaper {
    /// Starts at a random shard, so that short-lived consumers still cover all the shards between them.
    pub(crate) fn new(ctx: &Context, queue: QueueId) -> Self {
        Self::at(queue, ReaperPosition { shard: format!("{:02x}", ctx.env.random() as u8), digest: String::new() })
    }

    pub(crate) fn for_audit(queue: QueueId, seen: BTreeSet<Uid>, repairs: bool) -> Self {
        Self { seen, only_counts: !repairs, ..Self::at(queue, ReaperPosition::default()) }
    }

    fn at(queue: QueueId, bookmark: ReaperPosition) -> Self {
        Self { queue, bookmark, seen: BTreeSet::new(), only_counts: false }
    }

    pub(crate) async fn run_once(&mut self, ctx: &Context, limits: &ReapLimits) -> Result<Reaped> {
        let (start, mut reaped) = (Instant::now(), Reaped::default());
        // Time is checked only before a further read, so that a short pass still deals with the digests that it has
        // already read.
        let is_spent = |examined: u64, would_read: bool| {
            examined > 0 && (examined >= limits.max_digests || would_read && start.elapsed() >= limits.max_time)
        };
        for shard in sorted_names(ctx, &self.queue.digests()).await? {
            if shard < self.bookmark.shard {
                continue;
            }
            let dir = self.queue.digests().join(&shard);
            let mut names = sorted_names(ctx, &dir).await?;
            names.retain(|name| (&shard, name) > (&self.bookmark.shard, &self.bookmark.digest));
            for names in names.chunks(sizing::items_at_once(&*ctx.store, sizing::CONDITIONAL_STEP)) {
                let paths: Vec<Path> = names.iter().map(|name| dir.join(name)).collect();
                let nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?;
                let mut doomed = Vec::new();
                let (mut is_cut_short, mut would_read) = (false, true);
                for ((name, path), node) in names.iter().zip(paths).zip(nodes) {
                    is_cut_short = is_spent(reaped.examined, would_read);
                    would_read = node.as_ref().is_some_and(|node| {
                        Pointer::decode(&path, node).is_ok_and(|(_, digest)| digest.expires_at_ms.is_none())
                    });
                    if is_cut_short {
                        break;
                    }
                    reaped.examined += 1;
                    self.bookmark = ReaperPosition { shard: shard.clone(), digest: name.clone() };
                    if let Some(node) = node {
                        doomed
                            .extend(self.reason_to_reap(ctx, &path, &node, limits).await?.map(|why| (path, node, why)));
                    }
                }
                self.remove(ctx, &dir, doomed, &mut reaped).await?;
                if is_cut_short {
                    return Ok(reaped);
                }
            }
        }
        self.reap_run_locks(ctx, &mut reaped).await?;
        self.bookmark = ReaperPosition::default();
        Ok(Reaped { is_finished: true, ..reaped })
    }

    /// Why this digest should be removed, or `None` if it should stay.
    async fn reason_to_reap(
        &self,
        ctx: &Context,
        path: &Path,
        node: &Node,
        limits: &ReapLimits,
    ) -> Result<Option<ReapReason>> {
        let Some((id, digest)) = codec::or_report(Pointer::decode(path, node)) else { return Ok(None) };
        let now_ms = ctx.env.now_ms();
        if digest.expires_at_ms.is_some() {
            return Ok(digest.has_expired(now_ms).then_some(ReapReason::Expired));
        }
        if Duration::from_millis(now_ms.saturating_sub(digest.made_at_ms)) < limits.min_age
            || self.seen.contains(&id.uid)
        {
            return Ok(None);
        }
        match locate(&*ctx.store, self.queue, id).await {
            Ok(found) => Ok(found.is_none_or(|found| found.message.log().has_ended()).then_some(ReapReason::Orphaned)),
            Err(error) if error.is_transient() => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// Deletes the `doomed` nodes of `dir` that are unchanged.
    ///
    /// A node that is deleted and created again restarts at its first version, so a version check alone proves nothing.
    /// Instead, each node is read again once its message is known not to delete it, and the transaction changes the
    /// directory's version to exclude other reapers.
    async fn remove(
        &self,
        ctx: &Context,
        dir: &Path,
        doomed: Vec<(Path, Node, ReapReason)>,
        reaped: &mut Reaped,
    ) -> Result<()> {
        if doomed.is_empty() {
            return Ok(());
        }
        let paths: Vec<Path> =
            doomed.iter().map(|(path, ..)| path).cloned().chain([self.queue.totals(), dir.clone()]).collect();
        let mut nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?;
        let (Some(dir_node), Some(totals)) = (nodes.pop().flatten(), nodes.pop().flatten()) else { return Ok(()) };
        let unchanged: Vec<_> =
            doomed.into_iter().zip(nodes).filter(|((_, was, _), is)| Some(was) == is.as_ref()).collect();
        let mut ops = vec![Op::Update { path: dir.clone(), data: dir_node.data, version: Some(dir_node.version) }];
        ops.extend(
            unchanged.iter().map(|((path, node, _), _)| Op::Delete { path: path.clone(), version: Some(node.version) }),
        );
        let expired = unchanged.iter().filter(|((.., why), _)| *why == ReapReason::Expired).count() as i64;
        if expired > 0 {
            let mut tally = Tally::default();
            tally.add(Row::LastingDigests, -expired);
            ops.extend(codec::or_report(add_to_totals(self.queue.totals(), &totals, tally)));
        }
        ops.extend((*dir == self.queue.run_locks()).then(|| Op::touch(self.queue.wake())));
        if !unchanged.is_empty() && (self.only_counts || ctx.store.try_commit(&ops).await?.is_committed()) {
            for ((.., why), _) in unchanged {
                *(if why == ReapReason::Expired { &mut reaped.expired } else { &mut reaped.orphaned }) += 1;
            }
        }
        Ok(())
    }

    /// Removes the run locks whose message is not locked. This needs no limit, since there are only as many run locks as
    /// running messages.
    async fn reap_run_locks(&self, ctx: &Context, reaped: &mut Reaped) -> Result<()> {
        let dir = self.queue.run_locks();
        for names in sorted_names(ctx, &dir).await?.chunks(sizing::items_at_once(&*ctx.store, sizing::CONDITIONAL_STEP))
        {
            let paths: Vec<Path> = names.iter().map(|name| dir.join(name)).collect();
            let nodes = ctx.store.read_all(&paths, Freshness::Monotonic).await?;
            let with_lock = |(path, node): (Path, Option<Node>)| {
                let run_lock: RunLock = codec::or_report(codec::decode(&path, node.as_ref()?))?;
                Some((run_lock.holder(self.queue)?, (path, node?, ReapReason::Orphaned)))
            };
            let (locks, held): (Vec<Path>, Vec<_>) = paths.into_iter().zip(nodes).filter_map(with_lock).unzip();
            let locks = ctx.store.read_all(&locks, Freshness::Monotonic).await?;
            let doomed =
                held.into_iter().zip(locks).filter_map(|(held, lock)| lock.is_none().then_some(held)).collect();
            self.remove(ctx, &dir, doomed, reaped).await?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ReapReason {
    Expired,
    Orphaned,
}
