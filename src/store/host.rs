//! A host of a URL, and the several members that its name may stand for.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::net::lookup_host;
use tokio::time::timeout;

/// A name that takes longer is left to the client library to look up.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Host {
    /// `host:port`, as in the URL. A server's certificate must be valid for this.
    pub name: String,
    /// Which of the name's addresses to connect to, if it has several.
    pub address: Option<SocketAddr>,
}

impl Host {
    pub(crate) fn all_named(names: &[String]) -> Vec<Self> {
        names.iter().map(|name| Self { name: name.clone(), address: None }).collect()
    }

    /// One for each address, if the name stands for several members, and otherwise itself. Both client libraries would
    /// take the first address that accepts a connection, which a member that is out of quorum does too.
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
        // An IPv4 address and an IPv6 address are taken for one machine, as they are with `localhost`.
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
    /// What to open a connection to.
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
