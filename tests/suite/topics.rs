//! Topics, which send one publish to several queues.

use futures::future::join_all;

use super::common::Counts;
use super::faulty::Fault;
use super::site::{Site, drain, info, text};
use crate::store::Op;
use crate::{ErrorKind, Raw};

on_every_store!(
    a_publish_reaches_the_queues_that_are_bound_just_then,
    a_full_queue_fails_the_publish_for_every_bound_queue,
    a_topic_can_have_32_queues,
);

async fn a_publish_reaches_the_queues_that_are_bound_just_then(site: Site) {
    let (rig, operator) = (site.rig("").await, site.client().await);
    let ([a, b], [topic, same]) = (
        ["a", "b"].map(|name| operator.raw_queue(name).unwrap()),
        [&rig.client, &operator].map(|c| c.topic::<Raw>("t/é").unwrap()),
    );
    assert_eq!(topic.publish("x").await.unwrap_err().kind(), ErrorKind::Unbound);
    assert!(topic.publish("x").allow_unbound().await.unwrap().is_empty());
    assert!(site.tree().await.is_empty());
    assert!(same.bind(&a).await.unwrap());
    assert!(!same.bind(&a).await.unwrap());
    topic.publish("a only").title("t").await.unwrap();
    same.bind(&b).await.unwrap();
    let receipts = topic.publish("b only").title("t").await.unwrap();
    assert!(receipts["a"].is_duplicate());
    assert_eq!(text(&info(&b, receipts["b"].id()).await.payload), "b only");

    rig.faults.trap(|ops| ops.iter().any(|op| matches!(op, Op::Append { .. })), Fault::LoseReply);
    let numbers = Vec::from_iter((0..100).map(|n| n.to_string()));
    let (one_by_one, together) = tokio::join!(biased; join_all(numbers[..50].iter().map(|n| topic.publish(n).into_future())), topic.publish_all(&numbers[50..]));
    for (outcome, payload) in one_by_one.into_iter().chain(together).zip(&numbers).step_by(9) {
        assert_eq!(text(&info(&a, outcome.unwrap()["a"].id()).await.payload), *payload);
    }
    assert!(rig.faults.sprung.is_cancelled(), "no reply was lost");
    assert!(drain(&a).await[1..] == numbers);
    assert!(drain(&b).await[1..] == numbers);

    assert!(a.destroy().await.unwrap());
    assert!(topic.publish("x").await.unwrap().keys().eq(["b"]));
    assert!(!a.exists().await.unwrap());
    assert_eq!(operator.topic_names().await.unwrap(), ["t/é"]);
    assert_eq!(same.queues().await.unwrap(), ["b"]);
    assert!(same.unbind(&b).await.unwrap());
    assert_eq!(topic.publish("x").await.unwrap_err().kind(), ErrorKind::Unbound);
    assert!(operator.topic_names().await.unwrap().is_empty());
    assert!(operator.audit().await.unwrap().is_empty());
}

async fn a_full_queue_fails_the_publish_for_every_bound_queue(site: Site) {
    let client = site.client().await;
    let ([a, b], topic) = (["a", "b"].map(|name| client.raw_queue(name).unwrap()), client.topic("t").unwrap());
    b.configure(|settings| settings.max_messages = 5).await.unwrap();
    assert!(topic.bind(&a).await.unwrap());
    assert!(topic.bind(&b).await.unwrap());
    let outcomes = topic.publish_all(["x"; 9]).await;
    assert!(outcomes[..5].iter().all(Result::is_ok));
    assert!(
        outcomes[5..].iter().all(|outcome| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::QueueFull))
    );
    assert_eq!(Counts::of(&a).await.ready, 5);
    assert_eq!(Counts::of(&b).await.ready, 5);
    site.client().await.topic("t").unwrap().unbind(&b).await.unwrap();
    assert_eq!(topic.publish("x").await.unwrap().len(), 1);
}

async fn a_topic_can_have_32_queues(site: Site) {
    let client = site.client().await;
    let (topic, queue) = (client.topic("t").unwrap(), |n: usize| client.raw_queue(&n.to_string()).unwrap());
    for n in 0..32 {
        topic.bind(&queue(n)).await.unwrap();
    }
    assert_eq!(topic.bind(&queue(32)).await.unwrap_err().kind(), ErrorKind::TooLarge);
    assert!(topic.publish_all(["x"; 40]).await.iter().all(Result::is_ok));
    assert_eq!(topic.publish(vec![0; 100_000]).await.unwrap_err().kind(), ErrorKind::TooLarge);
    assert_eq!(Counts::of(&queue(0)).await.ready, 40);
    assert_eq!(Counts::of(&queue(31)).await.ready, 40);
}
