//! The memory store's tree of nodes. As on ZooKeeper, which has the stricter rule, versions are 32 bits and restart when a
//! node is created again.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use bytes::Bytes;
use foldhash::HashMap;

use crate::store::path::Path;
use crate::store::txn::{Committed, Op};
use crate::store::{Child, Node, Version, appended_number, in_order};

/// Versions and commit numbers start just below 2^31, so that ordinary use of the memory store takes them across that
/// boundary.
const FIRST_VERSION: i32 = i32::MAX - 2;
const FIRST_COMMIT: u64 = i32::MAX as u64 - 20;

#[cfg_attr(test, derive(Clone))]
pub(crate) struct Tree {
    /// The children of each directory that has any, by name.
    dirs: HashMap<Path, BTreeMap<Box<str>, TreeNode>>,
    commits: u64,
}

#[cfg_attr(test, derive(Clone))]
struct TreeNode {
    data: Bytes,
    version: i32,
    commit: u64,
    appended: u64,
    /// For an ephemeral node, the session that it belongs to.
    session: Option<u64>,
}

/// What a commit did to a node, for the watches.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TreeEvent {
    Created,
    Updated,
    Deleted,
}

impl Default for Tree {
    fn default() -> Self {
        Self { dirs: HashMap::default(), commits: FIRST_COMMIT }
    }
}

impl Tree {
    pub(crate) fn read(&self, path: &Path) -> Option<Node> {
        let entry = self.entry(path.as_str())?;
        Some(Node { data: entry.data.clone(), version: Version(entry.version.into()), commit: entry.commit })
    }

    pub(crate) fn list(&self, dir: &Path) -> Vec<Child> {
        let names = self.dirs.get(dir).into_iter().flat_map(BTreeMap::keys);
        in_order(names.map(|name| Child { order: appended_number(name), name: name.to_string() }))
    }

    pub(crate) fn count(&self, dir: &Path) -> usize {
        self.dirs.get(dir).map_or(0, BTreeMap::len)
    }

    pub(crate) fn ephemerals(&self, session: u64) -> Vec<Path> {
        let owned = |(dir, children): (&Path, &BTreeMap<Box<str>, TreeNode>)| {
            let names = children.iter().filter(|(_, entry)| entry.session == Some(session));
            names.map(|(name, _)| dir.join(name)).collect::<Vec<_>>()
        };
        // The paths are sorted so that a simulation seed replays exactly.
        Vec::from_iter(BTreeSet::from_iter(self.dirs.iter().flat_map(owned)))
    }

    /// Applies all of `ops`, or returns `None` on a conflict.
    pub(super) fn commit(
        &mut self,
        ops: &[Op],
        session: u64,
        mut notify: impl FnMut(&Path, TreeEvent),
    ) -> Option<Committed> {
        let mut created = BTreeSet::new();
        for op in ops {
            let has_dir = op.needed_dir().is_none_or(|dir| created.contains(dir) || self.entry(dir).is_some());
            if !has_dir || !self.allows(op) {
                return None;
            }
            if let Op::Create { path, .. } = op {
                created.insert(path.as_str());
            }
        }
        self.commits += 1;
        let mut committed = Committed::new(self.commits, Version(FIRST_VERSION.into()));
        for op in ops {
            self.apply(op, session, &mut committed, &mut notify);
        }
        Some(committed)
    }

    fn allows(&self, op: &Op) -> bool {
        let entry = self.entry(op.path().as_str());
        let is_at = |version: &Option<Version>| {
            entry.is_some_and(|entry| version.is_none_or(|version| version == Version(entry.version.into())))
        };
        let is_leaf = || !self.dirs.contains_key(op.path());
        match op {
            Op::Append { .. } | Op::Vouch { .. } => true,
            Op::CreateRun { paths, .. } => {
                let ((dir, first), (_, last)) = (paths[0].split(), paths[paths.len() - 1].split());
                let span = (Bound::Included(first), Bound::Included(last));
                self.dirs.get(dir).is_none_or(|children| children.range::<str, _>(span).next().is_none())
            }
            Op::Create { .. } | Op::Ephemeral { .. } | Op::Absent { .. } => entry.is_none(),
            Op::Update { version, .. } | Op::Check { version, .. } => is_at(version),
            Op::Delete { path, version } if path.outside_key().is_some() => is_at(version),
            Op::Delete { version, .. } | Op::DeleteDir { version, .. } => is_at(version) && is_leaf(),
            Op::WriteOwned { is_new, .. } => entry.is_none() == *is_new,
            Op::DeleteOwned { .. } => entry.is_some() && is_leaf(),
        }
    }

    fn apply(&mut self, op: &Op, session: u64, committed: &mut Committed, notify: &mut impl FnMut(&Path, TreeEvent)) {
        let commit = self.commits;
        let mut create = |tree: &mut Self, path: &Path, data: &Bytes, session| {
            let entry = TreeNode { data: data.clone(), version: FIRST_VERSION, commit, appended: 0, session };
            let (parent, name) = path.split();
            match tree.dirs.get_mut(parent) {
                Some(children) => drop(children.insert(name.into(), entry)),
                None => drop(tree.dirs.insert(path.parent(), BTreeMap::from([(name.into(), entry)]))),
            }
            notify(path, TreeEvent::Created);
        };
        match op {
            Op::Create { path, data } | Op::WriteOwned { path, data, is_new: true } => create(self, path, data, None),
            Op::CreateRun { paths, data } => paths.iter().for_each(|path| create(self, path, data, None)),
            Op::Ephemeral { path } => create(self, path, &Bytes::new(), Some(session)),
            Op::Append { dir, label, data } => {
                let Some(parent) = self.entry_mut(dir) else { return };
                let number = parent.appended;
                parent.appended += 1;
                committed.record_appended(dir, number + 1);
                create(self, &dir.join(&format!("{label}.{number}")), data, None);
            }
            Op::Update { path, data, .. } | Op::WriteOwned { path, data, .. } => {
                let Some(entry) = self.entry_mut(path) else { return };
                (entry.data, entry.version, entry.commit) = (data.clone(), entry.version.wrapping_add(1), commit);
                committed.updated.extend(matches!(op, Op::Update { .. }).then_some(Version(entry.version.into())));
                notify(path, TreeEvent::Updated);
            }
            Op::Delete { path, .. } | Op::DeleteOwned { path } | Op::DeleteDir { path, .. } => {
                let (parent, name) = path.split();
                let Some(children) = self.dirs.get_mut(parent) else { return };
                children.remove(name);
                if children.is_empty() {
                    self.dirs.remove(parent);
                }
                notify(path, TreeEvent::Deleted);
            }
            Op::Check { .. } | Op::Absent { .. } | Op::Vouch { .. } => {}
        }
    }

    fn entry(&self, path: &str) -> Option<&TreeNode> {
        let (parent, name) = path.rsplit_once('/')?;
        self.dirs.get(parent)?.get(name)
    }

    fn entry_mut(&mut self, path: &Path) -> Option<&mut TreeNode> {
        let (parent, name) = path.split();
        self.dirs.get_mut(parent)?.get_mut(name)
    }
}
