//! Children: messages that wait for their parents to complete, and read the parents' results.

use std::collections::BTreeMap;

use futures::TryStreamExt;

use super::common::{eventually, soon};
use super::site::{Site, assert_error, close, drain, info, next, number, seconds, text};
use crate::message::tombstone::{Loss, Tombstone};
use crate::store::Op;
use crate::{Amended, ErrorKind, Job, MessageId, Queue, Raw, State};

on_every_store!(
    a_child_runs_after_all_its_parents_and_reads_their_results,
    a_child_waits_visibly_for_a_dead_parent,
    many_children_wait_for_one_parent,
    a_child_is_not_imported_ahead_of_its_results,
    a_mistyped_bucket_or_imported_id_is_refused_while_the_parent_is_there,
    a_copy_of_a_queue_accepts_parent_ids_from_its_source,
    an_export_carries_the_outcome_of_each_parent,
    an_imported_child_is_dead_if_its_parent_did_not_come_along,
    a_child_runs_after_a_parent_that_was_cleared_and_imported_again,
    a_child_is_dead_however_its_parent_was_removed_until_it_is_retried,
    a_child_of_a_removed_parent_still_waits_for_the_others,
    a_parent_may_finish_before_its_child_is_published,
    an_id_that_the_queue_did_not_issue_is_refused,
    a_queue_that_has_had_imports_still_refuses_ids_that_are_plainly_wrong,
    a_result_that_is_gone_is_an_error_and_not_a_gap,
    parts_published_with_their_child_keep_their_results_from_the_start,
    a_family_that_is_invalid_or_does_not_fit_stores_nothing,
    tombstones_are_bounded_and_a_forgotten_parent_does_not_count_as_completed,
    a_repair_makes_dead_the_child_of_a_parent_that_was_removed_by_hand,
    a_child_runs_after_a_parent_that_started_before_the_queue_had_children,
);

/// Publishes the numbers below `count`, and returns their ids.
pub async fn fan_out(queue: &Queue<Raw>, count: usize) -> Vec<MessageId> {
    queue
        .publish_all((0..count).map(|n| n.to_string()))
        .await
        .into_iter()
        .map(|outcome| outcome.unwrap().id())
        .collect()
}

/// Runs a worker that doubles each parent's number, and a child that adds up the parents' results. Returns that sum.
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
    // Eviction takes from these results, though they are newer than the results that the child needs.
    for _ in 0..2 {
        queue.publish("other").priority(9).await.unwrap();
        next(&mut deliveries).await.ack_with(0).await.unwrap();
    }
    eventually("one result is evicted", async || queue.stats().await.unwrap().kept == 4).await;
    assert_eq!(info(&queue, child).await.state, State::Waiting);
    assert_eq!(info(&queue, child).await.parents, parents.clone());
    assert_eq!(queue.waits_for(child).await.unwrap(), [(parents[0], State::Dead)]);
    assert_eq!(queue.client.audit().await.unwrap(), []);

    assert_eq!(queue.retry(parents[0]).await.unwrap(), Amended::Done);
    next(&mut deliveries).await.ack().await.unwrap();
    let delivery = next(&mut deliveries).await;
    let results: Vec<_> =
        delivery.parent_results().map_ok(|(_, result)| result.map(|raw| number(&raw))).try_collect().await.unwrap();
    assert_eq!(delivery.id(), child);
    assert_eq!(results, vec![None, Some(1), Some(2), Some(3)]);
}

async fn many_children_wait_for_one_parent(site: Site) {
    let queue = site.queue().await;
    let parent = queue.publish("parent").hold().await.unwrap().id();
    let children = Vec::from_iter((0..300).map(|n| n.to_string()));
    assert!(queue.publish_all(&children).after([parent]).await.iter().all(Result::is_ok));
    assert!(drain(&queue).await.is_empty());
    assert_eq!(queue.complete(parent).await.unwrap(), Amended::Done);
    assert_eq!(drain(&queue).await, children);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_child_runs_after_a_parent_that_started_before_the_queue_had_children(site: Site) {
    let (queue, other) = (site.queue().await, site.queue().await);
    let parents = fan_out(&queue, 2).await;
    queue.poll().await.unwrap().unwrap().ack().await.unwrap();
    let running = queue.poll().await.unwrap().unwrap();
    other.publish("child").after(parents).await.unwrap();
    assert!(other.poll().await.unwrap().is_none());
    running.ack().await.unwrap();
    assert_eq!(text(other.poll().await.unwrap().unwrap().payload()), "child");
}

/// Asserts that `child` is dead because `parent` was removed.
async fn assert_dead_of(queue: &Queue<Raw>, child: MessageId, parent: MessageId) {
    let child = info(queue, child).await;
    assert_eq!(child.state, State::Dead);
    assert!(child.errors[0].text.contains(&format!("{parent} was removed")), "{child:?}");
}

async fn first_result(queue: &Queue<Raw>, child: MessageId) -> crate::Result<Option<Raw>> {
    Ok(queue.parent_results(child).try_next().await?.unwrap().1)
}

async fn a_child_is_dead_however_its_parent_was_removed_until_it_is_retried(site: Site) {
    let queue = site.queue().await;
    let mut families = BTreeMap::new();
    for title in ["cleared", "deleted", "replaced", "deleted first"] {
        let parent = queue.publish(title).title(title).hold().await.unwrap().id();
        if title == "deleted first" {
            assert_eq!(queue.delete(parent).await.unwrap(), Amended::Done);
        }
        families.insert(title, (parent, queue.publish("child").after([parent]).await.unwrap().id()));
    }
    let [(cleared, _), (deleted, _)] = [families["cleared"], families["deleted"]];
    assert_eq!(queue.cancel(cleared, "no").await.unwrap(), Amended::Done);
    assert_eq!(queue.list().state(State::Dead).error_contains("no").delete().try_next().await.unwrap(), Some(cleared));
    assert_eq!(queue.delete(deleted).await.unwrap(), Amended::Done);
    queue.publish("replacement").title("replaced").replace().await.unwrap();
    assert_eq!(drain(&queue).await, ["replacement"]);
    for &(parent, child) in families.values() {
        assert_dead_of(&queue, child, parent).await;
        assert_eq!(first_result(&queue, child).await.unwrap_err().kind(), ErrorKind::ResultMissing);
    }
    assert_eq!(queue.client.audit().await.unwrap(), []);
    assert_eq!(queue.retry_dead().await.unwrap(), 4);
    assert_eq!(drain(&queue).await, ["child"; 4]);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn a_child_of_a_removed_parent_still_waits_for_the_others(site: Site) {
    let queue = site.queue().await;
    let parents = queue.publish_all(["kept", "removed"]).hold().await.all().unwrap();
    let [kept, removed] = [parents[0].id(), parents[1].id()];
    let child = queue.publish("child").after([kept, removed]).await.unwrap().id();
    assert_eq!(queue.delete(removed).await.unwrap(), Amended::Done);
    assert!(drain(&queue).await.is_empty());
    assert_eq!(queue.retry(child).await.unwrap(), Amended::Unchanged);
    assert_eq!(queue.unhold(kept).await.unwrap(), Amended::Done);
    assert_eq!(drain(&queue).await, ["kept"]);
    assert_dead_of(&queue, child, removed).await;
}

async fn a_parent_may_finish_before_its_child_is_published(site: Site) {
    let queue = site.queue().await;
    let parents = fan_out(&queue, 40).await;
    assert_eq!(queue.delete(parents[0]).await.unwrap(), Amended::Done);
    assert_eq!(drain(&queue).await.len(), 39);
    site.queue().await.publish("child").after(parents[1..].to_vec()).await.unwrap();
    let child = next(&mut queue.subscribe().await.unwrap()).await;
    let results: Vec<_> = child.parent_results().map_ok(|(_, result)| result).try_collect().await.unwrap();
    assert_eq!(results, vec![None; 39]);
}

/// Ids that differ from `id` in one character: in the priority, in the bucket, and at each position of the UID.
fn typos(id: MessageId) -> Vec<MessageId> {
    let text = id.to_string();
    let change = |place: usize| {
        format!("{}{}{}", &text[..place], if &text[place..=place] == "7" { 8 } else { 7 }, &text[place + 1..])
    };
    (0..text.len()).filter_map(|place| change(place).parse().ok()).collect()
}

async fn assert_refused(queue: &Queue<Raw>, parent: MessageId) {
    let error = queue.publish("child").after([parent]).await.unwrap_err();
    assert_error(&error, ErrorKind::InvalidArgument, &parent.to_string());
}

async fn an_id_that_the_queue_did_not_issue_is_refused(site: Site) {
    let queue = site.queue().await;
    let other = queue.client.raw_queue("other").unwrap();
    let (parent, foreign) = (fan_out(&queue, 2).await[0], fan_out(&other, 1).await[0]);
    assert_eq!(typos(parent).len(), 18);
    for stranger in typos(parent).into_iter().chain([foreign, "r4-0-7k2m9x4qv1c80001".parse().unwrap()]) {
        assert_refused(&queue, stranger).await;
    }
    let mut transaction = queue.client.transaction();
    transaction.publish(queue.publish("child").after([parent, foreign]));
    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::InvalidArgument);
    assert_eq!(queue.stats().await.unwrap().published, 2);

    queue.destroy().await.unwrap();
    assert_refused(&queue, parent).await;
}

async fn a_queue_that_has_had_imports_still_refuses_ids_that_are_plainly_wrong(site: Site) {
    let queue = site.queue().await;
    let imported: MessageId = "r4-0-7k2m9x4qv1c80001".parse().unwrap();
    let mut import = queue.import();
    import.add(format!(r#"{{"id": "{imported}", "payload": "imported"}}"#).as_bytes()).unwrap();
    import.finish().await.unwrap();
    let (own, foreign) = (fan_out(&queue, 1).await[0], fan_out(&queue.client.raw_queue("other").unwrap(), 1).await[0]);
    assert_eq!(drain(&queue).await.len(), 2);
    for stranger in typos(own).into_iter().chain([foreign]) {
        assert_refused(&queue, stranger).await;
    }
    queue.publish("child").after([imported, own]).await.unwrap();
    assert_eq!(drain(&queue).await, ["child"]);
}

async fn a_result_that_is_gone_is_an_error_and_not_a_gap(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_completed = 1).await.unwrap();
    let parents = fan_out(&queue, 2).await;
    for result in 0..2 {
        queue.poll().await.unwrap().unwrap().ack_with(result).await.unwrap();
    }
    eventually("one result is evicted", async || queue.stats().await.unwrap().kept == 1).await;
    let late = queue.publish("late").after([parents[1], parents[0]]).hold().await.unwrap().id();
    let error = first_result(&queue, late).await.unwrap_err();
    assert_error(&error, ErrorKind::ResultMissing, &parents[0].to_string());

    let in_time = queue.publish("in time").after([parents[1]]).hold().await.unwrap().id();
    assert_eq!(number(&first_result(&queue, in_time).await.unwrap().unwrap()), 1);
    assert_eq!(queue.clear(State::Completed).await.unwrap(), 1);
    assert_eq!(first_result(&queue, in_time).await.unwrap_err().kind(), ErrorKind::ResultMissing);

    // Both children run, because their parents did complete.
    queue.list().unhold().try_collect::<Vec<_>>().await.unwrap();
    assert_eq!(drain(&queue).await.len(), 2);
}

async fn parts_published_with_their_child_keep_their_results_from_the_start(site: Site) {
    let (queue, rig) = (site.queue().await, site.rig("").await);
    queue.configure(|settings| settings.max_completed = 1).await.unwrap();
    let (publisher, gate) = (rig.queue(), tokio_util::sync::CancellationToken::new());
    let is_child = |ops: &[Op]| ops.iter().any(|op| op.path().as_str().ends_with("-parents"));
    rig.faults.trap(is_child, super::faulty::Fault::Stall(gate.clone()));
    let publish = publisher.publish_all((0..40).map(|n| n.to_string())).then(publisher.publish("").kind("sum"));
    let finish_the_parts_first = async {
        soon(rig.faults.sprung.cancelled()).await;
        let double = async |job: Job<Raw>| Ok(2 * number(job.payload()));
        soon(queue.client.worker().handle(&queue, double).run_until_empty()).await.unwrap();
        let queue_id = queue.find_or_create().await.unwrap();
        assert_eq!(crate::maintenance::evict(&queue.client.engine.ctx, queue_id, 0).await.unwrap(), 0);
        gate.cancel();
    };
    let (family, ()) = tokio::join!(publish.into_future(), finish_the_parts_first);
    let (family, child) = (family.unwrap(), next(&mut queue.subscribe().await.unwrap()).await);
    assert_eq!(child.id(), family.child.id());
    assert_eq!(family.parts.len(), 40);
    let sum = child.parent_results().try_fold(0, async |sum, (_, result)| Ok(sum + number(&result.unwrap())));
    assert_eq!(sum.await.unwrap(), 40 * 39);
    child.ack_with(0).await.unwrap();
    eventually("the parts' results are evicted", async || queue.stats().await.unwrap().kept == 1).await;
}

async fn a_family_that_is_invalid_or_does_not_fit_stores_nothing(site: Site) {
    let queue = site.queue().await;
    queue.configure(|settings| settings.max_messages = 3).await.unwrap();
    let (parts, child) = (|count| queue.publish_all(vec!["part"; count]), || queue.publish("child"));
    let stranger = "r4-0-7k2m9x4qv1c80001".parse().unwrap();
    for (family, kind) in [
        (parts(3).then(child()), ErrorKind::QueueFull),
        (parts(20_001).then(child()), ErrorKind::TooLarge),
        (queue.publish_all([vec![], vec![0; 1 << 20]]).then(child()), ErrorKind::TooLarge),
        (parts(1).then(child().key("k")), ErrorKind::InvalidArgument),
        (parts(1).then(child().after([stranger])), ErrorKind::InvalidArgument),
        (parts(1).then(queue.client.raw_queue("other").unwrap().publish("")), ErrorKind::InvalidArgument),
    ] {
        assert_eq!(family.await.unwrap_err().kind(), kind);
    }
    assert_eq!(queue.stats().await.unwrap().published, 0);
    parts(2).then(child()).await.unwrap();
    assert_eq!(drain(&queue).await, ["part", "part", "child"]);
    close(&queue).await;
    site.assert_tidy().await;
}

async fn tombstones_are_bounded_and_a_forgotten_parent_does_not_count_as_completed(mut site: Site) {
    site.bucket_size = 2;
    let queue = site.queue().await;
    let held = queue.publish("held").hold().await.unwrap().id();
    let parents = fan_out(&queue, 200).await;
    let early = queue.publish("early").after([parents[0], held]).await.unwrap().id();
    assert_eq!(queue.clear(State::Ready).await.unwrap(), 200);

    // To a client whose clock is an hour ahead, the tombstones are old enough to forget.
    let later = site.client_ahead_by(seconds(3600)).await;
    later.engine.chores.add(queue.find_or_create().await.unwrap(), crate::maintenance::Chore::TrimTombstones);
    later.close().await.unwrap();
    let is_of_tombstones = |path: &&crate::store::Path| !["seats", "allowance"].contains(&path.split().1);
    let kept = site.nodes("totals", 4).await.iter().filter(is_of_tombstones).count();
    assert_eq!(kept, 64 + 2, "the newest buckets, the bucket that has a result reference, and the horizon");

    let late = queue.publish("late").after([parents[10]]).await.unwrap().id();
    let fresh = fan_out(&queue, 1).await;
    assert_eq!(queue.complete(held).await.unwrap(), Amended::Done);
    assert_eq!(drain(&queue).await, ["0"]);
    assert_dead_of(&queue, early, parents[0]).await;
    assert_dead_of(&queue, late, parents[10]).await;
    queue.publish("child").after(fresh).await.unwrap();
    assert_eq!(drain(&queue).await, ["child"]);
}

async fn a_repair_makes_dead_the_child_of_a_parent_that_was_removed_by_hand(site: Site) {
    let queue = site.queue().await;
    let parent = queue.publish("parent").hold().await.unwrap().id();
    let child = queue.publish("child").after([parent]).await.unwrap().id();
    assert!(drain(&queue).await.is_empty());
    site.store.commit(&[Op::DeleteOwned { path: site.nodes("held", 5).await.remove(0) }]).await.unwrap();
    assert!(
        queue.client.repair().await.unwrap().iter().any(|finding| finding.check == "waiting" && finding.is_repaired)
    );
    assert!(drain(&queue).await.is_empty());
    assert_dead_of(&queue, child, parent).await;
}

pub async fn import(queue: &Queue<Raw>, lines: impl IntoIterator<Item = &String>) {
    let mut import = queue.import();
    lines.into_iter().for_each(|line| import.add(line.as_bytes()).unwrap());
    import.finish().await.unwrap();
}

async fn an_export_carries_the_outcome_of_each_parent(site: Site) {
    let (old, new) = (site.queue().await, site.another().await.queue().await);
    let [completed, resultless, removed, unfinished] = fan_out(&old, 4).await[..] else { unreachable!() };
    old.poll().await.unwrap().unwrap().ack().await.unwrap();
    old.poll().await.unwrap().unwrap().ack_with(1).await.unwrap();
    let child = async |payload, parent| old.publish(payload).after([parent, unfinished]).await.unwrap().id();
    let fine = child("fine", completed).await;
    let gap = child("gap", resultless).await;
    let orphan = child("orphan", removed).await;
    for parent in [resultless, removed] {
        assert_eq!(old.delete(parent).await.unwrap(), Amended::Done);
    }

    import(&new, &old.export().try_collect::<Vec<_>>().await.unwrap()).await;
    new.poll().await.unwrap().unwrap().ack().await.unwrap();
    assert_eq!(first_result(&new, fine).await.unwrap(), None);
    assert_eq!(first_result(&new, gap).await.unwrap_err().kind(), ErrorKind::ResultMissing);
    assert_eq!(drain(&new).await, ["fine", "gap"]);
    assert_dead_of(&new, orphan, removed).await;

    // A retry frees the child from its removed parent for good, even after another export and import.
    let third = site.another().await.queue().await;
    assert_eq!(new.retry(orphan).await.unwrap(), Amended::Done);
    import(&third, &new.export().try_collect::<Vec<_>>().await.unwrap()).await;
    assert_eq!(drain(&third).await, ["orphan"]);
}

async fn an_imported_child_is_dead_if_its_parent_did_not_come_along(site: Site) {
    let (old, new) = (site.queue().await, site.another().await.queue().await);
    let parent = old.publish("left behind").await.unwrap().id();
    let child = old.publish("child").after([parent]).await.unwrap().id();
    let lines: Vec<String> = old.export().try_collect().await.unwrap();
    import(&new, lines.iter().filter(|line| !line.contains("left behind"))).await;
    import(&new, &[format!(r#"{{"payload": "by hand", "after": ["{parent}"]}}"#)]).await;
    assert!(drain(&new).await.is_empty());
    assert_dead_of(&new, child, parent).await;
    assert_eq!(new.stats().await.unwrap().dead, 2);
}

async fn a_child_runs_after_a_parent_that_was_cleared_and_imported_again(site: Site) {
    let queue = site.queue().await;
    queue.publish_all(["part"]).then(queue.publish("child")).await.unwrap();
    let lines: Vec<String> = queue.export().try_collect().await.unwrap();
    assert_eq!(queue.clear_all().await.unwrap(), 2);
    import(&queue, &lines).await;
    assert_eq!(drain(&queue).await, ["part", "child"]);
}

async fn a_child_is_not_imported_ahead_of_its_results(site: Site) {
    let (old, new, cut) = (site.queue().await, site.another().await.queue().await, site.another().await.queue().await);
    old.configure(|settings| settings.max_completed = 1).await.unwrap();
    let child = old.publish_all(["1", "2", "3"]).then(old.publish("sum")).await.unwrap().child.id();
    for result in 1..=3 {
        old.poll().await.unwrap().unwrap().ack_with(result).await.unwrap();
    }
    old.poll().await.unwrap().unwrap().release().await.unwrap();
    let lines: Vec<String> = old.export().try_collect().await.unwrap();

    // A consumer evicts and polls after every line.
    let (mut importing, mut deliveries) = (new.import(), Vec::new());
    for line in &lines {
        importing.add(line.as_bytes()).unwrap();
        importing.flush().await.unwrap();
        crate::maintenance::evict(&new.client.engine.ctx, new.find_or_create().await.unwrap(), 0).await.unwrap();
        if let Some(delivery) = new.poll().await.unwrap() {
            let results = delivery.parent_results().map_ok(|(_, result)| result.map(|raw| number(&raw)));
            deliveries.push((results.try_collect::<Vec<_>>().await.unwrap(), delivery));
        }
    }
    assert_eq!(deliveries[0].0, [Some(1), Some(2), Some(3)]);

    import(&cut, lines.iter().filter(|line| !line.contains(r#""result":"2""#))).await;
    assert_eq!(first_result(&cut, child).await.unwrap_err().kind(), ErrorKind::ResultMissing);
}

async fn a_mistyped_bucket_or_imported_id_is_refused_while_the_parent_is_there(site: Site) {
    let queue = site.queue().await;
    let first = fan_out(&queue, 40).await[0];
    assert_refused(&queue, first.to_string().replace("r4-0-", "r4-1-").parse().unwrap()).await;

    import(&queue, &[r#"{"id": "r4-0-7k2m9x4qv1c80000", "payload": ""}"#.to_owned()]).await;
    for typo in ["r4-0-7k2m9x4qv1c80001", "r4-0-7k2m9y4qv1c80000"] {
        assert_refused(&queue, typo.parse().unwrap()).await;
    }
}

async fn a_copy_of_a_queue_accepts_parent_ids_from_its_source(site: Site) {
    let queue = site.queue().await;
    let (copy, parents) = (queue.client.raw_queue("copy").unwrap(), fan_out(&queue, 1).await);
    import(&copy, &queue.export().try_collect::<Vec<_>>().await.unwrap()).await;
    assert_eq!(drain(&copy).await, ["0"]);
    for stranger in typos(parents[0]).into_iter().skip(2).chain(["r4-0-7k2m9x4qv1c80001".parse().unwrap()]) {
        assert_refused(&copy, stranger).await;
    }
    copy.publish("child").after(parents).await.unwrap();
    assert_eq!(drain(&copy).await, ["child"]);
}

#[tokio::test(start_paused = true)]
async fn tombstones_are_bounded_though_imported_ids_all_name_one_bucket() {
    let site = Site::new(super::site::Kind::Memory).await;
    let queue = site.queue().await.find_or_create().await.unwrap();
    let client = site.client().await;
    let id: MessageId = "r4-0-7k2m9x4qv1c80000".parse().unwrap();
    let group = Tombstone { id, loss: Loss::Message }.group(queue);
    for _ in 0..200 {
        site.store.commit(&[group.write(queue, &[id.uid; 500], &*client.engine.ctx.env)]).await.unwrap();
    }
    for _ in 0..2 {
        client.engine.chores.add(queue, crate::maintenance::Chore::TrimTombstones);
        tokio::time::sleep(seconds(200)).await;
    }
    let nodes = site.store.read_all(&site.nodes("totals", 4).await, crate::store::Freshness::Latest).await.unwrap();
    let sizes = Vec::from_iter(nodes.iter().flatten().map(|node| node.data.len()));
    assert!(sizes.iter().all(|&bytes| bytes < 21 << 10), "{sizes:?}");
    assert!(sizes.iter().sum::<usize>() < 700_000, "{sizes:?}");
}
