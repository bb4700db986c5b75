//! What a URL says: which store, where, with which timeouts, and how to log in.

mod security;
mod url;

pub(crate) use self::security::Secret;
#[cfg(any(feature = "zookeeper", feature = "etcd"))]
pub(crate) use self::security::Security;
pub(crate) use self::url::{Cluster, Config, Location, MAX_ROOT_BYTES, Server};
