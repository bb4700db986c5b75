//! The steps of a transaction, and its possible outcomes.

use std::sync::Arc;

use bytes::Bytes;

use super::path::Path;
use super::{Node, Version};
use crate::base::Error;

/// One step of a transaction. A `version` of `None` matches any version, but the node must exist.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    /// Creates a node. Its parent must exist, and the node must not.
    Create {
        path: Path,
        data: Bytes,
    },
    /// Creates several nodes in one directory. `paths` must be sorted by name. The step may also conflict if another node's
    /// name lies between the first and the last, which lets etcd check all the paths with one compare.
    CreateRun {
        paths: Arc<[Path]>,
        data: Bytes,
    },
    /// Creates `dir/label.N`, where the store picks the number. A label must never be used twice in one directory,
    /// and nothing but appends may be created there.
    Append {
        dir: Path,
        label: Arc<str>,
        data: Bytes,
    },
    /// Creates an empty node that is deleted when the current session ends.
    Ephemeral {
        path: Path,
    },
    Update {
        path: Path,
        data: Bytes,
        version: Option<Version>,
    },
    Delete {
        path: Path,
        version: Option<Version>,
    },
    /// Deletes a node that another step of the transaction already guards, which saves etcd a compare.
    /// If the node is missing after all, a store may or may not report a conflict.
    DeleteOwned {
        path: Path,
    },
    /// Creates or updates a node that another step already guards, which saves etcd a compare. A new node's parent must
    /// exist. If `is_new` is wrong, a store may or may not report a conflict.
    WriteOwned {
        path: Path,
        data: Bytes,
        is_new: bool,
    },
    /// Deletes a directory, which must be empty before the transaction.
    DeleteDir {
        path: Path,
        version: Option<Version>,
    },
    Check {
        path: Path,
        version: Option<Version>,
    },
    /// Declares that a directory exists, without checking. This saves etcd the compare for the parent of the nodes that are
    /// created in the directory.
    Vouch {
        path: Path,
    },
    /// Checks that the node does not exist and that its parent does, as `Create` would, but creates nothing.
    Absent {
        path: Path,
    },
}

impl Op {
    pub(crate) fn create_dir(path: Path) -> Self {
        Self::Create { path, data: Bytes::new() }
    }

    pub(crate) fn exists(path: Path) -> Self {
        Self::Check { path, version: None }
    }

    /// Creates or updates the node, on condition that it is still as it was read.
    pub(crate) fn replace(path: Path, as_read: Option<&Node>, data: Bytes) -> Self {
        match as_read {
            Some(node) => Self::Update { path, data, version: Some(node.version) },
            None => Self::Create { path, data },
        }
    }

    /// Writes empty data to the node, which changes its version and fires its watches.
    pub(crate) fn touch(path: Path) -> Self {
        Self::Update { path, data: Bytes::new(), version: None }
    }

    /// The node that this step names. For an `Append` this is the directory, and for a `CreateRun` it is the first node.
    pub(crate) fn path(&self) -> &Path {
        match self {
            Self::Append { dir, .. } => dir,
            Self::CreateRun { paths, .. } => &paths[0],
            Self::Create { path, .. }
            | Self::Ephemeral { path }
            | Self::Update { path, .. }
            | Self::Delete { path, .. }
            | Self::DeleteOwned { path }
            | Self::WriteOwned { path, .. }
            | Self::DeleteDir { path, .. }
            | Self::Check { path, .. }
            | Self::Vouch { path }
            | Self::Absent { path } => path,
        }
    }

    /// All the nodes that this step names.
    pub(crate) fn paths(&self) -> &[Path] {
        match self {
            Self::CreateRun { paths, .. } => paths,
            Self::Vouch { .. } => &[],
            _ => std::slice::from_ref(self.path()),
        }
    }

    /// The directory that must exist for this step, unless that directory is the root or lies outside the root.
    pub(crate) fn needed_dir(&self) -> Option<&str> {
        match self {
            _ if self.path().outside_key().is_some() => None,
            Self::Append { dir, .. } => Some(dir.as_str()),
            Self::WriteOwned { is_new: true, .. }
            | Self::Create { .. }
            | Self::CreateRun { .. }
            | Self::Ephemeral { .. }
            | Self::Absent { .. } => Some(self.path().split().0).filter(|parent| !parent.is_empty()),
            _ => None,
        }
    }
}

/// The result of a transaction that has committed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Committed {
    /// The commit number, which is higher than that of any earlier commit. It may be 0 unless the transaction has an
    /// `Update`.
    pub number: u64,
    /// The version of every node that was created.
    pub created: Version,
    /// The new version of each node that was updated, in order.
    pub updated: Vec<Version>,
    /// For each directory that was appended to, how many nodes it has ever had.
    pub appended: Vec<(Path, u64)>,
    /// The nodes that `then_read` named, or `None` if the read failed.
    pub read: Option<Vec<Option<Node>>>,
}

impl Committed {
    pub(super) fn record_appended(&mut self, dir: &Path, ever: u64) {
        match self.appended.iter_mut().rfind(|(known, _)| known == dir) {
            Some((_, count)) => *count = ever,
            None => self.appended.push((dir.clone(), ever)),
        }
    }

    pub(super) fn new(number: u64, created: Version) -> Self {
        Self { number, created, updated: Vec::new(), appended: Vec::new(), read: None }
    }
}

/// The outcome of a transaction that the store has answered.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Attempt {
    Committed,
    /// A condition did not hold, so nothing changed.
    Conflict,
}

impl Attempt {
    pub(crate) fn is_committed(self) -> bool {
        self == Self::Committed
    }
}

/// Why a transaction is not known to have committed.
#[derive(Clone, Debug)]
pub(crate) enum CommitError {
    /// A condition did not hold. Nothing changed.
    Conflict,
    /// Nothing changed, and nothing will.
    NotApplied(Error),
    /// The transaction may have been applied. Unless the error is `StoreFull`, it may also still be applied later.
    #[cfg_attr(not(any(feature = "zookeeper", feature = "etcd")), allow(dead_code))]
    Unknown(Error),
}
