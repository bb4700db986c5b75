//! The metrics that the library reports through the `metrics` facade. Handles are made once, so with no recorder a report
//! costs only a branch.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use metrics::{Counter, Histogram, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};
use tokio::sync::watch;

use crate::base::MutexExt;
use crate::schema::Name;
use crate::store::Session;

/// Queues beyond this number share one label, so that a program which keeps making queues does not keep making time
/// series.
const MAX_LABELS: usize = 256;
const OTHER_QUEUES: &str = "(other)";

/// The metrics of one client.
pub(crate) struct Meters {
    queues: Mutex<BTreeMap<Name, Arc<QueueMeters>>>,
    pub recovered: Counter,
    pub batch_size: Histogram,
    pub commit_seconds: Histogram,
}

pub(crate) struct QueueMeters {
    pub published: Counter,
    pub completed: Counter,
    pub failed: Counter,
    pub dead: Counter,
    pub lost_races: Counter,
    pub wait_seconds: Histogram,
    pub run_seconds: Histogram,
}

impl Meters {
    pub(crate) fn new() -> Self {
        describe_counter!("coordq_published_total", "Messages that this process has published");
        describe_counter!("coordq_completed_total", "Messages that this process has completed");
        describe_counter!("coordq_failed_total", "Attempts that have failed in this process");
        describe_counter!("coordq_dead_total", "Messages that this process has settled as dead");
        describe_counter!("coordq_recovered_total", "Messages that this process has taken back from dead workers");
        describe_counter!("coordq_lost_races_total", "Claims that failed because another consumer was first");
        describe_counter!("coordq_sessions_lost_total", "Sessions that have expired");
        describe_histogram!("coordq_wait_seconds", "From a message's becoming ready to its first start");
        describe_histogram!("coordq_run_seconds", "From handing a message out to its settle");
        describe_histogram!("coordq_batch_size", "Changes in a transaction");
        describe_histogram!("coordq_commit_seconds", "From sending a transaction to its answer");
        describe_gauge!(
            "coordq_clients",
            "Open clients in this process, by whether they are in touch with their store"
        );
        Self {
            queues: Mutex::default(),
            recovered: counter!("coordq_recovered_total"),
            batch_size: histogram!("coordq_batch_size"),
            commit_seconds: histogram!("coordq_commit_seconds"),
        }
    }

    pub(crate) fn of(&self, queue: &Name) -> Arc<QueueMeters> {
        let mut queues = self.queues.locked();
        if let Some(known) = queues.get(queue) {
            return known.clone();
        }
        let has_room = queues.len() < MAX_LABELS;
        let meters = Arc::new(QueueMeters::new(if has_room { queue.as_str() } else { OTHER_QUEUES }));
        queues.extend(has_room.then(|| (queue.clone(), meters.clone())));
        meters
    }
}

impl QueueMeters {
    fn new(queue: &str) -> Self {
        let labels = [("queue", queue.to_owned())];
        Self {
            published: counter!("coordq_published_total", &labels),
            completed: counter!("coordq_completed_total", &labels),
            failed: counter!("coordq_failed_total", &labels),
            dead: counter!("coordq_dead_total", &labels),
            lost_races: counter!("coordq_lost_races_total", &labels),
            wait_seconds: histogram!("coordq_wait_seconds", &labels),
            run_seconds: histogram!("coordq_run_seconds", &labels),
        }
    }
}

/// Reports the state of a session as metrics, for as long as the future is polled.
pub(crate) async fn follow(mut session: watch::Receiver<Session>) -> std::convert::Infallible {
    struct Counted(metrics::Gauge);
    impl Drop for Counted {
        fn drop(&mut self) {
            self.0.decrement(1);
        }
    }
    let states = ["disconnected", "connected"].map(|state| gauge!("coordq_clients", "state" => state));
    let (lost, mut epoch) = (counter!("coordq_sessions_lost_total"), session.borrow().epoch);
    loop {
        // Both values come from one borrow. A second borrow could deadlock, by waiting behind a sender that waits for the
        // first.
        let (is_connected, current) = {
            let session = session.borrow();
            (session.trouble.is_none(), session.epoch)
        };
        lost.increment(current - std::mem::replace(&mut epoch, current));
        let counted = Counted(states[usize::from(is_connected)].clone());
        counted.0.increment(1);
        if session.wait_for(|now| now.trouble.is_none() != is_connected || now.epoch != epoch).await.is_err() {
            std::future::pending().await
        }
    }
}
