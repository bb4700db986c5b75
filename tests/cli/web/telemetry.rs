//! Metrics, the alert rules, and trace context.

use super::http::get;
use super::serve;
use crate::common::eventually;
use crate::shell::Shell;

on_servers!(a_worker_and_the_dashboard_report_what_the_alerts_need, trace_context_reaches_the_command);

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/contrib/alerts.yml");

async fn scrape(shell: &Shell, address: &str, lines: &[&str]) -> String {
    let mut text = String::new();
    let has_all = async || {
        text = get(address, "/metrics").await.body;
        lines.iter().all(|wanted| text.lines().any(|line| line == *wanted))
    };
    eventually(&format!("the metrics have {lines:?}"), has_all).await;
    assert_eq!(get(address, "/health").await.status, 200);
    shell.write("scraped", &text);
    shell.ok("promtool check metrics < scraped").await;
    text
}

async fn a_worker_and_the_dashboard_report_what_the_alerts_need(shell: Shell) {
    shell.ok("coordq config q max_attempts=2 && printf '0\n0\n0\n1\n65\n' | coordq publish q --lines").await;
    let _worker = shell.start("coordq work q --listen 0 --backoff 1ms -- sh -c 'exit $(cat)' 2> log");
    let serving = shell.await_lines("log", 1).await.remove(0);
    let expected = [
        r#"coordq_completed_total{queue="q"} 3"#,
        r#"coordq_failed_total{queue="q"} 3"#,
        r#"coordq_dead_total{queue="q"} 2"#,
        r#"coordq_wait_seconds_count{queue="q"} 5"#,
        r#"coordq_run_seconds_count{queue="q"} 6"#,
        r#"coordq_clients{state="connected"} 1"#,
    ];
    let mut all = scrape(&shell, serving.split('/').nth(2).unwrap(), &expected).await;
    let (_web, site) = serve(&shell, "coordq web").await;
    let expected = [
        r#"coordq_queue_messages{queue="q",state="dead"} 2"#,
        r#"coordq_queue_consumers{queue="q"} 1"#,
        r#"coordq_queue_published_total{queue="q"} 5"#,
        "coordq_store_up 1",
    ];
    all += &scrape(&shell, &site.address, &expected).await;

    shell.ok(&format!("promtool check rules '{ALERTS}'")).await;
    let rules = std::fs::read_to_string(ALERTS).unwrap();
    for name in rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("coordq_")) {
        let only_on = [("coordq_store_", "etcd"), ("coordq_root_", "zk")];
        let is_elsewhere =
            |(prefix, scheme)| name.starts_with(prefix) && name.ends_with("_bytes") && shell.scheme() != scheme;
        assert!(all.contains(&format!("\n{name}")) || only_on.into_iter().any(is_elsewhere), "{name}");
    }
}

async fn trace_context_reaches_the_command(shell: Shell) {
    const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    shell.ok(&format!("TRACEPARENT={PARENT} coordq publish q traced && coordq publish q plain")).await;
    let seen = shell.ok("TRACEPARENT=workers coordq work q --until-empty -- sh -c 'echo $(cat) $TRACEPARENT'").await;
    assert_eq!(seen, format!("traced {PARENT}\nplain\n"));
}
