//! One publish to several queues.

use futures::future::join_all;

use super::faulty::Fault;
use super::site::{Site, counts, drain, info, text};
use crate::store::Op;
use crate::{ErrorKind, Raw};

on_every_store!(
    a_publish_reaches_the_queues_that_are_bound_just_then,
    a_full_queue_keeps_the_message_from_all,
    a_topic_can_have_32_queues,
);

async fn a_publish_reaches_the_queues_that_are_bound_just_then(site: Site) {
    let (rig, operator) = (site.rig("").await, site.client().await);
    let ([a, b], [topic, same]) = (
        ["a", "b"].map(|name| operator.raw_queue(name).unwrap()),
        [&rig.client, &operator].map(|c| c.topic::<Raw>("t/é").unwrap()),
    );
    assert_eq!(topic.publish("x").await.unwrap_err().kind(), ErrorKind::Unbound);
    assert!(topic.publish("x").allow_unbound().await.unwrap().is_empty() && site.tree().await.is_empty());
    assert_eq!((same.bind(&a).await.unwrap(), same.bind(&a).await.unwrap()), (true, false));
    topic.publish("a only").title("t").await.unwrap();
    same.bind(&b).await.unwrap();
    let receipts = topic.publish("b only").title("t").await.unwrap();
    assert!(receipts["a"].is_duplicate() && text(&info(&b, receipts["b"].id()).await.payload) == "b only");

    rig.faults.trap(|ops| ops.iter().any(|op| matches!(op, Op::Append { .. })), Fault::LoseReply);
    let numbers = Vec::from_iter((0..100).map(|n| n.to_string()));
    let (one_by_one, together) = tokio::join!(biased; join_all(numbers[..50].iter().map(|n| topic.publish(n).into_future())), topic.publish_all(&numbers[50..]));
    for (outcome, payload) in one_by_one.into_iter().chain(together).zip(&numbers).step_by(9) {
        assert_eq!(text(&info(&a, outcome.unwrap()["a"].id()).await.payload), *payload);
    }
    assert!(rig.faults.sprung.is_cancelled(), "no reply was lost");
    assert!(drain(&a).await[1..] == numbers && drain(&b).await[1..] == numbers);

    assert!(a.destroy().await.unwrap());
    assert!(topic.publish("x").await.unwrap().keys().eq(["b"]) && !a.exists().await.unwrap());
    assert_eq!(
        (operator.topic_names().await.unwrap(), same.queues().await.unwrap()),
        (vec!["t/é".into()], vec!["b".into()])
    );
    assert!(same.unbind(&b).await.unwrap());
    assert_eq!(topic.publish("x").await.unwrap_err().kind(), ErrorKind::Unbound);
    assert!(operator.topic_names().await.unwrap().is_empty() && operator.audit().await.unwrap().is_empty());
}

async fn a_full_queue_keeps_the_message_from_all(site: Site) {
    let client = site.client().await;
    let ([a, b], topic) = (["a", "b"].map(|name| client.raw_queue(name).unwrap()), client.topic("t").unwrap());
    b.configure(|settings| settings.max_messages = 5).await.unwrap();
    assert!(topic.bind(&a).await.unwrap() && topic.bind(&b).await.unwrap());
    let outcomes = topic.publish_all(["x"; 9]).await;
    assert!(outcomes[..5].iter().all(Result::is_ok));
    assert!(
        outcomes[5..].iter().all(|outcome| outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::QueueFull))
    );
    assert_eq!((counts(&a).await.0, counts(&b).await.0), (5, 5));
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
    assert_eq!((counts(&queue(0)).await.0, counts(&queue(31)).await.0), (40, 40));
}
