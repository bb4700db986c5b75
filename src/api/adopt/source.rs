//! Reading an old queue, and the steps that take an item from it.

use bytes::Bytes;

use super::recipes::{Item, Recipe};
use crate::api::own_keys::{is_under, outside};
use crate::config::Location;
use crate::context::Context;
use crate::error::{Error, Result};
use crate::store::{Freshness, Op, Path};

/// Where the zk gem keeps all its locks.
const GEM_LOCKS: &str = "/_zklocking";

pub(super) struct Source {
    recipe: Recipe,
    path: Path,
    locks: Option<Path>,
}

/// What one look at the old queue showed.
pub(super) struct Listing {
    /// Where the items are.
    pub dir: Path,
    locks: Option<Path>,
    /// In their order.
    pub items: Vec<Item>,
    pub strangers: Vec<String>,
    pub exists: bool,
}

pub(super) enum Found {
    Gone,
    Locked,
    /// Its data, and the steps that remove it on condition that it is as it was, and unlocked.
    Free(Bytes, Vec<Op>),
}

impl Source {
    pub(super) fn new(ctx: &Context, recipe: Recipe, path: &str, locks: Option<&str>) -> Result<Self> {
        let dir = |path: &str| outside(ctx, path.trim_end_matches('/'));
        let path = path.trim_end_matches('/');
        if matches!(&ctx.config.location, Location::Cluster(cluster) if is_under(&cluster.root, path)) {
            return Err(Error::invalid(format_args!(
                "coordq's own root is under {path:?}, so that is not an old queue"
            )));
        }
        // The locks of a `LockingQueue` are beside its entries, and must not be overlooked.
        let path =
            path.strip_suffix("/entries").filter(|queue| recipe == Recipe::Kazoo && !queue.is_empty()).unwrap_or(path);
        let locks = match (recipe, locks) {
            (Recipe::Kazoo | Recipe::Etcd, Some(_)) => {
                return Err(Error::invalid("that recipe has no lock path to name"));
            }
            (Recipe::ZkGem, None) => Some(GEM_LOCKS),
            (_, locks) => locks,
        };
        Ok(Self { recipe, path: dir(path)?, locks: locks.map(dir).transpose()? })
    }

    pub(super) async fn list(&self, ctx: &Context) -> Result<Listing> {
        let (entries, taken) = (self.path.join("entries"), self.path.join("taken"));
        let ([node], [mut names, nested]) =
            ctx.store.view([self.path.clone()], [self.path.clone(), entries.clone()], Freshness::Latest).await?;
        let exists = node.is_some() || !names.is_empty() || !nested.is_empty();
        let is_locking =
            self.recipe == Recipe::Kazoo && (!nested.is_empty() || names.iter().any(|child| child.name == "entries"));
        let (dir, locks) = if is_locking { (entries, Some(taken)) } else { (self.path.clone(), self.locks.clone()) };
        if is_locking {
            names = nested;
        }
        let (mut items, mut strangers) = (Vec::new(), Vec::new());
        for child in names.into_iter().filter(|child| Some(dir.join(&child.name)) != locks) {
            match self.recipe.item(&child) {
                Some(item) => items.push(item),
                None => strangers.push(child.name),
            }
        }
        items.sort_by_key(|item| item.rank);
        Ok(Listing { dir, locks, items, strangers, exists })
    }

    pub(super) async fn read(&self, ctx: &Context, listing: &Listing, items: &[Item]) -> Result<Vec<Found>> {
        let paths: Vec<Path> = items.iter().map(|item| listing.dir.join(&item.name)).collect();
        let name_of_lock = |(item, path): (&Item, &Path)| match self.recipe {
            Recipe::ZkGem => path.outside_key().unwrap_or_default().replace('/', "__"),
            _ => item.name.clone(),
        };
        let locks: Vec<Path> = listing
            .locks
            .iter()
            .flat_map(|dir| items.iter().zip(&paths).map(|pair| dir.join(&name_of_lock(pair))))
            .collect();
        // The gem's lock is a directory with a node for each taker, and may be left behind empty.
        let dirs = if self.recipe == Recipe::ZkGem { &locks[..] } else { &[] };
        let snapshot = ctx.store.snapshot(&[&paths[..], &locks].concat(), dirs, Freshness::Monotonic).await?;
        if let Some(lock) = locks.first() {
            ctx.store.create_ancestors(lock).await?;
        }
        let found = |(index, path): (usize, Path)| {
            let Some(node) = &snapshot.nodes[index] else { return Found::Gone };
            let guard =
                match (locks.get(index).cloned(), snapshot.nodes.get(items.len() + index), snapshot.dirs.get(index)) {
                    (_, _, Some(takers)) if !takers.is_empty() => return Found::Locked,
                    (Some(path), Some(Some(_)), Some(_)) => Some(Op::DeleteDir { path, version: None }),
                    (_, Some(Some(_)), None) => return Found::Locked,
                    (lock, ..) => lock.map(|path| Op::Absent { path }),
                };
            Found::Free(
                node.data.clone(),
                guard.into_iter().chain([Op::Delete { path, version: Some(node.version) }]).collect(),
            )
        };
        Ok(paths.iter().cloned().enumerate().map(found).collect())
    }
}
