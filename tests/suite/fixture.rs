//! Trees that a released version stored, which every later version must open whole. Their files are never changed.
//!
//! Each line of `tests/data/format-1*.txt` is a path and, after a space, the node's data with bytes escaped as in a URL.
//! In `format-1.txt`, the name of a message and of its lock ends in `.N`, for a sequence number that the store chooses.
//! The other trees have waiting messages, whose full names are stored in other nodes. So those trees have the memory
//! store's sequence numbers, and load only on that store.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::TryStreamExt;
use percent_encoding::percent_decode_str;

use super::site::{Kind, Site, drain, text};
use crate::store::{Op, Path};
use crate::{Settings, State};

on_every_store!(a_tree_of_format_1_opens_whole);

/// Creates the nodes that the text `tree` describes.
async fn load(site: &Site, tree: &str) {
    site.store.create_root().await.unwrap();
    let mut names = BTreeMap::new();
    for (path, data) in tree.lines().map(|line| line.split_once(' ').unwrap_or((line, ""))) {
        let (path, data) = (Path::root().join(&path[1..]), Vec::from_iter(percent_decode_str(data)).into());
        let (dir, label) = (path.parent(), path.split().1.strip_suffix(".N"));
        if let Some((label, _)) =
            path.split().1.split_once('.').filter(|_| label.is_none() && !dir.as_str().contains("/locks/"))
        {
            // The name has a fixed sequence number. Appending and deleting uses up the numbers that come before it.
            let append = [Op::Append { dir: dir.clone(), label: label.into(), data }];
            loop {
                site.store.commit(&append).await.unwrap();
                let Some(filler) = site.children(&dir).await.pop().filter(|made| *made != path) else { break };
                site.store.commit(&[Op::DeleteOwned { path: filler }]).await.unwrap();
            }
            continue;
        }
        let op = match label {
            None => Op::Create { path: path.clone(), data },
            Some(label) if dir.as_str().contains("/locks/") => {
                Op::Create { path: dir.join(names.get(label).map_or("", String::as_str)), data }
            }
            Some(label) => Op::Append { dir: dir.clone(), label: label.into(), data },
        };
        site.store.commit(&[op]).await.unwrap();
        if let Some(label) = label {
            names.insert(label.to_owned(), site.children(&dir).await.pop().unwrap().split().1.to_owned());
        }
    }
}

async fn a_tree_of_format_1_opens_whole(site: Site) {
    load(&site, include_str!("../data/format-1.txt")).await;
    let client = site.client().await;
    assert_eq!(client.queue_names().await.unwrap(), ["a/é"]);
    let queue = client.raw_queue("a/é").unwrap();
    let century = Duration::from_secs(100 * 365 * 86_400);
    let settings = Settings {
        max_attempts: 7,
        min_backoff: century,
        max_backoff: century,
        max_completed_age: century,
        ..Settings::default()
    };
    assert_eq!(queue.settings().await.unwrap(), settings);

    let (found, stats) = (queue.list().await.unwrap(), queue.stats().await.unwrap());
    let shown: Vec<String> = found.iter().map(|info| format!("{} {}", info.state, &text(&info.payload)[..4])).collect();
    let states = [
        "ready high",
        "running runn",
        "ready larg",
        "ready alon",
        "scheduled sche",
        "retrying retr",
        "held held",
        "dead dead",
        "completed comp",
    ];
    assert_eq!(shown, states);
    for &state in State::ALL {
        let expected = match state {
            State::Ready => 3,
            State::Waiting => 0,
            _ => 1,
        };
        assert_eq!(stats.count(state), expected, "{state}");
    }
    for info in &found {
        assert_eq!(queue.get(info.id).await.unwrap().unwrap().payload, info.payload);
    }
    let [high, running, large, _, scheduled, retrying, held, dead, completed] = &found[..] else { panic!("{found:?}") };
    assert_eq!(high.priority, 9);
    assert_eq!(high.kind.as_deref(), Some("kind"));
    assert_eq!(high.headers["trace"], "1");
    assert!(high.expires_at.is_some());
    assert!(scheduled.due_at > Some(scheduled.published_at + century / 2));
    assert_eq!(running.worker.as_deref(), Some("tester"));
    assert_eq!(large.payload.len(), 1200);
    assert_eq!(retrying.attempts, 1);
    assert_eq!(retrying.errors[0].text, "failed");
    assert_eq!(dead.errors[0].text, "rejected");
    assert_eq!(text(completed.result.as_ref().unwrap()), "42");
    assert_eq!(completed.fields["field"], true);
    for (title, holder) in [("title", held), ("for a period", completed)] {
        assert_eq!(queue.publish("again").title(title).await.unwrap().id(), holder.id);
    }

    // The drain gets the running message too, because its owner is dead and is recovered.
    for waiting in [scheduled, retrying, dead] {
        let _ = queue.retry(waiting.id).await.unwrap();
    }
    let _ = queue.unhold(held.id).await.unwrap();
    assert_eq!(drain(&queue).await.len(), 8);
    assert_eq!(queue.clear_all().await.unwrap(), 1);
    let stats = queue.stats().await.unwrap();
    assert_eq!(stats.completed, 9);
    assert_eq!(stats.bytes, 0);
}

#[tokio::test(start_paused = true)]
async fn a_tree_of_format_1_with_waiting_messages_opens_whole() {
    let site = Site::new(Kind::Memory).await;
    load(&site, include_str!("../data/format-1-waiting.txt")).await;
    let queue = site.queue().await;
    let settings = queue.settings().await.unwrap();
    assert_eq!(settings.max_running, Some(3));
    assert_eq!(settings.rate, Some(crate::Rate::per_second(1000)));
    assert_eq!(queue.client.topic::<()>("t").unwrap().queues().await.unwrap(), ["q"]);
    let cron = queue.crons().await.unwrap().remove(0);
    assert_eq!(cron.name, "c");
    assert_eq!(cron.expression, "0 0 0 1 1 * 2999");
    assert_eq!(cron.zone, "Europe/Paris");
    assert_eq!(text(&cron.payload), "tick");
    let running = queue.list().state(State::Running).await.unwrap().remove(0);
    assert_eq!(running.progress, Some(50.into()));
    assert_eq!(queue.stats().await.unwrap().blocked_keys, 1);
    assert_eq!(queue.client.audit().await.unwrap(), []);

    assert_eq!(queue.retry_dead().await.unwrap(), 1);
    let expected = (0..35).map(|n| n.to_string()).chain(["child".into()]);
    assert_eq!(drain(&queue).await, Vec::from_iter(expected));
    assert!(queue.get(running.id).await.unwrap().unwrap().is_cancelled);
}

#[tokio::test(start_paused = true)]
async fn a_tree_of_format_1_with_checked_ids_and_tombstones_opens_whole() {
    let site = Site::new(Kind::Memory).await;
    load(&site, include_str!("../data/format-1-tombstones.txt")).await;
    // The keyed message has left the waiting log, so `load` has not used up the sequence number that it had there.
    let dir = site.nodes("waiting", 4).await.remove(0);
    site.store
        .commit(&[Op::Append { dir: dir.clone(), label: "spent".into(), data: Default::default() }])
        .await
        .unwrap();
    site.store.commit(&[Op::DeleteOwned { path: site.children(&dir).await.pop().unwrap() }]).await.unwrap();
    let queue = site.queue().await;
    let [completed, removed, evicted] =
        ["r4-0-x772vx33f35hkry2", "r4-0-x772vx33f363kme3", "r4-0-x772vx33f36nkfy4"].map(|id| id.parse().unwrap());
    assert_eq!(queue.client.audit().await.unwrap(), []);
    assert!(queue.publish("keyed").key("k").unique(crate::Unique::UntilEnded).await.unwrap().is_duplicate());

    queue.publish("fine").after([completed]).await.unwrap();
    queue.publish("second orphan").after([removed]).await.unwrap();
    let gap = queue.publish("gap").after([evicted]).await.unwrap().id();
    assert_eq!(queue.parent_results(gap).try_next().await.unwrap_err().kind(), crate::ErrorKind::ResultMissing);
    queue.list().unhold().try_collect::<Vec<_>>().await.unwrap();
    let mut run = drain(&queue).await;
    run.sort();
    assert_eq!(run, ["fine", "gap", "held", "keyed"]);
    assert_eq!(queue.stats().await.unwrap().dead, 2);
}
