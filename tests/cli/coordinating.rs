//! Keys, parents, limits, schedules, cancels, topics and transactions.

use rustix::process::Signal;
use serde_json::json;

use crate::common::{Counts, eventually, fresh_root};
use crate::shell::Shell;

on_servers!(
    parts_are_published_with_their_child,
    a_child_never_runs_if_its_parent_is_missing,
    a_blocked_key_is_shown_and_can_be_retried,
    a_child_reads_its_parents_results,
    a_running_command_reports_and_is_cancelled,
    schedules_topics_and_limits_are_set_and_shown,
    a_counter_stays_exact_while_workers_are_killed,
);

async fn a_blocked_key_is_shown_and_can_be_retried(shell: Shell) {
    shell.ok("seq 3 | coordq publish q --lines --key a && coordq publish q 4 --key b").await;
    assert_eq!(shell.counts().await, Counts { ready: 2, running: 0, completed: 0 });
    let shown =
        shell.ok(r#"coordq work q --until-empty -- sh -c 'test $(cat) != 2 || exit 65; echo $COORDQ_KEY'"#).await;
    assert_eq!(shown, "a\nb\n");
    let stats = shell.json("coordq stats q --json").await.remove(0);
    assert_eq!(stats["waiting"], 1);
    assert_eq!(stats["blocked_keys"], 1);
    assert!(shell.ok("coordq stats").await.contains("blocks: 1"));
    assert!(shell.ok("coordq ls q --blocking").await.contains("a (blocked)"));
    let waiting = shell.json("coordq ls q --state waiting --key a --json").await.remove(0);
    assert!(shell.ok(&format!("coordq get q {}", waiting["id"])).await.contains("(dead)"));
    assert_eq!(shell.ok("coordq retry q --blocking && coordq work q --until-empty -- cat").await, "1\n23");
}

async fn a_child_reads_its_parents_results(shell: Shell) {
    shell.ok(r"seq 5 | coordq publish q --lines --kind part | sed 's/$/\r/' > ids").await;
    let child = shell.ok("coordq publish q '' --kind sum --after-file ids").await;
    assert_eq!(shell.json(&format!("coordq get q --json {child}")).await[0]["waits_for"].as_array().unwrap().len(), 5);
    let sum = shell.start("coordq work q --kind sum --until-empty -- sh -c 'coordq results q $COORDQ_ID | paste -sd+'");
    shell.ok("coordq work q --kind part --result --until-empty -- sh -c 'echo $(($(cat) * 2))'").await;
    assert_eq!(sum.finish().await.stdout, "2+4+6+8+10\n");
    shell.fails("echo x >> ids; coordq publish q x --after-file ids", 2, "line 6").await;
}

async fn a_running_command_reports_and_is_cancelled(shell: Shell) {
    let get = format!("coordq get q --json {}", shell.ok("coordq publish q x").await);
    shell.ok("coordq config q max_attempts=1 && coordq publish q bystander").await;
    let bystander = "if [ $(cat) = bystander ]; then echo > bystander; until [ -e go ]; do sleep 0.1; done; exit; fi";
    shell.write("job", format!("{bystander}; echo $$ > child; echo coordq-progress: 0.5 >&2; sleep 100"));
    let worker = shell.start("coordq work q --concurrency 2 --until-empty -- sh job");
    shell.await_lines("bystander", 1).await;
    eventually("the command reports its progress", async || shell.json(&get).await[0]["progress"] == 0.5).await;
    shell.ok(&get.replace("get", "cancel")).await;
    shell.await_end_of("child").await;
    shell.write("go", "");
    assert!(worker.finish().await.stderr.contains("it was cancelled"));
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 1 });
    let dead = shell.json(&get).await.remove(0);
    assert_eq!(dead["state"], "dead");
    assert_eq!(dead["cancelled"], true);
}

async fn schedules_topics_and_limits_are_set_and_shown(shell: Shell) {
    assert!(shell.ok("coordq cron add q new-year @yearly --zone Asia/Tokyo").await.contains("-01-01T00:00:00+09:00"));
    shell.ok("coordq cron add q beat '* * * * * *' tick").await;
    assert_eq!(shell.ok("coordq work q --count 2 -- cat").await, "ticktick");
    assert_eq!(
        shell.json("coordq cron rm q beat && coordq cron ls --json").await[0]["next"].as_array().unwrap().len(),
        3
    );
    shell.fails("coordq cron rm q beat", 3, "no schedule").await;
    shell.fails("coordq cron add q x '* *'", 2, "not a cron expression").await;

    shell.fails("coordq topic publish t x", 1, "no queue is bound").await;
    shell.ok("coordq topic publish t x --allow-unbound && coordq topic bind t a b").await;
    assert_eq!(shell.json("seq 3 | coordq topic publish t --lines --json").await.len(), 6);
    assert_eq!(
        shell.json("coordq topic unbind t a && coordq topic ls --json").await,
        [json!({ "topic": "t", "queues": ["b"] })]
    );

    assert!(shell.ok("coordq config b rate=1/h max_running=2").await.contains("max_running=2\nrate=1/h"));
    assert_eq!(shell.ok("coordq poll b").await, "1");
    shell.fails("coordq poll b", 3, "").await;
    shell.fails("coordq config b rate=fast", 2, "not a rate").await;
    assert!(
        shell.ok("coordq config b rate=none && coordq poll b").await.ends_with("rate=none\ndead_blocks_key=true\n2")
    );
}

async fn a_counter_stays_exact_while_workers_are_killed(shell: Shell) {
    let key = format!("/{}/count", fresh_root());
    let start = format!(r#"coordq transact '{{"check": {{"{key}": null}}, "set": {{"{key}": "0"}}}}'"#);
    shell.fails(&format!("coordq read {key}"), 3, "").await;
    shell.ok(&start).await;
    shell.fails(&start, 3, "has failed").await;
    shell.fails(r#"coordq transact '{"sett": {}}'"#, 2, "sett").await;
    shell.write("stuck", format!(r#"echo >> tries; echo '{{"check": {{"{key}": "never"}}}}'"#));
    shell.fails("coordq publish other x; coordq poll other --transact -- sh stuck", 1, "has failed").await;
    shell.fails("coordq publish other x; coordq poll other --transact -- true", 1, "printed no transaction").await;
    assert_eq!(shell.lines("tries").len(), 10);
    shell.write("count", format!(r#"n=$(coordq read {key}); echo >> runs; echo "{{\"check\": {{\"{key}\": \"$n\"}}, \"set\": {{\"{key}\": \"$((n + 1))\"}}}}""#));
    shell.ok("coordq config q max_crashes=100 && seq 20 | coordq publish q --lines").await;
    let work = r#"coordq --url "$COORDQ_URL?session_timeout=2s&orphan_grace=0s" work q --concurrency 2 --backoff 10ms --until-empty --transact -- sh count"#;
    for round in 1..=3 {
        let worker = shell.start(work);
        shell.await_lines("runs", 5 * round).await;
        worker.signal(Signal::KILL);
    }
    shell.ok("coordq work q --until-empty --transact -- sh count").await;
    assert_eq!(shell.ok(&format!("coordq read {key}")).await, "20");
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 20 });
}

async fn parts_are_published_with_their_child(shell: Shell) {
    shell.ok("coordq config q max_completed=1").await;
    let parts = shell.start("coordq work q --kind part --result --count 20 -- cat");
    let sum = shell
        .start(r#"coordq work q --kind sum --result --count 1 -- sh -c 'coordq results q "$COORDQ_ID" | paste -sd+'"#);
    let total = shell.ok("seq 20 | coordq publish q --lines --kind part --then '' --then-kind sum --wait").await;
    assert_eq!(total, shell.ok("seq 20 | paste -sd+").await);
    assert_eq!(parts.finish().await.code, 0);
    assert_eq!(sum.finish().await.code, 0);

    shell.fails("seq 20001 | coordq publish q --lines --then child", 1, "nothing is stored").await;
    shell.fails("false | coordq publish q --lines --then child", 1, "no lines").await;
    let steps = "coordq publish steps first --priority 0 --then second > ids && coordq work steps --until-empty -- cat";
    assert_eq!(shell.ok(steps).await, "firstsecond");
    shell.fails("seq 2 | coordq publish q --lines --wait", 2, "needs --then").await;
    let ids = shell.ok("seq 2 | coordq publish q --lines --then child").await;
    let child = shell.json(&format!("coordq get q --json {}", ids.lines().last().unwrap())).await.remove(0);
    assert_eq!(child["after"], serde_json::json!(Vec::from_iter(ids.lines().take(2))));
}

async fn a_child_never_runs_if_its_parent_is_missing(shell: Shell) {
    shell.ok(r#"coordq publish q backup > parent && coordq publish q drop-old --after-file parent > child"#).await;
    shell.ok("coordq poll q -- sh -c 'exit 65'; coordq clear q --state dead --force").await;
    assert_eq!(shell.ok("coordq work q --until-empty -- cat").await, "");
    shell.fails("coordq await q $(cat child)", 1, "was removed").await;
    shell.fails("coordq results q $(cat child)", 1, "was removed").await;
    assert_eq!(shell.ok("coordq retry q $(cat child) > /dev/null && coordq poll q").await, "drop-old");

    shell.fails("coordq publish other x --after-file parent", 2, "not an id of this queue").await;
    shell.fails("coordq publish q x --after-file /dev/null", 2, "has no ids").await;
}
