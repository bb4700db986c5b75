//! Cancelling a running message, and reporting its progress.

use std::future::pending;

use serde_json::json;
use tokio::time::Instant;

use super::common::{Counts, eventually, soon};
use super::site::{Kind, Site, close, drain, info, publish_numbers, seconds};
use crate::schema::QueueControl;
use crate::{Amended, ErrorKind, Job, Raw, State};

on_every_store!(
    a_running_handler_reports_and_is_stopped,
    no_settle_gets_past_a_cancel,
    a_cancelled_message_stays_dead_though_its_worker_dies_first,
);

async fn a_running_handler_reports_and_is_stopped(site: Site) {
    let (queue, operator) = (site.queue().await, site.queue().await);
    let id = queue.publish("long").await.unwrap().id();
    let handler = |job: Job<Raw>| async move {
        assert_eq!(job.report(&"x".repeat(2000)).unwrap_err().kind(), ErrorKind::TooLarge);
        (0..=1000).try_for_each(|done| job.report(&json!({ "done": done })))?;
        pending::<Result<(), _>>().await
    };
    // The worker has reached its limit and claims no more, but it must still learn of the cancel.
    let worker = tokio::spawn(queue.client.worker().handle(&queue, handler).run_one());
    eventually("the handler reports its progress", async || {
        info(&operator, id).await.progress == Some(json!({ "done": 1000 }))
    })
    .await;
    let start = Instant::now();
    assert_eq!(operator.cancel(id, "enough").await.unwrap(), Amended::Done);
    assert_eq!(soon(worker).await.unwrap().unwrap().cancelled, 1);
    assert!(site.kind != Kind::Memory || start.elapsed() < seconds(1));
    let dead = info(&operator, id).await;
    assert_eq!(dead.state, State::Dead);
    assert!(dead.is_cancelled);
    assert_eq!(dead.errors[0].text, "enough");
    assert_eq!(dead.progress, None);

    close(&queue).await;
    let queue_id = operator.find_or_create().await.unwrap();
    assert!(QueueControl::read(&*operator.client.engine.ctx.store, queue_id).await.unwrap().is_some());
    eventually("the cancel notice is removed", async || {
        QueueControl::read(&*site.store, queue_id).await.unwrap().unwrap().notices.cancels.is_empty()
    })
    .await;
    assert_eq!(operator.retry(id).await.unwrap(), Amended::Done);
    assert_eq!(drain(&operator).await, ["long"]);
}

async fn no_settle_gets_past_a_cancel(site: Site) {
    #[derive(Clone, Copy, Debug)]
    enum Settle {
        Ack,
        Fail,
        Release,
        AckInTransaction,
        SnoozeOnceLost,
    }

    let (queue, operator) = (site.queue().await, site.queue().await);
    publish_numbers(&queue, 0..5).await;
    for settle in [Settle::Ack, Settle::Fail, Settle::Release, Settle::AckInTransaction, Settle::SnoozeOnceLost] {
        let delivery = queue.poll().await.unwrap().unwrap();
        assert_eq!(operator.cancel(delivery.id(), "no").await.unwrap(), Amended::Done);
        let settled = match settle {
            Settle::Ack => delivery.ack().await,
            Settle::Fail => delivery.fail("again").await,
            Settle::Release => delivery.release().await,
            Settle::AckInTransaction => {
                let mut transaction = queue.client.transaction();
                transaction.ack(&delivery).publish(queue.publish("never"));
                assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::Cancelled);
                delivery.ack().await
            }
            Settle::SnoozeOnceLost => {
                soon(delivery.lost()).await;
                assert!(delivery.is_cancelled());
                delivery.snooze(seconds(1)).await
            }
        };
        assert_eq!(settled.unwrap_err().kind(), ErrorKind::Cancelled, "{settle:?}");
    }
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 0 });
    assert_eq!(queue.stats().await.unwrap().dead, 5);
}

async fn a_cancelled_message_stays_dead_though_its_worker_dies_first(site: Site) {
    let (rig, queue) = (site.rig("orphan_grace=0s").await, site.queue().await);
    publish_numbers(&queue, 0..3).await;
    let held = [rig.queue().poll().await.unwrap().unwrap(), rig.queue().poll().await.unwrap().unwrap()];
    rig.faults.kill().await;
    for delivery in &held {
        assert_eq!(queue.cancel(delivery.id(), "no").await.unwrap(), Amended::Done);
    }
    let recover = async || queue.only_kinds(["another"]).unwrap().poll().await.unwrap().is_none();
    eventually("both messages are recovered", async || recover().await && Counts::of(&queue).await.running == 0).await;
    assert_eq!(queue.hold(held[0].id()).await.unwrap(), Amended::Unchanged);
    assert_eq!(drain(&queue).await, ["2"]);
    assert!(info(&queue, held[0].id()).await.is_cancelled);
    assert!(info(&queue, held[1].id()).await.is_cancelled);
}
