//! An operator's commands: stats, workers, the doctor, the budget, changes in bulk, and export and import.

use rustix::process::Signal;
use serde_json::json;

use crate::common::{Counts, eventually};
use crate::shell::Shell;

on_servers!(
    config_with_no_queue_shows_and_sets_the_budget_of_the_root,
    stats_can_be_watched_and_workers_listed,
    messages_are_retried_and_deleted_by_filters,
    a_mistyped_queue_gets_a_suggestion_and_is_not_made,
    the_doctor_names_what_is_down,
    an_import_names_its_bad_line_and_can_be_run_again,
    only_the_same_file_resumes_an_unfinished_import,
    the_longest_line_of_an_export_is_imported,
    moving_in_asks_before_it_takes_what_may_not_be_a_queue,
    only_a_terminal_gets_colour_progress_and_escapes,
);

async fn stats_can_be_watched_and_workers_listed(shell: Shell) {
    let id = shell.ok("coordq publish q x").await;
    let watcher = shell.start("coordq stats --watch --interval 100ms --json > watched");
    shell.await_lines("watched", 1).await;
    shell.ok("seq 5 | coordq publish q --lines --hold").await;
    let rates =
        || shell.lines("watched").into_iter().filter_map(|line| serde_json::from_str::<serde_json::Value>(&line).ok());
    eventually("a rate shows", async || rates().any(|stats| stats["published_per_s"].as_f64() > Some(0.0))).await;
    watcher.signal(Signal::INT);
    assert_eq!(watcher.finish().await.code, 0);

    let url = r#"--url "$COORDQ_URL?session_timeout=3s&orphan_grace=1h""#;
    let worker = shell.start(&format!(
        "coordq {url} work q --name night -- sh -c 'echo $(ps -o ppid= -p $PPID) > pid; sleep 100' 2> log"
    ));
    let pid: u64 = shell.await_lines("pid", 1).await[0].parse().unwrap();
    let listed = shell.json("coordq workers q --json").await.remove(0);
    assert_eq!(listed["name"], "night");
    assert_eq!(listed["pid"], pid);
    assert_eq!(listed["state"], "alive");
    assert_eq!(listed["queues"], json!(["q"]));
    assert_eq!(listed["messages"], json!([{ "queue": "q", "id": id.trim() }]));
    worker.signal(Signal::KILL);
    eventually("the worker is listed as a suspect", async || {
        shell.ok("coordq workers").await.contains("suspect  1h (not begun)")
    })
    .await;
    shell.fails("coordq poll q", 3, "").await;
    eventually("the worker's grace runs down", async || shell.ok("coordq workers").await.contains("suspect  59m"))
        .await;
}

async fn messages_are_retried_and_deleted_by_filters(shell: Shell) {
    shell.ok("seq 3 | coordq publish q --lines --kind a && seq 2 | coordq publish q --lines --kind b").await;
    shell.ok("coordq work q --until-empty -- sh -c 'echo no $COORDQ_KIND >&2; exit 65' && coordq publish q later --delay 1h").await;
    let rehearsed = shell.run("coordq retry q --error 'no a' --dry-run --json").await;
    assert_eq!(rehearsed.stdout.lines().count(), 3, "{rehearsed:?}");
    assert!(rehearsed.stderr.contains("3 would be retried"), "{rehearsed:?}");
    shell.fails("coordq retry q --older-than 1h", 3, "").await;
    assert_eq!(shell.ok("coordq retry q --newer-than 1h --kind b").await, "2\n");
    shell.fails("coordq retry q --state held", 2, "held messages cannot be retried").await;
    shell.fails("coordq delete q --state dead", 2, "--force").await;
    shell.fails("coordq delete q --state dead,scheduled --dry-run", 0, "4 would be deleted").await;
    assert_eq!(
        shell.json("coordq delete q --state dead --state scheduled --force --json").await,
        [json!({ "queue": "q", "deleted": 4 })]
    );
    assert_eq!(shell.counts().await, Counts { ready: 2, running: 0, completed: 0 });
}

async fn a_mistyped_queue_gets_a_suggestion_and_is_not_made(shell: Shell) {
    shell.ok("coordq publish emails x").await;
    let id = "r4-0-7k2m9x4qv1c80001";
    let looking = [
        "stats",
        "stats --watch",
        "ls",
        "workers",
        "config",
        "digests",
        "export",
        "pause",
        "get --title t",
        "await --title t",
    ];
    let changing =
        ["poll", "retry --dead", "clear --force", "destroy --force", "hold --title t", &format!("delete {id}")];
    for (line, code) in looking.map(|line| (line, 1)).into_iter().chain(changing.map(|line| (line, 3))) {
        let (verb, flags) = line.split_once(' ').unwrap_or((line, ""));
        shell.fails(&format!("coordq {verb} emials {flags}"), code, "did you mean \"emails\"?").await;
    }
    assert_eq!(shell.json("coordq stats --json").await.len(), 1);
}

async fn the_doctor_names_what_is_down(shell: Shell) {
    shell.ok("coordq publish q x").await;
    let findings = shell.json("coordq doctor --json --repair").await;
    let of = |check: &str| {
        findings
            .iter()
            .filter(|finding| finding["check"] == check)
            .map(|f| f["finding"].to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(of("member").len(), 3, "{findings:?}");
    assert!(of("member").iter().all(|member| member.contains("version 3.")), "{findings:?}");
    assert_eq!(of("member").iter().filter(|member| member.contains("the leader")).count(), 1);
    assert!(["session", "clock", "audit"].iter().all(|check| of(check).len() == 1));
    assert!(of("queue")[0].contains("no consumer"));

    // The socket is bound, so that no other test takes the port, but it does not listen.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = closed.local_addr().unwrap();
    let ran = shell.run(&format!("coordq doctor --url $(echo $COORDQ_URL | sed 's#://#://{closed},#')")).await;
    assert_eq!(ran.code, 1, "{ran:?}");
    assert!(ran.stdout.contains(&format!("problem  member     {closed}")), "{ran:?}");
    assert!(ran.stdout.contains("tree is sound"), "{ran:?}");
    shell.ok("coordq config q max_messages=1").await;
    shell.fails("coordq doctor", 1, "1 problem").await;
}

async fn an_import_names_its_bad_line_and_can_be_run_again(shell: Shell) {
    shell.ok("seq 5 | coordq publish q --lines && printf '\\377\\0' | coordq publish q && coordq export q whole").await;
    shell.fails("sed '4s/{/[/' whole | coordq import copy", 1, "line 4: it is not one whole JSON object").await;
    assert_eq!(shell.ok("coordq poll copy").await, "1");
    shell.fails("head -n 5 whole | coordq import copy", 1, "cut short").await;
    shell.write("windows", format!("\u{feff}{}", shell.lines("whole").join("\r\n \r\n")));
    let imported = shell.json("coordq import copy windows --json").await;
    assert_eq!(imported, [json!({ "queue": "copy", "stored": 2, "skipped": 4, "duplicates": 0 })]);
    shell.ok("coordq poll q && coordq subscribe q --until-empty > old && coordq subscribe copy --until-empty > new && cmp old new").await;

    shell.fails("coordq import copy < /dev/null", 3, "empty").await;
    shell.fails("coordq import copy < /dev/zero", 1, "line 1 is over the limit").await;
    shell.fails("coordq export q missing/file", 1, "cannot write \"missing/file\"").await;
}

async fn only_the_same_file_resumes_an_unfinished_import(shell: Shell) {
    let file = |payloads: &str| String::from_iter(payloads.split(' ').map(|p| format!("{{\"payload\":\"{p}\"}}\n")));
    shell.write("broken", file("x a") + "oops\n" + &file("c"));
    shell.write("other", file("x y"));
    shell.write("mended", file("x a b c"));
    shell.fails("coordq import q broken", 1, "line 3").await;
    assert_eq!(shell.ok("coordq poll q").await, "x");
    assert_eq!(shell.ok("coordq import q other").await, "stored 2, skipped 0 already imported\n");
    assert_eq!(shell.ok("cat mended | coordq import q").await, "stored 2, skipped 2 already imported\n");
    assert_eq!(shell.ok("coordq import q other").await, "stored 2, skipped 0 already imported\n");
    assert_eq!(shell.ok("coordq subscribe q --until-empty --auto-ack").await, "a\nx\ny\nb\nc\nx\ny\n");
}

async fn the_longest_line_of_an_export_is_imported(shell: Shell) {
    // An export escapes each of these control characters as six bytes.
    let (most, controls) = (coordq::MAX_PAYLOAD_BYTES, |count| "\u{7f}".repeat(count));
    let message = json!({
        "state": "completed",
        "payload": controls(most),
        "result": controls(most),
        "headers": { "h": controls(8 * 1024 - 1) },
        "fields": { "f": controls(16 * 1024 - 8) },
        "errors": vec![json!({ "at": "2020-01-01T00:00:00Z", "host": controls(1024), "error": controls(1024) }); 5],
    });
    shell.write("message", message.to_string());
    shell.ok("coordq import q message && coordq export q first && coordq import copy first").await;
    shell.ok("coordq export copy second").await;
    assert!(shell.lines("first")[1].len() > 12 * most);
    assert!(shell.lines("first")[1..] == shell.lines("second")[1..]);
}

async fn moving_in_asks_before_it_takes_what_may_not_be_a_queue(shell: Shell) {
    let path = format!("/{}/config", crate::common::fresh_root());
    let nodes = json!({ "set": { format!("{path}/database"): "db", format!("{path}/message0000000001"): "item" } });
    shell.ok(&format!("echo '{nodes}' | coordq transact")).await;
    let import = format!("coordq import q --from zk-gem {path}");
    shell
        .fails(&import, 2, r#"delete 2 of its nodes, and make messages of them: "database", "message0000000001""#)
        .await;
    shell.fails(&format!("{import} --follow"), 2, "pass --force").await;
    if cfg!(target_os = "linux") {
        let answer = async |word| shell.run(&format!("echo {word} | script -qec '{import}' /dev/null")).await;
        assert_eq!(answer("n").await.code, 1);
        assert!(answer("y").await.stdout.contains("moved 2, left 0"));
        shell.ok(&format!("echo '{nodes}' | coordq transact && coordq clear q --force")).await;
    }
    assert_eq!(shell.ok(&format!("{import} --force")).await, "moved 2, left 0\n");
}

#[cfg(all(feature = "zookeeper", feature = "etcd"))]
#[tokio::test]
#[ignore = "needs both servers: run scripts/test"]
async fn a_queue_moves_from_one_kind_of_store_to_the_other() {
    let (shell, etcd) = (Shell::on("zk"), Shell::on("etcd").ok("echo \"--url $COORDQ_URL\"").await);
    shell.ok("seq 3000 | coordq publish q --lines --unique until-ended && coordq config q max_attempts=2").await;
    shell.ok(&format!("coordq export q | coordq {} import q", etcd.trim())).await;
    for command in ["ls q --json", "config q"] {
        assert!(
            shell.ok(&format!("coordq {command}")).await == shell.ok(&format!("coordq {command} {etcd}")).await,
            "{command}"
        );
    }
}

async fn only_a_terminal_gets_colour_progress_and_escapes(shell: Shell) {
    shell
        .ok("printf 'a\\033[2Jb\\nc' | coordq publish q --title t && ! coordq poll q -- sh -c 'cat >&2; exit 65'")
        .await;
    let piped = shell.ok("coordq get q --title t").await;
    assert!(piped.ends_with("exit status: 65: a\x1b[2Jb\nc\n\npayload, 8 bytes:\na\x1b[2Jb\nc\n"), "{piped:?}");
    assert!(piped.contains("s ago)"), "{piped:?}");
    if !cfg!(target_os = "linux") {
        return;
    }
    let on_terminal =
        async |line: &str| shell.ok(&format!("env -u NO_COLOR TERM=xterm script -qec \"{line}\" /dev/null")).await;
    for line in ["coordq get q --title t", "coordq ls q"] {
        let (plain, coloured) = (on_terminal(&format!("NO_COLOR=1 {line}")).await, on_terminal(line).await);
        assert!(!plain.contains('\x1b'), "{plain:?}");
        assert!(plain.contains("a\\u{1b}[2Jb"), "{plain:?}");
        assert!(coloured.contains("\x1b[31m"), "{coloured:?}");
        assert!(!coloured.contains("\x1b[2J"), "{coloured:?}");
    }
    let slowly = "(echo a; sleep 3) | coordq publish q --lines > ids";
    assert!(on_terminal(&format!("stty cols 80; {slowly}")).await.contains("lines published"));
    assert_eq!(shell.run(slowly).await.stderr, "");
}

async fn config_with_no_queue_shows_and_sets_the_budget_of_the_root(shell: Shell) {
    let usual = if shell.scheme() == "zk" { "167772160" } else { "none" };
    assert_eq!(shell.ok("coordq config").await, format!("max_bytes={usual}\nused_bytes=0\n"));
    shell.fails("coordq config max_bytes=lots", 2, "expected a size").await;
    shell.fails("coordq config max_bytes=", 2, "expected a size").await;
    shell.fails("coordq config max_attempts=3", 2, "name the queue first").await;
    shell.ok("coordq config max_bytes=200KiB").await;
    let refused = shell.run("seq 1000 | coordq publish q --lines").await;
    assert!(refused.code != 0, "{refused:?}");
    assert!(refused.stderr.contains("`coordq config max_bytes="), "{refused:?}");
    let findings = shell.json("coordq doctor --json || true").await;
    assert!(findings.iter().any(|found| found["check"] == "budget" && found["level"] == "problem"), "{findings:?}");

    let timed = shell.run("coordq config max_bytes=1MiB && coordq bench --messages 5000").await;
    assert_eq!(timed.code, 0, "{timed:?}");
    assert!(timed.stderr.contains("timing only"), "{timed:?}");
    assert!(shell.ok("coordq config max_bytes=none").await.starts_with("max_bytes=none\n"));
    shell.ok("seq 3000 | coordq publish q --lines").await;
    assert_eq!(shell.json("coordq config max_bytes=default --json").await[0]["is_default"], true);
}
