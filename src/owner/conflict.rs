//! Finds out which changes a conflict was about. A store names one failed step at most, and shedding members one at
//! a time would cost a write for each, so this reads everything that they depend on at once.

use std::collections::{BTreeMap, BTreeSet};

use super::ticket::{Member, Rejection};
use crate::error::Result;
use crate::store::{Freshness, Node, Op, Path, Store};

/// After this many conflicts with no cause found, a member goes alone, and even what it owns is checked.
pub(super) const STRIKES_TO_GO_ALONE: u8 = 2;

pub(super) struct Findings(BTreeMap<Path, Option<Node>>);

pub(super) enum Finding {
    Sound,
    /// It could commit once the directories are made.
    NeedsDirs(Vec<Path>),
    /// It can commit, now that it no longer deletes nodes that someone had removed by hand.
    Mended,
    Rejected(Rejection),
}

impl Findings {
    /// Reads `extra`, and whatever `members` depend on.
    pub(super) async fn read(
        store: &(dyn Store + 'static),
        members: impl Iterator<Item = &Member>,
        extra: impl IntoIterator<Item = Path>,
    ) -> Result<Self> {
        let mut paths: BTreeSet<Path> = extra.into_iter().collect();
        for member in members {
            paths.insert(member.change.queue.wake());
            for op in member.change.ops.iter().filter(|op| is_checked(op, member)) {
                paths.extend(op.paths().iter().cloned());
                paths.extend(op.needed_dir().map(|_| op.path().parent()));
            }
        }
        let paths: Vec<Path> = paths.into_iter().collect();
        let nodes = store.read_all(&paths, Freshness::Monotonic).await?;
        Ok(Self(paths.into_iter().zip(nodes).collect()))
    }

    pub(super) fn node(&self, path: &Path) -> Option<&Node> {
        self.0.get(path)?.as_ref()
    }

    pub(super) fn holds(&self, op: &Op) -> bool {
        let found = self.node(op.path());
        match op {
            Op::Create { .. } | Op::Ephemeral { .. } | Op::Absent { .. } => found.is_none(),
            Op::CreateRun { paths, .. } => paths.iter().all(|path| self.node(path).is_none()),
            Op::Append { .. } | Op::DeleteOwned { .. } => found.is_some(),
            Op::Update { version, .. }
            | Op::Delete { version, .. }
            | Op::DeleteDir { version, .. }
            | Op::Check { version, .. } => found.is_some_and(|node| version.is_none_or(|v| v == node.version)),
        }
    }

    pub(super) fn judge(&self, member: &mut Member) -> Finding {
        if self.node(&member.change.queue.wake()).is_none() {
            return Finding::Rejected(Rejection::QueueGone);
        }
        let conflict = |path: &Path| {
            Finding::Rejected(Rejection::Conflict { path: path.clone(), found: self.node(path).cloned() })
        };
        let (mut missing_dirs, mut gone) = (Vec::new(), Vec::new());
        for op in member.change.ops.iter().filter(|op| is_checked(op, member)) {
            match op {
                // What stands in a run's way need not be one of its own nodes.
                Op::CreateRun { .. } if member.strikes >= STRIKES_TO_GO_ALONE => return conflict(op.path()),
                _ if self.holds(op) => {}
                Op::DeleteOwned { path } => gone.push(path.clone()),
                _ => return conflict(op.path()),
            }
            missing_dirs.extend(op.needed_dir().map(|_| op.path().parent()).filter(|dir| self.node(dir).is_none()));
        }
        member.change.ops.retain(|op| !gone.contains(op.path()));
        match missing_dirs.first() {
            Some(_) if member.change.makes_dirs => Finding::NeedsDirs(missing_dirs),
            Some(dir) => conflict(dir),
            None if gone.is_empty() => Finding::Sound,
            None => Finding::Mended,
        }
    }
}

/// What a member owns is there unless someone meddled, and may be large, so it is read only as a last resort.
fn is_checked(op: &Op, member: &Member) -> bool {
    !matches!(op, Op::DeleteOwned { .. }) || member.strikes >= STRIKES_TO_GO_ALONE
}
