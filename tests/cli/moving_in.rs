//! `import --from`, against the real Curator and kazoo.

use rustix::process::Signal;

use crate::common::{eventually, fresh_root, hosts};
use crate::shell::Shell;

const RECIPES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/recipes");
const JARS: &str =
    "curator-client curator-framework curator-recipes zookeeper zookeeper-jute guava slf4j-api slf4j-nop";

#[tokio::test]
#[ignore = "needs ZooKeeper and Curator: run scripts/test"]
async fn curators_queues_move_in() {
    let (shell, old) = (Shell::on("zk"), format!("/{}", fresh_root()));
    let jars = Vec::from_iter(JARS.split(' ').map(|jar| format!("/usr/share/java/{jar}.jar"))).join(":");
    let _java =
        shell.start(&format!("java -cp {jars} '{RECIPES}/Producer.java' {} {old} > said 2>&1", hosts("zk").join(",")));
    let mut said = shell.await_lines("said", 2).await;
    said.sort();
    assert_eq!(said, ["filled", "has locked"]);

    shell.fails(&format!("coordq import q --from curator {old}/plain"), 2, "--locks PATH or --no-locks").await;
    shell.fails(&format!("coordq import q --from curator {old}/plain --locks {old}/lokcs"), 2, "does not exist").await;
    shell.fails(&format!("coordq import q --from curator {old}/plain --locks {old}/locks"), 1, "has its lock").await;
    for name in ["id", "simple", "priority", "delay"] {
        shell.ok(&format!("coordq import q --from Curator {old}/{name}/ --no-locks")).await;
    }
    shell.ok("coordq subscribe q --until-empty > got").await;
    assert_eq!(shell.read("got"), b"p-3\na\n\0\xff\nwith an id\nsimple\np0\np10\np20\n");
    assert_eq!(shell.json("coordq ls q --json").await[0]["due_at"], "2096-10-02T07:06:40.000Z");
    shell.fails(&format!("coordq import q --from curator {old}/mistyped"), 2, "there is nothing at").await;
}

#[tokio::test]
#[ignore = "needs ZooKeeper and kazoo: run scripts/test"]
async fn kazoos_queues_move_in_while_it_goes_on() {
    let (shell, old) = (Shell::on("zk"), format!("/{}", fresh_root()));
    let python =
        shell.start(&format!("/usr/bin/python3 '{RECIPES}/producer.py' {} {old} > said", hosts("zk").join(",")));
    assert_eq!(shell.await_lines("said", 1).await, ["has held"]);
    assert_eq!(shell.ok(&format!("coordq import plain --from kazoo {old}/plain")).await, "moved 4, left 0\n");
    assert_eq!(shell.ok("coordq subscribe plain --until-empty --auto-ack").await, "high\nusual\n\nlow\n");

    shell.ok("coordq config q paused=false").await;
    let follower = shell.start(&format!("coordq import q --from kazoo {old}/locking --follow"));
    eventually("the unlocked item is moved", async || shell.counts().await.ready == 1).await;
    shell.write("release", "");
    assert_eq!(python.finish().await.code, 0);
    eventually("all items are moved", async || shell.counts().await.ready == 52).await;
    follower.signal(Signal::TERM);
    assert_eq!(follower.finish().await.code, 0);
    let got = shell.ok("coordq subscribe q --until-empty --auto-ack").await;
    assert!(got.lines().filter_map(|line| line.parse::<u32>().ok()).eq(0..50), "{got}");
    assert!(got.contains("held"), "{got}");
}
