//! A queue's control, which is everything in its `settings` node.
//!
//! Claims and settles are conditional on the node's version. So each of them follows the latest control, and no client
//! has to poll the node.

use bytes::Bytes;
use prost::Message as _;

use super::codec;
use super::layout::Place;
use super::settings::{Settings, SettingsRecord};
use super::token::QueueId;
use crate::base::Result;
use crate::store::{Freshness, Node, Op, Path, Store, Version};

/// A queue's settings and notices, with the version and commit number at which they were read.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueueControl {
    pub settings: Settings,
    pub notices: Notices,
    pub version: Version,
    pub commit: u64,
}

/// What coordq keeps for its own use in the `settings` node. The field numbers start at 100, so that more settings can be
/// added below them.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Notices {
    /// Set once any message has waited for a parent. From then on, every message that ends leaves a finished event.
    #[prost(bool, tag = "100")]
    pub has_dependents: bool,
    #[prost(message, repeated, tag = "101")]
    pub cancels: Vec<Cancel>,
    /// Set once any message with an expiry has had the turn on a key. From then on, consumers look for such messages.
    #[prost(bool, tag = "102")]
    pub has_expiring_turns: bool,
}

/// A notice that a running message is cancelled: the next client to move the message must make it dead. A message never
/// has the same name twice, so the notice lapses once the message has moved.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Cancel {
    #[prost(string, tag = "1")]
    place_text: String,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(string, tag = "3")]
    reason: String,
}

impl Cancel {
    /// A notice for the message whose node is called `name`, in the bucket at `place`.
    pub(crate) fn new(place: Place, name: &str, reason: String) -> Self {
        Self { place_text: place.to_string(), name: name.to_owned(), reason }
    }

    /// The path of the message's node. `None` if the stored place is damaged.
    pub(crate) fn message(&self, queue: QueueId) -> Option<Path> {
        Some(queue.bucket(Place::parse(&self.place_text)?).messages.join(&self.name))
    }
}

impl QueueControl {
    /// `None` means that the queue was destroyed.
    pub(crate) async fn read(store: &(dyn Store + 'static), queue: QueueId) -> Result<Option<Self>> {
        store.read(&queue.settings(), Freshness::Monotonic).await?.map(|node| Self::decode(queue, &node)).transpose()
    }

    pub(crate) fn decode(queue: QueueId, node: &Node) -> Result<Self> {
        let path = queue.settings();
        let settings = codec::decode::<SettingsRecord>(&path, node)?;
        let settings = settings.try_into().map_err(|cause| codec::unreadable(&path, cause))?;
        Ok(Self { settings, notices: codec::decode(&path, node)?, version: node.version, commit: node.commit })
    }

    /// Encodes the settings and the notices as one record. In Protocol Buffers, joining two encoded messages merges their
    /// fields.
    pub(crate) fn encode(&self) -> Bytes {
        [&codec::encode(&SettingsRecord::from(&self.settings))[..], &self.notices.encode_to_vec()].concat().into()
    }

    /// The step that stores this control, on condition that the node has not changed since it was read.
    pub(crate) fn update(&self, queue: QueueId) -> Op {
        Op::Update { path: queue.settings(), data: self.encode(), version: Some(self.version) }
    }

    /// The reason for cancelling the running message whose node is called `name`. `None` if that message is not
    /// cancelled.
    pub(crate) fn cancel_of(&self, name: &str) -> Option<&str> {
        self.notices.cancels.iter().find(|cancel| cancel.name == name).map(|cancel| cancel.reason.as_str())
    }
}
