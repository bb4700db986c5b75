//! Results, fields, filters on listings, a worker's stop conditions, and changing messages by id.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::common::{Counts, soon};
use super::site::{Site, close, info, publish_numbers, seconds, text};
use crate::{Amended, ErrorKind, Failure, Job, List, MAX_PAYLOAD_BYTES, Outcome, Raw, State, Stats, testing};

on_every_store!(
    an_outcome_can_be_awaited_from_another_client,
    a_result_that_cannot_be_stored_is_not_dropped_in_silence,
    fields_are_stored_on_success_and_failure_and_by_operators,
    queries_filter_by_each_property,
    a_worker_stops_on_its_condition_and_pauses_between_jobs,
    a_change_by_id_reports_when_it_does_not_apply,
    clearing_takes_one_state_or_all_but_running,
);

async fn an_outcome_can_be_awaited_from_another_client(site: Site) {
    let (queue, asker) = (site.queue().await, site.queue().await);
    let mut ids = Vec::new();
    for payload in ["result", "dead", "plain"] {
        ids.push(queue.publish(payload).delay(Duration::from_millis(200)).await.unwrap().id());
    }
    ids.push(queue.publish("plain").keep().await.unwrap().id());
    let handler = |job: Job<Raw>| async move {
        match (&job.payload()[..], job.attempt()) {
            (b"result", 1) => Err("once".into()),
            (b"result", _) => Ok(Some(json!({ "sum": 3 }))),
            (b"dead", _) => Err(Failure::permanent("why")),
            _ => Ok(None),
        }
    };
    let work = queue
        .client
        .worker()
        .handle(&queue, handler)
        .backoff(Duration::ZERO)
        .limit(5)
        .run_until(std::future::pending());
    let start = Instant::now();
    let (outcomes, _) =
        soon(async { tokio::join!(futures::future::try_join_all(ids.iter().map(|&id| asker.outcome(id))), work) })
            .await;
    assert!(
        site.kind != super::site::Kind::Memory || start.elapsed() < seconds(1),
        "the wait for the outcomes did not wake on a watch"
    );
    let [Outcome::Completed(result), Outcome::Dead(dead), Outcome::Gone, Outcome::Completed(kept)] =
        &outcomes.unwrap()[..]
    else {
        panic!("wrong outcomes")
    };
    assert_eq!(text(result.result.as_ref().unwrap()), r#"{"sum":3}"#);
    assert_eq!(dead.errors[0].text, "why");
    assert_eq!(kept.result, None);
    assert_eq!(result.worker.as_deref(), Some("tester"));
    assert!(result.host.is_some());
    assert!(Some(result.published_at) < result.started_at);
    assert!(result.started_at <= result.ended_at);
    assert_eq!(queue.clear_all().await.unwrap(), 3);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_result_that_cannot_be_stored_is_not_dropped_in_silence(site: Site) {
    let queue = site.queue().await;
    let ack_with_result_of = async |bytes: usize| {
        let id = queue.publish(vec![1; MAX_PAYLOAD_BYTES]).await.unwrap().id();
        (id, queue.poll().await.unwrap().unwrap().ack_with(Raw::from(vec![2; bytes])).await)
    };
    let (largest, acked) = ack_with_result_of(MAX_PAYLOAD_BYTES).await;
    acked.unwrap();
    let (too_large, acked) = ack_with_result_of(MAX_PAYLOAD_BYTES + 1).await;
    assert_eq!(acked.unwrap_err().kind(), ErrorKind::TooLarge);
    assert!(info(&queue, largest).await.result.unwrap()[..] == vec![2; MAX_PAYLOAD_BYTES]);
    assert!(info(&queue, too_large).await.errors[0].text.starts_with("cannot store the result"));
}

async fn fields_are_stored_on_success_and_failure_and_by_operators(site: Site) {
    let queue = site.queue().await;
    let id = queue.publish("x").hold().await.unwrap().id();
    assert_eq!(queue.merge(id, &json!({ "approved": true, "step": 0 })).await.unwrap(), Amended::Done);
    assert_eq!(queue.merge(id, &json!([1])).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(
        queue.merge(id, &json!({ "big": "x".repeat(16 * 1024) })).await.unwrap_err().kind(),
        ErrorKind::TooLarge
    );
    assert_eq!(queue.unhold(id).await.unwrap(), Amended::Done);
    let handler = |job: Job<Raw>| async move {
        job.merge(
            &json!({ "step": job.fields()["step"].as_u64().unwrap() + 1, format!("try {}", job.attempt()): null }),
        )?;
        assert!(job.attempt() > 1, "a panic keeps the fields too");
        Ok(())
    };
    soon(queue.client.worker().handle(&queue, handler).backoff(Duration::ZERO).run_until_empty()).await.unwrap();
    let done = info(&queue, id).await;
    assert_eq!(done.state, State::Completed);
    assert_eq!(Value::from(done.fields), json!({ "approved": true, "step": 2, "try 1": null, "try 2": null }));
    assert_eq!(queue.delete(id).await.unwrap(), Amended::Done);
    assert_eq!(queue.stats().await.unwrap().bytes, 0);
}

async fn queries_filter_by_each_property(site: Site) {
    let client = site.client().await;
    let [a, b] = ["a", "b"].map(|name| client.queue::<Value>(name).unwrap());
    a.publish(&json!({ "n": 1, "to": { "land": "fr" } })).kind("mail").await.unwrap();
    let delivery = a.poll().await.unwrap().unwrap();
    delivery.merge(&json!({ "n": 10 })).unwrap();
    delivery.reject("no").await.unwrap();
    sleep(Duration::from_millis(20)).await;
    let second = a.publish(&json!({ "n": 2 })).kind("sms").await.unwrap().id();
    b.publish(&json!({ "n": 3 })).kind("mail").hold().await.unwrap();
    let (since, host) = (info(&a, second).await.published_at, client.engine.ctx.host.clone());

    let numbers = async |list: List| -> Vec<u64> {
        let all = list.await.unwrap();
        all.iter().map(|info| serde_json::from_slice::<Value>(&info.payload).unwrap()["n"].as_u64().unwrap()).collect()
    };
    for (list, expected) in [
        (client.list(), &[2, 1, 3][..]),
        (a.list(), &[2, 1]),
        (client.list().state(State::Held), &[3]),
        (client.list().kind("mail"), &[1, 3]),
        (client.list().kind("mail").has_errors(false), &[3]),
        (client.list().has_errors(true).host(&host).worker("tester"), &[1]),
        (client.list().host("elsewhere"), &[]),
        (client.list().published(since..), &[2, 3]),
        (client.list().started(..since).ended(SystemTime::UNIX_EPOCH..since), &[1]),
        (client.list().field("n", 2), &[2]),
        (client.list().field("n", 1), &[]),
        (client.list().field("n", 10).field("/to/land", "fr"), &[1]),
    ] {
        let described = format!("{list:?}");
        assert_eq!(numbers(list).await, expected, "{described}");
    }
    let total: Stats = client.stats().await.unwrap().iter().map(|(_, stats)| stats).sum();
    assert_eq!(total.ready, 1);
    assert_eq!(total.held, 1);
    assert_eq!(total.dead, 1);
}

async fn a_worker_stops_on_its_condition_and_pauses_between_jobs(site: Site) {
    let queue = site.queue().await;
    publish_numbers(&queue, 0..20).await;
    let every_third_fails = |job: Job<Raw>| async move {
        if super::site::number(job.payload()) % 3 == 2 { Err(Failure::permanent("no")) } else { Ok(()) }
    };
    let worker = || queue.client.worker().handle(&queue, every_third_fails);
    assert_eq!(soon(worker().run_while(|_| false)).await.unwrap().processed, 0);
    assert_eq!(soon(worker().pause_between(seconds(3600)).run_one()).await.unwrap().processed, 1);
    let (start, pause) = (Instant::now(), Duration::from_millis(100));
    let log = soon(worker().pause_between(pause).run_while(|log| log.failed < 2)).await.unwrap();
    assert!(start.elapsed() >= 4 * pause);
    assert_eq!(log.processed, 5);
    assert_eq!(log.failed, 2);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 14, running: 0, completed: 4 });
}

async fn a_change_by_id_reports_when_it_does_not_apply(site: Site) {
    use Amended::{Done, NotFound, Unchanged};

    let queue = site.queue().await;
    let id = queue.publish("x").max_attempts(2).await.unwrap().id();
    assert_eq!(queue.retry(id).await.unwrap(), Unchanged);
    let running = queue.poll().await.unwrap().unwrap();
    assert_eq!(queue.retry(id).await.unwrap(), Unchanged);
    let refusals = [
        queue.hold(id).await,
        queue.complete(id).await,
        queue.fail(id, "").await,
        queue.merge(id, &json!({ "a": 1 })).await,
    ];
    assert!(refusals.into_iter().all(|refusal| refusal.unwrap_err().kind() == ErrorKind::Running));
    running.release().await.unwrap();

    let check = async |outcome: crate::Result<Amended>, expected: Amended, state_after: State| {
        assert_eq!(outcome.unwrap(), expected, "on the way to {state_after}");
        assert_eq!(info(&queue, id).await.state, state_after);
    };
    check(queue.fail(id, "one").await, Done, State::Retrying).await;
    check(queue.fail(id, "two").await, Done, State::Dead).await;
    check(queue.cancel(id, "again").await, Unchanged, State::Dead).await;
    check(queue.hold(id).await, Unchanged, State::Dead).await;
    check(queue.retry(id).await, Done, State::Ready).await;
    check(queue.cancel(id, "why").await, Done, State::Dead).await;
    assert_eq!(info(&queue, id).await.errors.last().unwrap().text, "why");
    assert_eq!(queue.complete(id).await.unwrap(), Done);
    assert_eq!(queue.retry(id).await.unwrap(), NotFound);
    assert_eq!(queue.stats().await.unwrap(), Stats { published: 1, completed: 1, ..Stats::default() });
    close(&queue).await;
    site.assert_tidy().await;
}

async fn clearing_takes_one_state_or_all_but_running(site: Site) {
    let queue = site.queue().await;
    queue.publish_all(["ready"; 200]).await.all().unwrap();
    queue.publish_all(["scheduled"; 200]).delay(seconds(3600)).await.all().unwrap();
    queue.publish_all(["held"; 20]).kind("k").hold().await.all().unwrap();
    queue.publish("held").title("t").hold().await.unwrap();
    let running = queue.poll().await.unwrap().unwrap();
    assert_eq!(queue.clear(State::Running).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(queue.only_kinds(["k"]).unwrap().clear(State::Held).await.unwrap(), 20);
    assert_eq!(queue.clear(State::Ready).await.unwrap(), 199);
    assert_eq!(queue.clear_all().await.unwrap(), 201);
    running.ack().await.unwrap();
    assert_eq!(queue.stats().await.unwrap(), Stats { published: 421, completed: 1, ..Stats::default() });
    close(&queue).await;
    site.assert_tidy().await;
}

#[tokio::test(start_paused = true)]
async fn a_users_test_can_expire_a_session() {
    let connect = async || crate::Client::connect("memory://expiring").await.unwrap().raw_queue("q").unwrap();
    let (queue, other) = (connect().await, connect().await);
    publish_numbers(&queue, 0..2).await;
    let [kept, lost] = [queue.poll().await.unwrap().unwrap(), queue.poll().await.unwrap().unwrap()];
    testing::expire_session(&queue.client).unwrap();
    assert!(other.poll_timeout(seconds(5)).await.unwrap().is_none());
    testing::reconnect(&queue.client).unwrap();
    kept.ack().await.unwrap();

    sleep(seconds(1)).await;
    testing::expire_session(&queue.client).unwrap();
    assert_eq!(other.poll_timeout(seconds(7)).await.unwrap().unwrap().id(), lost.id());
    testing::reconnect(&queue.client).unwrap();
    assert_eq!(lost.ack().await.unwrap_err().kind(), ErrorKind::ClaimLost);
    soon(testing::JobBuilder::new(()).lost().build().unwrap().lost()).await;
}
