//! Tests that need no server: usage errors, hiding passwords, and the benchmark on the memory store.

use crate::shell::Shell;

#[tokio::test]
async fn wrong_usage_exits_with_2_and_names_the_cause() {
    let shell = Shell::with_url("");
    for (line, cause) in [
        ("coordq stats", "COORDQ_URL"),
        ("coordq --url MEMORY:// publish q x", "memory://"),
        ("coordq stats --url redis://127.0.0.1", "unknown scheme"),
        ("coordq stats --url 'zk://127.0.0.1?grace=1s'", "orphan_grace"),
        ("coordq publish q x --priority 10", "0..=9"),
        ("coordq publish q --lines --title t", "cannot be used with"),
        ("coordq poll q --wait 5", "unit"),
        ("coordq publish q x --at tomorrow", "2030-01-31"),
        ("coordq retry q", "<ID>"),
        ("coordq publish q x --delay 5M", "m for minutes"),
        ("coordq publish q x --delay PT5M", "write 5m"),
        ("coordq publish q x --unique 1M", "m for minutes"),
        ("coordq ls --older-than 1M", "m for minutes"),
        ("coordq ls --older-than -2h", "negative"),
        ("coordq stats --url etcd://http://127.0.0.1", "write etcd://127.0.0.1:2379"),
        ("TZ=America/New_York coordq publish q x --at '2030-03-10 02:30'", "does not exist"),
        ("TZ=America/New_York coordq publish q x --at '2030-11-03 01:30'", "comes twice"),
        ("TZ=Europe/Pariss coordq publish q x --at '2030-01-31 09:00'", "the variable TZ"),
        ("coordq delete q", "<ID>"),
        ("coordq delete q --title t --state dead", "cannot be used with"),
        ("coordq zk://me:hunter2@127.0.0.1 stats", "zk://me:***@127.0.0.1"),
        ("coordq work q", "<CMD>"),
        ("coordq delete q 42", "not a message id"),
    ] {
        shell.fails(line, 2, cause).await;
    }
}

#[tokio::test]
async fn a_password_is_never_shown() {
    let shell = Shell::with_url("etcd://me:hunter2@127.0.0.1:1");
    for line in ["coordq --help", "coordq stats --help", "coordq stats"] {
        let ran = shell.run(line).await;
        assert!(ran.stdout.len() + ran.stderr.len() > 0, "{ran:?}");
        assert!(!format!("{ran:?}").contains("hunter2"), "{ran:?}");
    }
}

#[cfg(not(feature = "etcd"))]
#[tokio::test]
async fn a_build_without_etcd_says_how_to_get_it() {
    Shell::with_url("etcd://127.0.0.1:1").fails("coordq stats", 1, "--features etcd").await;
}

#[tokio::test]
async fn bench_runs_on_memory() {
    let report =
        Shell::with_url("memory://").json("coordq bench --json --messages 3000 --consumers 3 --all").await.remove(0);
    for field in ["publish_per_s", "drain_per_s", "latency_p50_ms", "latency_p99_ms", "drain_due_per_s"] {
        assert!(report[field].as_f64().unwrap() > 0.0, "{report}");
    }
}
