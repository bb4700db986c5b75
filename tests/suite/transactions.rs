//! Transactions, which commit acks, publishes and changes to the user's own keys together or not at all.

use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use super::common::{Counts, soon};
use super::faulty::Fault;
use super::site::{Kind, Rig, Site, drain, info, number, publish_numbers, text};
use crate::schema::layout::key_guard;
use crate::store::{Op, Path};
use crate::{Client, ErrorKind, Failure, Job, Raw, Result, Transaction, Unique};

on_every_store!(
    a_transaction_commits_all_of_its_changes_or_none,
    a_counter_stays_exact_whichever_write_its_worker_dies_at,
    a_lost_claim_commits_nothing,
    a_title_passes_to_a_successor_and_duplicates_are_decided_at_the_commit,
    nested_keys_are_set_and_deleted_in_one_transaction,
    a_key_that_is_deleted_and_made_again_is_a_conflict,
    deleting_other_keys_is_no_conflict_and_leaves_nothing,
    a_transaction_commits_while_its_client_keeps_deleting_other_keys,
    a_transaction_that_is_too_large_or_invalid_is_refused_whole,
);

pub async fn value(client: &Client, key: &str) -> Option<String> {
    client.transaction().get(key).await.unwrap().map(|value| text(&value))
}

pub async fn set(client: &Client, key: &str, value: impl AsRef<[u8]>) {
    let mut transaction = client.transaction();
    transaction.set(key, value);
    transaction.commit().await.unwrap();
}

async fn delete(client: &Client, key: &str) {
    let mut transaction = client.transaction();
    transaction.delete(key);
    transaction.commit().await.unwrap();
}

async fn a_transaction_commits_all_of_its_changes_or_none(site: Site) {
    let (queue, other) = (site.queue().await, site.client().await);
    let (client, [a, b, c]) = (&queue.client, ["a", "deep/b", "c"].map(|name| site.outside(name)));
    let next = client.raw_queue("next").unwrap();
    set(&other, &c, "old").await;
    let taken = next.publish("first").title("t").await.unwrap().id();
    publish_numbers(&queue, 0..1).await;
    let delivery = queue.poll().await.unwrap().unwrap();
    let prepare = async || {
        let mut transaction = client.transaction();
        transaction.get(&a).await.unwrap();
        transaction.set(&b, "new").delete(&c).ack_with(&delivery, 7);
        transaction.publish(next.publish("equal").title("t")).publish(next.publish("second").title("u"));
        transaction.publish(next.publish("equal").title("u")).publish(queue.publish([b'x'; 2000]).key("k"));
        assert_eq!(text(&transaction.get(&b).await.unwrap().unwrap()), "new");
        transaction
    };
    for change in ["made", "changed"] {
        let transaction = prepare().await;
        set(&other, &a, change).await;
        assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 1, completed: 0 });
        assert_eq!(Counts::of(&next).await, Counts { ready: 1, running: 0, completed: 0 });
        assert_eq!(value(&other, &b).await, None);
    }
    let transaction = prepare().await;
    queue.configure(|settings| settings.max_attempts = 2).await.unwrap();
    let receipts = transaction.commit().await.unwrap();
    let [equal_of_first, second, equal_of_second, keyed] = receipts[..] else { panic!("{receipts:?}") };
    assert!(equal_of_first.is_duplicate());
    assert_eq!(equal_of_first.id(), taken);
    assert!(!second.is_duplicate());
    assert!(equal_of_second.is_duplicate());
    assert_eq!(equal_of_second.id(), second.id());
    assert!(!keyed.is_duplicate());
    assert_eq!(value(&other, &b).await, Some("new".into()));
    assert_eq!(value(&other, &c).await, None);
    assert_eq!(prepare().await.commit().await.unwrap_err().kind(), ErrorKind::ClaimLost);
    let id = delivery.id();
    drop(delivery);
    assert_eq!(number(&info(&queue, id).await.result.unwrap()), 7);
    assert_eq!(info(&queue, keyed.id()).await.payload.len(), 2000);
    assert_eq!(drain(&next).await, ["first", "second"]);
}

/// A handler that adds one to the number at `key`, and acks its job in the same transaction.
async fn increment(client: Client, key: String, job: Job<Raw>) -> Result<(), Failure> {
    loop {
        let mut transaction = client.transaction();
        let count = transaction.get(&key).await?.map_or(0, |count| number(&count));
        transaction.set(&key, (count + 1).to_string()).ack(&job);
        match transaction.commit().await {
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            outcome => return Ok(outcome.map(drop)?),
        }
    }
}

async fn a_counter_stays_exact_whichever_write_its_worker_dies_at(site: Site) {
    let (queue, key) = (site.queue().await, site.outside("count"));
    queue.configure(|settings| settings.max_crashes = 100).await.unwrap();
    publish_numbers(&queue, 0..60).await;
    let worker = |client: &Client| {
        let (own, key) = (client.clone(), key.clone());
        let handler = move |job| increment(own.clone(), key.clone(), job);
        client.worker().handle(&client.raw_queue("q").unwrap(), handler).concurrency(3).run_until_empty()
    };
    for (nth, fault) in (2..7).flat_map(|nth| [(nth, Fault::DieBefore), (nth, Fault::DieAfter)]) {
        let rig = site.rig("orphan_grace=0s").await;
        rig.faults.trap_nth(nth, fault);
        soon(rig.faults.sprung.run_until_cancelled(worker(&rig.client))).await;
    }
    let rig = site.rig("").await;
    rig.faults.trap(|ops| ops.iter().any(|op| op.path().outside_key().is_some()), Fault::LoseReply);
    assert_eq!(soon(worker(&rig.client)).await.unwrap().failed, 0);
    assert!(rig.faults.sprung.is_cancelled());
    assert_eq!(value(&queue.client, &key).await, Some("60".into()));
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 60 });
}

async fn a_lost_claim_commits_nothing(site: Site) {
    let (rig, queue, key) =
        (site.rig("session_timeout=2s&orphan_grace=0s").await, site.queue().await, site.outside("a"));
    publish_numbers(&queue, 0..1).await;
    let zombie = rig.queue().poll().await.unwrap().unwrap();
    rig.cut();
    assert_eq!(drain(&queue).await, ["0"]);
    rig.heal();
    let mut transaction = rig.client.transaction();
    transaction.set(&key, "x").publish(rig.queue().publish("never")).ack(&zombie);
    // If the write was sent just as the connection came back, its outcome is unknown, because recovery has deleted the lane.
    let kind = transaction.commit().await.unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::ClaimLost | ErrorKind::OutcomeUnknown), "{kind:?}");
    assert_eq!(value(&queue.client, &key).await, None);
    assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 0, completed: 1 });
}

async fn a_transaction_that_is_too_large_or_invalid_is_refused_whole(site: Site) {
    #[derive(Clone, Copy, Debug)]
    enum Flaw {
        TooManyBytes,
        TooManyKeys,
        TooManyMessages,
        QueueOfAnotherClient,
        InvalidKey,
    }
    let (queue, other, key) = (site.queue().await, site.queue().await, site.outside("a"));
    queue.configure(|settings| settings.max_messages = 10).await.unwrap();
    publish_numbers(&queue, 0..1).await;
    let delivery = queue.poll().await.unwrap().unwrap();
    for (flaw, kind) in [
        (Flaw::TooManyBytes, ErrorKind::TooLarge),
        (Flaw::TooManyKeys, ErrorKind::TooLarge),
        (Flaw::TooManyMessages, ErrorKind::QueueFull),
        (Flaw::QueueOfAnotherClient, ErrorKind::InvalidArgument),
        (Flaw::InvalidKey, ErrorKind::InvalidArgument),
    ] {
        let mut transaction = queue.client.transaction();
        transaction.set(&key, "x").ack(&delivery);
        match flaw {
            Flaw::TooManyBytes => (0..4).for_each(|_| _ = transaction.publish(queue.publish(vec![0; 500_000]))),
            Flaw::TooManyKeys => (0..64).for_each(|n| _ = transaction.set(&format!("{key}{n}"), "")),
            Flaw::TooManyMessages => (0..10).for_each(|_| _ = transaction.publish(queue.publish(""))),
            Flaw::QueueOfAnotherClient => _ = transaction.publish(other.publish("")),
            Flaw::InvalidKey if site.kind == Kind::Memory => _ = transaction.set("", ""),
            Flaw::InvalidKey => _ = transaction.set(&format!("/{}/queues/q", site.root), ""),
        }
        assert_eq!(transaction.commit().await.unwrap_err().kind(), kind, "{flaw:?}");
        assert_eq!(value(&queue.client, &key).await, None);
        assert_eq!(Counts::of(&queue).await, Counts { ready: 0, running: 1, completed: 0 });
    }
    delivery.ack().await.unwrap();
}

async fn a_title_passes_to_a_successor_and_duplicates_are_decided_at_the_commit(site: Site) {
    let (rig, queue, gate) = (site.rig("").await, site.queue().await, CancellationToken::new());
    queue.publish("first").title("t").await.unwrap();
    let (first, mut transaction) = (queue.poll().await.unwrap().unwrap(), queue.client.transaction());
    transaction.ack(&first).publish(queue.publish("second").title("t").unique(Unique::UntilStarted));
    let second = transaction.commit().await.unwrap()[0];
    assert!(!second.is_duplicate());
    assert_eq!(queue.id_of("t").await.unwrap(), Some(second.id()));

    // The second message starts after the transaction is planned and before it commits. That message does not see the new
    // key, so the third message must not be dropped as its duplicate.
    rig.faults.trap(|ops| ops.iter().any(|op| op.path().outside_key().is_some()), Fault::Stall(gate.clone()));
    let mut transaction = rig.client.transaction();
    transaction.set(&site.outside("a"), "new").publish(rig.queue().publish("third").title("t"));
    let start = async {
        rig.faults.sprung.cancelled().await;
        assert_eq!(drain(&queue).await, ["second"]);
        gate.cancel();
    };
    assert!(!tokio::join!(transaction.commit(), start).0.unwrap()[0].is_duplicate());
    assert_eq!(drain(&queue).await, ["third"]);
}

async fn nested_keys_are_set_and_deleted_in_one_transaction(site: Site) {
    let (client, [parent, child, far]) = (site.client().await, ["a", "a/b", "c/d/e"].map(|name| site.outside(name)));
    let mut transaction = client.transaction();
    assert_eq!(transaction.get(&parent).await.unwrap(), None);
    assert_eq!(transaction.get(&far).await.unwrap(), None);
    transaction.set(&child, "2").set(&parent, "1");
    transaction.commit().await.unwrap();
    assert_eq!(value(&client, &parent).await, Some("1".into()));
    assert_eq!(value(&client, &site.outside("c")).await, None);

    let mut transaction = client.transaction();
    transaction.delete(&parent);
    let refusal = transaction.commit().await.err().map(|error| error.kind());
    assert_eq!(refusal, (site.kind == Kind::ZooKeeper).then_some(ErrorKind::InvalidArgument));
    let mut transaction = client.transaction();
    transaction.delete(&parent).delete(&child).delete(&far);
    transaction.commit().await.unwrap();
    assert_eq!(value(&client, &parent).await, None);
    assert_eq!(value(&client, &child).await, None);
}

/// Commits `transaction`, whose write waits on its way to the store until `meanwhile` is done.
async fn commit_around(rig: &Rig, transaction: Transaction, meanwhile: impl Future<Output = ()>) -> Result<()> {
    let gate = CancellationToken::new();
    rig.faults.trap(|ops| ops.iter().any(|op| op.path().outside_key().is_some()), Fault::Stall(gate.clone()));
    let meddle = async {
        soon(rig.faults.sprung.cancelled()).await;
        meanwhile.await;
        gate.cancel();
    };
    tokio::join!(transaction.commit(), meddle).0.map(drop)
}

async fn a_key_that_is_deleted_and_made_again_is_a_conflict(site: Site) {
    let (other, [key, effect]) = (site.client().await, ["key", "effect"].map(|name| site.outside(name)));
    set(&other, &key, "same").await;
    for when in ["before the commit", "during the commit", "by another program"] {
        for use_of_key in ["read", "set", "delete"] {
            let rig = site.rig("").await;
            let mut transaction = rig.client.transaction();
            transaction.get(&key).await.unwrap();
            transaction.set(&effect, "done");
            match use_of_key {
                "set" => _ = transaction.set(&key, "stale"),
                "delete" => _ = transaction.delete(&key),
                _ => {}
            }
            let remake = async {
                match when {
                    "by another program" => {
                        site.store.commit(&[Op::Delete { path: Path::outside(&key), version: None }]).await.unwrap();
                        let create = Op::Create { path: Path::outside(&key), data: "same".into() };
                        site.store.commit(&[create]).await.unwrap();
                    }
                    _ => {
                        delete(&other, &key).await;
                        set(&other, &key, "same").await;
                    }
                }
            };
            let outcome = if when == "during the commit" {
                commit_around(&rig, transaction, remake).await
            } else {
                remake.await;
                transaction.commit().await.map(drop)
            };
            assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::Conflict), "{use_of_key}, remade {when}");
            assert_eq!(value(&other, &key).await.as_deref(), Some("same"));
            assert_eq!(value(&other, &effect).await, None);
        }
    }
}

async fn deleting_other_keys_is_no_conflict_and_leaves_nothing(site: Site) {
    let (rig, other, key) = (site.rig("").await, site.client().await, site.outside("key"));
    let shares_guard = |name: &String| key_guard(&Path::outside(name)) == key_guard(&Path::outside(&key));
    let neighbour = (0..).map(|number| site.outside(&format!("neighbour{number}"))).find(shares_guard).unwrap();
    set(&other, &key, "old").await;
    set(&other, &neighbour, "").await;
    publish_numbers(&rig.queue(), 0..1).await;
    let (delivery, mut transaction) = (rig.queue().poll().await.unwrap().unwrap(), rig.client.transaction());
    transaction.get(&key).await.unwrap();
    transaction.set(&key, "new").ack(&delivery);
    commit_around(&rig, transaction, delete(&other, &neighbour)).await.unwrap();
    assert_eq!(value(&other, &key).await.as_deref(), Some("new"));
    assert_eq!(Counts::of(&rig.queue()).await, Counts { ready: 0, running: 0, completed: 1 });

    let nodes_before = site.nodes("q", 3).await;
    let come_and_go = async |number: usize| {
        let (client, key) = ([&rig.client, &other][number % 2], site.outside(&number.to_string()));
        set(client, &key, "").await;
        let mut transaction = client.transaction();
        transaction.get(&key).await.unwrap().unwrap();
        transaction.delete(&key);
        transaction.commit().await.unwrap();
    };
    join_all((0..100).map(come_and_go)).await;
    assert_eq!(site.nodes("q", 3).await, nodes_before);
    assert_eq!(other.audit().await.unwrap(), []);
    rig.client.close().await.unwrap();
    other.close().await.unwrap();
    site.assert_tidy().await;
}

async fn a_transaction_commits_while_its_client_keeps_deleting_other_keys(site: Site) {
    let (client, effect) = (site.client().await, site.outside("effect"));
    let keys = Vec::from_iter((0..63).map(|number| site.outside(&number.to_string())));
    join_all(keys.iter().map(|key| set(&client, key, ""))).await;
    let mut transaction = client.transaction();
    for key in &keys {
        transaction.get(key).await.unwrap();
    }
    transaction.set(&effect, "done");

    let (is_busy, is_done) = (CancellationToken::new(), CancellationToken::new());
    let keep_deleting = async |number: usize| {
        let key = site.outside(&format!("other{number}"));
        // Half of these tasks run one step behind the others, so that a deletion is always in flight.
        if number % 2 == 1 {
            set(&client, &key, "").await;
        }
        for _ in 0..50 {
            set(&client, &key, "").await;
            delete(&client, &key).await;
            is_busy.cancel();
            if is_done.is_cancelled() {
                return;
            }
        }
        panic!("the transaction is starved");
    };
    let commit = async {
        is_busy.cancelled().await;
        transaction.commit().await.unwrap();
        is_done.cancel();
    };
    tokio::join!(join_all((0..16).map(keep_deleting)), commit);
    assert_eq!(value(&client, &effect).await.as_deref(), Some("done"));
}
