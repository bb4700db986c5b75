//! Removes the nodes of destroyed queues. Nothing new can be written to a destroyed queue, so order and races do not
//! matter.

use std::collections::BTreeSet;

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::base::Result;
use crate::commit::sizing;
use crate::schema::{QueueId, codec, layout};
use crate::store::{Child, Freshness, Op, Path, Store};

/// How many passes in a row may leave a directory no smaller. A conflict alone is no reason to stop, since it may come
/// from the progress of another client that is purging too.
const MAX_FRUITLESS_PASSES: usize = 8;

/// The destroyed queues that still have nodes. A queue that was destroyed under etcd's alarm is not named in the trash.
/// Such a queue is recognised by lacking both `wake` and `settings`, which only a destroy removes.
pub(crate) async fn destroyed_queues(store: &(dyn Store + 'static)) -> Result<BTreeSet<QueueId>> {
    let ([], [trash, all]) = store.view([], [layout::trash(), layout::queue_ids()], Freshness::Latest).await?;
    let queue_ids = |listing: Vec<Child>| listing.into_iter().filter_map(|child| QueueId::parse(&child.name));
    let all = Vec::from_iter(queue_ids(all).filter(|&queue| queue.dir() != layout::common_dir()));
    let wakes = store.read_all(&Vec::from_iter(all.iter().map(|queue| queue.wake())), Freshness::Monotonic).await?;
    let mut destroyed = BTreeSet::from_iter(queue_ids(trash));
    for (&queue, _) in all.iter().zip(wakes).filter(|(_, wake)| wake.is_none()) {
        if store.read(&queue.settings(), Freshness::Monotonic).await?.is_none() {
            destroyed.insert(queue);
        }
    }
    Ok(destroyed)
}

/// Purges every destroyed queue, which finishes the work of a `destroy` that was cut off.
pub(crate) async fn empty_trash(store: &(dyn Store + 'static)) -> Result<()> {
    for queue in destroyed_queues(store).await? {
        if codec::unless_unreadable(remove_tree(store, queue.dir(), 2).await)?.is_some() {
            store.try_commit(&[Op::Delete { path: queue.trash(), version: None }]).await?;
        }
    }
    Ok(())
}

/// Deletes `dir` and everything under it. `levels` is how many levels of directories there are below `dir`.
fn remove_tree<'a>(store: &'a (dyn Store + 'static), dir: Path, levels: usize) -> BoxFuture<'a, Result<()>> {
    async move {
        let (mut fruitless, mut fewest) = (0, usize::MAX);
        while fruitless < MAX_FRUITLESS_PASSES {
            let ([node], [children]) = store.view([dir.clone()], [dir.clone()], Freshness::Monotonic).await?;
            if node.is_none() {
                return Ok(());
            }
            fruitless = if children.len() < fewest { 0 } else { fruitless + 1 };
            fewest = fewest.min(children.len());
            let paths: Vec<Path> = children.iter().map(|child| dir.join(&child.name)).collect();
            // On ZooKeeper, a foreign node under a message keeps its whole batch from being deleted.
            if levels > 0 || fruitless > 1 {
                for path in paths {
                    codec::unless_unreadable(remove_tree(store, path, levels.saturating_sub(1)).await)?;
                }
            } else {
                for paths in paths.chunks(sizing::deletes_at_once(store)) {
                    let deletes: Vec<Op> = paths.iter().map(|path| Op::DeleteOwned { path: path.clone() }).collect();
                    store.try_commit(&deletes).await?;
                }
            }
            if store.try_commit(&[Op::DeleteDir { path: dir.clone(), version: None }]).await?.is_committed() {
                return Ok(());
            }
        }
        Err(codec::unreadable(&dir, "it holds nodes that coordq did not make and cannot remove"))
    }
    .boxed()
}
