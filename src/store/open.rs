//! Turns a parsed URL into a connected store.

use std::sync::Arc;

use super::Store;
use super::host::Host;
use super::memory::{Memory, MemoryServer};
use crate::base::Result;
use crate::config::{Cluster, Config, Location, Server};

pub(crate) async fn open(config: &Config) -> Result<Arc<dyn Store>> {
    match &config.location {
        Location::Memory { name } => Ok(Arc::new(Memory::connect(MemoryServer::named(name.as_deref()), config))),
        Location::Cluster(cluster) => open_on(&Host::all_named(&cluster.hosts), cluster, config).await,
    }
}

/// Connects to `hosts` instead of the hosts that `cluster` names.
#[cfg_attr(not(any(feature = "zookeeper", feature = "etcd")), expect(unused_variables))]
pub(crate) async fn open_on(hosts: &[Host], cluster: &Cluster, config: &Config) -> Result<Arc<dyn Store>> {
    match cluster.server {
        #[cfg(feature = "zookeeper")]
        Server::ZooKeeper => super::connect::connect(hosts, cluster, config, super::zookeeper::ZooKeeper::start).await,
        #[cfg(feature = "etcd")]
        Server::Etcd => super::connect::connect(hosts, cluster, config, super::etcd::Etcd::start).await,
        #[cfg(not(all(feature = "zookeeper", feature = "etcd")))]
        _ => {
            let cure = match cluster.server {
                Server::ZooKeeper => "`--features zookeeper`",
                Server::Etcd => {
                    "`--features etcd`, which needs protoc (on Debian: apt-get install protobuf-compiler libprotobuf-dev)"
                }
            };
            let cause = format!("this build of coordq has no {} support: build it with {cure}", cluster.server.name());
            Err(crate::Error::new(crate::ErrorKind::Unsupported, cause))
        }
    }
}
