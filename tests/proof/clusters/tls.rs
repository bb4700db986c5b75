//! TLS, with and without a client certificate.

use std::path::Path;
use std::process::Command;

use super::cluster::Cluster;
use super::logins::{does_everything, is_refused};
use super::names::NAME;
use crate::config::Server;
use crate::{Client, ErrorKind};

on_own_clusters!(a_server_is_trusted_only_by_its_ca_and_name, a_server_can_demand_a_client_certificate);

pub const TLS_PORT: usize = 5;

/// Makes `NAME.pem` and `NAME.key` in `dir`: a CA, or a certificate for loopback that `issuer` signs.
fn certify(dir: &Path, name: &str, issuer: Option<&str>) {
    let mut arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} -out {name}.pem -keyout {name}.key"
    );
    if let Some(issuer) = issuer {
        arguments += &format!(
            " -CA {issuer}.pem -CAkey {issuer}.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:{NAME}"
        );
    }
    let output = Command::new("openssl").args(arguments.split(' ')).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Starts a cluster with TLS. Also returns a function that makes the URL of the TLS port from some options, in which `~`
/// stands for the directory of the certificates.
pub async fn start(server: Server, is_mutual: bool) -> (Cluster, impl Fn(&str) -> String) {
    let cluster = Cluster::new(server, 1);
    let (dir, plain, secure) = (cluster.dir.path().to_owned(), cluster.address(1), cluster.address(TLS_PORT));
    let issuers =
        [("ca", None), ("wrong-ca", None), ("server", Some("ca")), ("me", Some("ca")), ("forged", Some("wrong-ca"))];
    issuers.into_iter().for_each(|(name, issuer)| certify(&dir, name, issuer));
    let read = |file| std::fs::read_to_string(dir.join(file)).unwrap();
    std::fs::write(dir.join("both.pem"), read("server.key") + &read("server.pem")).unwrap();
    std::fs::write(dir.join("windows.pem"), format!("\u{feff}{}\r\n", read("ca.pem").replace('\n', "\r\n"))).unwrap();

    let options = match server {
        Server::Etcd => format!(
            "--listen-client-urls=http://{plain},https://{secure} --cert-file=~/server.pem --key-file=~/server.key {}",
            if is_mutual { "--client-cert-auth --trusted-ca-file=~/ca.pem" } else { "" }
        ),
        Server::ZooKeeper => format!(
            "secureClientPort={} secureClientPortAddress=127.0.0.1 ssl.keyStore.location=~/both.pem \
             serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory ssl.trustStore.location=~/ca.pem \
             ssl.clientAuth={}",
            usize::from(cluster.port) + TLS_PORT,
            if is_mutual { "need" } else { "none" }
        ),
    };
    let expand = move |text: &str| text.replace('~', dir.to_str().unwrap());
    let cluster = cluster.start(&options.split_whitespace().map(&expand).collect::<Vec<_>>()).await;
    let url = cluster.url("connect_timeout=1h&").replace(&plain, &secure);
    (cluster, move |options: &str| url.clone() + &expand(options))
}

async fn a_server_is_trusted_only_by_its_ca_and_name(server: Server) {
    let (cluster, url) = start(server, false).await;
    does_everything(&Client::connect(url("tls=true&ca=~/windows.pem")).await.unwrap().raw_queue("q").unwrap()).await;

    let by_another_name = url("ca=~/ca.pem").replace("127.0.0.1", "localhost");
    let plain_port = url("ca=~/ca.pem").replace(&cluster.address(TLS_PORT), &cluster.address(1));
    let refusals = [
        (url("ca=~/wrong-ca.pem"), ErrorKind::Tls, "not signed by a trusted CA"),
        (url("tls=true"), ErrorKind::Tls, "not signed by a trusted CA"),
        (by_another_name, ErrorKind::Tls, "not valid for name \"localhost\""),
        (plain_port, ErrorKind::Tls, "may not speak TLS"),
        (url(""), ErrorKind::Tls, "add tls=true"),
        (url("ca=~/missing.pem"), ErrorKind::InvalidUrl, "missing.pem"),
        (url("ca=~/me.key"), ErrorKind::InvalidUrl, "holds no certificate"),
        (url("ca=~/ca.pem&cert=~/me.pem&key=~/server.key"), ErrorKind::InvalidUrl, "cannot use the key"),
    ];
    futures::future::join_all(refusals.iter().map(|(url, kind, cause)| is_refused(url, *kind, cause))).await;
}

async fn a_server_can_demand_a_client_certificate(server: Server) {
    let (cluster, url) = start(server, true).await;
    let client = Client::connect(url("ca=~/ca.pem&cert=~/me.pem&key=~/me.key")).await.unwrap();
    does_everything(&client.raw_queue("q").unwrap()).await;

    is_refused(&url("ca=~/ca.pem"), ErrorKind::Tls, "add cert=FILE").await;
    is_refused(
        &url("ca=~/ca.pem&cert=~/forged.pem&key=~/forged.key"),
        ErrorKind::Tls,
        "refused the client certificate",
    )
    .await;
    if server == Server::ZooKeeper {
        is_refused(&cluster.url(""), ErrorKind::PermissionDenied, "not shared").await;
    }
}
