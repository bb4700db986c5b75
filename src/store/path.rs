//! Paths below the root, and users' own keys outside it.

use std::fmt;
use std::sync::Arc;

/// The path of a node relative to the root, such as `/owners/abc`. The root itself is the empty path.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Path(Arc<str>);

/// The prefix that marks a path as outside the root. No path below the root begins with it.
const OUTSIDE: &str = "@/";

impl Path {
    /// The path of a user's key outside the root. `key` is written as the store's own tools show it.
    pub(crate) fn outside(key: &str) -> Self {
        Self([OUTSIDE, key].concat().into())
    }

    pub(crate) fn outside_key(&self) -> Option<&str> {
        self.0.strip_prefix(OUTSIDE)
    }

    pub(crate) fn root() -> Self {
        Self("".into())
    }

    pub(crate) fn join(&self, name: &str) -> Self {
        Self([&self.0, "/", name].concat().into())
    }

    /// The parent's path and the last name.
    pub(crate) fn split(&self) -> (&str, &str) {
        self.0.rsplit_once('/').unwrap_or_default()
    }

    pub(crate) fn parent(&self) -> Self {
        Self(self.split().0.into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::borrow::Borrow<str> for Path {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Quoted and escaped, because a name read from the store may hold anything.
impl fmt::Debug for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.outside_key().unwrap_or(&self.0), f)
    }
}
