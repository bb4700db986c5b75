//! Which background duties a queue needs.

use crate::schema::layout::Log;
use crate::schema::{Notices, QueueId};
use crate::store::{Child, Path};

/// The features that a queue has ever used. The first use of a feature touches `wake`, so a consumer need not watch for
/// the unused features.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Features {
    pub has_timed: bool,
    pub has_waiting: bool,
    pub has_cron: bool,
    pub has_expiring_turns: bool,
    /// Whether the queue has been cleared under etcd's alarm, and not repaired since.
    pub is_unsealed: bool,
}

impl Features {
    /// `listing` is the listing of the queue's directory.
    pub(super) fn of(queue: QueueId, listing: &[Child], notices: &Notices) -> Self {
        let has = |path: Path| listing.iter().any(|child| child.name == path.split().1);
        Self {
            has_timed: Log::TIMED.into_iter().any(|log| has(queue.log(log))),
            has_waiting: has(queue.log(Log::Waiting)),
            has_cron: has(queue.crons()),
            has_expiring_turns: notices.has_expiring_turns,
            is_unsealed: has(queue.wake()) && !has(queue.seal()),
        }
    }
}
