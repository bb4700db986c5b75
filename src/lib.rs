//! A work queue for people who already run ZooKeeper or etcd.
//!
//! Messages are sequential nodes, claimed with a lock each. A client shows that it is alive with one ephemeral node,
//! and keeps its claims through a lost session if it is back within the *orphan grace*. Consumers wake on watches.
//!
//! ```
//! use coordq::{Client, Job};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Email {
//!     to: String,
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
//! // Or "zk://localhost:2181", or "etcd://localhost:2379".
//! let client = Client::connect("memory://").await?;
//! let emails = client.queue::<Email>("emails")?;
//! emails.publish(&Email { to: "ops@example.com".into() }).await?;
//!
//! let log = client
//!     .worker()
//!     .handle(&emails, |job: Job<Email>| async move {
//!         println!("sending to {}", job.payload().to);
//!         Ok(())
//!     })
//!     .run_until_empty()
//!     .await?;
//! assert_eq!(log.processed, 1);
//! client.close().await
//! # }
//! ```
//!
//! Start at [`Client`]. A [`Queue`] publishes, polls, subscribes and inspects, and a [`Worker`] runs handlers.
//! Delivery is at least once, so a handler should be safe to run again. Everything needs a Tokio runtime, and what an
//! operator cares about is reported through [`tracing`] and [`metrics`]. Install a recorder before connecting.
//!
//! The API names types of `futures` 0.3, `serde` 1, `serde_json` 1 and `tracing` 0.1.
//!
//! # Features
//! - `zookeeper` (default): `zk://` URLs.
//! - `etcd`: `etcd://` URLs. Building it needs `protoc`.
//! - `cli` (default): the `coordq` command.

// From the top down: each module uses only those after it.
pub mod testing;

mod worker;

mod api;

mod consume;

mod publish;

mod audit;
mod catalog;
mod engine;

mod maintenance;

mod owner;

mod commit;

mod counts;
mod lookup;

mod message;

mod log;

mod context;

mod schema;

mod store;

mod config;

mod base;

#[cfg(test)]
#[path = "../tests/transcripts/mod.rs"]
mod transcripts;

#[cfg(test)]
#[path = "../tests/suite/mod.rs"]
mod suite;

#[cfg(test)]
#[path = "../tests/proof/mod.rs"]
mod proof;

#[cfg(any(test, fuzzing))]
#[path = "../tests/suite/parsers.rs"]
mod parsers;

#[cfg(fuzzing)]
pub use parsers::parse_as_everything;

/// For `.next()` on a [`Subscription`].
#[doc(no_inline)]
pub use futures::StreamExt;

pub use crate::api::{
    AddCron, Adopt, AdoptPreview, Adopted, Amended, Bookmark, Budget, Client, Connect, CronInfo, Delivery, DigestInfo,
    ErrorInfo, Family, FromPayload, Health, Import, Imported, IntoPayload, IntoResult, Job, List, Liveness, MemberInfo,
    MessageInfo, Outcome, Outcomes, Page, Publish, PublishAll, PublishThen, Queue, Raw, Recipe, Stats, Subscribe,
    Subscription, Topic, TopicPublish, TopicPublishAll, Transaction, WorkerInfo,
};
pub use crate::audit::Finding;
pub use crate::base::parse_duration;
pub use crate::base::{Error, ErrorKind, Result};
pub use crate::context::Propagator;
pub use crate::maintenance::{ReapLimits, Reaped};
pub use crate::message::State;
pub use crate::message::parents::MAX_PARENTS;
pub use crate::message::{MAX_PAYLOAD_BYTES, MessageId, Unique};
pub use crate::publish::Receipt;
pub use crate::schema::Rate;
pub use crate::schema::Settings;
pub use crate::store::Space;
pub use crate::worker::{Failure, WorkLog, Worker, shutdown_signal};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;
