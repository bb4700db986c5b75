//! A host in the URL, and the cluster members that its name resolves to.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::net::lookup_host;
use tokio::time::timeout;

/// If a name takes longer than this to resolve, the client library is given the name and resolves it itself.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Host {
    /// `host:port`, as in the URL. The server's certificate must be valid for this name.
    pub name: String,
    /// Which of the name's addresses to connect to, if it has several.
    pub address: Option<SocketAddr>,
}

impl Host {
    pub(crate) fn all_named(names: &[String]) -> Vec<Self> {
        names.iter().map(|name| Self { name: name.clone(), address: None }).collect()
    }

    /// Returns a `Host` for each address if the name resolves to several members, and otherwise only this host.
    ///
    /// Given the name, both client libraries would use the first address that accepts a connection. But a member that is
    /// out of quorum accepts connections too.
    pub(crate) async fn members(&self) -> Vec<Self> {
        let mut addresses = Vec::new();
        if self.address.is_none()
            && let Ok(Ok(found)) = timeout(LOOKUP_TIMEOUT, lookup_host(&self.name)).await
        {
            for address in found {
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        // One IPv4 address and one IPv6 address are assumed to be the same machine, as they are for `localhost`.
        let ipv4 = addresses.iter().filter(|address| address.is_ipv4()).count();
        if ipv4.max(addresses.len() - ipv4) < 2 {
            return vec![self.clone()];
        }
        addresses.into_iter().map(|address| Self { address: Some(address), ..self.clone() }).collect()
    }

    pub(crate) async fn members_of(hosts: &[Self]) -> Vec<Self> {
        join_all(hosts.iter().map(Self::members)).await.concat()
    }
}

#[cfg(any(feature = "zookeeper", feature = "etcd"))]
impl Host {
    /// The `host:port` or `address:port` to connect to.
    pub(super) fn target(&self) -> String {
        self.address.map_or_else(|| self.name.clone(), |address| address.to_string())
    }

    pub(super) fn name_without_port(&self) -> &str {
        self.name.rsplit_once(':').map_or(&*self.name, |(name, _)| name).trim_matches(['[', ']'])
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{} ({})", self.name, address.ip()),
            None => f.write_str(&self.name),
        }
    }
}
