//! Lost replies, late writes and crashes, injected at each write of a client in turn.

use std::collections::BTreeSet;

use super::common::{Counts, eventually, soon};
use super::faulty::Fault;
use super::site::{Site, close, drain, next, publish_numbers, text};
use crate::schema::layout;
use crate::store::Op;
use crate::{Amended, ErrorKind, Queue, Raw, Result, State};

on_every_store!(
    a_lost_reply_to_any_write_changes_nothing,
    a_write_that_lands_just_after_its_timeout_changes_nothing,
    a_write_that_lands_well_after_its_timeout_changes_nothing,
    a_fault_in_a_stream_of_publishes_keeps_their_order,
    dying_at_any_write_loses_nothing,
    a_publish_in_doubt_is_not_resent_by_the_next_owner,
);

/// Makes every kind of write that a client makes. Adds a payload to `stored` once its publish is confirmed, and to
/// `handled` just before its ack is sent.
async fn exercise(queue: &Queue<Raw>, stored: &mut BTreeSet<String>, handled: &mut Vec<String>) -> Result<()> {
    assert!(!queue.publish("titled").title("t").await?.is_duplicate());
    stored.insert("titled".into());
    let numbers: Vec<String> = (0..4).map(|n| n.to_string()).collect();
    for (number, outcome) in numbers.iter().zip(queue.publish_all(&numbers).await) {
        stored.insert(outcome.map(|_| number.clone())?);
    }
    let (doomed, its_kind) = (queue.publish("doomed").kind("doomed").await?.id(), queue.only_kinds(["doomed"])?);
    its_kind.poll().await?.expect("it is ready").snooze(std::time::Duration::ZERO).await?;
    its_kind.poll().await?.expect("it is due").fail("once").await?;
    assert_eq!(queue.retry(doomed).await?, Amended::Done);
    its_kind.poll().await?.expect("it was retried").reject("twice").await?;
    assert_eq!(queue.get(doomed).await?.map(|dead| dead.attempts), Some(2));
    assert_eq!(queue.delete(doomed).await?, Amended::Done);
    let mut token = 0;
    for round in 0..6 {
        let delivery = queue.poll().await?.expect("the client does not wait on its own lock");
        assert!(std::mem::replace(&mut token, delivery.token()) < delivery.token());
        if round == 0 {
            delivery.release().await?;
        } else {
            handled.push(text(delivery.payload()));
            delivery.ack().await?;
        }
    }
    Ok(())
}

/// Runs [`exercise`] once for each of its writes, with `fault` at that write, and checks that the outcome is the same.
async fn at_each_write(site: Site, fault: Fault) {
    for write in 0.. {
        let mut site = site.another().await;
        site.bucket_size = 3;
        let (rig, mut handled) = (site.rig("").await, Vec::new());
        rig.faults.trap_nth(write, fault.clone());
        soon(exercise(&rig.queue(), &mut BTreeSet::new(), &mut handled)).await.unwrap();
        assert_eq!(handled, ["titled", "0", "1", "2", "3"], "write {write}");
        rig.faults.land_late_write().await;
        rig.client.close().await.unwrap();

        let after = site.queue().await;
        assert!(after.poll().await.unwrap().is_none(), "write {write}");
        assert_eq!(Counts::of(&after).await, Counts { ready: 0, running: 0, completed: 5 }, "write {write}");
        close(&after).await;
        site.assert_tidy().await;
        if !rig.faults.sprung.is_cancelled() {
            return assert!(write > 20);
        }
    }
}

async fn a_lost_reply_to_any_write_changes_nothing(site: Site) {
    at_each_write(site, Fault::LoseReply).await;
}

async fn a_write_that_lands_just_after_its_timeout_changes_nothing(site: Site) {
    at_each_write(site, Fault::LandNext).await;
}

async fn a_write_that_lands_well_after_its_timeout_changes_nothing(site: Site) {
    at_each_write(site, Fault::LandLate).await;
}

async fn a_fault_in_a_stream_of_publishes_keeps_their_order(site: Site) {
    for (write, fault) in
        (0..4).flat_map(|write| [Fault::LoseReply, Fault::LandNext, Fault::LandLate].map(|f| (write, f)))
    {
        let rig = site.rig("").await;
        publish_numbers(&rig.queue(), 0..1).await;
        rig.faults.trap_nth(write, fault.clone());
        publish_numbers(&rig.queue(), 1..100).await;
        rig.faults.land_late_write().await;
        assert!(rig.faults.sprung.is_cancelled());
        assert!(
            drain(&rig.queue()).await.into_iter().eq((0..100).map(|n| n.to_string())),
            "{fault:?} at write {write}"
        );
        rig.client.close().await.unwrap();
    }
    assert_eq!(Counts::of(&site.queue().await).await, Counts { ready: 0, running: 0, completed: 1200 });
}

async fn dying_at_any_write_loses_nothing(site: Site) {
    for (write, fault) in (0..).flat_map(|write| [(write, Fault::DieBefore), (write, Fault::DieAfter)]) {
        let mut site = site.another().await;
        site.bucket_size = 3;
        let (rig, mut stored, mut handled) = (site.rig("orphan_grace=0s").await, BTreeSet::new(), Vec::new());
        rig.faults.trap_nth(write, fault);
        let queue = rig.queue();
        tokio::select! {
            biased;
            () = rig.faults.sprung.cancelled() => {}
            Ok(()) = exercise(&queue, &mut stored, &mut handled) => return assert!(write > 20),
        }
        eventually("the killed client's session ends", async || site.alive().await == 0).await;

        let survivor = site.queue().await;
        let (all, stats) = (survivor.list().await.unwrap(), survivor.stats().await.unwrap());
        assert_eq!(State::ALL.iter().map(|&state| stats.count(state)).sum::<u64>(), all.len() as u64, "write {write}");
        for message in &all {
            assert_ne!(survivor.retry(message.id).await.unwrap(), Amended::NotFound);
        }
        let (listed, before) = (all.len() as u64, Counts::of(&survivor).await);
        let recovered = drain(&survivor).await;
        assert_eq!(recovered.iter().collect::<BTreeSet<_>>().len() as u64, listed, "write {write}");
        assert!(stored.iter().all(|message| handled.contains(message) || recovered.contains(message)), "write {write}");
        assert_eq!(
            Counts::of(&survivor).await,
            Counts { ready: 0, running: 0, completed: before.completed + listed },
            "write {write}"
        );
        close(&survivor).await;
        site.assert_tidy().await;
    }
}

async fn a_publish_in_doubt_is_not_resent_by_the_next_owner(site: Site) {
    let (rig, other) = (std::sync::Arc::new(site.rig("session_timeout=2s&orphan_grace=0s").await), site.queue().await);
    let mut subscription = other.subscribe().await.unwrap();
    publish_numbers(&rig.queue(), 0..1).await;
    next(&mut subscription).await.ack().await.unwrap();

    // The write lands, and the client is given up for dead before it can find that out.
    let gate = tokio_util::sync::CancellationToken::new();
    rig.faults.trap(|ops| ops.iter().any(|op| matches!(op, Op::Append { .. })), Fault::LoseReplyUntil(gate.clone()));
    let outage = async {
        rig.faults.sprung.cancelled().await;
        rig.cut();
        eventually("the cut-off owner is recovered", async || site.children(&layout::owners()).await.len() == 1).await;
        rig.heal();
        gate.cancel();
    };
    let (outcome, ()) = tokio::join!(rig.queue().publish("in doubt").into_future(), outage);
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    rig.queue().publish("next").await.unwrap();
    subscription.unsubscribe().await.unwrap();
    assert_eq!(drain(&other).await, ["in doubt", "next"]);
}
