//! Roots with very many clients, alive or dead.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use futures::{StreamExt, stream};
use tokio::time::sleep;

use super::common::{Counts, eventually};
use super::faulty::Faulty;
use super::site::{Kind, Site, next, publish_numbers, seconds};
use crate::Client;
use crate::schema::layout;
use crate::store::{Freshness, Op};

on_every_store!(
    a_publish_and_stats_read_no_more_in_a_crowd,
    dead_publishers_are_removed_though_no_consumer_runs,
    in_a_crowd_the_lookouts_recover_dead_owners,
    in_a_crowd_consumers_that_live_for_less_than_a_grace_recover_dead_owners,
    an_owner_of_the_first_release_is_counted_beside_a_stale_mark,
);

#[tokio::test(start_paused = true)]
async fn the_ephemeral_nodes_of_one_client_fit_the_transaction_that_ends_its_session() {
    let site = Site::new(Kind::Memory).await;
    let kinds = Vec::from_iter((0..64).map(|kind| kind.to_string()));
    let (client, mut subscriptions) = (site.client().await, Vec::new());
    let queue = |number: usize| client.raw_queue(&format!("q{number}")).unwrap();
    for number in 0..1600 {
        subscriptions
            .push(queue(number).only_kinds(kinds.iter().map(String::as_str)).unwrap().subscribe().await.unwrap());
    }
    queue(1599).publish("").kind("7").await.unwrap();
    next(&mut subscriptions[1599]).await.ack().await.unwrap();
    let bytes: usize = site.nodes("seats", 5).await.iter().map(|registration| registration.as_str().len()).sum();
    assert!((800 << 10..900 << 10).contains(&bytes), "{bytes}");
}

const CLIENTS_PER_SESSION: usize = 50;
const SAMPLES: usize = 15;

/// Clients that have each published one message, and the sessions that they share.
struct Publishers {
    clients: Vec<Client>,
    sessions: Vec<Arc<Faulty>>,
}

impl Publishers {
    async fn start(site: &Site, count: usize) -> Self {
        let mut sessions = Vec::new();
        for _ in 0..count.div_ceil(CLIENTS_PER_SESSION) {
            sessions.push(Arc::new(Faulty::new(site.session().await)));
        }
        let start = async |number: usize| {
            let client = site.client_on(sessions[number / CLIENTS_PER_SESSION].clone(), "orphan_grace=1s");
            client.raw_queue("q").unwrap().publish("").await.unwrap();
            client
        };
        Self { clients: stream::iter(0..count).map(start).buffer_unordered(8).collect().await, sessions }
    }

    async fn kill(self) {
        for session in &self.sessions {
            session.kill().await;
        }
        drop(self.clients);
    }
}

/// What one publish and one call of `stats` cost a new client.
#[derive(Clone, Copy, Debug)]
struct Cost {
    requests: usize,
    /// The nodes that the requests read or listed.
    nodes: usize,
}

impl Cost {
    #[track_caller]
    fn assert_at_most_three_times(self, baseline: Self) {
        assert!(self.requests <= 3 * baseline.requests, "{self:?}, against {baseline:?}");
        assert!(self.nodes <= 3 * baseline.nodes, "{self:?}, against {baseline:?}");
    }
}

/// Publishes one message and calls `stats` through a new client, and then closes that client.
async fn cost(site: &Site) -> Cost {
    let rig = site.rig("").await;
    rig.queue().publish("").await.unwrap();
    rig.queue().stats().await.unwrap();
    let requests = rig.faults.reads.load(SeqCst) + rig.faults.writes.load(SeqCst);
    let cost = Cost { requests, nodes: rig.faults.nodes_read.load(SeqCst) };
    rig.client.close().await.unwrap();
    cost
}

/// The lower quartile of several costs, because now and then a client lists all owners to remove those that are dead.
async fn usual_cost(site: &Site) -> Cost {
    let mut costs: Vec<_> = stream::iter(0..SAMPLES).then(|_| cost(site)).collect().await;
    costs.sort_by_key(|cost| cost.nodes);
    costs[SAMPLES / 4]
}

async fn owners(site: &Site) -> usize {
    site.children(&layout::owners()).await.len()
}

async fn a_publish_and_stats_read_no_more_in_a_crowd(site: Site) {
    let (few, count) = (Publishers::start(&site, 10).await, if site.kind == Kind::Memory { 2000 } else { 300 });
    let (with_few, many) = (cost(&site).await, Publishers::start(&site, count - 10).await);
    eventually("the lanes have folded their counts", async || site.children(&layout::open_lanes()).await.len() <= 32)
        .await;
    usual_cost(&site).await.assert_at_most_three_times(with_few);
    assert_eq!(
        Counts::of(&site.queue().await).await,
        Counts { ready: (count + 1 + SAMPLES) as u64, running: 0, completed: 0 }
    );

    tokio::join!(few.kill(), many.kill());
    if site.kind == Kind::Memory {
        usual_cost(&site).await.assert_at_most_three_times(with_few);
    }
    let queue = site.queue().await;
    assert_eq!(Counts::of(&queue).await.ready, queue.list().await.unwrap().len() as u64);
}

async fn dead_publishers_are_removed_though_no_consumer_runs(site: Site) {
    Publishers::start(&site, 150).await.kill().await;
    // Each further client is like a command that publishes one message and exits.
    let mut published = 150;
    let mut publish_once = async || {
        published += 1;
        cost(&site).await;
    };
    eventually("the crowd is gone", async || {
        publish_once().await;
        owners(&site).await <= 64
    })
    .await;
    eventually("the last dead owners are gone too", async || {
        sleep(seconds(1) / 10).await;
        publish_once().await;
        owners(&site).await == 0
    })
    .await;
    let queue = site.queue().await;
    assert_eq!(queue.clear_all().await.unwrap(), published);
    queue.client.close().await.unwrap();
    site.assert_tidy().await;
}

async fn in_a_crowd_the_lookouts_recover_dead_owners(site: Site) {
    let _crowd = Publishers::start(&site, 70).await;
    let (queue, rig) = (site.client().await.raw_queue("jobs").unwrap(), site.rig("orphan_grace=0s").await);
    publish_numbers(&queue, 0..1).await;
    let held = rig.client.raw_queue("jobs").unwrap().poll().await.unwrap().unwrap();
    let mut subscriptions = Vec::new();
    for number in 1..=12 {
        subscriptions.push(site.client().await.raw_queue("idle").unwrap().subscribe().await.unwrap());
        let has_enough_lookouts = async || site.children(&layout::lookouts()).await.len() >= number.min(4);
        eventually("the first few consumers are lookouts", has_enough_lookouts).await;
    }
    let mut subscription = queue.subscribe().await.unwrap();
    assert_eq!(site.children(&layout::lookouts()).await.len(), 4);
    // Every lookout leaves, so others must step in.
    for lookout in subscriptions.drain(..4) {
        lookout.unsubscribe().await.unwrap();
    }
    rig.faults.kill().await;
    assert_eq!(next(&mut subscription).await.id(), held.id());
}

async fn in_a_crowd_consumers_that_live_for_less_than_a_grace_recover_dead_owners(site: Site) {
    let _crowd = Publishers::start(&site, 70).await;
    let (rig, queue) = (site.rig("orphan_grace=3s").await, site.client().await.raw_queue("jobs").unwrap());
    publish_numbers(&queue, 0..1).await;
    let _held = rig.client.raw_queue("jobs").unwrap().poll().await.unwrap().unwrap();
    let mut visitors = std::collections::VecDeque::new();
    let mut visit = async || {
        let idle = site.client().await.raw_queue("idle").unwrap();
        visitors.push_back((idle.subscribe().await.unwrap(), idle.client));
        sleep(seconds(1) / 4).await;
        if visitors.len() > 2 {
            visitors.pop_front().unwrap().1.close().await.unwrap();
        }
    };
    visit().await;
    rig.faults.kill().await;
    eventually("the message is recovered", async || {
        visit().await;
        Counts::of(&queue).await == Counts { ready: 1, running: 0, completed: 0 }
    })
    .await;
}

async fn an_owner_of_the_first_release_is_counted_beside_a_stale_mark(site: Site) {
    let (crowd, old) = (Publishers::start(&site, 260).await, site.client().await.raw_queue("old").unwrap());
    let has_crowd_node = async || site.store.read(&layout::crowd(), Freshness::Latest).await.unwrap().is_some();
    eventually("the crowd has been noticed", &has_crowd_node).await;
    eventually("few lanes are open", async || site.children(&layout::open_lanes()).await.len() <= 32).await;
    // Imitate an owner of the first release. It has no marks in `open` or `indexed`, and it leaves behind the mark of an
    // owner that it has recovered.
    let owner = old.client.engine.owner().await.unwrap().id;
    publish_numbers(&old, 0..5).await;
    sleep(seconds(1)).await;
    let marks = site
        .children(&layout::open_lanes())
        .await
        .into_iter()
        .filter(|mark| mark.as_str().contains(&owner.to_string()));
    let stale = crate::schema::OwnerId::random(&*old.client.engine.ctx.env).index_mark();
    let removals = marks.chain([owner.index_mark()]).map(|path| Op::Delete { path, version: None });
    site.store.commit(&Vec::from_iter(removals.chain([Op::create_dir(stale.clone())]))).await.unwrap();

    assert!(crowd.clients[0].audit().await.unwrap().is_empty());
    eventually("the mark is gone", async || {
        cost(&site).await;
        !site.children(&layout::indexed_owners()).await.contains(&stale)
    })
    .await;
    assert!(!has_crowd_node().await);
    assert_eq!(Counts::of(&old).await.ready, 5);
}
