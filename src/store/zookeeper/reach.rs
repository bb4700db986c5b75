//! Support for requests that name users' own nodes, which are outside the root.

use std::borrow::Cow;

use zookeeper_client as zk;

use crate::base::{Error, Result};
use crate::store::path::Path;

/// A client that can address all the paths of one request. It stays chrooted to the root unless one of the paths is outside
/// the root.
pub(super) struct Reach<'a> {
    pub client: zk::Client,
    /// The prefix for paths below the root. It is empty while the client is chrooted.
    prefix: &'a str,
}

impl<'a> Reach<'a> {
    pub(super) fn to<'p>(client: zk::Client, root: &'a str, mut paths: impl Iterator<Item = &'p Path>) -> Self {
        match paths.any(|path| path.outside_key().is_some()) {
            true => Self { client: unconfined(client), prefix: root },
            false => Self { client, prefix: "" },
        }
    }

    /// The path as it must be sent to the server.
    pub(super) fn wire<'p>(&self, path: &'p Path) -> Cow<'p, str> {
        match (path.outside_key(), self.prefix, path.as_str()) {
            (Some(key), ..) => key.into(),
            (None, "", "") => "/".into(),
            (None, "", path) => path.into(),
            (None, root, path) => [root, path].concat().into(),
        }
    }
}

/// The same session, without the chroot.
pub(super) fn unconfined(client: zk::Client) -> zk::Client {
    let (Ok(client) | Err(client)) = client.chroot("/");
    client
}

/// Fails if `key` is not a valid ZooKeeper path.
pub(super) fn check(key: &str) -> Result<()> {
    let is_banned = |c: char| c.is_control() || ('\u{e000}'..='\u{f8ff}').contains(&c) || c >= '\u{fff0}';
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains(is_banned);
    if key.strip_prefix('/').is_some_and(|names| names.split('/').all(is_name)) {
        return Ok(());
    }
    Err(Error::invalid(format_args!("{key:?} is not a valid ZooKeeper path, such as /app/counter")))
}
