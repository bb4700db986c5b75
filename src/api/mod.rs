//! The public verbs.

mod amend;
mod bulk;
mod catalog;
mod client;
mod configure;
mod delivery;
mod digests;
mod equals;
mod info;
mod list;
mod outcome;
mod payload;
mod publish;
mod publisher;
mod queue;
mod room;
mod stats;
mod subscribe;
mod walk;

pub use self::amend::Amended;
pub use self::client::{Client, Connect, Health};
pub(crate) use self::delivery::completion;
pub use self::delivery::{Delivery, Job};
pub use self::digests::DigestInfo;
pub use self::info::{ErrorInfo, MessageInfo, State};
pub use self::list::List;
pub use self::outcome::Outcome;
pub use self::payload::{FromPayload, IntoPayload, IntoResult, Raw};
pub use self::publish::{Publish, PublishAll, Receipt};
pub use self::queue::Queue;
pub use self::stats::Stats;
pub use self::subscribe::{Subscribe, Subscription};
