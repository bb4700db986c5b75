//! The user's own keys in a transaction, and the store operations that check and write them.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use crate::api::key_guards;
use crate::base::{Error, Result};
use crate::config::Location;
use crate::context::Context;
use crate::store::{Freshness, Node, Op, Path};

const MAX_KEY_BYTES: usize = 200;

/// The keys outside coordq's root that a transaction has read or will write.
#[derive(Default)]
pub(crate) struct OwnKeys {
    /// Each key's node as it was when the key was first read, or `None` if the key was absent.
    pub reads: BTreeMap<Path, Option<Node>>,
    /// Each key's new value, or `None` to delete the key.
    pub writes: BTreeMap<Path, Option<Bytes>>,
}

pub(crate) fn is_under(key: &str, dir: &str) -> bool {
    key.strip_prefix(dir).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The path of a user's key. Fails unless the key is valid and lies outside coordq's root.
pub(crate) fn outside(ctx: &Context, key: &str) -> Result<Path> {
    match &ctx.config.location {
        _ if !(1..=MAX_KEY_BYTES).contains(&key.len()) => Err(Error::invalid(format_args!(
            "a key must be 1 to {MAX_KEY_BYTES} bytes long, and this one has {}",
            key.len()
        ))),
        Location::Cluster(cluster) if is_under(key, &cluster.root) => Err(Error::invalid(format_args!(
            "{key:?} is under {:?}, which is coordq's own root; use a key outside it",
            cluster.root
        ))),
        _ => ctx.store.check_key(key).map(|()| Path::outside(key)),
    }
}

/// The ancestors of a user's key, nearest first.
fn ancestors(path: &Path) -> impl Iterator<Item = Path> {
    let parent =
        |path: &Path| Some(path.parent()).filter(|parent| parent.outside_key().is_some_and(|key| !key.is_empty()));
    std::iter::successors(parent(path), parent)
}

impl OwnKeys {
    fn unread(&self) -> impl Iterator<Item = &Path> {
        self.writes.keys().filter(|path| !self.reads.contains_key(*path))
    }

    pub(super) fn len(&self) -> usize {
        self.reads.len() + self.unread().count()
    }

    /// Returns the conditions and the writes for all the keys. A key that is written without having been read is read here,
    /// to learn whether it exists. Fails with `Conflict` if a key is seen to have changed.
    pub(super) async fn ops(&self, ctx: &Context) -> Result<Vec<Op>> {
        let unread: Vec<Path> = self.unread().cloned().collect();
        let (nodes, mut ops) = (ctx.store.read_all(&unread, Freshness::Monotonic).await?, BTreeMap::new());
        for (key, node) in self.reads.iter().chain(unread.iter().zip(&nodes)) {
            let (path, version) = (key.clone(), self.reads.get(key).and_then(|node| Some(node.as_ref()?.version)));
            let op = match (self.writes.get(key).cloned(), node) {
                (Some(Some(data)), Some(_)) => Op::Update { path, data, version },
                (Some(Some(data)), None) => Op::Create { path, data },
                (Some(None), Some(_)) => Op::Delete { path, version },
                (None, Some(_)) => Op::Check { path, version },
                (Some(None) | None, None) => Op::Absent { path },
            };
            ops.insert(key.clone(), op);
        }
        if ctx.store.has_directories() {
            allow_for_directories(ctx, &mut ops).await?;
        }
        // A parent is made before its children, and deleted after them.
        let (deletes, others): (Vec<Op>, Vec<Op>) = ops.into_values().partition(|op| matches!(op, Op::Delete { .. }));
        let mut ops = Vec::from_iter(others.into_iter().chain(deletes.into_iter().rev()));
        ops.extend(key_guards::ops(ctx, &self.reads, &ops).await?);
        Ok(ops)
    }
}

/// Adapts `ops` to a store that has directories. Creates the missing ancestors of new keys, and refuses to delete a key that
/// would still have children. If a key must be absent and some of its ancestors are missing, checks that the highest missing
/// ancestor is absent instead.
async fn allow_for_directories(ctx: &Context, ops: &mut BTreeMap<Path, Op>) -> Result<()> {
    let paths =
        |picks: fn(&Op) -> bool| Vec::from_iter(ops.values().filter(|op| picks(op)).map(|op| op.path().clone()));
    let (created, absent) = (paths(|op| matches!(op, Op::Create { .. })), paths(|op| matches!(op, Op::Absent { .. })));
    let deleted = paths(|op| matches!(op, Op::Delete { .. }));
    let above = Vec::from_iter(BTreeSet::from_iter(created.iter().chain(&absent).flat_map(ancestors)));
    let snapshot = ctx.store.snapshot(&above, &deleted, Freshness::Monotonic).await?;
    let missing: BTreeSet<&Path> =
        above.iter().zip(&snapshot.nodes).filter_map(|(path, node)| node.is_none().then_some(path)).collect();

    for (parent, children) in deleted.iter().zip(&snapshot.dirs) {
        let mut kept = children.iter().map(|child| parent.join(&child.name)).filter(|child| !deleted.contains(child));
        if let Some(child) =
            kept.next().or_else(|| created.iter().find(|new| ancestors(new).any(|above| above == *parent)).cloned())
        {
            return Err(Error::invalid(format_args!("{parent:?} cannot be deleted, because {child:?} is under it")));
        }
    }
    for dir in created.iter().flat_map(ancestors).filter(|dir| missing.contains(dir) && !created.contains(dir)) {
        ops.insert(dir.clone(), Op::create_dir(dir));
    }
    for path in absent {
        let Some(highest) = ancestors(&path).filter(|dir| missing.contains(dir)).last() else { continue };
        ops.retain(|key, op| *key != path || !matches!(op, Op::Absent { .. }));
        ops.entry(highest.clone()).or_insert(Op::Absent { path: highest });
    }
    Ok(())
}
