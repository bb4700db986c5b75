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

mod audit;
mod consume;

mod engine;

mod upkeep;

mod owner;

mod lookup;
mod tombstones;

mod message;

mod log;

mod rules;

mod settings;

mod codec;
mod context;
mod crowd;
mod layout;
mod meters;
mod quarantine;
mod space;

mod store;

mod config;
mod name;
mod propagator;
mod rate;
mod security;
mod token;

mod duration;

mod env;
mod error;
mod sync;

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
    MessageInfo, Outcome, Outcomes, Page, Publish, PublishAll, PublishThen, Queue, Raw, Receipt, Recipe, State, Stats,
    Subscribe, Subscription, Topic, TopicPublish, TopicPublishAll, Transaction, WorkerInfo,
};
pub use crate::audit::Finding;
pub use crate::duration::parse_duration;
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::message::{MAX_PARENTS, MAX_PAYLOAD_BYTES, MessageId, Unique};
pub use crate::propagator::Propagator;
pub use crate::rate::Rate;
pub use crate::settings::Settings;
pub use crate::store::Space;
pub use crate::upkeep::{ReapLimits, Reaped};
pub use crate::worker::{Failure, WorkLog, Worker, shutdown_signal};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
struct Guide;
