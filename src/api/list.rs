//! Looking at messages without claiming them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::time::SystemTime;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::{Queue, Raw};
use crate::codec;
use crate::env::time_from_ms;
use crate::error::Result;
use crate::log::Scan;
use crate::message::{KindHash, Lock, MessageId, Slot, Stored};
use crate::owner::{OwnerRecord, read_records};
use crate::store::{Freshness, Path};
use crate::token::OwnerId;

/// How much is read at once.
const PIECE_MESSAGES: usize = 128;
const PIECE_BYTES: usize = 4 << 20;

/// Where a message is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// Waiting for a consumer.
    Ready,
    /// Claimed by a consumer.
    Running,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ready => "ready",
            Self::Running => "running",
        })
    }
}

/// A message as it was when it was listed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MessageInfo {
    /// The id that the publisher's receipt gave.
    pub id: MessageId,
    /// Where it is in its life.
    pub state: State,
    /// The title that makes it unique.
    pub title: Option<String>,
    /// The kind that routes it.
    pub kind: Option<String>,
    /// From 0 to 9.
    pub priority: u8,
    /// How many times a consumer has died while holding it.
    pub crashes: u32,
    /// By the publisher's clock.
    pub published_at: SystemTime,
    /// The host on which it is running.
    pub host: Option<String>,
    /// The [name](crate::Connect::name) of the client that is running it.
    pub worker: Option<String>,
    /// As stored: for a typed queue, JSON.
    pub payload: Raw,
}

/// A listing about to be made: add filters, then call [`stream`](Self::stream) or await it for a `Vec`.
/// Dropping either has no effect.
#[must_use = "nothing is read until this is streamed or awaited"]
#[derive(Debug)]
pub struct List {
    queue: Queue<()>,
    state: Option<State>,
}

impl<T> Queue<T> {
    /// Lists the messages in the order of delivery. It reads a bucket at a time, so it is not a snapshot of the whole
    /// queue. A message that cannot be read is reported through `tracing` and left out.
    pub fn list(&self) -> List {
        List { queue: self.untyped(), state: None }
    }
}

impl List {
    /// Lists only the messages in this state.
    pub fn state(mut self, state: State) -> Self {
        self.state = Some(state);
        self
    }

    /// The messages, read as they are needed, in constant memory. An error is the last item.
    pub fn stream(self) -> BoxStream<'static, Result<MessageInfo>> {
        let lister = Lister { list: self, scan: None, slots: VecDeque::new(), piece: 1 };
        let pieces = stream::try_unfold(lister, |mut lister| async {
            Ok(lister.next_piece().await?.map(|piece| (stream::iter(piece).map(Ok), lister))) as Result<_>
        });
        pieces.try_flatten().boxed()
    }
}

impl IntoFuture for List {
    type Output = Result<Vec<MessageInfo>>;
    type IntoFuture = futures::future::BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.stream().try_collect())
    }
}

struct Lister {
    list: List,
    /// Locked only to lend it to each try at a read.
    scan: Option<tokio::sync::Mutex<Scan>>,
    slots: VecDeque<(Slot, State)>,
    /// Starts small and grows, for callers that want only the first few.
    piece: usize,
}

impl Lister {
    async fn next_piece(&mut self) -> Result<Option<Vec<MessageInfo>>> {
        while self.slots.is_empty() {
            if !self.turn_page().await? {
                return Ok(None);
            }
        }
        let mut weight = 0;
        let fitting = self.slots.iter().take(self.piece).take_while(|(slot, _)| {
            weight += slot.label.weight();
            weight <= PIECE_BYTES
        });
        let count = fitting.count().max(1);
        let slots: Vec<(Slot, State)> = self.slots.drain(..count).collect();
        self.piece = (self.piece * 8).min(PIECE_MESSAGES);
        self.list.queue.client.context()?.patiently(|| self.read(&slots)).await.map(Some)
    }

    async fn turn_page(&mut self) -> Result<bool> {
        let queue = &self.list.queue;
        let ctx = queue.client.context()?;
        if self.scan.is_none()
            && let Some(generation) = queue.find().await?
        {
            self.scan = ctx.patiently(|| Scan::start(&*ctx.store, generation)).await?.map(tokio::sync::Mutex::new);
        }
        let Some(scan) = &self.scan else { return Ok(false) };
        let Some(page) = ctx.patiently(|| async { scan.lock().await.next_page(&*ctx.store).await }).await? else {
            return Ok(false);
        };
        let kinds: Vec<KindHash> = queue.kinds.iter().map(|kind| KindHash::digest(kind.as_str().as_bytes())).collect();
        for entry in page.entries {
            let state = if entry.is_locked { State::Running } else { State::Ready };
            let slot = Slot::new(&page.bucket, &entry.name).filter(|slot| {
                self.list.state.is_none_or(|wanted| wanted == state)
                    && (kinds.is_empty() || slot.label.kind.is_some_and(|kind| kinds.contains(&kind)))
            });
            self.slots.extend(slot.map(|slot| (slot, state)));
        }
        Ok(true)
    }

    async fn read(&self, slots: &[(Slot, State)]) -> Result<Vec<MessageInfo>> {
        let store = &*self.list.queue.client.engine.ctx.store;
        let parts = |(slot, state): &(Slot, State)| {
            [Some(slot.path.clone()), slot.body(), (*state == State::Running).then(|| slot.lock())]
        };
        let paths: Vec<Path> = slots.iter().flat_map(parts).flatten().collect();
        let mut nodes = store.read_all(&paths, Freshness::Monotonic).await?.into_iter();
        let mut found = Vec::new();
        for listed in slots {
            let [node, body, lock] = parts(listed).map(|path| path.and_then(|path| Some((path, nodes.next()??))));
            let Some(message) = node.and_then(|(_, node)| codec::or_report(Stored::decode(listed.0.clone(), &node)))
            else {
                continue;
            };
            let Some(payload) = codec::or_report(message.payload(body.map(|(_, body)| body))) else { continue };
            let lock = lock.and_then(|(path, lock)| codec::or_report(codec::decode::<Lock>(&path, &lock)));
            found.push((message, Raw(payload), listed.1, lock.map(|lock| OwnerId(lock.owner))));
        }
        let owners: BTreeSet<OwnerId> = found.iter().filter_map(|(.., owner)| *owner).collect();
        let owners: BTreeMap<_, _> = read_records(store, &Vec::from_iter(owners)).await?.into_iter().collect();
        let kinds = &self.list.queue.kinds;
        let infos = found.into_iter().map(|(message, payload, state, owner)| {
            describe(message, payload, state, owner.and_then(|owner| owners.get(&owner)))
        });
        Ok(infos
            .filter(|info| kinds.is_empty() || kinds.iter().any(|k| Some(k.as_str()) == info.kind.as_deref()))
            .collect())
    }
}

fn describe(message: Stored, payload: Raw, state: State, owner: Option<&OwnerRecord>) -> MessageInfo {
    MessageInfo {
        id: message.id(),
        state,
        priority: message.priority().level(),
        crashes: message.record.crashes,
        published_at: time_from_ms(message.record.published_at_ms),
        title: message.record.title,
        kind: message.record.kind,
        host: owner.map(|owner| owner.host.clone()),
        worker: owner.map(|owner| owner.name.clone()).filter(|name| !name.is_empty()),
        payload,
    }
}
