//! Moving items in from the queues of other libraries, with nodes laid out as those libraries do.
//! `tests/cli/moving_in.rs` tests the same against the real Curator and kazoo.

use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::common::soon;
use super::faulty::Fault;
use super::site::{Kind, Site, assert_error, drain};
use super::transactions::{set, value};
use crate::store::{Freshness, Path};
use crate::{Adopt, Adopted, ErrorKind, Recipe};

on_every_store!(
    items_move_in_their_order_and_other_nodes_stay,
    an_item_that_an_old_consumer_locks_meanwhile_stays,
    following_moves_items_as_they_arrive_or_are_unlocked,
    the_zk_gems_titles_and_locks_are_respected,
    etcds_queues_move_by_age_and_by_priority,
    doubtful_nodes_are_moved_only_by_force,
    following_an_empty_path_leaves_doubtful_nodes_that_arrive_later,
    the_zk_gems_default_path_is_trusted_and_its_locks_are_found_under_a_chroot,
    curators_lock_path_must_be_given_and_must_exist,
    a_missing_lock_directory_is_not_created_and_a_later_lock_in_it_is_respected,
    an_etcd_prefix_may_end_in_a_slash,
);

/// Runs the move to its end, and returns the sorted names of the items that were not moved.
async fn run(adopt: Adopt) -> Vec<String> {
    let stayed = |event| match event {
        Adopted::Moved { .. } => None,
        Adopted::Locked { item: name } | Adopted::Left { item: name, .. } => Some(name),
    };
    let mut names =
        Vec::from_iter(soon(adopt.stream().try_collect::<Vec<_>>()).await.unwrap().into_iter().filter_map(stayed));
    names.sort();
    names
}

async fn items_move_in_their_order_and_other_nodes_stay(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("old"));
    let wrapped = |payloads: &[&str]| {
        let items = payloads.iter().map(|payload| [&[1, 0, 0, 0, payload.len() as u8], payload.as_bytes()].concat());
        [vec![0, 1, 0, 1]].into_iter().chain(items).chain([vec![2]]).collect::<Vec<_>>().concat()
    };
    let items = [
        ("queue-1000000630000000000", wrapped(&["last"])),
        ("queue-1000000090000000001", wrapped(&["low"])),
        ("queue-0000000002", wrapped(&["a", "", "b"])),
        ("queue-0FFFFFFFF0000000003", wrapped(&["high"])),
        ("queue-0000000004", b"not wrapped".to_vec()),
        ("queue-|3B000000000|0000000005", wrapped(&["delayed"])),
        ("notes", Vec::new()),
    ];
    for (name, data) in items {
        set(&queue.client, &format!("{old}/{name}"), data).await;
    }
    for _ in 0..2 {
        assert_eq!(run(queue.adopt(Recipe::Curator, &old).no_locks()).await, ["notes", "queue-0000000004"]);
    }
    assert_eq!(drain(&queue).await, ["high", "a", "", "b", "low", "last"]);
    assert_eq!(queue.stats().await.unwrap().scheduled, 1);
    assert_eq!(value(&queue.client, &format!("{old}/queue-0000000004")).await.unwrap(), "not wrapped");
}

async fn an_item_that_an_old_consumer_locks_meanwhile_stays(site: Site) {
    let (rig, client, old, gate) =
        (site.rig("").await, site.client().await, site.outside("old"), CancellationToken::new());
    for n in 0..3 {
        set(&client, &format!("{old}/entries/entry-100-000000000{n}"), n.to_string()).await;
    }
    rig.faults.trap(|ops| ops.iter().any(|op| op.path().as_str().ends_with("-0000000001")), Fault::Stall(gate.clone()));
    let lock = async {
        rig.faults.sprung.cancelled().await;
        set(&client, &format!("{old}/taken/entry-100-0000000001"), "").await;
        gate.cancel();
    };
    assert_eq!(tokio::join!(run(rig.queue().adopt(Recipe::Kazoo, &old)), lock).0, ["entry-100-0000000001"]);
    assert_eq!(drain(&rig.queue()).await, ["0", "2"]);
}

async fn following_moves_items_as_they_arrive_or_are_unlocked(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("old"));
    let (item, lock) = (format!("{old}/entries/entry-100-0000000000"), format!("{old}/taken/entry-100-0000000000"));
    set(&queue.client, &lock, "").await;
    set(&queue.client, &item, "locked").await;
    let mut events = queue.adopt(Recipe::Kazoo, &old).follow().stream();
    assert!(matches!(soon(events.next()).await, Some(Ok(Adopted::Locked { .. }))));
    let (moved, ()) = tokio::join!(soon(events.next()), set(&queue.client, item.replace("00-0", "00-1").leak(), "new"));
    assert!(matches!(moved, Some(Ok(Adopted::Moved { .. }))));
    let mut unlock = queue.client.transaction();
    unlock.delete(&lock);
    unlock.commit().await.unwrap();
    assert!(matches!(soon(events.next()).await, Some(Ok(Adopted::Moved { .. }))));
    assert_eq!(drain(&queue).await, ["new", "locked"]);
}

async fn the_zk_gems_titles_and_locks_are_respected(site: Site) {
    let (queue, old, locks) = (site.queue().await, site.outside("old"), site.outside("locks"));
    let lock = |name: &str| format!("{locks}/{}", format!("{old}/{name}").replace('/', "__"));
    for name in ["message0000000002", "message0000000001", "message0000000003", "welcome", "taken"] {
        set(&queue.client, &format!("{old}/{name}"), name).await;
    }
    set(&queue.client, &lock("message0000000001"), "").await;
    set(&queue.client, &format!("{}/ex0000000000", lock("message0000000003")), "").await;
    set(&queue.client, &format!("{old}/entry-100-0000000000"), "").await;
    if site.kind != Kind::Memory {
        let above_root = queue.adopt(Recipe::Kazoo, "/tests").stream().next().await.unwrap();
        assert!(above_root.unwrap_err().to_string().contains("own root"));
    }
    queue.publish("ours").title("taken").await.unwrap();
    assert_eq!(
        run(queue.adopt(Recipe::ZkGem, &old).locks(&locks).force()).await,
        ["entry-100-0000000000", "message0000000003", "taken"]
    );
    assert!(queue.id_of("welcome").await.unwrap().is_some());
    assert_eq!(drain(&queue).await, ["ours", "welcome", "message0000000001", "message0000000002"]);
}

async fn etcds_queues_move_by_age_and_by_priority(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("old"));
    // The names come from the producers' clocks, which may disagree. Only etcd records which key was created first.
    let mut items = vec![("1800000000000000001", "first"), ("1800000000000000002", "second")];
    if site.kind == Kind::Etcd {
        items = vec![
            (items[1].0, "first"),
            (items[0].0, "second"),
            ("00009/0000000000000000", "low"),
            ("00001/0000000000000000", "high"),
        ];
    }
    for (name, payload) in &items {
        set(&queue.client, &format!("{old}/{name}"), payload).await;
    }
    assert!(run(queue.adopt(Recipe::Etcd, &old)).await.is_empty());
    let expected: &[&str] =
        if site.kind == Kind::Etcd { &["high", "first", "second", "low"] } else { &["first", "second"] };
    assert_eq!(drain(&queue).await, expected);
}

async fn doubtful_nodes_are_moved_only_by_force(site: Site) {
    let (queue, config, events) = (site.queue().await, site.outside("config"), site.outside("events"));
    for key in ["database", "flags", "flags/beta"].map(|name| format!("{config}/{name}")) {
        set(&queue.client, &key, "setting").await;
    }
    for key in ["1800000000000000001", "schema"].map(|name| format!("{events}/{name}")) {
        set(&queue.client, &key, "event").await;
    }
    let (gem, etcd) = (|| queue.adopt(Recipe::ZkGem, &config).no_locks(), || queue.adopt(Recipe::Etcd, &events));
    assert_eq!(gem().preview().await.unwrap().doubtful, ["database", "flags"]);
    assert_eq!(etcd().preview().await.unwrap().doubtful, ["1800000000000000001"]);
    assert!(run(gem()).await.contains(&"database".to_owned()));
    assert_eq!(run(etcd()).await, ["1800000000000000001", "schema"]);
    assert_eq!(queue.stats().await.unwrap().published, 0);

    assert!(run(gem().force()).await.contains(&"flags".to_owned()));
    assert_eq!(run(etcd().force()).await, ["schema"]);
    assert_eq!(drain(&queue).await, ["setting", "event"]);
    assert_eq!(value(&queue.client, &format!("{config}/flags")).await.unwrap(), "setting");
}

async fn following_an_empty_path_leaves_doubtful_nodes_that_arrive_later(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("old"));
    let (setting, item) = (format!("{old}/database"), format!("{old}/message0000000001"));
    let mut events = queue.adopt(Recipe::ZkGem, &old).follow().stream();
    let (left, ()) = tokio::join!(biased; soon(events.next()), set(&queue.client, &setting, "setting"));
    assert!(matches!(left, Some(Ok(Adopted::Left { .. }))), "{left:?}");
    let (moved, ()) = tokio::join!(soon(events.next()), set(&queue.client, &item, "item"));
    assert!(matches!(moved, Some(Ok(Adopted::Moved { .. }))), "{moved:?}");
    assert_eq!(drain(&queue).await, ["item"]);
}

async fn the_zk_gems_default_path_is_trusted_and_its_locks_are_found_under_a_chroot(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("_zkqueues/mail"));
    for title in ["free", "busy"] {
        set(&queue.client, &format!("{old}/{title}"), title).await;
    }
    set(&queue.client, &site.outside("_zklocking/___zkqueues__mail__busy/ex0000000000"), "").await;
    assert_eq!(run(queue.adopt(Recipe::ZkGem, &old)).await, ["busy"]);
    assert_eq!(drain(&queue).await, ["free"]);
}

async fn curators_lock_path_must_be_given_and_must_exist(site: Site) {
    let (queue, old, locks) = (site.queue().await, site.outside("old"), site.outside("locks"));
    for key in ["old/qn-0000000000", "old/qn-0000000001", "locks/qn-0000000000", "config/database"] {
        set(&queue.client, &site.outside(key), key).await;
    }
    let adopt = || queue.adopt(Recipe::Curator, &old);
    for (adopt, cause) in [
        (adopt(), "say where"),
        (adopt().force().follow(), "say where"),
        (adopt().locks(&site.outside("lokcs")).force(), "does not exist"),
        (adopt().locks(&old), "the queue's own path"),
        (adopt().locks(&site.outside("config")), "no lock of Curator's"),
    ] {
        let error = soon(adopt.stream().next()).await.unwrap().unwrap_err();
        assert_error(&error, ErrorKind::InvalidArgument, cause);
    }
    assert_eq!(run(adopt().locks(&locks)).await, ["qn-0000000000"]);
    assert_eq!(drain(&queue).await, ["old/qn-0000000001"]);
}

async fn a_missing_lock_directory_is_not_created_and_a_later_lock_in_it_is_respected(site: Site) {
    let (rig, client, old, gate) =
        (site.rig("").await, site.client().await, site.outside("old"), CancellationToken::new());
    for n in 0..4 {
        set(&client, &format!("{old}/entries/entry-100-000000000{n}"), n.to_string()).await;
    }
    rig.faults.trap(|ops| ops.iter().any(|op| op.path().as_str().ends_with("-0000000003")), Fault::Stall(gate.clone()));
    let lock = async {
        rig.faults.sprung.cancelled().await;
        let taken = site.store.read(&Path::outside(&format!("{old}/taken")), Freshness::Latest).await.unwrap();
        assert_eq!(taken, None);
        set(&client, &format!("{old}/taken/entry-100-0000000003"), "").await;
        gate.cancel();
    };
    assert_eq!(tokio::join!(run(rig.queue().adopt(Recipe::Kazoo, &old)), lock).0, ["entry-100-0000000003"]);
    assert_eq!(drain(&rig.queue()).await, ["0", "1", "2"]);
}

async fn an_etcd_prefix_may_end_in_a_slash(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("jobs"));
    // ZooKeeper has no empty names.
    let prefix = if site.kind == Kind::ZooKeeper { old.clone() } else { format!("{old}/") };
    for path in [format!("{old}/"), old] {
        set(&queue.client, &format!("{prefix}/1800000000000000001"), "plain").await;
        let mut expected = vec!["plain"];
        if site.kind == Kind::Etcd {
            set(&queue.client, &format!("{prefix}/00001/0000000000000000"), "high").await;
            expected.insert(0, "high");
        }
        assert_eq!(run(queue.adopt(Recipe::Etcd, &path)).await, [""; 0]);
        assert_eq!(drain(&queue).await, expected);
    }
}
