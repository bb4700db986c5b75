//! The public types and their methods, in a folder for each task.

mod clear_under_alarm;
mod client;
mod consume;
mod inspect;
mod key_guards;
mod manage;
mod payload;
mod publish;
mod queue;
mod transact;
mod transfer;

pub use self::client::{Client, Connect, Health};
pub(crate) use self::consume::completion;
pub use self::consume::{Delivery, Job, Subscribe, Subscription};
pub use self::inspect::{
    Bookmark, DigestInfo, ErrorInfo, List, Liveness, MemberInfo, MessageInfo, Outcome, Page, Stats, WorkerInfo,
};
pub use self::manage::{Amended, Budget};
pub use self::payload::{FromPayload, IntoPayload, IntoResult, Raw};
pub use self::publish::{
    AddCron, CronInfo, Family, Outcomes, Publish, PublishAll, PublishThen, Topic, TopicPublish, TopicPublishAll,
};
pub use self::queue::Queue;
pub use self::transact::Transaction;
pub use self::transfer::{Adopt, AdoptPreview, Adopted, Import, Imported, Recipe};
