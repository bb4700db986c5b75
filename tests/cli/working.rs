//! Running commands on messages, and signals.

use rustix::process::Signal;

use crate::common::Counts;
use crate::shell::Shell;

on_servers!(
    the_command_gets_the_payload_and_its_messages_details,
    a_command_has_its_whole_payload_before_it_starts,
    the_command_gets_the_url_of_its_worker,
    a_failed_command_runs_again,
    a_command_that_cannot_start_stops_the_worker,
    a_signal_lets_the_command_finish,
    the_command_and_its_children_end_with_the_worker,
    a_command_gets_sigterm_and_then_sigkill,
    each_message_has_one_log_line_and_a_stalled_log_stops_nothing,
    a_frozen_worker_cannot_settle_what_another_took_over,
);

/// A command that starts a child process, writes the child's id to the file `child`, and outlasts the test.
const HANGS: &str = "sh -c 'sleep 100 & echo $! > child; wait'";

async fn the_command_gets_the_payload_and_its_messages_details(shell: Shell) {
    let id = shell.ok("coordq publish q '$(touch x); é'").await;
    let shown = shell
        .ok(r#"coordq work q --until-empty -- sh -c 'cat; echo " $COORDQ_ID $COORDQ_ATTEMPT $((COORDQ_TOKEN > 0))"'"#)
        .await;
    assert_eq!(shown, format!("$(touch x); é {} 1 1\n", id.trim()));

    shell.write("large", vec![b'x'; 512 * 1024]);
    shell.ok("coordq publish q < large && seq 4 | coordq publish q --lines").await;
    shell.ok("coordq work q --count 3 --concurrency 2 -- true").await;
    assert_eq!(shell.counts().await, Counts { ready: 2, running: 0, completed: 4 });
    assert!(shell.run("coordq work q -- yes | head -n 1").await.stderr.contains("released"));
    shell.ok("coordq publish endless x && coordq work endless --count 1 --result -- yes").await;
    assert_eq!(shell.json("coordq stats endless --json").await[0]["dead"], 1);
    shell.ok("coordq work q --until-idle -- true").await;
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 6 });
}

async fn a_command_has_its_whole_payload_before_it_starts(shell: Shell) {
    let payload: Vec<u8> = (0..512 * 1024).map(|index| (index % 251) as u8).collect();
    shell.write("large", &payload);
    shell.ok("coordq publish q < large && coordq publish q < large && coordq publish q ''").await;
    let no_folder = if cfg!(target_os = "linux") { "TMPDIR=/nonexistent" } else { "" };
    let poll = &format!("{no_folder} coordq poll q -- cat /dev/stdin");
    shell.ok(&format!("{poll} | cmp - large")).await;

    // The worker is frozen before the command reads, so it cannot be feeding the command.
    let job = "echo >> runs; until test -e go; do sleep 0.02; done; cat > copy; echo >> runs; sleep 100";
    let worker = shell.start(&format!("coordq poll q -- sh -c '{job}'"));
    shell.await_lines("runs", 1).await;
    worker.signal(Signal::STOP);
    shell.write("go", "");
    shell.await_lines("runs", 2).await;
    worker.signal(Signal::KILL);
    assert!(shell.read("copy") == payload);
    assert_eq!(shell.ok(poll).await, "");
}

async fn the_command_gets_the_url_of_its_worker(shell: Shell) {
    shell.ok("seq 2 | coordq publish q --lines").await;
    let job = "sh -c 'coordq get q $COORDQ_ID --json'";
    let overridden = format!("url=$COORDQ_URL; COORDQ_URL=$url-other coordq --url $url work q --count 1 -- {job}");
    assert_eq!(shell.json(&overridden).await[0]["payload"], "1");
    let unset = format!("url=$COORDQ_URL; unset COORDQ_URL; coordq poll q --url $url -- {job}");
    assert_eq!(shell.json(&unset).await[0]["payload"], "2");
}

async fn a_failed_command_runs_again(shell: Shell) {
    shell.ok("coordq publish q x").await;
    shell.fails("coordq poll q -- sh -c 'sleep 100 & echo $! > child; false'", 1, "exit status: 1").await;
    shell.await_end_of("child").await;
    let second_time = "sh -c 'echo run >> runs; test $(wc -l < runs) = 2'";
    shell.fails(&format!("coordq work q --until-empty -- {second_time}"), 0, "WARN retrying").await;
    assert_eq!(shell.lines("runs").len(), 2);
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 1 });
}

async fn a_command_that_cannot_start_stops_the_worker(shell: Shell) {
    shell.ok("seq 3 | coordq publish q --lines").await;
    shell.fails("coordq work q -- ./missing", 1, "cannot run \"./missing\"").await;
    shell.fails("coordq poll q -- ./missing", 1, "cannot run \"./missing\"").await;
    shell.fails("touch job.sh; chmod +x job.sh; coordq work q -- job.sh", 1, "put ./ before its name").await;
    assert_eq!(shell.counts().await, Counts { ready: 3, running: 0, completed: 0 });
}

async fn a_signal_lets_the_command_finish(shell: Shell) {
    shell.ok("seq 3 | coordq publish q --lines").await;
    let worker = shell.start("coordq work q -- sh -c 'echo run >> runs; until test -e go; do sleep 0.05; done' 2> log");
    shell.await_lines("runs", 1).await;
    worker.signal(Signal::TERM);
    crate::common::eventually("the worker is stopping", async || shell.lines("log").concat().contains("stopping"))
        .await;
    shell.write("go", "");
    assert_eq!(worker.finish().await.code, 0);
    assert_eq!(shell.counts().await, Counts { ready: 2, running: 0, completed: 1 });
}

async fn the_command_and_its_children_end_with_the_worker(shell: Shell) {
    shell.ok("coordq publish q x").await;
    let released = Counts { ready: 1, running: 0, completed: 0 };
    let still_claimed = Counts { ready: 0, running: 1, completed: 0 };
    for (timeout, signals, counts) in [
        ("100ms", &[Signal::INT][..], released),
        ("1h", &[Signal::TERM, Signal::TERM], released),
        ("1h", &[Signal::KILL], still_claimed),
    ] {
        shell.ok("rm -f child").await;
        let worker = shell.start(&format!("coordq work q --shutdown-timeout {timeout} -- {HANGS} 2> log"));
        shell.await_lines("child", 1).await;
        for (sent, &signal) in signals.iter().enumerate() {
            shell.await_lines("log", sent).await;
            worker.signal(signal);
        }
        worker.finish().await;
        shell.await_end_of("child").await;
        assert_eq!(shell.counts().await, counts, "{signals:?}");
    }
}

async fn a_frozen_worker_cannot_settle_what_another_took_over(shell: Shell) {
    shell.ok("coordq publish q x").await;
    // The command ends while its worker is frozen, so the worker wakes with an ack to send.
    let gated = |gate| format!("sh -c 'echo $COORDQ_TOKEN >> tokens; until test -e {gate}; do sleep 0.05; done'");
    let url = r#"--url "$COORDQ_URL?session_timeout=3s&orphan_grace=1s""#;
    let frozen = shell.start(&format!("coordq {url} work q -- {} 2> log", gated("first")));
    shell.await_lines("tokens", 1).await;
    frozen.signal(Signal::STOP);
    shell.write("first", "");
    let successor = shell.start(&format!("coordq work q --count 1 -- {}", gated("second")));
    let tokens: Vec<u64> = shell.await_lines("tokens", 2).await.iter().map(|token| token.parse().unwrap()).collect();
    assert!(tokens[1] > tokens[0]);

    frozen.signal(Signal::CONT);
    crate::common::eventually("the frozen worker finds that it was fenced", async || {
        shell.lines("log").concat().contains("given up for dead")
    })
    .await;
    shell.await_text("log", "claim is in doubt").await;
    assert!(shell.lines("log").concat().contains("WARN unconfirmed"), "{:?}", shell.lines("log"));
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 1, completed: 0 });
    shell.write("second", "");
    assert_eq!(successor.finish().await.code, 0);
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 1 });
}

async fn a_command_gets_sigterm_and_then_sigkill(shell: Shell) {
    shell.write(
        "stubborn",
        "exec 2> /dev/null; trap 'echo TERM > signalled' TERM; echo $$ > child; while true; do sleep 0.02; done",
    );
    shell.ok("coordq publish q x").await;
    let endings = [
        ("--shutdown-timeout 0s", Some(Signal::TERM), "released=1"),
        ("--timeout 3s --backoff 0s --count 1", None, "timed out after 3s"),
        ("", Some(Signal::KILL), ""),
    ];
    for (flags, signal, said) in endings {
        shell.ok("rm -f child signalled").await;
        let worker = shell.start(&format!("coordq work q --kill-after 1s {flags} -- sh stubborn 2> log"));
        shell.await_lines("child", 1).await;
        signal.into_iter().for_each(|signal| worker.signal(signal));
        worker.finish().await;
        shell.await_end_of("child").await;
        assert_eq!(shell.lines("signalled"), ["TERM"], "{:?}", shell.lines("log"));
        assert!(shell.lines("log").concat().contains(said), "{:?}", shell.lines("log"));
    }
}

async fn each_message_has_one_log_line_and_a_stalled_log_stops_nothing(shell: Shell) {
    shell.ok("printf '0\\n1\\n65\\n' | coordq publish q --lines --max-attempts 2").await;
    let log = shell.json("coordq work q --json --until-empty --backoff 0s -- sh -c 'exit $(cat)' 2>&1").await;
    let mut outcomes: Vec<_> =
        log.iter().filter(|line| line["id"].is_string()).map(|line| line["message"].as_str().unwrap()).collect();
    outcomes.sort_unstable();
    assert_eq!(outcomes, ["completed", "dead", "dead", "retrying"]);

    // The first command fills the pipe, which nobody reads, and goes on writing.
    shell.ok("seq 20 | coordq publish q --lines && mkfifo unread").await;
    let job = "sh -c 'test $(cat) != 1 || yes | head -c 20000000 >&2'";
    shell.ok(&format!("coordq work q --count 20 --concurrency 2 -- {job} 2<> unread")).await;
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 21 });
}
