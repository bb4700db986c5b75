//! Counting messages. Each lane carries the counts of its own changes, so counting costs no write and no listing of messages.

pub(crate) mod budget;
mod lane_counts;
mod queue_counts;

pub(crate) use self::lane_counts::{LaneCounts, MAX_QUEUES, add_to_totals};
pub(crate) use self::queue_counts::QueueCounts;
