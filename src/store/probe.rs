//! Finds out why a cluster does not answer. Neither client library says.

use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::config::{Cluster, Server};
use crate::error::{Error, ErrorKind};

const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_BYTES: u64 = 1024;

/// The cause, if every host refuses connections or is the other kind of server.
pub(super) async fn why_hopeless(cluster: &Cluster) -> Option<Error> {
    let causes = join_all(cluster.hosts.iter().map(|host| probe(host, cluster.server))).await;
    let causes: Vec<Error> = causes.into_iter().collect::<Option<_>>()?;
    let wrong_server = causes.iter().find(|cause| cause.kind() == ErrorKind::WrongServer).cloned();
    wrong_server
        .or_else(|| Some(Error::unavailable(causes.iter().map(Error::to_string).collect::<Vec<_>>().join("; "))))
}

async fn probe(host: &str, expected: Server) -> Option<Error> {
    let (other, question, mark) = match expected {
        Server::ZooKeeper => (Server::Etcd, "GET /version HTTP/1.0\r\n\r\n", "etcdserver"),
        Server::Etcd => (Server::ZooKeeper, "srvr", "zookeeper"),
    };
    let mut stream = match TcpStream::connect(host).await {
        Ok(stream) => stream,
        Err(cause) => return Some(Error::unavailable(format_args!("{host}: {cause}"))),
    };
    let mut reply = Vec::new();
    stream.write_all(question.as_bytes()).await.ok()?;
    let _ = timeout(REPLY_TIMEOUT, stream.take(REPLY_BYTES).read_to_end(&mut reply)).await;
    String::from_utf8_lossy(&reply).to_lowercase().contains(mark).then(|| {
        let cause = format!("the server at {host} is {}; use {}:// in the URL", other.name(), other.scheme());
        Error::new(ErrorKind::WrongServer, cause)
    })
}
