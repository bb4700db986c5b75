//! Reading an old queue, and the steps that take an item from it.

use bytes::Bytes;

use super::locks::{self, LockDir, LockOption};
use super::recipes::{Item, Recipe};
use crate::api::transact::{is_under, outside};
use crate::base::{Error, Result};
use crate::config::Location;
use crate::context::Context;
use crate::store::{Child, Freshness, Op, Path};

/// A queue that another library's recipe keeps, and from which items are moved.
pub(super) struct OldQueue {
    recipe: Recipe,
    path: Path,
    locks: Vec<LockDir>,
    /// Whether the path is known to be a queue, because the user has forced the move or because the path is in the zk
    /// gem's own directory of queues.
    is_trusted: bool,
}

/// One listing of the old queue, sorted into items and other nodes.
pub(super) struct Listing {
    /// Where the items are.
    pub dir: Path,
    locks: Vec<LockDir>,
    /// The items to take, in the old queue's order.
    pub items: Vec<Item>,
    /// The names of nodes that the recipe's consumers would also take, but which may not be items.
    pub doubtful: Vec<String>,
    /// The names of the remaining nodes, each with the reason that it is not taken.
    pub others: Vec<(String, &'static str)>,
}

/// The state in which an item was found when it was read.
pub(super) enum Found {
    Gone,
    Locked,
    HasChildren,
    /// The item's data, and the steps that remove the item on condition that it is unchanged and unlocked.
    Free(Bytes, Vec<Op>),
}

/// Which old queue to move, and how.
#[derive(Debug)]
pub(super) struct AdoptOptions {
    pub recipe: Recipe,
    pub path: String,
    pub locks: LockOption,
    pub follows: bool,
    pub is_forced: bool,
}

impl OldQueue {
    pub(super) async fn open(ctx: &Context, options: &AdoptOptions) -> Result<Self> {
        let (recipe, key) = (options.recipe, options.path.trim_end_matches('/'));
        if matches!(&ctx.config.location, Location::Cluster(cluster) if is_under(&cluster.root, key)) {
            return Err(Error::invalid(format_args!(
                "coordq's own root is under {key:?}, so that is not an old queue"
            )));
        }
        // The locks of a `LockingQueue` are beside its entries, and must not be overlooked.
        let key =
            key.strip_suffix("/entries").filter(|queue| recipe == Recipe::Kazoo && !queue.is_empty()).unwrap_or(key);
        let path = outside(ctx, key)?;
        // Only a store that has directories can tell an empty queue from a mistyped path.
        if !options.follows && ctx.store.has_directories() && ctx.store.read(&path, Freshness::Latest).await?.is_none()
        {
            return Err(Error::invalid(format_args!("there is nothing at {:?}", options.path)));
        }
        let locks = locks::find(ctx, recipe, key, &options.locks, options.is_forced).await?;
        let is_trusted = options.is_forced || recipe == Recipe::ZkGem && locks::gem_chroot(key).is_some();
        Ok(Self { recipe, path, locks, is_trusted })
    }

    pub(super) async fn list(&self, ctx: &Context) -> Result<Listing> {
        let (dir, locks, mut children) = self.children(ctx).await?;
        children.retain(|child| !locks.iter().any(|locks| locks.path == dir.join(&child.name)));
        let (mut items, others) = self.recipe.items(children);
        // etcd's recipe names its items with bare numbers, and unrelated keys may have such names too.
        let has_unchecked_ids = self.recipe == Recipe::Etcd && !others.is_empty();
        let doubtful = items.extract_if(.., |item| !self.is_trusted && (has_unchecked_ids || item.is_titled()));
        let doubtful = doubtful.map(|item| item.name).collect();
        Ok(Listing { dir, locks, items, doubtful, others })
    }

    /// Lists the old queue. Returns the directory that holds the items, the directories of their locks, and the listing.
    async fn children(&self, ctx: &Context) -> Result<(Path, Vec<LockDir>, Vec<Child>)> {
        let (path, entries) = (self.path.clone(), self.path.join("entries"));
        let children = match self.recipe {
            Recipe::Kazoo => {
                let ([], [names, nested]) =
                    ctx.store.view([], [path.clone(), entries.clone()], Freshness::Latest).await?;
                if !nested.is_empty() || names.iter().any(|child| child.name == "entries") {
                    return Ok((entries, vec![LockDir::plain(path.join("taken"))], nested));
                }
                names
            }
            // With a prefix that ends in a slash, the items are at `PATH//N`. A listing may or may not reach that far.
            Recipe::Etcd if !ctx.store.has_directories() => {
                let ([], [names, nested]) =
                    ctx.store.view([], [path.clone(), path.join("")], Freshness::Latest).await?;
                let nested = nested.into_iter().map(|child| Child { name: format!("/{}", child.name), ..child });
                names.into_iter().filter(|child| !child.name.starts_with('/')).chain(nested).collect()
            }
            _ => ctx.store.list(&path, Freshness::Latest).await?,
        };
        Ok((path, self.locks.clone(), children))
    }
}

impl Listing {
    pub(super) async fn read(&self, ctx: &Context, items: &[Item]) -> Result<Vec<Found>> {
        let paths: Vec<Path> = items.iter().map(|item| self.dir.join(&item.name)).collect();
        let mut guards = Vec::new();
        for locks in &self.locks {
            guards.push(locks.guards(ctx, &paths).await?);
        }
        // A directory's name can pass for a titled item's, so check whether the nodes have children.
        let dirs = if items.iter().any(Item::is_titled) { &paths[..] } else { &[] };
        let snapshot = ctx.store.snapshot(&paths, dirs, Freshness::Monotonic).await?;
        let found = |(index, path): (usize, Path)| {
            let Some(node) = &snapshot.nodes[index] else { return Found::Gone };
            if snapshot.dirs.get(index).is_some_and(|children| !children.is_empty()) {
                return Found::HasChildren;
            }
            let delete = Op::Delete { path, version: Some(node.version) };
            let steps: Option<Vec<Op>> =
                guards.iter().map(|guards| guards[index].clone()).chain([Some(delete)]).collect();
            steps.map_or(Found::Locked, |steps| Found::Free(node.data.clone(), steps))
        };
        Ok(paths.iter().cloned().enumerate().map(found).collect())
    }
}
