//! A shutdown spends no attempt and ends on time, however it is signalled.

use rustix::process::Signal;
use serde_json::Value;

use crate::common::proxy::Mode;
use crate::shell::Shell;

on_servers!(
    a_signal_to_the_worker_and_its_command_spends_no_attempt,
    a_command_that_is_killed_with_no_shutdown_spends_an_attempt,
    sighup_starts_a_shutdown_but_does_not_count_as_a_second_signal,
    sighup_is_ignored_under_nohup,
    a_shutdown_ends_though_the_store_is_frozen,
);

/// A command that adds its process id to the file `runs`, and then waits until the file `go` exists.
const GATED: &str = "sh -c 'echo $$ >> runs; until test -e go; do sleep 0.02; done'";

async fn a_signal_to_the_worker_and_its_command_spends_no_attempt(shell: Shell) {
    shell.ok("coordq publish q x --max-attempts 1").await;
    // The script records its process id, which the worker keeps after the `exec`.
    shell.write("consumer", "echo $$ > worker; exec coordq $1 q -- sh job");
    for (consumer, signal, trap, targets) in [
        ("work", "TERM", "", "$worker $supervisor -$command"),
        ("work", "INT", "", "-$command $worker"),
        ("work", "HUP", "trap 'exit 1' HUP", "-$command $worker"),
        ("work", "TERM", "trap 'exit 65' TERM", "$worker -$command"),
        ("work", "TERM", "", "$supervisor -$command"),
        ("poll", "TERM", "trap 'exit 1' TERM", "-$command $supervisor $worker"),
        ("poll", "HUP", "", "-$command $worker"),
    ] {
        shell.write("ids", "");
        let ids = "echo worker=$(cat worker) supervisor=$PPID command=$$ > ids";
        shell.write("job", format!("{trap}\n{ids}; while true; do sleep 0.02; done"));
        let running = shell.start(&format!("sh consumer {consumer}"));
        shell.await_lines("ids", 1).await;
        // `kill` may fail, because the processes that are signalled first may end the others before their signals are sent.
        shell.run(&format!(". ./ids; kill -s {signal} -- {targets}")).await;
        let ran = running.finish().await;
        let case = format!("{consumer}, {signal} to {targets}: {ran:?}");
        assert_eq!(ran.code, if consumer == "work" { 0 } else { 1 }, "{case}");
        let message = shell.json("coordq ls q --json").await.remove(0);
        assert_eq!(message["state"], "ready", "{message} {case}");
        assert_eq!(message["attempts"], 0, "{message} {case}");
        assert_eq!(message["crashes"], 0, "{message} {case}");
    }
}

async fn a_command_that_is_killed_with_no_shutdown_spends_an_attempt(shell: Shell) {
    shell.ok("printf 'TERM\\nKILL\\n' | coordq publish q --lines --max-attempts 1").await;
    let log = shell.run("coordq work q --concurrency 2 --count 2 -- sh -c 'kill -s $(cat) $$'").await.stderr;
    assert!(log.contains("failed=2 released=0"), "{log}");
    assert_eq!(shell.json("coordq ls q --state dead --json").await.len(), 2);
}

async fn sighup_starts_a_shutdown_but_does_not_count_as_a_second_signal(shell: Shell) {
    shell.ok("seq 2 | coordq publish q --lines").await;
    for (completed, first) in [(1, Signal::HUP), (2, Signal::TERM)] {
        shell.ok("rm -f go log").await;
        let worker = shell.start(&format!("coordq work q -- {GATED} 2> log"));
        shell.await_lines("runs", completed).await;
        worker.signal(first);
        worker.signal(Signal::HUP);
        shell.await_text("log", "stopping").await;
        worker.signal(Signal::HUP);
        shell.write("go", "");
        assert_eq!(worker.finish().await.code, 0, "{first:?}");
        assert_eq!(shell.counts().await.completed, completed as u64, "{first:?}");
    }
}

async fn sighup_is_ignored_under_nohup(shell: Shell) {
    shell.ok("seq 2 | coordq publish q --lines").await;
    let worker = shell.start(&format!("nohup coordq work q --count 2 -- {GATED}"));
    let command = shell.await_lines("runs", 1).await.remove(0);
    worker.signal(Signal::HUP);
    shell.ok(&format!("kill -s HUP {command} && touch go")).await;
    let log = worker.finish().await.stderr;
    assert!(log.contains("completed=2"), "{log}");
    assert!(!log.contains("stopping"), "{log}");
}

async fn a_shutdown_ends_though_the_store_is_frozen(shell: Shell) {
    let (proxy, url) = shell.proxy().await;
    // These timeouts are so long that only the shutdown's own timeout can run out while the test waits.
    let coordq = format!("coordq --json --url '{url}?session_timeout=60s&orphan_grace=1h&request_timeout=1h'");
    let stubborn = "sh -c 'trap \"\" TERM; echo $$ > $COORDQ_QUEUE; sleep 100'";
    shell.ok("for queue in work poll subscribe; do coordq publish $queue x; done").await;
    let worker = shell.start(&format!("{coordq} work work --shutdown-timeout 0s -- {stubborn}"));
    let poll = shell.start(&format!("{coordq} poll poll -- {stubborn}"));
    let subscriber = shell.start(&format!("{coordq} subscribe subscribe > subscribe"));
    for queue in ["work", "poll", "subscribe"] {
        shell.await_lines(queue, 1).await;
    }
    proxy.set(Mode::Silent);
    [&worker, &poll, &subscriber].iter().for_each(|process| process.signal(Signal::TERM));

    let worker = worker.finish().await;
    assert_eq!(worker.code, 4, "{worker:?}");
    let log: Vec<Value> = worker.stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let outcomes = Vec::from_iter(log.iter().filter(|line| line["id"].is_string()).map(|line| &line["message"]));
    assert_eq!(outcomes, ["unconfirmed"]);
    let counts = log.iter().find(|line| line["message"] == "stopped").unwrap();
    assert_eq!(counts["released"], 0, "{counts}");
    assert_eq!(counts["unconfirmed"], 1, "{counts}");
    for ran in [poll.finish().await, subscriber.finish().await] {
        assert!(ran.stderr.contains("did not answer in time"), "{ran:?}");
    }
    shell.await_end_of("work").await;
    shell.await_end_of("poll").await;
}
