//! All that a queue's `settings` node holds. Claims and settles are conditional on its version, so each goes by the
//! latest of it, and nobody has to read it meanwhile.

use bytes::Bytes;
use prost::Message as _;

use super::codec;
use super::layout::Place;
use super::settings::{Settings, SettingsRecord};
use super::token::QueueId;
use crate::base::Result;
use crate::store::{Freshness, Node, Op, Path, Store, Version};

#[derive(Clone, Debug, Default)]
pub(crate) struct QueueControl {
    pub settings: Settings,
    pub notices: Notices,
    pub version: Version,
    pub commit: u64,
}

/// What coordq keeps there for itself. The numbers leave the settings room to grow.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Notices {
    /// Set once a message has waited for another. From then on, each that ends leaves a note.
    #[prost(bool, tag = "100")]
    pub has_dependents: bool,
    #[prost(message, repeated, tag = "101")]
    pub cancels: Vec<Cancel>,
    /// Set once a message that expires has had the turn on a key. From then on, consumers look out for such.
    #[prost(bool, tag = "102")]
    pub has_expiring_turns: bool,
}

/// Whoever next moves this message must make it dead. A message never has the same name twice, so this then lapses.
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
    /// For the message whose node has that `name` in the bucket at `place`.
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

    /// In Protocol Buffers, joining two messages merges their fields.
    pub(crate) fn encode(&self) -> Bytes {
        [&codec::encode(&SettingsRecord::from(&self.settings))[..], &self.notices.encode_to_vec()].concat().into()
    }

    /// Stores them, if nobody has since they were read.
    pub(crate) fn update(&self, queue: QueueId) -> Op {
        Op::Update { path: queue.settings(), data: self.encode(), version: Some(self.version) }
    }

    /// Why the message whose node has this name was cancelled while it ran, if it was.
    pub(crate) fn cancel_of(&self, name: &str) -> Option<&str> {
        self.notices.cancels.iter().find(|cancel| cancel.name == name).map(|cancel| cancel.reason.as_str())
    }
}
