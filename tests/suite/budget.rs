//! The budget of the whole root.

use futures::TryStreamExt;
use futures::future::join_all;

use super::common::{eventually, soon};
use super::moving::import;
use super::site::{Kind, Site, assert_error, close, drain, info, next, publish_numbers, seconds};
use crate::counts::QueueCounts;
use crate::{Budget, ErrorKind, Queue, Raw, Result};

on_every_store!(
    all_queues_together_stay_within_the_budget_until_it_is_raised,
    concurrent_publishers_fill_the_budget_to_within_a_tenth,
    a_root_over_its_budget_refuses_every_kind_of_publish_and_still_drains,
    over_the_budget_results_are_evicted_and_errors_are_shortened,
    empty_queues_and_schedules_count_against_the_budget,
    an_import_stores_what_fits_the_budget,
    a_publish_that_cannot_fit_evicts_nothing,
    far_over_the_budget_acks_with_results_for_a_child_wait_and_plain_acks_do_not,
);

const BUDGET: u64 = 1 << 20;

fn assert_refused(outcome: Result<impl std::fmt::Debug>) {
    assert_error(&outcome.unwrap_err(), ErrorKind::StoreFull, "`coordq config max_bytes=");
}

/// Publishes until the budget refuses, and returns how many messages were stored.
async fn fill(queue: &Queue<Raw>) -> usize {
    let mut stored = 0;
    loop {
        let outcomes = queue.publish_all([[0; 500]; 100]).await;
        stored += outcomes.iter().flatten().count();
        if let Some(refusal) = outcomes.into_iter().find(Result::is_err) {
            assert_refused(refusal);
            return stored;
        }
    }
}

async fn all_queues_together_stay_within_the_budget_until_it_is_raised(site: Site) {
    let (client, operator) = (site.client().await, site.client().await);
    let usual = operator.budget().await.unwrap();
    assert_eq!(
        usual,
        Budget { max_bytes: (site.kind == Kind::ZooKeeper).then_some(160 << 20), is_default: true, used: 0 }
    );
    assert_eq!(operator.set_budget(Some(1000)).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    operator.set_budget(Some(BUDGET)).await.unwrap();

    let [first, second] = ["first", "second"].map(|name| client.raw_queue(name).unwrap());
    publish_numbers(&first, 0..300).await;
    assert!(fill(&second).await > 800);
    let used = operator.budget().await.unwrap().used;
    assert!((BUDGET - 1000..=BUDGET).contains(&used), "{used}");

    assert_eq!(drain(&first).await.len(), 300);
    assert!(fill(&second).await > 100, "one queue can use the room that another has given up");
    operator.set_budget(Some(2 * BUDGET)).await.unwrap();
    eventually("the publisher goes by the new budget", async || first.publish([0; 5000]).await.is_ok()).await;
    operator.set_budget(None).await.unwrap();
    assert_eq!(operator.budget().await.unwrap().max_bytes, usual.max_bytes);
}

async fn concurrent_publishers_fill_the_budget_to_within_a_tenth(site: Site) {
    let clients = join_all((0..8).map(|_| site.client())).await;
    clients[0].set_budget(Some(4 * BUDGET)).await.unwrap();
    let queue_of = |(number, client): (usize, &crate::Client)| client.raw_queue(&format!("q{}", number % 4)).unwrap();
    let queues = Vec::from_iter(clients.iter().enumerate().map(queue_of));
    join_all(queues.iter().map(fill)).await;
    let used = site.client().await.budget().await.unwrap().used;
    assert!((4 * BUDGET * 9 / 10..4 * BUDGET * 11 / 10).contains(&used), "{used}");
}

async fn a_root_over_its_budget_refuses_every_kind_of_publish_and_still_drains(site: Site) {
    let earlier = site.queue().await;
    earlier.publish("titled").title("t").await.unwrap();
    publish_numbers(&earlier, 0..500).await;
    earlier.client.topic::<Raw>("topic").unwrap().bind(&earlier).await.unwrap();
    earlier.client.set_budget(Some(BUDGET / 8)).await.unwrap();
    close(&earlier).await;

    let queue = site.queue().await;
    let (client, mut transaction) = (&queue.client, queue.client.transaction());
    transaction.publish(queue.publish("x"));
    assert_refused(queue.publish("x").await);
    assert_refused(transaction.commit().await);
    assert_refused(client.topic::<Raw>("topic").unwrap().publish("x").await);
    assert_refused(queue.publish_all(["part"]).then(queue.publish("child")).await);
    assert_refused(import(&queue, &[r#"{"payload": "x"}"#]).await);
    assert_refused(queue.publish("x").cron("daily", "0 0 * * *").await);
    assert_refused(client.raw_queue("new").unwrap().publish("x").await);
    assert_eq!(client.queue_names().await.unwrap(), ["q"]);
    assert!(queue.publish("again").title("t").await.unwrap().is_duplicate());

    assert_eq!(drain(&queue).await.len(), 501);
    queue.publish("x").await.unwrap();
}

async fn over_the_budget_results_are_evicted_and_errors_are_shortened(site: Site) {
    let queue = site.queue().await;
    queue.client.set_budget(Some(4 * BUDGET)).await.unwrap();
    queue.configure(|settings| settings.keep_completed = true).await.unwrap();
    let (stored, error) = (fill(&queue).await, "e".repeat(1000));
    let mut subscription = queue.subscribe().await.unwrap();
    for _ in 0..4 {
        next(&mut subscription).await.ack_with(Raw::from(vec![0; 300_000])).await.unwrap();
    }
    eventually("the results are evicted", async || queue.stats().await.unwrap().kept == 0).await;
    subscription.unsubscribe().await.unwrap();
    fill(&queue).await;

    let mut subscription = queue.subscribe().await.unwrap();
    let mut last = next(&mut subscription).await;
    for _ in 5..stored {
        drop(std::mem::replace(&mut last, next(&mut subscription).await).reject(&error));
    }
    eventually("the consumer knows that the root is over its budget", async || {
        queue.client.engine.ctx.is_over_budget()
    })
    .await;
    let id = last.id();
    last.reject(&error).await.unwrap();
    assert!(info(&queue, id).await.errors[0].text.len() <= 128);
}

async fn empty_queues_and_schedules_count_against_the_budget(site: Site) {
    for adds_schedules in [false, true] {
        let queue = site.another().await.queue().await;
        queue.client.set_budget(Some(BUDGET / 8)).await.unwrap();
        publish_numbers(&queue, 0..1).await;
        let add = async |name: String| match adds_schedules {
            true => queue.publish(vec![0; 16_000]).cron(&name, "0 0 * * *").await.map(drop),
            false => {
                queue.client.raw_queue(&name).unwrap().configure(|settings| settings.paused = true).await.map(drop)
            }
        };
        let mut outcome = Ok(());
        for number in 0..12 {
            outcome = add(number.to_string()).await;
        }
        assert_refused(outcome);
        assert!(queue.client.budget().await.unwrap().used <= BUDGET / 8);
    }
}

async fn an_import_stores_what_fits_the_budget(mut site: Site) {
    site.bucket_size = 1000;
    let queue = site.queue().await;
    queue.client.set_budget(Some(BUDGET)).await.unwrap();
    assert_refused(
        import(&queue, &Vec::from_iter((0..1500).map(|number| format!(r#"{{"payload": "{number}"}}"#)))).await,
    );
    let used = queue.client.budget().await.unwrap().used;
    assert!((BUDGET * 9 / 10..BUDGET * 11 / 10).contains(&used), "{used}");
}

async fn a_publish_that_cannot_fit_evicts_nothing(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.keep_completed = true).await.unwrap();
    publish_numbers(&queue, 0..20).await;
    drain(&queue).await;
    publish_numbers(&queue.client.raw_queue("other").unwrap(), 0..1000).await;
    close(&queue).await;

    let queue = site.queue().await;
    queue.client.set_budget(Some(BUDGET / 8)).await.unwrap();
    assert_refused(queue.publish("x").await);
    assert_eq!(queue.stats().await.unwrap().kept, 20);
}

async fn far_over_the_budget_acks_with_results_for_a_child_wait_and_plain_acks_do_not(site: Site) {
    let queue = site.queue().await;
    queue.client.set_budget(Some(BUDGET)).await.unwrap();
    queue.publish_all(["part"; 12]).then(queue.publish("child")).await.unwrap();
    queue.publish("plain").await.unwrap();
    let mut subscription = queue.subscribe().await.unwrap();
    // The wait scheduler must see the child before the parts are acked, or the acks would leave no finished events.
    let queue_id = queue.find_or_create().await.unwrap();
    let queue_counts = async || QueueCounts::take(&queue.client.engine.ctx, queue_id).await.unwrap().unwrap();
    eventually("the wait scheduler has seen the child", async || queue_counts().await.control.notices.has_dependents)
        .await;
    let mut acks = Vec::new();
    for _ in 0..12 {
        acks.push(next(&mut subscription).await.ack_with(Raw::from(vec![0; 400_000])));
    }
    soon(next(&mut subscription).await.ack()).await.unwrap();
    tokio::time::sleep(seconds(3)).await;
    assert!(queue.client.budget().await.unwrap().used < 2 * BUDGET);

    queue.client.set_budget(Some(8 * BUDGET)).await.unwrap();
    assert!(soon(join_all(acks)).await.iter().all(Result::is_ok));
    assert_eq!(next(&mut subscription).await.parent_results().try_collect::<Vec<_>>().await.unwrap().len(), 12);
}
