//! The contract of the `Store` trait.

use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use super::common::{eventually, soon};
use super::site::{Site, seconds};
use crate::store::{CommitError, Freshness, Load, Node, Op, Path, Store, Target};

on_every_store!(
    pipelined_transactions_commit_in_order,
    each_write_gives_a_new_version_and_a_higher_commit_number,
    one_failed_condition_undoes_the_whole_transaction,
    appends_list_in_commit_order_and_stay_counted_once_deleted,
    the_largest_transactions_that_fit_do_commit,
    a_large_snapshot_shows_one_instant,
    one_of_racing_conditional_writers_wins,
    watches_fire_for_their_target,
    a_broken_connection_fires_the_watches_and_an_expired_session_is_replaced,
    a_stamp_ages_by_the_stores_clock,
    roots_do_not_see_each_other,
);

fn path(text: &str) -> Path {
    Path::root().join(text)
}

fn create(text: &str) -> Op {
    Op::create_dir(path(text))
}

fn append(dir: &str, label: &str, bytes: usize) -> Op {
    Op::Append { dir: path(dir), label: label.into(), data: vec![7; bytes].into() }
}

fn update(text: &str, data: impl Into<Bytes>, seen: &Node) -> Op {
    Op::Update { path: path(text), data: data.into(), version: Some(seen.version) }
}

fn run(names: &[&str]) -> Op {
    Op::CreateRun { paths: names.iter().map(|name| path(name)).collect(), data: Bytes::new() }
}

/// Creates the root and the empty nodes `names`, and returns the site's store.
async fn prepared<'a>(site: &'a Site, names: &[&str]) -> &'a (dyn Store + 'static) {
    site.store.create_root().await.unwrap();
    site.store.commit(&names.iter().map(|name| create(name)).collect::<Vec<_>>()).await.unwrap();
    &*site.store
}

async fn read(store: &(dyn Store + 'static), text: &str) -> Option<Node> {
    store.read(&path(text), Freshness::Latest).await.unwrap()
}

async fn each_write_gives_a_new_version_and_a_higher_commit_number(site: Site) {
    let store = prepared(&site, &["dir"]).await;
    let created = store.commit(&[create("dir/a")]).await.unwrap().created;
    let mut node = read(store, "dir/a").await.unwrap();
    assert_eq!(node.version, created);
    for round in 0..8_u8 {
        let committed =
            store.transact(&[update("dir/a", vec![round], &node)], &[path("dir/a"), path("none")]).await.unwrap();
        let new = read(store, "dir/a").await.unwrap();
        assert_eq!(&new.data[..], &[round][..]);
        assert_eq!(new.version, committed.updated[0]);
        assert_eq!(new.commit, committed.number);
        assert_eq!(committed.read, Some(vec![Some(new.clone()), None]));
        assert!(new.version != node.version);
        assert!(new.commit > node.commit);
        node = new;
    }
}

async fn one_failed_condition_undoes_the_whole_transaction(site: Site) {
    let store = prepared(&site, &["dir", "dir/a", "dir/c", "leaf"]).await;
    let old = read(store, "leaf").await.unwrap();
    store.commit(&[update("leaf", "new", &old)]).await.unwrap();
    let (stale, before) = (Some(old.version), site.tree().await);
    for failing in [
        create("leaf"),
        create("none/child"),
        run(&["dir/b", "dir/c"]),
        run(&["none/a", "none/b"]),
        append("none", "x", 0),
        Op::Ephemeral { path: path("leaf") },
        update("leaf", "newer", &old),
        Op::touch(path("none")),
        Op::Delete { path: path("leaf"), version: stale },
        Op::Delete { path: path("none"), version: None },
        Op::DeleteDir { path: path("dir"), version: None },
        Op::DeleteDir { path: path("leaf"), version: stale },
        Op::Check { path: path("leaf"), version: stale },
        Op::exists(path("none")),
        Op::Absent { path: path("dir/a") },
        Op::Absent { path: path("none/child") },
    ] {
        let outcome = store.commit(&[create("undone"), failing.clone()]).await;
        assert!(matches!(outcome, Err(CommitError::Conflict)), "{failing:?} gave {outcome:?}");
    }
    assert_eq!(site.tree().await, before);

    let absent = Op::Absent { path: path("dir/b") };
    let remove = [Op::DeleteOwned { path: path("dir/a") }, Op::DeleteDir { path: path("leaf"), version: None }];
    store
        .commit(&[&[absent, run(&["dir/d", "dir/e"]), Op::exists(path("dir/c"))], &remove[..]].concat())
        .await
        .unwrap();
    assert_eq!(site.tree().await, ["dir", "dir/c", "dir/d", "dir/e"].map(path));
}

async fn appends_list_in_commit_order_and_stay_counted_once_deleted(site: Site) {
    let store = prepared(&site, &["log", "other"]).await;
    // The labels sort in the reverse order of their commits.
    let labels: Vec<String> = (0..30).rev().map(|number| format!("m{number:02}")).collect();
    let mut ever = 0;
    for batch in [&labels[..1], &labels[1..14], &labels[14..]] {
        let mut ops: Vec<Op> = batch.iter().map(|label| append("log", label, 1)).collect();
        ops.push(append("other", &batch[0], 1));
        ever += batch.len() as u64;
        assert_eq!(store.commit(&ops).await.unwrap().appended[0], (path("log"), ever));
    }
    let listing = store.list(&path("log"), Freshness::Monotonic).await.unwrap();
    assert!(listing.iter().map(|child| child.name.split_once('.').unwrap().0).eq(&labels));
    assert!(listing.is_sorted_by(|a, b| a.order < b.order));

    let deletes: Vec<Op> = site.children(&path("log")).await.into_iter().map(|path| Op::DeleteOwned { path }).collect();
    store.commit(&deletes).await.unwrap();
    assert_eq!(store.commit(&[append("log", "last", 1)]).await.unwrap().appended, [(path("log"), 31)]);
    assert!(store.list(&path("log"), Freshness::Monotonic).await.unwrap()[0].order > listing[29].order);
}

async fn the_largest_transactions_that_fit_do_commit(site: Site) {
    let store = prepared(&site, &["log", "dir"]).await;
    let shapes: [&dyn Fn(usize) -> Op; 4] = [
        &|n| append("log", &format!("small{n}"), 0),
        &|n| append("log", &format!("large{n}"), 30_000),
        &|n| create(&format!("dir/checked{n}")),
        &|n| if n % 8 == 0 { create(&format!("dir/mixed{n}")) } else { append("log", &format!("mixed{n}"), 0) },
    ];
    let mut total = 0;
    for shape in shapes {
        let ops: Vec<Op> = (0..5000).map(shape).collect();
        let fitting = Vec::from_iter(1..=ops.len()).partition_point(|&count| store.fits(Load::of(&ops[..count])));
        assert!((20..ops.len()).contains(&fitting), "{fitting} fit");
        store.commit(&ops[..fitting]).await.unwrap();
        total += fitting;
    }
    assert_eq!(site.children(&path("log")).await.len() + site.children(&path("dir")).await.len(), total);
}

async fn a_large_snapshot_shows_one_instant(site: Site) {
    let store = prepared(&site, &["first", "last"]).await;
    let filler = (0..400).map(|n| path(&format!("none{n}")));
    let paths: Vec<Path> = [path("first")].into_iter().chain(filler).chain([path("last")]).collect();
    let write = async {
        for _ in 0..60 {
            store.commit(&[Op::touch(path("first")), Op::touch(path("last"))]).await.unwrap();
        }
    };
    let check = async {
        for _ in 0..30 {
            // etcd gives up on a snapshot if another test compacts it away.
            let Ok(nodes) = store.read_all(&paths, Freshness::Monotonic).await else { continue };
            let [Some(first), .., Some(last)] = &nodes[..] else { panic!("a node is missing") };
            assert_eq!(first.commit, last.commit);
        }
    };
    tokio::join!(write, check);
    assert_eq!(store.read_all(&paths, Freshness::Latest).await.unwrap().iter().flatten().count(), 2);
}

async fn one_of_racing_conditional_writers_wins(site: Site) {
    let node = read(prepared(&site, &["prize"]).await, "prize").await.unwrap();
    let rigs = join_all((0..6).map(|_| site.rig(""))).await;
    let ops = [update("prize", "mine", &node)];
    let outcomes = join_all(rigs.iter().map(|rig| rig.faults.inner.try_commit(&ops))).await;
    assert_eq!(outcomes.into_iter().filter(|outcome| outcome.as_ref().unwrap().is_committed()).count(), 1);
}

async fn watches_fire_for_their_target(site: Site) {
    let store = prepared(&site, &["dir", "quiet"]).await;
    let mut unrelated = store.watch(Target::Node(path("quiet"))).await.unwrap();
    let delete = |text| Op::Delete { path: path(text), version: None };
    for (target, ops) in [
        (Target::Node(path("dir/a")), vec![create("dir/a")]),
        (Target::Node(path("dir/a")), vec![Op::touch(path("dir/a"))]),
        (Target::Additions(path("dir")), vec![create("dir/b")]),
        (Target::Children(path("dir")), vec![delete("dir/b")]),
        (Target::Node(path("dir/a")), vec![delete("dir/a")]),
        (Target::Children(path("new")), vec![create("new"), create("new/child")]),
    ] {
        let mut watch = store.watch(target.clone()).await.unwrap();
        assert!((&mut watch).now_or_never().is_none(), "{target:?} fired early");
        store.commit(&ops).await.unwrap();
        soon(watch).await;
    }
    assert!((&mut unrelated).now_or_never().is_none());
}

async fn a_broken_connection_fires_the_watches_and_an_expired_session_is_replaced(site: Site) {
    prepared(&site, &["dir"]).await;
    let rig = site.rig("session_timeout=3s").await;
    let (store, mut session) = (&*rig.faults.inner, rig.faults.session());
    store.commit(&[Op::Ephemeral { path: path("dir/first") }]).await.unwrap();
    let watch = store.watch(Target::Node(path("dir"))).await.unwrap();

    rig.cut();
    soon(watch).await;
    let promised = session.borrow().alive_until.unwrap();
    eventually("the ephemeral node is removed", async || read(&*site.store, "dir/first").await.is_none()).await;
    assert!(Instant::now() >= promised, "the session ended sooner than the store had promised");
    assert!(store.commit(&[create("dir/unsent")]).await.is_err());

    rig.heal();
    soon(session.wait_for(|session| session.epoch == 2 && session.trouble.is_none())).await.unwrap();
    store.commit(&[Op::Ephemeral { path: path("dir/second") }]).await.unwrap();
    assert!(read(&*site.store, "dir/second").await.is_some());
    store.close().await;
    eventually("closing removes the ephemeral node", async || read(&*site.store, "dir/second").await.is_none()).await;
}

async fn a_stamp_ages_by_the_stores_clock(site: Site) {
    let (store, stamp, start) = (prepared(&site, &["dir"]).await, path("dir/stamp"), Instant::now());
    assert!(!store.stamp(&path("none/stamp"), seconds(2)).await.unwrap());
    assert!(!store.stamp(&stamp, seconds(2)).await.unwrap());
    sleep(Duration::from_millis(500)).await;
    let other = site.rig("").await;
    eventually("the stamp is old enough", async || other.faults.stamp(&stamp, seconds(2)).await.unwrap()).await;
    assert!(start.elapsed() >= seconds(2));
}

async fn roots_do_not_see_each_other(site: Site) {
    prepared(&site, &["dir", "dir/child", "dir/child/grandchild", "dir2"]).await;
    assert_eq!(site.children(&path("dir")).await, [path("dir/child")]);
    assert_eq!(site.another().await.tree().await, []);
}

/// If pipelined transactions could commit out of order, the publishing lane would lose every second transaction.
/// A store that predicts versions gets all eight updates at once. Any other store gets them one by one, as a lane sends them.
async fn pipelined_transactions_commit_in_order(site: Site) {
    const UPDATES: usize = 8;
    let (store, path) = (&site.store, Path::root().join("node"));
    store.create_root().await.unwrap();
    let mut version = store.commit(&[Op::create_dir(path.clone())]).await.unwrap().created;
    let mut commits = Vec::new();
    while commits.len() < UPDATES {
        let versions = std::iter::successors(Some(version), |&version| store.next_version(version));
        let update = async |(number, version): (usize, _)| {
            store
                .commit(&[Op::Update { path: path.clone(), data: number.to_string().into(), version: Some(version) }])
                .await
        };
        let committed =
            futures::future::try_join_all((commits.len()..UPDATES).zip(versions).map(update)).await.unwrap();
        commits.extend(committed.iter().map(|committed| committed.number));
        let node = store.read(&path, Freshness::Latest).await.unwrap().unwrap();
        assert_eq!(node.data, (commits.len() - 1).to_string());
        version = node.version;
    }
    assert!(commits.is_sorted_by(|earlier, later| earlier < later), "{commits:?}");
}
