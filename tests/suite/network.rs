//! What only real servers can show: connecting, failing over, and compaction.

use futures::FutureExt;

use super::common::proxy::Mode;
use super::common::{eventually, hosts, soon};
use super::site::{Kind, Site, assert_error, drain, next, number, publish_numbers};
use crate::{Client, ErrorKind};

mod a_client_fails_over_to_whichever_server_answers {
    use super::{Kind, Site};
    on_servers!(a_client_fails_over_to_whichever_server_answers);
}

mod a_failure_to_connect_names_its_cause {
    use super::{Kind, Site};
    on_servers!(a_failure_to_connect_names_its_cause);
}

async fn a_client_fails_over_to_whichever_server_answers(site: Site) {
    let rig = site.rig("session_timeout=6s&orphan_grace=30s").await;
    let queue = rig.queue();
    publish_numbers(&queue, 0..1).await;
    let held = queue.poll().await.unwrap().unwrap();
    for (survivor, fault) in [Mode::Cut, Mode::Silent, Mode::Cut].into_iter().enumerate() {
        let break_others = async {
            tokio::task::yield_now().await;
            for (member, proxy) in rig.proxies().iter().enumerate() {
                proxy.set(if member == survivor { Mode::Open } else { fault });
            }
        };
        tokio::join!(publish_numbers(&queue, 1 + survivor * 200..201 + survivor * 200), break_others);
    }
    assert!(held.lost().now_or_never().is_none());
    held.ack().await.unwrap();
    assert!(drain(&queue).await.into_iter().eq((1..601).map(|number| number.to_string())));
}

async fn a_failure_to_connect_names_its_cause(site: Site) {
    let (scheme, other) = if site.kind == Kind::Etcd { ("etcd", "zk") } else { ("zk", "etcd") };
    let fails =
        async |host: &str, options: &str| Client::connect(format!("{scheme}://{host}?{options}")).await.unwrap_err();

    let error = fails(&hosts(other).join(","), "").await;
    assert_error(&error, ErrorKind::WrongServer, &format!("use {other}://"));

    // The socket is bound, so that no other test takes the port, but it does not listen.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = closed.local_addr().unwrap().to_string();
    let error = fails(&closed, "").await;
    assert_error(&error, ErrorKind::Unavailable, &format!("{closed}: Connection refused"));
    Client::connect(format!("{scheme}://{closed},{}", hosts(scheme)[0])).await.unwrap().health().await.unwrap();

    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let error = soon(fails(&silent.local_addr().unwrap().to_string(), "connect_timeout=2s")).await;
    assert_error(&error, ErrorKind::Unavailable, "within 2s");
}

#[tokio::test]
#[ignore = "needs etcd: run scripts/test"]
async fn a_subscriber_misses_nothing_that_was_compacted_while_it_was_away() {
    let site = Site::new(Kind::Etcd).await;
    let (rig, other) = (site.rig("").await, site.queue().await);
    let mut subscription = rig.queue().subscribe().await.unwrap();
    publish_numbers(&other, 0..1).await;
    next(&mut subscription).await.ack().await.unwrap();
    eventually("the subscriber is registered", async || other.stats().await.unwrap().consumers == 1).await;

    rig.cut();
    publish_numbers(&other, 1..60).await;
    for _ in 1..30 {
        other.poll().await.unwrap().unwrap().ack().await.unwrap();
    }
    let mut etcd = etcd_client::Client::connect(&hosts("etcd")[..1], None).await.unwrap();
    let revision = etcd.get("any", None).await.unwrap().header().unwrap().revision();
    etcd.compact(revision, None).await.unwrap();
    rig.heal();
    for expected in 30..60 {
        let delivery = next(&mut subscription).await;
        assert_eq!(number(delivery.payload()), expected);
        delivery.ack().await.unwrap();
    }
}
