//! Where the old consumers keep their locks, and the conditions which ensure that an item is unlocked.

use std::collections::BTreeSet;

use super::recipes::Recipe;
use crate::api::transact::outside;
use crate::base::{Error, Result};
use crate::context::Context;
use crate::store::{Freshness, Op, Path};

/// Where the zk gem keeps its queues and its locks by default.
const GEM_QUEUES: &str = "/_zkqueues";
const GEM_LOCKS: &str = "/_zklocking";

/// What the user has said about the old consumers' locks.
#[derive(Clone, Debug)]
pub(super) enum LockOption {
    Nothing,
    NoLocks,
    At(String),
}

/// A directory of locks.
#[derive(Clone)]
pub(super) struct LockDir {
    pub path: Path,
    /// Set only for the zk gem, which names a lock after the whole path of its item. The chroot is the start of that
    /// path, which the gem's client does not see.
    chroot: Option<String>,
}

/// The chroot of the zk gem client that keeps a queue at `path`. `None` unless `path` is in the gem's own directory of
/// queues.
pub(super) fn gem_chroot(path: &str) -> Option<&str> {
    path.rsplit_once('/')?.0.strip_suffix(GEM_QUEUES)
}

/// The lock directories to respect for the queue at `path`. Refuses a directory that the user named if it looks mistyped.
pub(super) async fn find(
    ctx: &Context,
    recipe: Recipe,
    path: &str,
    option: &LockOption,
    is_forced: bool,
) -> Result<Vec<LockDir>> {
    let named = match option {
        LockOption::NoLocks => return Ok(Vec::new()),
        LockOption::Nothing if recipe.is_curators() => {
            return Err(Error::invalid(
                "say where Curator's consumers keep their locks (their lockPath), or that they have none: --locks PATH \
                 or --no-locks, and in a program `locks` or `no_locks`",
            ));
        }
        LockOption::Nothing => None,
        LockOption::At(_) if matches!(recipe, Recipe::Kazoo | Recipe::Etcd) => {
            return Err(Error::invalid("that recipe does not take a lock path; leave the lock path out"));
        }
        LockOption::At(dir) => Some(dir.trim_end_matches('/')),
    };
    if let Some(dir) = named {
        check_named(ctx, recipe, path, dir, is_forced).await?;
    }
    if recipe != Recipe::ZkGem {
        return named.map(|dir| Ok(LockDir::plain(outside(ctx, dir)?))).into_iter().collect();
    }
    // The part of the path before the gem's own directory may or may not be a chroot, so the locks are respected under
    // both readings.
    let chroots = BTreeSet::from(["", gem_chroot(path).unwrap_or_default()]);
    let lock_dir = |chroot: &str| {
        let path = outside(ctx, &named.map_or_else(|| [chroot, GEM_LOCKS].concat(), str::to_owned))?;
        Ok(LockDir { path, chroot: Some(chroot.to_owned()) })
    };
    chroots.into_iter().map(lock_dir).collect()
}

async fn check_named(ctx: &Context, recipe: Recipe, path: &str, dir: &str, is_forced: bool) -> Result<()> {
    let locks = outside(ctx, dir)?;
    let ([node], [children]) = ctx.store.view([locks.clone()], [locks], Freshness::Latest).await?;
    // Only Curator's locks can be recognised, as they have the names of their items. The gem keeps locks of every sort
    // together.
    let has_only_others = recipe.is_curators() && children.iter().all(|child| recipe.item(child).is_none());
    let cause = match children.first() {
        _ if dir == path => "is the queue's own path".to_owned(),
        None if node.is_none() => {
            "does not exist. The old consumers create it, so check for a typo. If no consumer has ever run, say \
             that there are no locks"
                .to_owned()
        }
        Some(other) if has_only_others && !is_forced => {
            format!("holds {:?}, and no lock of Curator's. If it is right all the same, force the move", other.name)
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(format_args!("the lock path {dir:?} {cause}")))
}

impl LockDir {
    /// A directory whose locks have the same names as their items.
    pub(super) fn plain(path: Path) -> Self {
        Self { path, chroot: None }
    }

    /// For each item, a step that succeeds only while the item is unlocked, or `None` if the item is locked. Several
    /// items may share a step.
    pub(super) async fn guards(&self, ctx: &Context, items: &[Path]) -> Result<Vec<Option<Op>>> {
        if let Some(path) = self.highest_missing(ctx).await? {
            return Ok(vec![Some(Op::Absent { path }); items.len()]);
        }
        let locks = Vec::from_iter(items.iter().map(|item| self.lock_of(item)));
        // The gem's lock is a directory with a node for each client that wants the lock, and may be left behind empty.
        let dirs = if self.chroot.is_some() { &locks[..] } else { &[] };
        let snapshot = ctx.store.snapshot(&locks, dirs, Freshness::Monotonic).await?;
        let guard = |(index, path): (usize, Path)| match (&snapshot.nodes[index], snapshot.dirs.get(index)) {
            (_, Some(takers)) if !takers.is_empty() => None,
            (Some(_), Some(_)) => Some(Op::DeleteDir { path, version: None }),
            (Some(_), None) => None,
            (None, _) => Some(Op::Absent { path }),
        };
        Ok(locks.iter().cloned().enumerate().map(guard).collect())
    }

    fn lock_of(&self, item: &Path) -> Path {
        let Some(chroot) = &self.chroot else { return self.path.join(item.split().1) };
        let key = item.outside_key().unwrap_or_default();
        self.path.join(&key.strip_prefix(chroot.as_str()).unwrap_or(key).replace('/', "__"))
    }

    /// The highest missing node on the path to this directory, or `None` if the directory exists or the store has no
    /// directories.
    ///
    /// A store with directories cannot check a node whose parent is missing. Creating the parent would decide who may use
    /// it, and that decision belongs to the old consumers. So the move's condition is that the missing node is still
    /// missing.
    async fn highest_missing(&self, ctx: &Context) -> Result<Option<Path>> {
        if !ctx.store.has_directories() {
            return Ok(None);
        }
        let is_node = |path: &Path| path.outside_key().is_some_and(|key| !key.is_empty());
        let ancestors = std::iter::successors(Some(self.path.clone()), |path| Some(path.parent()).filter(is_node));
        let mut highest = None;
        for path in ancestors {
            if ctx.store.read(&path, Freshness::Monotonic).await?.is_some() {
                break;
            }
            highest = Some(path);
        }
        Ok(highest)
    }
}
