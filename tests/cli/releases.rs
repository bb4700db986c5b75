//! The last release and this build, side by side on one root. `$COORDQ_RELEASED` is the last release's command.

use serde_json::json;

use crate::common::Counts;
use crate::shell::Shell;

on_servers!(
    each_release_runs_what_the_other_published,
    each_release_publishes_a_child_of_parents_that_the_other_published,
    a_stored_digest_keeps_out_only_the_equal_that_has_its_key,
    the_last_release_does_not_mistake_new_nodes_for_damage,
);

const OLD: &str = "$COORDQ_RELEASED";
const NEW: &str = "coordq";

async fn each_release_runs_what_the_other_published(shell: Shell) {
    for (publisher, worker) in [(OLD, NEW), (NEW, OLD)] {
        shell.ok(&format!("seq 1500 | {publisher} publish q --lines")).await;
        shell.ok(&format!("seq 1501 1505 | {publisher} publish q --lines --key k --expires-in 1h")).await;
        shell.ok(&format!("{publisher} publish q 1506 --title t")).await;
        shell.fails(&format!("{worker} publish q again --title t"), 3, "equal").await;
        shell.ok(&format!("{worker} subscribe q --until-empty > out; seq 1506 > all; sort -n out | cmp - all")).await;
        assert_eq!(shell.ok("awk '$1 > 1500 && $1 < 1506' out").await, "1501\n1502\n1503\n1504\n1505\n");
    }
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 3012 });
}

async fn each_release_publishes_a_child_of_parents_that_the_other_published(shell: Shell) {
    for (first, second) in [(OLD, NEW), (NEW, OLD)] {
        shell.ok(&format!("{first} publish q finished > ids && {first} poll q")).await;
        shell.ok(&format!("seq 3 | {first} publish q --lines --kind part >> ids")).await;
        shell.ok(&format!("{second} publish q '' --kind sum --after-file ids")).await;
        shell.ok(&format!("{first} work q --kind part --result --until-empty -- cat")).await;
        let sum = format!(r#"{second} poll q --kind sum -- sh -c '{second} results q "$COORDQ_ID"'"#);
        assert_eq!(shell.ok(&sum).await, "1\n2\n3\n");
    }
}

async fn a_stored_digest_keeps_out_only_the_equal_that_has_its_key(shell: Shell) {
    let first = shell.ok(&format!("{OLD} publish q sync --key a --unique until-ended")).await;
    let again = shell.run("coordq publish q sync --key a --unique until-ended").await;
    assert_eq!(again.code, 3);
    assert_eq!(again.stdout, first);
    shell.ok("coordq publish q sync --key b --unique until-ended --replace").await;
    shell.ok("coordq publish q sync --unique until-ended --replace").await;
    shell.ok("coordq publish q sync --key a --unique until-ended --replace").await;
    let mut keys =
        Vec::from_iter(shell.json("coordq ls q --json").await.iter().map(|message| message["key"].to_string()));
    keys.sort();
    assert_eq!(keys, [r#""a""#, r#""b""#, "null"]);
}

async fn the_last_release_does_not_mistake_new_nodes_for_damage(shell: Shell) {
    shell.ok("coordq config q keep_completed=7d && coordq publish q keyed --key k --expires-in 1h").await;
    shell.ok("seq 2 | coordq publish q --lines --hold --then child > ids && xargs coordq delete q < ids").await;
    shell.ok(r#"parent=$(coordq publish q parent) && coordq delete q "$parent" && coordq publish q orphan --after "$parent""#).await;
    let key = crate::common::fresh_root();
    for value in [r#""value""#, "null"] {
        shell.ok(&format!(r#"coordq transact '{{"set": {{"/{key}": {value}}}}}'"#)).await;
    }

    let findings = shell.json(&format!("{OLD} doctor --json || true")).await;
    let tree_checks = ["nodes", "counts", "payloads", "digests", "locks", "waiting"].map(|check| json!(check));
    assert!(!findings.is_empty());
    assert!(
        findings.iter().all(|finding| finding["level"] == "ok" || !tree_checks.contains(&finding["check"])),
        "{findings:?}"
    );
    let worked = shell.run(&format!("{OLD} work q --until-empty -- cat")).await;
    assert_eq!(worked.stdout, "keyed", "{worked:?}");
    assert!(!worked.stderr.contains("WARN"), "{worked:?}");

    shell.ok("coordq export q q.jsonl").await;
    shell.ok(&format!("{OLD} import copy q.jsonl && {OLD} destroy q --force && {OLD} destroy copy --force")).await;
    assert!(!shell.ok("coordq doctor --json || true").await.contains("destroyed"));
}
