//! Messages that wait for others.

use futures::TryStreamExt;

use super::common::{eventually, soon};
use super::site::{Site, close, drain, info, next, number, text};
use crate::{Amended, ErrorKind, Job, MessageId, Queue, Raw, State};

on_every_store!(
    a_child_runs_after_all_its_parents_and_reads_their_results,
    a_child_waits_visibly_for_a_dead_parent,
    many_children_wait_for_one_parent,
    a_parent_that_was_running_before_any_child_came_lets_it_go,
);

pub async fn fan_out(queue: &Queue<Raw>, count: usize) -> Vec<MessageId> {
    queue
        .publish_all((0..count).map(|n| n.to_string()))
        .await
        .into_iter()
        .map(|outcome| outcome.unwrap().id())
        .collect()
}

/// Doubles each parent, and gives what the child made of their results.
pub async fn sum_of_doubles(queue: &Queue<Raw>, parents: &[MessageId]) -> usize {
    let child = queue.publish("").kind("sum").after(parents.iter().copied()).await.unwrap().id();
    let double = |job: Job<Raw>| async move { Ok(2 * number(job.payload())) };
    let sum = |job: Job<Raw>| async move {
        Ok(job.parent_results().try_fold(0, async |sum, (_, result)| Ok(sum + number(&result.unwrap()))).await?)
    };
    let worker = queue.client.worker().handle(queue, double).handle_kind(queue, "sum", sum).concurrency(8);
    assert_eq!(soon(worker.run_until_empty()).await.unwrap().failed, 0);
    number(&info(queue, child).await.result.unwrap())
}

async fn a_child_runs_after_all_its_parents_and_reads_their_results(site: Site) {
    let queue = site.queue().await;
    let parents = fan_out(&queue, 300).await;
    assert_eq!(sum_of_doubles(&queue, &parents).await, 300 * 299);
    queue.clear_all().await.unwrap();
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_child_waits_visibly_for_a_dead_parent(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_completed = 1).await.unwrap();
    let parents = fan_out(&queue, 4).await;
    let child = queue.publish("child").after(parents.clone()).await.unwrap().id();
    assert_eq!(queue.publish("").after([child]).key("k").await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(queue.publish("").after(vec![child; 20_001]).await.unwrap_err().kind(), ErrorKind::TooLarge);
    let mut deliveries = queue.subscribe().await.unwrap();
    next(&mut deliveries).await.reject("bad").await.unwrap();
    for result in 1..4 {
        next(&mut deliveries).await.ack_with(result).await.unwrap();
    }
    // These are evicted, though they are newer than the results that the child needs.
    for _ in 0..2 {
        queue.publish("other").priority(9).await.unwrap();
        next(&mut deliveries).await.ack_with(0).await.unwrap();
    }
    eventually("one is evicted", async || queue.stats().await.unwrap().kept == 4).await;
    assert_eq!((info(&queue, child).await.state, info(&queue, child).await.parents), (State::Waiting, parents.clone()));
    assert_eq!(queue.waits_for(child).await.unwrap(), [(parents[0], State::Dead)]);
    assert_eq!(queue.client.audit().await.unwrap(), []);

    assert_eq!(queue.retry(parents[0]).await.unwrap(), Amended::Done);
    next(&mut deliveries).await.ack().await.unwrap();
    let delivery = next(&mut deliveries).await;
    let results: Vec<_> =
        delivery.parent_results().map_ok(|(_, result)| result.map(|raw| number(&raw))).try_collect().await.unwrap();
    assert_eq!((delivery.id(), results), (child, vec![None, Some(1), Some(2), Some(3)]));
}

async fn many_children_wait_for_one_parent(site: Site) {
    let queue = site.queue().await;
    let parent = queue.publish("parent").hold().await.unwrap().id();
    let children = Vec::from_iter((0..300).map(|n| n.to_string()));
    assert!(queue.publish_all(&children).after([parent]).await.iter().all(Result::is_ok));
    assert!(drain(&queue).await.is_empty());
    assert_eq!(queue.delete(parent).await.unwrap(), Amended::Done);
    assert_eq!(drain(&queue).await, children);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_parent_that_was_running_before_any_child_came_lets_it_go(site: Site) {
    let (queue, other) = (site.queue().await, site.queue().await);
    let parents = fan_out(&queue, 2).await;
    queue.poll().await.unwrap().unwrap().ack().await.unwrap();
    let running = queue.poll().await.unwrap().unwrap();
    other.publish("child").after(parents).await.unwrap();
    assert!(other.poll().await.unwrap().is_none());
    running.ack().await.unwrap();
    assert_eq!(text(other.poll().await.unwrap().unwrap().payload()), "child");
}
