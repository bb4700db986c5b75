//! Workers that are connected to a ZooKeeper member which is cut off from the other members.

use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::cluster::Cluster;
use super::partition::Partition;
use crate::config::Server;
use crate::suite::common::proxy::Mode;
use crate::suite::common::soon;
use crate::suite::site::{next, seconds};
use crate::{Client, Job, Queue, Raw};

/// A guard that reports when the handler which holds it has been stopped.
struct Running(mpsc::UnboundedSender<&'static str>);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.send("stopped");
    }
}

async fn queue_on(cluster: &Cluster, member: usize) -> Queue<Raw> {
    let url = cluster.url("session_timeout=4s&orphan_grace=0s");
    let client = Client::connect(url.replace(&cluster.hosts().join(","), &cluster.hosts()[member])).await;
    client.unwrap().raw_queue("q").unwrap()
}

/// Cuts off the member that a worker is tied to. The worker must have stopped by the time that its message runs elsewhere.
async fn cut_off(cluster: &Cluster, partition: &Partition, member: usize, mode: Mode) {
    let (queue, (sender, mut events)) = (queue_on(cluster, member).await, mpsc::unbounded_channel());
    queue.publish("job").await.unwrap();
    let handler = move |_: Job<Raw>| {
        let _ = sender.send("started");
        let running = Running(sender.clone());
        async move {
            let _running = running;
            std::future::pending::<Result<(), crate::Failure>>().await
        }
    };
    let _worker = AbortOnDropHandle::new(tokio::spawn(
        queue.client.worker().handle(&queue, handler).run_until(std::future::pending()),
    ));
    assert_eq!(soon(events.recv()).await, Some("started"));
    let mut elsewhere = queue_on(cluster, (member + 1) % 3).await.subscribe().await.unwrap();

    partition.set(member, mode);
    next(&mut elsewhere).await.ack().await.unwrap();
    assert_eq!(events.try_recv(), Ok("stopped"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn a_worker_behind_a_cut_off_leader_stops_before_its_message_runs_again() {
    let mut cluster = Cluster::new(Server::ZooKeeper, 3);
    let partition = Partition::prepare(&mut cluster).await;
    // The leader takes a minute to find that its followers have left it.
    let cluster = cluster.start(&["syncLimit=120".into()]).await;
    cut_off(&cluster, &partition, cluster.leader().await, Mode::CutForCaller).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn a_worker_behind_a_cut_off_observer_stops_before_its_message_runs_again() {
    let mut cluster = Cluster::new(Server::ZooKeeper, 3);
    let partition = Partition::prepare(&mut cluster).await;
    cluster.env.push(("COORDQ_ZK_OBSERVER", "3".into()));
    let cluster = cluster.start(&["syncLimit=120".into()]).await;
    assert_eq!(cluster.figure(2, ["Mode:", ""]).await.as_deref(), Some("observer"));

    let session = queue_on(&cluster, 2).await.client.engine.ctx.store.session().borrow().clone();
    assert!(
        session.alive_until.unwrap() <= tokio::time::Instant::now() + session.timeout / 2,
        "no time is left for two hops"
    );
    cut_off(&cluster, &partition, 2, Mode::Silent).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "starts ZooKeeper: run scripts/test"]
async fn only_a_client_that_holds_a_claim_writes_to_prove_that_it_lives() {
    let cluster = Cluster::new(Server::ZooKeeper, 1).start(&[]).await;
    let queue = queue_on(&cluster, 0).await;
    let writes_for_a_while = async || {
        let before = cluster.figure(0, ["Zxid:", ""]).await.unwrap();
        tokio::time::sleep(seconds(2)).await;
        cluster.figure(0, ["Zxid:", ""]).await.unwrap() != before
    };
    let mut subscription = queue.subscribe().await.unwrap();
    queue.publish("job").await.unwrap();
    let delivery = next(&mut subscription).await;
    assert!(writes_for_a_while().await && writes_for_a_while().await);
    delivery.ack().await.unwrap();
    crate::suite::common::eventually("the client has stopped writing", async || !writes_for_a_while().await).await;
}
