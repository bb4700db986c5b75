//! Delays, retries, results, settings, uniqueness, and changing messages by id.

use serde_json::json;

use crate::common::Counts;
use crate::shell::Shell;

on_servers!(
    a_failing_command_runs_out_of_attempts_and_can_be_retried,
    a_publisher_can_wait_for_the_result,
    scheduled_and_held_messages_are_changed_by_id,
    settings_are_set_as_people_type_them_and_enforced,
    uniqueness_has_its_flags_and_its_digests_can_be_reaped,
    a_command_that_kills_its_worker_ends_up_dead,
);

async fn a_failing_command_runs_out_of_attempts_and_can_be_retried(shell: Shell) {
    shell.ok("printf 'fail\\nreject\\nhang\\n' | coordq publish q --lines --max-attempts 2").await;
    shell.write(
        "job",
        "read x; echo \"$x $COORDQ_ATTEMPT\" >&2; case $x in fail) exit 3;; reject) exit 65;; esac; sleep 100",
    );
    let ran = shell.run("coordq work q --until-empty --backoff 10ms --timeout 2s --concurrency 3 -- sh job").await;
    assert_eq!(ran.code, 0, "{ran:?}");
    assert!(ran.stderr.contains("hang 2\n"), "{ran:?}");
    let mut dead: Vec<_> = shell
        .json("coordq ls q --state dead --json")
        .await
        .iter()
        .map(|m| json!([m["attempts"], m["error"]]).to_string())
        .collect();
    dead.sort();
    assert_eq!(
        dead,
        [
            r#"[1,"exit status: 65: reject 1"]"#,
            r#"[2,"exit status: 3: fail 2"]"#,
            r#"[2,"timed out after 2s: hang 2"]"#
        ]
    );

    let filtered = shell.run("coordq retry q --dead --error reject").await;
    assert_eq!(filtered.stderr, "", "dead messages that do not match are no cause for a warning");
    assert_eq!(shell.ok("coordq retry q --dead").await, "2\n");
    shell.fails("coordq retry q --dead", 3, "").await;
    shell.fails("coordq poll q -- sh -c 'echo why >&2; exit 65'", 1, "exit status: 65: why").await;
    shell.ok("coordq work q --until-empty --pause 10ms -- true").await;
    assert_eq!(shell.json("coordq ls --has-errors --since 1h --json").await.len(), 1);
    shell.fails("coordq clear q --state dead", 2, "--force").await;
    assert_eq!(shell.ok("coordq clear q --state dead --force").await, "1\n");
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 2 });
}

async fn a_publisher_can_wait_for_the_result(shell: Shell) {
    let job =
        "sh -c 'x=$(cat); case $x in bad) exit 65;; big) head -c 600000 /dev/zero;; *) sleep 100 & echo $x$x;; esac'";
    shell.fails("coordq publish q x --title t --wait --timeout 100ms", 4, "time was up").await;
    shell.fails("coordq poll q --timeout 100ms -- sleep 100", 1, "timed out after 100ms").await;
    shell.ok("coordq poll q --wait 50s --result -- cat").await;
    assert_eq!(shell.json("coordq get q --title t --json").await[0]["result"], "x");

    let _worker = shell.start(&format!("coordq work q --result -- {job}"));
    assert_eq!(shell.ok("coordq publish q ab --wait").await, "abab\n");
    shell.fails("coordq publish q bad --wait", 1, "is dead: exit status: 65").await;
    shell.fails("coordq publish q big --wait", 1, "512 KiB").await;

    let id = shell.ok("coordq publish q c --hold --header a=b=c").await;
    shell.fails(&format!("coordq await q --timeout 100ms {id}"), 4, "time was up").await;
    shell.ok(&format!("coordq unhold q {id}")).await;
    assert_eq!(shell.ok(&format!("coordq await q {}", id.trim())).await, "cc\n");
    let done = shell.json(&format!("coordq get q --json {id}")).await.remove(0);
    assert_eq!(done["state"], "completed");
    assert_eq!(done["result"], "cc\n");
    assert_eq!(done["headers"], json!({ "a": "b=c" }));
}

async fn scheduled_and_held_messages_are_changed_by_id(shell: Shell) {
    shell.ok("coordq publish q x --title t --at 2999-01-01T02:00:00+02:00").await;
    shell.ok("TZ=JST-9 coordq publish q y --at '2999-01-01 09:00'").await;
    assert!(
        shell.json("coordq ls q --json").await.iter().all(|message| message["due_at"] == "2999-01-01T00:00:00.000Z")
    );
    shell.fails("coordq poll q", 3, "").await;
    for (verb, state) in [
        ("hold", "held"),
        (r#"merge --fields '{"ok": true}'"#, "held"),
        ("unhold", "scheduled"),
        ("retry", "ready"),
        ("fail --error oops", "retrying"),
    ] {
        shell.ok(&format!("coordq {verb} q --title t")).await;
        assert_eq!(shell.json("coordq get q --title t --json").await[0]["state"], state, "{verb}");
    }
    let id = shell.ok("coordq cancel q --title t").await;
    shell.fails("coordq hold q --title t", 3, &format!("nothing to hold: {} is dead", id.trim())).await;
    assert!(shell.ok(&format!("coordq get q {id}")).await.contains("cancelled"));
    shell.ok(&format!("coordq complete q {id}")).await;
    assert_eq!(shell.json("coordq ls q --field ok=true --json").await[0]["state"], "completed");

    shell.ok("coordq publish q late --expires-in 1ms && coordq publish q soon --delay 300ms").await;
    assert_eq!(shell.ok("sleep 0.1; coordq poll q --wait 50s").await, "soon");
    assert_eq!(shell.json("coordq stats q --json").await[0]["dead"], 1);
}

async fn settings_are_set_as_people_type_them_and_enforced(shell: Shell) {
    for (change, cause) in
        [("colour=red", "max_messages"), ("max_bytes=lots", "64MiB"), ("max_attempts=0", "more than 0")]
    {
        shell.fails(&format!("coordq config q {change}"), 2, cause).await;
    }
    shell.fails("coordq pause q", 1, "no queue").await;
    assert!(
        shell.ok("coordq config week keep_completed=true max_completed_age=7d").await.contains("max_completed=none")
    );
    assert!(shell.ok("coordq config week max_completed=5 keep_completed=7d").await.contains("max_completed=5\n"));
    let set = shell.ok("coordq config q Max-Messages=2 max_bytes=64MiB keep_completed=90m").await;
    assert!(set.contains("max_bytes=67108864\n"));
    assert!(set.contains("keep_completed=true\nmax_completed=none\nmax_completed_age=1h30m\n"));
    assert_eq!(shell.ok("coordq config copy $(coordq config q)").await, set);

    shell.fails("seq 3 | coordq publish q --lines", 1, "2 ready or running (2 bytes); lines 1-2 are stored").await;
    shell.ok("coordq pause q").await;
    shell.fails("coordq poll q", 3, "").await;
    assert_eq!(shell.json("coordq stats q --json").await[0]["paused"], true);
    let waiting = shell.start("coordq publish q 3 --wait-for-room 50s");
    assert_eq!(shell.ok("coordq resume q && coordq poll q").await, "1");
    assert_eq!(waiting.finish().await.code, 0);
}

async fn uniqueness_has_its_flags_and_its_digests_can_be_reaped(shell: Shell) {
    let ids = shell.ok("printf 'a\\nb\\na\\n' | coordq publish q --lines --unique until-ended").await;
    assert_eq!(ids.lines().next(), ids.lines().last());
    shell.ok("coordq publish q old --title t && coordq publish q new --title t --replace").await;
    shell.ok("coordq publish q c --unique 1ms && sleep 0.1").await;
    assert_eq!(shell.json("coordq digests q --json").await.len(), 4);
    let reaped = shell.json("coordq digests q --reap --max-time 50s --json").await.remove(0);
    assert_eq!(reaped, json!({ "examined": 4, "expired": 1, "orphaned": 0, "finished": true }));
    assert_eq!(shell.ok("coordq subscribe q --auto-ack --until-empty").await, "a\nb\nnew\nc\n");
}

async fn a_command_that_kills_its_worker_ends_up_dead(shell: Shell) {
    shell.ok("coordq config q max_crashes=3 && printf 'a\\npoison\\nb\\n' | coordq publish q --lines").await;
    shell.write("job", "read x; test $x != poison || kill -9 $PPID; sleep 0.5");
    let url = r#"--url "$COORDQ_URL?session_timeout=3s&orphan_grace=0s""#;
    shell.ok(&format!("until coordq {url} work q --concurrency 3 --until-empty -- sh job; do :; done")).await;
    let [dead] = &shell.json("coordq ls q --json").await[..] else { panic!("one is left") };
    assert_eq!(dead["payload"], "poison");
    assert_eq!(dead["state"], "dead");
    assert_eq!(dead["crashes"], 3);
}
