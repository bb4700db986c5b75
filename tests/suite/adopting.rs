//! Moving in, from nodes laid out as the old recipes do. `tests/cli` has the real Curator and kazoo.

use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::common::soon;
use super::faulty::Fault;
use super::site::{Kind, Site, drain};
use super::transactions::{set, value};
use crate::{Adopt, Adopted, Recipe};

on_every_store!(
    items_move_in_their_order_and_the_others_stay,
    an_item_that_an_old_consumer_locks_meanwhile_stays,
    following_moves_what_comes_and_what_is_unlocked,
    the_zk_gems_titles_and_locks_are_respected,
    etcds_queues_move_by_age_and_by_priority,
);

/// The names of the items that stay.
async fn run(adopt: Adopt) -> Vec<String> {
    let stayed = |news| match news {
        Adopted::Moved { .. } => None,
        Adopted::Locked { item: name } | Adopted::Left { item: name, .. } => Some(name),
    };
    let mut names =
        Vec::from_iter(soon(adopt.stream().try_collect::<Vec<_>>()).await.unwrap().into_iter().filter_map(stayed));
    names.sort();
    names
}

async fn items_move_in_their_order_and_the_others_stay(site: Site) {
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
        assert_eq!(run(queue.adopt(Recipe::Curator, &old)).await, ["notes", "queue-0000000004"]);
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

async fn following_moves_what_comes_and_what_is_unlocked(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("old"));
    let (item, lock) = (format!("{old}/entries/entry-100-0000000000"), format!("{old}/taken/entry-100-0000000000"));
    set(&queue.client, &lock, "").await;
    set(&queue.client, &item, "locked").await;
    let mut news = queue.adopt(Recipe::Kazoo, &old).follow().stream();
    assert!(matches!(soon(news.next()).await, Some(Ok(Adopted::Locked { .. }))));
    let (moved, ()) = tokio::join!(soon(news.next()), set(&queue.client, item.replace("00-0", "00-1").leak(), "new"));
    assert!(matches!(moved, Some(Ok(Adopted::Moved { .. }))));
    let mut unlock = queue.client.transaction();
    unlock.delete(&lock);
    unlock.commit().await.unwrap();
    assert!(matches!(soon(news.next()).await, Some(Ok(Adopted::Moved { .. }))));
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
        run(queue.adopt(Recipe::ZkGem, &old).locks(&locks)).await,
        ["entry-100-0000000000", "message0000000003", "taken"]
    );
    assert!(queue.id_of("welcome").await.unwrap().is_some());
    assert_eq!(drain(&queue).await, ["ours", "welcome", "message0000000001", "message0000000002"]);
}

async fn etcds_queues_move_by_age_and_by_priority(site: Site) {
    let (queue, old) = (site.queue().await, site.outside("old"));
    // The names are the producers' clocks, and only etcd knows which came first.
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
