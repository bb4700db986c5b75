//! Turns a parsed URL into a connected store.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::memory::{Memory, MemoryServer};
use super::{Store, probe};
use crate::config::{Cluster, Config, Location, Server};
use crate::error::{Error, Result};

/// A healthy cluster answers well within this, and so is never probed.
const PROBE_AFTER: Duration = Duration::from_secs(1);

pub(crate) async fn open(config: &Config) -> Result<Arc<dyn Store>> {
    let cluster = match &config.location {
        Location::Memory { name } => {
            return Ok(Arc::new(Memory::connect(MemoryServer::named(name.as_deref()), config)));
        }
        Location::Cluster(cluster) => cluster,
    };
    let store = start(cluster, config)?;
    let mut session = store.session();
    let connected = session.wait_for(|session| session.link > 0 && session.trouble.is_none());
    let hopeless = async {
        sleep(PROBE_AFTER.min(config.connect_timeout / 2)).await;
        match probe::why_hopeless(cluster).await {
            Some(cause) => cause,
            None => std::future::pending().await,
        }
    };
    let cause = tokio::select! {
        biased;
        outcome = timeout(config.connect_timeout, connected) => match outcome {
            Ok(Ok(_)) => return Ok(store),
            _ => {
                let waited = humantime::format_duration(config.connect_timeout);
                let trouble = store.session().borrow().trouble.clone();
                let detail = trouble.map(|cause| format!(" ({cause})")).unwrap_or_default();
                Error::unavailable(format_args!("no member was ready within {waited}{detail}"))
            }
        },
        cause = hopeless => cause,
    };
    Err(cause.during(format_args!("cannot connect to {} at {}", cluster.server.name(), cluster.hosts.join(","))))
}

#[cfg_attr(not(any(feature = "zookeeper", feature = "etcd")), allow(unused_variables))]
fn start(cluster: &Cluster, config: &Config) -> Result<Arc<dyn Store>> {
    match cluster.server {
        #[cfg(feature = "zookeeper")]
        Server::ZooKeeper => Ok(Arc::new(super::zookeeper::ZooKeeper::start(cluster, config))),
        #[cfg(not(feature = "zookeeper"))]
        Server::ZooKeeper => Err(Error::new(
            crate::ErrorKind::Unsupported,
            "this build of coordq has no ZooKeeper support: build it with `--features zookeeper`",
        )),
        #[cfg(feature = "etcd")]
        Server::Etcd => Ok(Arc::new(super::etcd::Etcd::start(cluster, config))),
        #[cfg(not(feature = "etcd"))]
        Server::Etcd => Err(Error::new(
            crate::ErrorKind::Unsupported,
            "this build of coordq has no etcd support: build it with `--features etcd`, which needs protoc \
             (on Debian: apt-get install protobuf-compiler libprotobuf-dev)",
        )),
    }
}
