//! How the tree maps to keys.
//!
//! The node `/a/b` is the key `ROOT/a/:b`. The colon keeps a directory's children in a range of their own, apart
//! from their descendants, so a listing walks nothing else.

use crate::store::path::Path;

pub(super) struct Keys {
    root: String,
}

impl Keys {
    pub(super) fn new(root: &str) -> Self {
        Self { root: root.to_owned() }
    }

    pub(super) fn root(&self) -> &str {
        &self.root
    }

    pub(super) fn node(&self, path: &str) -> String {
        let (parent, name) = path.rsplit_once('/').unwrap_or_default();
        [&self.root, parent, "/:", name].concat()
    }

    pub(super) fn of(&self, path: &Path) -> String {
        path.outside_key().map_or_else(|| self.node(path.as_str()), str::to_owned)
    }

    /// The key prefix of a directory's children. For a directory outside the root, the prefix covers all descendants.
    pub(super) fn children(&self, dir: &Path) -> String {
        dir.outside_key().map_or_else(|| [&self.root, dir.as_str(), "/:"].concat(), |key| [key, "/"].concat())
    }

    /// The prefix of the keys that count a directory's appends.
    pub(super) fn counters(&self, dir: &Path) -> String {
        [&self.root, dir.as_str(), "/#"].concat()
    }
}
