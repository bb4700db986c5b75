//! Failover between the addresses of one host name.

use futures::FutureExt;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::cluster::{Cluster, HANDED_DOWN, free_ports};
use super::logins::is_refused;
use super::tls::{self, TLS_PORT};
use crate::config::Server;
use crate::suite::common::proxy::{Mode, relay};
use crate::suite::site::{drain, publish_numbers};
use crate::{Client, ErrorKind};

on_own_clusters!(a_name_fails_over_between_its_addresses, a_name_fails_over_with_tls_and_is_still_checked);

/// The server's certificate is valid for this name, and not for its addresses.
pub const NAME: &str = "members.test";
const OTHER_NAME: &str = "strangers.test";
const ADDRESSES: [&str; 2] = ["127.0.0.2", "127.0.0.3"];

/// Runs the calling test again in a child process that has its own hosts file. Returns `false` in that child process.
async fn has_run_with_the_names() -> bool {
    if std::env::var_os("NSS_WRAPPER_HOSTS").is_some() {
        return false;
    }
    let hosts = tempfile::NamedTempFile::new().unwrap();
    let lines = ADDRESSES.map(|address| format!("{address} {NAME}\n{address} {OTHER_NAME}\n"));
    std::fs::write(&hosts, lines.concat() + "127.0.0.1 localhost\n").unwrap();
    let mut test = tokio::process::Command::new(std::env::current_exe().unwrap());
    test.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    test.env("LD_PRELOAD", "libnss_wrapper.so").env("NSS_WRAPPER_HOSTS", hosts.path());
    let output = test.env(HANDED_DOWN, free_ports().to_string()).output().await.unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(stdout.contains("ok. 1 passed"), "{stdout}{stderr}");
    true
}

/// A relay to the server from one of the name's addresses. It accepts connections in every mode, as a member that is out of
/// quorum does.
struct Door {
    mode: watch::Sender<Mode>,
    _relay: AbortOnDropHandle<()>,
}

async fn door(address: &str, server: &str) -> Door {
    let listener = TcpListener::bind(server.replace("127.0.0.1", address)).await.unwrap();
    let (mode, modes) = watch::channel(Mode::Open);
    Door { mode, _relay: relay(listener, server.to_owned(), move |_| modes.clone()) }
}

async fn fails_over(url: &str, server: &str) -> [Door; 2] {
    let doors = [door(ADDRESSES[0], server).await, door(ADDRESSES[1], server).await];
    let open_only = |open: usize, fault| {
        doors[open].mode.send_replace(Mode::Open);
        doors[1 - open].mode.send_replace(fault);
    };
    let url = url.replace("127.0.0.1", NAME) + "&orphan_grace=60s&connect_timeout=30s";

    open_only(1, Mode::Cut);
    let queue = Client::connect(&url).await.unwrap().raw_queue("q").unwrap();
    publish_numbers(&queue, 0..1).await;
    let held = queue.poll().await.unwrap().unwrap();
    for (round, fault) in [Mode::Cut, Mode::Silent].into_iter().enumerate() {
        open_only(round, fault);
        publish_numbers(&queue, round + 1..round + 2).await;
    }
    assert!(held.lost().now_or_never().is_none());
    held.ack().await.unwrap();
    assert_eq!(drain(&queue).await, ["1", "2"]);

    open_only(1, Mode::Cut);
    let members = Client::connect(&url).members().await.unwrap();
    let is_well = |address| members.iter().find(|(host, _)| host.contains(address)).map(|(_, answer)| answer.is_ok());
    assert_eq!(ADDRESSES.map(is_well), [Some(false), Some(true)], "a checkup asks each address: {members:?}");
    doors
}

async fn a_name_fails_over_between_its_addresses(server: Server) {
    if has_run_with_the_names().await {
        return;
    }
    let cluster = Cluster::new(server, 1).start(&[]).await;
    fails_over(&cluster.url("session_timeout=6s"), &cluster.address(1)).await;
}

async fn a_name_fails_over_with_tls_and_is_still_checked(server: Server) {
    if has_run_with_the_names().await {
        return;
    }
    let (cluster, url) = tls::start(server, true).await;
    let url = url("ca=~/ca.pem&cert=~/me.pem&key=~/me.key");
    let doors = fails_over(&url, &cluster.address(TLS_PORT)).await;
    doors.iter().for_each(|door| _ = door.mode.send_replace(Mode::Open));
    is_refused(&url.replace("127.0.0.1", OTHER_NAME), ErrorKind::Tls, "not valid for name \"strangers.test\"").await;
}
