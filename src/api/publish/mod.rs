//! Publishing to queues and topics, and on a schedule.

mod builders;
mod cron;
mod options;
mod outcomes;
mod then;
mod topic;

pub use self::builders::{Publish, PublishAll};
pub(crate) use self::cron::store;
pub use self::cron::{AddCron, CronInfo};
pub use self::outcomes::Outcomes;
pub use self::then::{Family, PublishThen};
pub use self::topic::{Topic, TopicPublish, TopicPublishAll};
