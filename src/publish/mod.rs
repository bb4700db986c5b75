//! Publishing: from a draft to a stored message.
//!
//! The `publisher` takes a client's publishes to single queues, and its `window` keeps them in order. A `bundle` publishes
//! to several queues in one transaction. Both go through `admission`, which keeps a queue within its limits.

pub(crate) mod admission;
mod bundle;
mod equals;
mod fanout;
mod parent_check;
mod publisher;
mod receipt;
mod ticker;
mod vetting;
mod window;

pub(crate) use self::bundle::{Bundler, PendingReceipts};
pub(crate) use self::fanout::{Fanout, FanoutMessage, Receipts};
pub(crate) use self::parent_check::ParentCheck;
pub(crate) use self::publisher::Publisher;
pub use self::receipt::Receipt;
pub(crate) use self::ticker::{Ticker, schedules};
