//! Turns a parsed URL into a connected store.

use std::sync::Arc;

use super::Store;
use super::memory::{Memory, MemoryServer};
use crate::config::{Config, Location, Server};
use crate::error::{Error, ErrorKind, Result};

pub(crate) async fn open(config: &Config) -> Result<Arc<dyn Store>> {
    match &config.location {
        Location::Memory { name } => Ok(Arc::new(Memory::connect(MemoryServer::named(name.as_deref()), config))),
        #[cfg(feature = "zookeeper")]
        Location::Cluster(cluster) if cluster.server == Server::ZooKeeper => {
            super::connect::connect(cluster, config, super::zookeeper::ZooKeeper::start).await
        }
        #[cfg(feature = "etcd")]
        Location::Cluster(cluster) if cluster.server == Server::Etcd => {
            super::connect::connect(cluster, config, super::etcd::Etcd::start).await
        }
        Location::Cluster(cluster) => {
            let cure = match cluster.server {
                Server::ZooKeeper => "`--features zookeeper`",
                Server::Etcd => {
                    "`--features etcd`, which needs protoc (on Debian: apt-get install protobuf-compiler libprotobuf-dev)"
                }
            };
            let cause = format!("this build of coordq has no {} support: build it with {cure}", cluster.server.name());
            Err(Error::new(ErrorKind::Unsupported, cause))
        }
    }
}
