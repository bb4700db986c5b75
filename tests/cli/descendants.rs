//! Nothing that a command starts outlives its attempt.

use rustix::process::Signal;

use crate::common::proxy::Mode;
use crate::common::{Counts, eventually};
use crate::shell::Shell;

on_servers!(
    descendants_are_gone_before_the_next_attempt,
    descendants_end_with_a_cancel_a_lost_claim_or_a_killed_process,
    the_end_of_a_command_spares_the_descendants_of_another,
    a_result_is_whole_and_does_not_wait_for_background_processes,
    orphans_are_collected_and_ended_under_pid_1,
);

/// A script that starts descendants which leave the command's process group, session, environment and parentage. The last
/// descendant also ignores SIGTERM. All keep the command's stdout and stderr open. When the script returns, their process
/// ids are in the file `$pids`.
const SCATTER: &str = r#"
pids=${pids:-pids}; : > $pids
stay="echo \$\$ >> $pids; exec sleep 100"
sh -c "$stay" &
timeout 100 sh -c "$stay" &
(setsid env -i sh -c "$stay" &)
(setsid sh -c "trap '' TERM; $stay" &)
until test $(wc -l < $pids) = 4; do sleep 0.01; done
"#;
/// How many descendants [`SCATTER`] starts.
const SCATTERED: usize = 4;
/// A script that prints the ids in the file `pids` that still belong to a process, even to a zombie.
const SURVIVORS: &str = "for pid in $(cat pids); do if kill -0 $pid 2> /dev/null; then echo $pid; fi; done";

async fn descendants_are_gone_before_the_next_attempt(shell: Shell) {
    shell.write("pids", "");
    shell.write("job", format!("{SURVIVORS} >> survivors\n{SCATTER}\necho >> runs; eval \"$(cat)\""));
    shell.ok("printf 'exit 0\\nexit 1\\nexit 65\\nexit 0\\n' | coordq publish q --lines --max-attempts 1").await;
    shell.ok("coordq work q --count 3 --kill-after 50ms -- sh job").await;
    shell.ok("coordq poll q --kill-after 50ms -- sh job").await;
    assert_eq!(shell.lines("runs").len(), 4);
    assert_eq!(shell.read("survivors"), b"");
    assert_eq!(shell.ok(SURVIVORS).await, "");

    shell.ok("coordq publish q 'sleep 100'").await;
    shell.fails("coordq poll q --timeout 1s --kill-after 50ms -- sh job", 1, "timed out").await;
    assert_eq!(shell.ok(SURVIVORS).await, "");
}

async fn descendants_end_with_a_cancel_a_lost_claim_or_a_killed_process(shell: Shell) {
    shell.write("job", format!("echo $PPID > supervisor\n{SCATTER}\nsleep 100"));
    let start = async |queue: &str, consumer: &str| {
        shell.ok(&format!("rm -f pids; coordq publish {queue} x --title t")).await;
        let consumer = shell.start(&format!("coordq {consumer} {queue} -- sh job 2> log"));
        shell.await_lines("pids", SCATTERED).await;
        consumer
    };

    let worker = start("cancelled", "work").await;
    shell.ok("coordq cancel cancelled --title t").await;
    shell.await_text("log", "WARN dead").await;
    assert_eq!(shell.ok(SURVIVORS).await, "", "after a cancel");
    drop(worker);

    for consumer in ["work", "poll"] {
        let consumer = start(consumer, consumer).await;
        consumer.signal(Signal::KILL);
        eventually("the descendants end after a kill -9", async || shell.ok(SURVIVORS).await.is_empty()).await;
    }

    let worker = start("unsupervised", "work").await;
    shell.ok("kill -9 $(cat supervisor)").await;
    assert_ne!(worker.finish().await.code, 0);
    assert_eq!(shell.ok(SURVIVORS).await, "", "after a kill -9 of the supervisor");

    let (proxy, url) = shell.proxy().await;
    let _worker = start("lost", &format!("--url '{url}?session_timeout=3s&orphan_grace=0s' work")).await;
    proxy.set(Mode::Silent);
    eventually("the descendants end after a lost claim", async || shell.ok(SURVIVORS).await.is_empty()).await;
}

async fn the_end_of_a_command_spares_the_descendants_of_another(shell: Shell) {
    let gate = "until test -e $pids.go; do sleep 0.02; done";
    shell.write("job", format!("pids=$(cat)\n{SCATTER}\n{gate}"));
    shell.ok("printf 'pids\\nothers\\n' | coordq publish q --lines").await;
    let worker = shell.start("coordq work q --concurrency 2 --count 2 --kill-after 50ms -- sh job 2> log");
    let bystanders = shell.await_lines("pids", SCATTERED).await;
    shell.write("others.go", "");
    shell.await_text("log", "completed").await;
    assert_eq!(Vec::from_iter(shell.ok(SURVIVORS).await.lines()), bystanders);
    shell.write("pids.go", "");
    assert_eq!(worker.finish().await.code, 0);
}

async fn a_result_is_whole_and_does_not_wait_for_background_processes(shell: Shell) {
    let result_of = async |title: &str, flag: &str, job: &str| {
        shell.write("job", job);
        shell.ok(&format!("coordq publish q x --title {title}")).await;
        let ran = shell.run(&format!("coordq work q --count 1 --kill-after 50ms {flag} -- bash job")).await;
        assert!(ran.stderr.contains("INFO completed"), "{ran:?}");
        shell.json(&format!("coordq get q --title {title} --json")).await[0]["result"].clone()
    };
    let answers_sigterm = "(trap 'echo late; exit' TERM; sleep 100 & wait) &";
    assert_eq!(result_of("held", "--result", &format!("{answers_sigterm}\n{SCATTER}\necho ok")).await, "ok\n");
    assert_eq!(result_of("acked", "--transact", &format!(r#"{SCATTER} echo '{{"result": "ok"}}'"#)).await, "ok");
    assert_eq!(result_of("filtered", "--result", "exec > >(sort -n | tail -n 1); seq 5000").await, "5000\n");
}

async fn orphans_are_collected_and_ended_under_pid_1(shell: Shell) {
    // /proc still shows the outer namespace. Where namespaces are forbidden, the worker adopts orphans all the same.
    let unshare = "unshare --user --map-root-user --pid --fork";
    let as_pid_1 = if shell.run(&format!("{unshare} true")).await.code == 0 { unshare } else { "" };
    let orphan = "(sh -c 'echo $$ > pids' &); until test -s pids; do sleep 0.01; done";
    let until_collected = format!("until test -z \"$({SURVIVORS})\"; do sleep 0.01; done");
    shell.write("job", format!("{SURVIVORS}; : > pids; {orphan}; {until_collected}\n{SCATTER}"));
    // The entry point leaves the worker a child process that belongs to no command.
    shell.write("entrypoint", "true & echo $! > pids; exec coordq work q --count 2 --kill-after 50ms -- sh job");
    shell.ok("seq 2 | coordq publish q --lines").await;
    assert_eq!(shell.ok(&format!("{as_pid_1} sh entrypoint")).await, "");
    assert_eq!(shell.counts().await, Counts { ready: 0, running: 0, completed: 2 });
}
