//! The size of a transaction.

use foldhash::HashSet;

use super::path::Path;
use super::txn::Op;
use crate::config::MAX_ROOT_BYTES;

/// An upper bound on the size of a transaction, in the measures that stores limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Load {
    pub steps: usize,
    pub conditions: usize,
    pub bytes: usize,
    pub appended_dirs: usize,
}

impl Load {
    /// The most bytes that are sent with each path: the root, a header and, on ZooKeeper, an ACL.
    const FRAMING: usize = MAX_ROOT_BYTES + 64;

    /// The size of the check that one directory exists.
    pub(crate) const DIR: Self = Self { steps: 0, conditions: 1, bytes: 2 * Self::FRAMING, appended_dirs: 0 };
    /// The size of the writes that count the appends to one directory.
    pub(crate) const COUNT: Self = Self { steps: 0, conditions: 0, bytes: 16 * Self::FRAMING, appended_dirs: 1 };

    /// The size in bytes of these steps on a store that sends `framing` bytes with each path, instead of the upper bound.
    #[cfg(any(feature = "zookeeper", feature = "etcd"))]
    pub(super) fn bytes_with_framing(self, framing: usize) -> usize {
        self.bytes - (self.steps + self.conditions) * Self::FRAMING.saturating_sub(framing)
    }

    /// An estimate for steps whose paths are not known yet, and whose data is small.
    pub(crate) const fn of_steps(steps: usize, conditions: usize) -> Self {
        const USUAL_PATH_BYTES: usize = 100;
        Self { steps, conditions, bytes: (steps + conditions) * (Self::FRAMING + USUAL_PATH_BYTES), appended_dirs: 0 }
    }

    pub(crate) fn of_append(dir: &Path, bytes: usize) -> Self {
        Self { steps: 1, bytes: bytes + Self::FRAMING + dir.as_str().len(), ..Self::default() }
    }

    pub(crate) fn of_reads(paths: &[Path]) -> Self {
        paths.iter().map(|path| Op::DeleteOwned { path: path.clone() }.load()).sum()
    }

    /// The size of the checks for the directories that `ops` need.
    fn of_dirs(ops: &[Op]) -> Self {
        let mut needed: HashSet<&str> = ops.iter().filter_map(Op::needed_dir).collect();
        ops.iter().filter(|op| matches!(op, Op::Vouch { .. })).for_each(|op| _ = needed.remove(op.path().as_str()));
        Self::DIR * needed.len()
    }

    pub(crate) fn of(ops: &[Op]) -> Self {
        let appended: HashSet<&Path> = ops.iter().filter(|op| matches!(op, Op::Append { .. })).map(Op::path).collect();
        ops.iter().fold(Self::of_dirs(ops) + Self::COUNT * appended.len(), |load, op| load + op.load())
    }
}

impl std::ops::Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            steps: self.steps + other.steps,
            conditions: self.conditions + other.conditions,
            bytes: self.bytes + other.bytes,
            appended_dirs: self.appended_dirs + other.appended_dirs,
        }
    }
}

impl std::iter::Sum for Load {
    fn sum<I: Iterator<Item = Self>>(loads: I) -> Self {
        loads.fold(Self::default(), |sum, load| sum + load)
    }
}

impl std::ops::Mul<usize> for Load {
    type Output = Self;

    fn mul(self, times: usize) -> Self {
        Self {
            steps: self.steps * times,
            conditions: self.conditions * times,
            bytes: self.bytes * times,
            appended_dirs: self.appended_dirs * times,
        }
    }
}

impl Op {
    /// What this step adds to a transaction. The check that its directory exists is left out, because several steps share
    /// that check.
    pub(crate) fn load(&self) -> Load {
        let (steps, conditions, data) = match self {
            Self::Append { dir, label, data } => return Load::of_append(dir, label.len() + data.len()),
            Self::Create { data, .. } | Self::Update { data, .. } => (1, 1, data.len()),
            Self::CreateRun { paths, data } => (paths.len(), 1, paths.len() * data.len()),
            Self::Ephemeral { .. } | Self::Delete { .. } | Self::Check { .. } => (1, 1, 0),
            Self::DeleteOwned { .. } => (1, 0, 0),
            Self::WriteOwned { data, .. } => (1, 0, data.len()),
            Self::Vouch { .. } => (0, 0, 0),
            Self::DeleteDir { .. } => (2, 2, 0),
            Self::Absent { .. } => (2, 1, 0),
        };
        let bytes = data + (steps + conditions) * (Load::FRAMING + self.path().as_str().len());
        Load { steps, conditions, bytes, appended_dirs: 0 }
    }
}
