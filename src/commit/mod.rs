//! Group commit: how a client's changes reach the store, each at most once.
//!
//! A `request` is queued in a `lane`. The lane's `state` joins the waiting requests into a `batch`, and a `writer` sends the
//! batch as one transaction. After a `conflict`, the lane finds out which requests were at fault and sends the rest again.

mod batch;
mod conflict;
mod lane;
mod large_settles;
mod request;
mod rollback;
pub(crate) mod sizing;
mod state;
mod ticket;
mod writer;

pub(crate) use self::lane::Lane;
pub(crate) use self::request::WriteRequest;
pub(crate) use self::rollback::RollbackDetector;
pub(crate) use self::ticket::{Applied, CommitCallback, OrderedGroup, PendingWrite, Rejection, Ticket, WriteOutcome};
pub(crate) use self::writer::Writer;
