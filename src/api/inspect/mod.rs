//! Looking at messages, queues, workers and the cluster, without changing them.

mod bookmark;
mod checkup;
mod digests;
mod info;
mod list;
mod outcome;
mod page;
pub(crate) mod reading;
mod stats;
mod waiting;
mod walk;
mod workers;

pub use self::bookmark::Bookmark;
pub use self::checkup::MemberInfo;
pub use self::digests::DigestInfo;
pub use self::info::{ErrorInfo, MessageInfo};
pub(crate) use self::list::Filters;
pub use self::list::List;
pub use self::outcome::Outcome;
pub use self::page::Page;
pub(crate) use self::reading::Whole;
pub use self::stats::Stats;
pub(crate) use self::waiting::present_among;
pub(crate) use self::walk::Walk;
pub use self::workers::{Liveness, WorkerInfo};
