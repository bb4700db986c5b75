//! Schedules. The rules for daylight saving are tested beside the calendar.

use std::time::{Duration, SystemTime};

use futures::future::join_all;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::common::{eventually, soon};
use super::faulty::Fault;
use super::site::{Site, close, next, seconds};
use crate::base::env::time_from_ms;
use crate::message::Schedule;
use crate::schema::codec;
use crate::store::Op;
use crate::{ErrorKind, Queue, Raw};

on_every_store!(
    each_tick_is_one_message_though_a_scheduler_stalls,
    a_tick_is_skipped_while_the_last_is_unfinished,
    a_clock_that_jumps_repeats_no_tick_and_keeps_to_the_catch_up_limit,
    an_invalid_schedule_is_refused,
    a_stored_schedule_that_would_be_refused_ticks_on_and_can_be_added_again,
);

const EVERY_SECOND: &str = "* * * * * *";

async fn ticks(queue: &Queue<Raw>) -> Vec<SystemTime> {
    let messages = queue.list().await.unwrap();
    messages.iter().map(|message| humantime::parse_rfc3339(&message.headers["coordq-tick"]).unwrap()).collect()
}

async fn each_tick_is_one_message_though_a_scheduler_stalls(site: Site) {
    let (rig, queue, gate) = (site.rig("").await, site.queue().await, CancellationToken::new());
    rig.faults.trap(|ops| ops.iter().any(|op| op.path().as_str().ends_with("/cron/beat")), Fault::Stall(gate.clone()));
    // This consumer starts before there is any schedule.
    let _first = rig.queue().subscribe().await.unwrap();
    queue.publish("x").cron("beat", EVERY_SECOND).catch_up(100).await.unwrap();
    soon(rig.faults.sprung.cancelled()).await;
    let _others = join_all([queue.subscribe().into_future(), site.queue().await.subscribe().into_future()]).await;
    eventually("other consumers take over the ticks", async || ticks(&queue).await.len() >= 2).await;
    gate.cancel();
    queue.publish("x").cron("beat", EVERY_SECOND).catch_up(100).await.unwrap();
    eventually("the schedule goes on ticking", async || ticks(&queue).await.len() >= 4).await;
    assert!(queue.remove_cron("beat").await.unwrap());
    assert!(!queue.remove_cron("beat").await.unwrap());
    let all = ticks(&queue).await;
    assert!(all.windows(2).all(|pair| pair[1] == pair[0] + seconds(1)), "{all:?}");
    sleep(Duration::from_millis(1500)).await;
    assert_eq!(ticks(&queue).await, all);
}

async fn a_tick_is_skipped_while_the_last_is_unfinished(site: Site) {
    let queue = site.queue().await;
    queue.publish("x").kind("k").cron("beat", EVERY_SECOND).skip_if_unfinished().await.unwrap();
    let mut deliveries = queue.subscribe().await.unwrap();
    let first = next(&mut deliveries).await;
    sleep(Duration::from_millis(2500)).await;
    assert_eq!(ticks(&queue).await.len(), 1);
    assert_eq!(first.kind(), Some("k"));
    assert_eq!(first.headers()["coordq-cron"], "beat");
    first.ack().await.unwrap();
    next(&mut deliveries).await.ack().await.unwrap();
}

async fn a_clock_that_jumps_repeats_no_tick_and_keeps_to_the_catch_up_limit(site: Site) {
    let (queue, ahead) = (site.queue().await, site.client_ahead_by(seconds(24 * 3600)).await.raw_queue("q").unwrap());
    // The next tick is half an hour away, so only the client whose clock is ahead finds any tick due.
    let minute = (queue.client.engine.ctx.env.now_ms() / 60_000 + 30) % 60;
    queue.publish("x").cron("hourly", &format!("{minute} * * * *")).catch_up(3).await.unwrap();
    for queue in [&ahead, &queue, &ahead] {
        assert!(queue.only_kinds(["another"]).unwrap().poll().await.unwrap().is_none());
    }
    let all = ticks(&queue).await;
    assert_eq!(all, [0, 1, 2].map(|hours| all[0] + seconds(3600 * hours)));
    // The schedule continues from its last tick, not from the present time.
    assert_eq!(queue.crons().await.unwrap()[0].next_ticks[0], all[2] + seconds(3600));
    assert!(queue.destroy().await.unwrap());
    close(&queue).await;
    close(&ahead).await;
    site.assert_tidy().await;
}

async fn an_invalid_schedule_is_refused(site: Site) {
    let queue = site.queue().await;
    let wrong = [
        (queue.publish("").cron("a", "61 * * * *"), "not a cron expression"),
        (queue.publish("").cron("a", "0 0 30 2 *"), "never"),
        (queue.publish("").cron("a", "*/90 * * * *"), "too large"),
        (queue.publish("").cron("a", "0 0 */2 * 1"), "0 0 */2 * +1"),
        (queue.publish("").cron("a", "0 0 12 ? * 2-6"), "MON-FRI"),
        (queue.publish("").cron("a", "@daily").zone(" "), "empty"),
        (queue.publish("").cron("a", "@daily").zone("EST"), "abbreviation"),
        (queue.publish("").cron("a", "@daily").zone("Mars/Olympus"), "not a time zone"),
        (queue.publish("").cron("a", "@daily").catch_up(101), "at most 100"),
        (queue.publish("").title("t").cron("a", "@daily"), "cannot be titled"),
        (queue.publish([0; 17_000]).cron("a", "@daily"), "16 KiB"),
    ];
    for (add, cause) in wrong {
        let error = add.await.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::TooLarge), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!(!queue.exists().await.unwrap());
}

async fn a_stored_schedule_that_would_be_refused_ticks_on_and_can_be_added_again(site: Site) {
    let queue = site.queue().await;
    // The schedule's last three ticks are due.
    let done_until_ms = queue.client.engine.ctx.env.now_ms() - 3 * 3_600_000;
    let schedule = json!({
        "name": "old", "expression": "*/90 * * * *", "zone": "EST", "catch_up": 100, "done_until_ms": done_until_ms,
    });
    let data = codec::encode(&serde_json::from_value::<Schedule>(schedule).unwrap().checked().unwrap());
    queue.publish("x").cron("old", "@yearly").await.unwrap();
    let path = site.nodes("cron", 4).await.remove(0);
    site.store.commit(&[Op::Update { path, data, version: None }]).await.unwrap();

    let add = |name, expression| queue.publish("x").cron(name, expression).zone("est").catch_up(100).into_future();
    assert!(add("old", "*/90  * * * *").await.unwrap().is_due);
    for (name, expression) in [("new", "*/90 * * * *"), ("old", "*/45 * * * *")] {
        assert_eq!(add(name, expression).await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    assert!(queue.only_kinds(["another"]).unwrap().poll().await.unwrap().is_none());
    let first = time_from_ms((done_until_ms / 3_600_000 + 1) * 3_600_000);
    assert_eq!(ticks(&queue).await[..3], [0, 1, 2].map(|hours| first + seconds(3600 * hours)));
}
