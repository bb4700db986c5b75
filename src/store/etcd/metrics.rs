//! The figures that a member gives only on its `/metrics` page.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::store::probe::{DirectHost, field};

/// The page is about 150 KiB.
const MAX_PAGE_BYTES: u64 = 4 << 20;

/// Each is `None` if the page is closed to this client, or lacks that figure.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Metrics {
    pub quota: Option<Quota>,
    pub bytes_in_use: Option<u64>,
    pub file_bytes: Option<u64>,
    /// The size at which Go will next collect the heap. The process grows to about this.
    pub heap_goal: Option<u64>,
    pub raft_index: Option<u64>,
    pub compactions: Option<Compactions>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Compactions {
    /// The revision of the latest compaction that was asked for, which may not have started.
    pub requested_revision: u64,
    pub started: u64,
    pub finished: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Quota {
    Bytes(u64),
    Off,
}

/// One member's page, as it was last read.
pub(super) struct MetricsPage {
    direct_host: DirectHost,
    last: Mutex<Option<(Instant, Metrics)>>,
}

impl MetricsPage {
    pub(super) fn new(direct_host: DirectHost) -> Self {
        Self { direct_host, last: Mutex::new(None) }
    }

    /// Reads the page again if the last reading is older than `max_age`. Each reading costs the member a few milliseconds.
    pub(super) async fn read(&self, max_age: Duration) -> Metrics {
        let mut last = self.last.lock().await;
        if let Some((_, metrics)) = last.filter(|(read_at, _)| read_at.elapsed() <= max_age) {
            return metrics;
        }
        let metrics = Metrics::parse(&self.direct_host.get("/metrics", MAX_PAGE_BYTES).await);
        *last = Some((Instant::now(), metrics));
        metrics
    }
}

impl Metrics {
    fn parse(page: &str) -> Self {
        // A reply that was cut short may end in part of a number.
        let page = page.rsplit_once('\n').map_or("", |(whole_lines, _)| whole_lines);
        let number = |name: &str| field(page, &format!("{name} "))?.parse::<f64>().ok();
        let count = |name: &str| number(name).map(|number| number as u64);
        let quota = number("etcd_server_quota_backend_bytes").filter(|&bytes| bytes != 0.0);
        let compactions = || {
            Some(Compactions {
                requested_revision: count("etcd_debugging_mvcc_compact_revision")?,
                started: count("etcd_debugging_mvcc_index_compaction_pause_duration_milliseconds_count")?,
                finished: count("etcd_debugging_mvcc_db_compaction_total_duration_milliseconds_count")?,
            })
        };
        Self {
            compactions: compactions(),
            quota: quota.map(|bytes| if bytes < 0.0 { Quota::Off } else { Quota::Bytes(bytes as u64) }),
            bytes_in_use: count("etcd_mvcc_db_total_size_in_use_in_bytes"),
            file_bytes: count("etcd_mvcc_db_total_size_in_bytes"),
            heap_goal: count("go_memstats_next_gc_bytes"),
            raft_index: count("etcd_server_proposals_applied_total"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_read_from_whole_lines_only() {
        let quota = |page| Metrics::parse(page).quota;
        assert_eq!(quota("# HELP x\netcd_server_quota_backend_bytes 6.7108864e+07\n"), Some(Quota::Bytes(64 << 20)));
        assert_eq!(quota("etcd_server_quota_backend_bytes -1\n"), Some(Quota::Off));
        assert_eq!(quota("# HELP x\netcd_server_quota_backend_bytes 6.71"), None);
        assert_eq!(Metrics::parse("HTTP/1.0 404 Not Found\r\n\r\n"), Metrics::default());
    }
}
