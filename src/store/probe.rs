//! Talks to a server directly, to learn what neither client library reports: why the server does not answer, and what kind
//! of server it is.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};
use tokio_util::either::Either;

use super::credentials::{Tls, config_builder};
use super::host::Host;
use crate::base::{Error, ErrorKind};
use crate::config::Server;

const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_BYTES: u64 = 1024;

/// Returns the cause if connecting cannot succeed, because every host refuses connections, fails TLS, or is the other kind
/// of server.
pub(super) async fn why_hopeless(hosts: &[Host], server: Server, tls: Option<&Tls>) -> Option<Error> {
    let members = Host::members_of(hosts).await;
    let causes = join_all(members.iter().map(|host| probe(host, server, tls))).await;
    let causes: Vec<Error> = causes.into_iter().collect::<Option<_>>()?;
    let lasting = causes.iter().find(|cause| !cause.is_transient()).cloned();
    lasting.or_else(|| causes.into_iter().rev().reduce(|later, cause| later.beside(cause)))
}

async fn probe(host: &Host, expected: Server, tls: Option<&Tls>) -> Option<Error> {
    let other = if expected == Server::Etcd { Server::ZooKeeper } else { Server::Etcd };
    let (question, mark) = greeting(other);
    let stream = match TcpStream::connect(host.target()).await {
        Ok(stream) => stream,
        Err(cause) => return Some(Error::unavailable(format_args!("{host}: {cause}")).caused_by(cause)),
    };
    let reply = match tls {
        None => ask(stream, question).await.unwrap_or_default(),
        // Under TLS 1.3 a server refuses a client's certificate only after the handshake.
        Some(tls) => match handshake(host, stream, tls.config.clone()).await? {
            Ok(stream) => match ask(stream, question).await {
                Err(error) if tls_error(&error).is_some() => return Some(explain(host, &error, tls)),
                reply => reply.unwrap_or_default(),
            },
            Err(error) if tls_error(&error).is_some() => return Some(explain(host, &error, tls)),
            // A server that is busy or starting also closes the connection, so TLS is blamed only if the server answers in
            // plain text.
            Err(error) => {
                let (question, mark) = greeting(expected);
                let reply = ask(TcpStream::connect(host.target()).await.ok()?, question).await.ok()?;
                return reply.contains(mark).then(|| explain(host, &error, tls));
            }
        },
    };
    if reply.contains(mark) {
        let cause = format!("the server at {host} is {}; use {}:// in the URL", other.name(), other.scheme());
        return Some(Error::new(ErrorKind::WrongServer, cause));
    }
    let cause = format!("the server at {host} speaks TLS; add tls=true or ca=FILE to the URL");
    (tls.is_none() && speaks_tls(host).await?).then(|| Error::new(ErrorKind::Tls, cause))
}

/// One host and its TLS settings, for requests that bypass the client library.
pub(super) struct DirectHost {
    pub host: Host,
    pub tls: Option<Tls>,
}

impl DirectHost {
    pub(super) async fn dial(&self) -> Option<Either<TcpStream, TlsStream<TcpStream>>> {
        let stream = TcpStream::connect(self.host.target()).await.ok()?;
        let _ = stream.set_nodelay(true);
        match &self.tls {
            Some(tls) => handshake(&self.host, stream, tls.config.clone()).await?.ok().map(Either::Right),
            None => Some(Either::Left(stream)),
        }
    }

    /// Sends an HTTP GET, and returns the first `max_bytes` of the reply. Returns an empty string on any failure.
    #[cfg(feature = "etcd")]
    pub(super) async fn get(&self, path: &str, max_bytes: u64) -> String {
        let Ok(Some(stream)) = timeout(2 * REPLY_TIMEOUT, self.dial()).await else { return String::new() };
        let request = format!("GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", self.host.name);
        ask_for(stream, &request, max_bytes).await.unwrap_or_default()
    }

    /// Sends the [`greeting`] for that kind of server, and returns the reply. Returns an empty string on any failure.
    pub(super) async fn greet(&self, server: Server) -> String {
        let Some(stream) = self.dial().await else { return String::new() };
        ask(stream, greeting(server).0).await.unwrap_or_default()
    }
}

/// Finds the line of `reply` that begins with `name`, and returns the rest of that line.
pub(super) fn field<'a>(reply: &'a str, name: &str) -> Option<&'a str> {
    reply.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

/// By how many seconds a server's clock is ahead of this machine's. `theirs` is the server's time, which was read at some
/// moment between `asked` and now.
pub(super) fn seconds_ahead(theirs: SystemTime, asked: SystemTime) -> f64 {
    let ours = asked + asked.elapsed().unwrap_or_default() / 2;
    theirs.duration_since(ours).map_or_else(|behind| -behind.duration().as_secs_f64(), |ahead| ahead.as_secs_f64())
}

/// A request that this kind of server answers, and a text that only its reply contains.
fn greeting(server: Server) -> (&'static str, &'static str) {
    match server {
        Server::Etcd => ("GET /version HTTP/1.0\r\n\r\n", "etcdserver"),
        Server::ZooKeeper => ("srvr", "Zoo"),
    }
}

async fn ask(stream: impl AsyncRead + AsyncWrite + Unpin, question: &str) -> io::Result<String> {
    ask_for(stream, question, REPLY_BYTES).await
}

async fn ask_for(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    question: &str,
    max_bytes: u64,
) -> io::Result<String> {
    let mut reply = Vec::new();
    // If the write fails, the read reports the cause.
    let _ = (stream.write_all(question.as_bytes()).await, stream.flush().await);
    match timeout(REPLY_TIMEOUT, stream.take(max_bytes).read_to_end(&mut reply)).await {
        Ok(Err(error)) if reply.is_empty() => Err(error),
        _ => Ok(String::from_utf8_lossy(&reply).into_owned()),
    }
}

/// Returns `None` if the server does not answer in time.
async fn handshake(
    host: &Host,
    stream: TcpStream,
    config: Arc<ClientConfig>,
) -> Option<io::Result<TlsStream<TcpStream>>> {
    let name = ServerName::try_from(host.name_without_port().to_owned()).ok()?;
    timeout(2 * REPLY_TIMEOUT, TlsConnector::from(config).connect(name, stream)).await.ok()
}

async fn speaks_tls(host: &Host) -> Option<bool> {
    let trusts_none = config_builder().with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    let error = handshake(host, TcpStream::connect(host.target()).await.ok()?, Arc::new(trusts_none)).await?.err()?;
    Some(matches!(tls_error(&error)?, rustls::Error::InvalidCertificate(_)))
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

fn explain(host: &Host, error: &io::Error, tls: &Tls) -> Error {
    use rustls::CertificateError::{BadSignature, UnknownIssuer};
    use rustls::Error::{AlertReceived, InvalidCertificate};
    let cause = match tls_error(error) {
        Some(InvalidCertificate(UnknownIssuer | BadSignature)) => {
            "its certificate is not signed by a trusted CA; name the right one with ca=FILE"
        }
        Some(InvalidCertificate(_)) => "its certificate is not valid",
        Some(AlertReceived(_)) if tls.identity.is_some() => "it refused the client certificate",
        Some(AlertReceived(_)) => "it refused a client with no certificate; add cert=FILE&key=FILE",
        _ => "it broke off the handshake, so it may not speak TLS on this port",
    };
    Error::new(ErrorKind::Tls, format_args!("TLS with {host} failed: {cause} ({error})"))
}
