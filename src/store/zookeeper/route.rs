//! The addresses that the client library connects to during one session.

use zookeeper_client as zk;

use super::tunnel::Tunnels;
use crate::base::{Error, Result};
use crate::store::credentials::Tls;
use crate::store::host::Host;

/// The members to connect to, and any tunnels that lead to them. This must outlive the session, since dropping it closes
/// the tunnels.
pub(super) struct ServerAddresses {
    pub members: Vec<Host>,
    root: String,
    tls: Option<Tls>,
    tunnels: Option<Tunnels>,
}

impl ServerAddresses {
    pub(super) async fn find(hosts: &[Host], root: &str, tls: Option<&Tls>) -> Result<Self> {
        let mut members = Host::members_of(hosts).await;
        // The client library keeps its list of hosts for the whole session, but resolves a name again for each connection.
        // So the names stay on the list beside their addresses, which lets the library follow members that all move to new
        // addresses.
        let is_expanded = |host: &&Host| host.address.is_none() && !members.contains(host);
        members.extend(hosts.iter().filter(is_expanded).cloned().collect::<Vec<_>>());
        let tunnels = match tls.filter(|_| members.iter().any(|member| member.address.is_some())) {
            Some(tls) => Some(Tunnels::open(&members, tls).await.map_err(|cause| {
                Error::unavailable(format_args!(
                    "cannot set up TLS for a host name that has several addresses: {cause}"
                ))
            })?),
            None => None,
        };
        Ok(Self { members, root: root.to_owned(), tls: tls.cloned(), tunnels })
    }

    pub(super) async fn connect(&self, connector: zk::Connector) -> Result<zk::Client, zk::Error> {
        let list = |targets: Vec<String>| targets.join(",") + &self.root;
        if let Some(tunnels) = &self.tunnels {
            let options = tls_options(&tunnels.cert, Some((&tunnels.cert, &tunnels.key.0)))?;
            return connector.with_tls(options).secure_connect(&list(tunnels.entrances.clone())).await;
        }
        let members = list(self.members.iter().map(Host::target).collect());
        let Some(tls) = &self.tls else { return connector.connect(&members).await };
        let identity = tls.identity.as_ref().map(|(cert, key)| (&**cert, &*key.0));
        connector.with_tls(tls_options(&tls.ca, identity)?).secure_connect(&members).await
    }
}

fn tls_options(ca: &str, identity: Option<(&str, &str)>) -> Result<zk::TlsOptions, zk::Error> {
    let options = zk::TlsOptions::new().with_pem_ca(ca)?;
    match identity {
        Some((cert, key)) => options.with_pem_identity(cert, key),
        None => Ok(options),
    }
}
