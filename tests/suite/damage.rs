//! Nodes that coordq did not make, or cannot read, anywhere under the root.

use std::time::Duration;

use bytes::Bytes;

use super::common::{eventually, soon};
use super::site::{Site, assert_error, drain, next, publish_numbers};
use crate::schema::layout;
use crate::store::{Freshness, Op, Path};
use crate::{ErrorKind, Job, Queue, Raw, State};

on_every_store!(
    foreign_nodes_in_every_directory_stop_nothing,
    a_damaged_node_of_any_kind_is_left_alone_and_stops_nothing_else,
    a_worker_goes_on_with_its_other_queues_when_one_is_damaged,
    a_foreign_node_under_a_message_does_not_stop_destroy,
);

/// Leaves a message in every state but running, and so a node of nearly every kind.
async fn populate(queue: &Queue<Raw>) {
    let brief = Duration::from_millis(1);
    queue.publish_all(["completed", "dead", "retrying"]).await.all().unwrap();
    queue.configure(|settings| settings.min_backoff = brief).await.unwrap();
    let mut deliveries = Vec::new();
    for _ in 0..3 {
        deliveries.push(queue.poll().await.unwrap().unwrap());
    }
    queue.publish("scheduled").delay(brief).await.unwrap();
    queue.publish("held").hold().await.unwrap();
    queue.publish([b'x'; 2000]).title("title").priority(7).await.unwrap();
    deliveries.remove(0).ack_with("result").await.unwrap();
    deliveries.remove(0).reject("dead").await.unwrap();
    deliveries.remove(0).fail("retrying").await.unwrap();
}

/// Checks what must work despite damage: publishing and consuming plain messages, counting, listing and reaping.
async fn assert_works(site: &Site, queue: &str) {
    let client = site.client().await;
    let queue = client.raw_queue(queue).unwrap();
    publish_numbers(&queue, 0..2).await;
    let drained = drain(&queue).await;
    assert!(drained.contains(&"0".into()), "{drained:?}");
    assert!(drained.contains(&"1".into()), "{drained:?}");
    assert!(client.stats().await.unwrap().iter().any(|(name, _)| name == queue.name()));
    client.list().await.unwrap();
    queue.reap_digests(&Default::default()).await.unwrap();
    client.close().await.unwrap();
}

fn is_message(path: &Path) -> bool {
    path.split().1.contains('.')
}

async fn foreign_nodes_in_every_directory_stop_nothing(site: Site) {
    let rig = site.rig("orphan_grace=0s").await;
    let queue = rig.queue();
    populate(&queue).await;
    let _running = queue.poll().await.unwrap().unwrap();
    let of_leaves = [layout::alive(), layout::lanes(), layout::indexed_owners(), layout::open_lanes()];
    let is_leaf = |path: &Path| is_message(path) || of_leaves.iter().any(|dir| path.split().0 == dir.as_str());
    let dirs = site.tree().await.into_iter().filter(|path| !is_leaf(path) && path.as_str().matches('/').count() < 5);
    let foreign: Vec<Path> = dirs.chain([Path::root()]).map(|dir| dir.join("notes.20270102")).collect();
    for path in &foreign {
        site.store.commit(&[Op::Create { path: path.clone(), data: "mine".into() }]).await.unwrap();
    }

    rig.faults.kill().await;
    assert_works(&site, "q").await;
    let other = site.queue().await;
    assert_eq!(other.stats().await.unwrap().completed, 6, "the dead owner's message was recovered too");
    let mut subscription = other.subscribe().await.unwrap();
    let start = tokio::time::Instant::now();
    for number in 0..3 {
        publish_numbers(&other, number..number + 1).await;
        next(&mut subscription).await.ack().await.unwrap();
    }
    assert!(
        site.kind != super::site::Kind::Memory || start.elapsed() < Duration::from_secs(1),
        "the subscriber waited for a timer instead of a watch"
    );
    other.clear_all().await.unwrap();
    let nodes = site.store.read_all(&foreign, Freshness::Latest).await.unwrap();
    assert!(nodes.iter().all(|node| node.as_ref().is_some_and(|node| node.data == "mine")));
}

async fn a_damaged_node_of_any_kind_is_left_alone_and_stops_nothing_else(site: Site) {
    let mut kinds = Vec::new();
    loop {
        let site = site.another().await;
        let queue = site.queue().await;
        populate(&queue).await;
        let kind_of = |path: &Path| match path.as_str().split('/').skip(1).collect::<Vec<_>>()[..] {
            ["q", _, name, ref rest @ ..] => format!("{name}/{}", rest.len()),
            ref parts => format!("/{}/{}", parts[0], parts.len()),
        };
        let tree = site.tree().await;
        let nodes = site.store.read_all(&tree, Freshness::Latest).await.unwrap();
        let mut with_data =
            tree.iter().zip(nodes).filter(|(_, node)| node.as_ref().is_some_and(|n| !n.data.is_empty()));
        // Bodies are skipped, because any bytes are a valid payload.
        let Some((path, _)) =
            with_data.find(|(path, _)| kind_of(path) != "bodies/2" && !kinds.contains(&kind_of(path)))
        else {
            break;
        };
        kinds.push(kind_of(path));
        let data = Bytes::from_static(if kinds.len() % 2 == 0 { b"\x02a newer format" } else { b"\x01\xff\xff" });
        site.store.commit(&[Op::Update { path: path.clone(), data: data.clone(), version: None }]).await.unwrap();

        println!("damaged {path:?}");
        assert_works(&site, "other").await;
        if ["/queues/2", "settings/0", "r4/0"].contains(&&*kind_of(path)) {
            let error = site.queue().await.publish("refused").await.unwrap_err();
            assert_error(&error, ErrorKind::Unreadable, path.as_str());
        } else {
            assert_works(&site, "q").await;
        }
        // An index node or a digest belongs to an undamaged message, and is deleted with that message.
        if !["moved/2", "digests/2"].contains(&&*kind_of(path)) {
            assert_eq!(site.store.read(path, Freshness::Latest).await.unwrap().unwrap().data, data, "{path:?}");
        }
    }
    assert!(kinds.len() >= 18, "{kinds:?}");
}

async fn a_worker_goes_on_with_its_other_queues_when_one_is_damaged(site: Site) {
    let client = site.client().await;
    let [bad, worse, worst, good] = ["bad", "worse", "worst", "good"].map(|name| client.raw_queue(name).unwrap());
    good.resume().await.unwrap();
    site.store.commit(&[Op::Create { path: layout::queue(&worst.name), data: "\x02".into() }]).await.unwrap();
    let handler = |job: Job<Raw>| async move { if &job.payload()[..] == b"fails" { Err("no".into()) } else { Ok(()) } };
    let worker =
        [&bad, &worse, &worst, &good].into_iter().fold(client.worker(), |worker, queue| worker.handle(queue, handler));
    let worker = tokio::spawn(worker.limit(3).run_until(std::future::pending()));
    eventually("the worker is registered", async || good.stats().await.unwrap().consumers == 1).await;

    let (first, second) = (bad.find_or_create().await.unwrap(), worse.find_or_create().await.unwrap());
    let damage = [
        Op::Create { path: first.log(layout::Log::Retrying), data: "\x02".into() },
        Op::Update { path: second.settings(), data: "\x02".into(), version: None },
        Op::touch(second.wake()),
    ];
    site.store.commit(&damage).await.unwrap();
    bad.publish("fails").await.unwrap();
    publish_numbers(&good, 0..2).await;
    assert_eq!(soon(worker).await.unwrap().unwrap().processed, 3);
    assert_eq!(good.stats().await.unwrap().completed, 2);
    client.close().await.unwrap();
    let found = site.client().await.raw_queue("bad").unwrap().list().await.unwrap();
    assert_eq!(found.iter().map(|info| info.state).collect::<Vec<_>>(), [State::Ready]);
}

async fn a_foreign_node_under_a_message_does_not_stop_destroy(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..3).await;
    let message = site.tree().await.into_iter().find(is_message).unwrap();
    site.store.commit(&[Op::create_dir(message.join("foreign"))]).await.unwrap();
    assert!(queue.destroy().await.unwrap());
    queue.client.close().await.unwrap();
    site.assert_has_no_queue().await;
}
