//! The public verbs.

mod catalog;
mod client;
mod delete;
mod delivery;
mod list;
mod payload;
mod publish;
mod publisher;
mod queue;
mod stats;
mod subscribe;

pub use self::client::{Client, Connect, Health};
pub use self::delivery::{Delivery, Job};
pub use self::list::{List, MessageInfo, State};
pub use self::payload::{FromPayload, IntoPayload, Raw};
pub use self::publish::{Publish, PublishAll, Receipt};
pub use self::queue::Queue;
pub use self::stats::Stats;
pub use self::subscribe::{Subscribe, Subscription};
