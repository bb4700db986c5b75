//! Tunnels that make a TLS connection to one chosen address of a host name.
//!
//! The client library checks a certificate against the exact text that it connects to, so it cannot be given an address to
//! connect to and a separate name to check. The library therefore connects to a loopback port, and this process makes the
//! real connection from there. Anyone who gets through that port acts with the client's certificate, so the port admits
//! only the holder of a key that never leaves this process.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{copy, split};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivatePkcs8KeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::config::Secret;
use crate::store::credentials::Tls;
use crate::store::host::Host;
use crate::store::probe::DirectHost;

const HANDSHAKES_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after `accept` has failed, as when the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A tunnel to each member. Dropping this closes the ports and their connections.
pub(super) struct Tunnels {
    /// An address on loopback for each member.
    pub entrances: Vec<String>,
    /// The certificate, as PEM, that both ends of a loopback connection present. Neither end trusts any other certificate.
    pub cert: String,
    pub key: Secret,
    _listeners: JoinSet<()>,
}

impl Tunnels {
    pub(super) async fn open(members: &[Host], tls: &Tls) -> Fallible<Self> {
        let own = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
        let (provider, mut roots) = (tls.config.crypto_provider(), RootCertStore::empty());
        roots.add(own.cert.der().clone())?;
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?,
            )
            .with_single_cert(
                vec![own.cert.der().clone()],
                PrivatePkcs8KeyDer::from(own.signing_key.serialize_der()).into(),
            )?;
        let (acceptor, tls) = (TlsAcceptor::from(Arc::new(config)), with_revocations(tls)?);

        let (mut entrances, mut listeners) = (Vec::new(), JoinSet::new());
        for member in members {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            entrances.push(listener.local_addr()?.to_string());
            listeners.spawn(listen(
                listener,
                acceptor.clone(),
                DirectHost { host: member.clone(), tls: Some(tls.clone()) },
            ));
        }
        let (cert, key) = (own.cert.pem(), Secret(own.signing_key.serialize_pem()));
        Ok(Self { entrances, cert, key, _listeners: listeners })
    }
}

/// The client library honours revocation lists in the CA's file, so a tunnel must too.
fn with_revocations(tls: &Tls) -> Fallible<Tls> {
    let (pem, mut roots, mut config) = (tls.ca.as_bytes(), RootCertStore::empty(), (*tls.config).clone());
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), config.crypto_provider().clone())
        .with_crls(CertificateRevocationListDer::pem_slice_iter(pem).flatten())
        .build()?;
    config.dangerous().set_certificate_verifier(verifier);
    Ok(Tls { config: Arc::new(config), ..tls.clone() })
}

async fn listen(listener: TcpListener, acceptor: TlsAcceptor, member: DirectHost) {
    let (member, mut connections) = (Arc::new(member), JoinSet::new());
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(connections.spawn(carry(stream, acceptor.clone(), member.clone()))),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

/// Relays one connection to the member. Any failure closes the connection, which makes the client library try another
/// member.
async fn carry(stream: TcpStream, acceptor: TlsAcceptor, member: Arc<DirectHost>) {
    let _ = stream.set_nodelay(true);
    let handshakes = async { Some((acceptor.accept(stream).await.ok()?, member.dial().await?)) };
    let Ok(Some((client, server))) = timeout(HANDSHAKES_TIMEOUT, handshakes).await else { return };
    let ((mut requests, mut to_client), (mut replies, mut to_server)) = (split(client), split(server));
    tokio::select! {
        _ = copy(&mut requests, &mut to_server) => {}
        _ = copy(&mut replies, &mut to_client) => {}
    }
}

#[cfg(test)]
mod tests {
    use zookeeper_client as zk;

    use super::*;
    use crate::store::credentials::config_builder;

    #[tokio::test]
    async fn only_the_holder_of_the_key_is_carried_to_the_member() {
        let member = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let other = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()]).unwrap();
        let config = config_builder().with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        let tls = Tls { ca: other.cert.pem(), identity: None, config: Arc::new(config) };
        let hosts = Host::all_named(&[member.local_addr().unwrap().to_string()]);
        let tunnels = Tunnels::open(&hosts, &tls).await.unwrap();

        let is_carried = async |options: zk::TlsOptions| {
            let connector = zk::Client::connector().with_fail_eagerly().with_tls(options);
            tokio::select! {
                biased;
                _ = member.accept() => true,
                _ = connector.secure_connect(&tunnels.entrances[0]) => false,
            }
        };
        let anonymous = || zk::TlsOptions::new().with_pem_ca(&tunnels.cert).unwrap();
        let holding = |cert: &str, key: &str| anonymous().with_pem_identity(cert, key).unwrap();
        assert!(!is_carried(anonymous()).await);
        assert!(!is_carried(holding(&other.cert.pem(), &other.signing_key.serialize_pem())).await);
        assert!(is_carried(holding(&tunnels.cert, &tunnels.key.0)).await);
    }
}
