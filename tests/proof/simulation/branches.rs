//! Counts the library's log events, which mark its rare branches, to show that the seeds reach them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Once;

use tracing::field::{Field, Visit};
use tracing::{Event, Metadata, Subscriber, span};

pub type Counts = BTreeMap<String, u64>;

pub const RARE: &[&str] = &[
    "the write had committed",
    "the write did not commit, and now cannot",
    "the write's outcome is unknown, because this client was given up for dead",
    "a conflict's cause was gone before it could be read",
    "sent a second transaction behind the first",
    "lost a race for locks",
    "claimed a message that was gone",
    "releasing claims that cannot be delivered",
    "releasing prefetched messages",
    "reconnected within the orphan grace; this client keeps its claims",
    "out of touch with the store for too long; stopping the handlers",
    "this client was given up for dead, or the store was restored from a backup; it has lost its claims, and starts afresh",
    "the store has been rolled back, as by a restore from a backup; this client stops its handlers and starts afresh",
    "a quiet lane folds its counts",
    "this consumer is a lookout",
    "changing the notice of a large crowd",
    "removed a dead publisher",
    "cutting the queues' allowances back to what they take",
    "recovered the messages of a dead consumer",
    "an owner's stamp is older than its grace",
    "a recovery was overtaken",
    "a publish takes over a digest",
    "evicted completed messages to make room",
    "not claiming until the store has space",
    "a settle is planned again under newer settings",
    "claimed a message that was cancelled",
    "lost a race to run the wait scheduler",
    "lost a race for a tick",
    "every permit is taken",
    "a suspect runs alone",
];

thread_local!(static COUNTS: RefCell<Counts> = RefCell::default());

/// What this thread has counted since it last asked.
pub fn take() -> Counts {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| tracing::subscriber::set_global_default(Counter).unwrap());
    COUNTS.take()
}

struct Counter;

impl Visit for Counter {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        if field.name() == "message" {
            COUNTS.with_borrow_mut(|counts| *counts.entry(format!("{value:?}")).or_default() += 1);
        }
    }
}

impl Subscriber for Counter {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with("coordq")
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut Self);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
