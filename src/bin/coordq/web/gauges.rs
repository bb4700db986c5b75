//! The queues' counts as Prometheus text. The text is built afresh for each scrape, so stale values are never reported.

use coordq::Space;
use metrics::{counter, describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::PrometheusBuilder;

use super::overview::STATES;
use super::sampler::Sample;

pub fn render(sample: Option<&Sample>) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        let set = |name: &'static str, help: &'static str, labels: &[(&'static str, String)], value: f64| {
            describe_gauge!(name, help);
            gauge!(name, &labels.to_vec()).set(value);
        };
        set("coordq_store_up", "Whether the store answers", &[], sample.is_some().into());
        if let Some(Space { used, quota, .. }) = sample.and_then(|sample| sample.space) {
            set("coordq_store_used_bytes", "What etcd has in use", &[], used as f64);
            set("coordq_store_quota_bytes", "The storage quota of etcd", &[], quota as f64);
        }
        if let Some((used, limit)) = sample.and_then(|sample| sample.budget) {
            set("coordq_root_used_bytes", "What all queues take of the root's budget", &[], used as f64);
            set("coordq_root_budget_bytes", "The root's budget", &[], limit as f64);
        }
        for name in sample.iter().flat_map(|sample| &sample.unreadable) {
            set("coordq_queue_unreadable", "A queue whose nodes are damaged", &[("queue", label(name))], 1.0);
        }
        for (name, series) in sample.iter().flat_map(|sample| &sample.queues) {
            let (stats, queue) = (&series.stats, [("queue", label(name))]);
            for state in STATES {
                let labels = [queue[0].clone(), ("state", state.to_string())];
                set("coordq_queue_messages", "Messages in the queue", &labels, stats.count(state) as f64);
            }
            let oldest = stats.oldest_ready.unwrap_or_default().as_secs_f64();
            set(
                "coordq_queue_oldest_ready_seconds",
                "How long the oldest ready message has been ready",
                &queue,
                oldest,
            );
            set("coordq_queue_consumers", "Live subscriptions and workers", &queue, stats.consumers as f64);
            set("coordq_queue_blocked_keys", "Keys that a dead message blocks", &queue, stats.blocked_keys as f64);
            set("coordq_queue_bytes", "What counts against max_bytes", &queue, stats.bytes as f64);
            set("coordq_queue_paused", "Whether the queue is paused", &queue, stats.paused.into());
            set("coordq_queue_full", "Whether the queue is at a limit", &queue, stats.is_full.into());
            describe_counter!("coordq_queue_published_total", "Messages published by anyone");
            describe_counter!("coordq_queue_completed_total", "Messages completed by anyone");
            counter!("coordq_queue_published_total", &queue).absolute(stats.published);
            counter!("coordq_queue_completed_total", &queue).absolute(stats.completed);
        }
    });
    recorder.handle().render()
}

/// Doubles backslashes. The exporter treats a backslash as the start of an escape, so two names could otherwise get the
/// same label.
fn label(name: &str) -> String {
    name.replace('\\', "\\\\")
}
