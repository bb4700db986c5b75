//! Looking at messages without claiming them.

use std::ops::{Bound, RangeBounds};
use std::time::SystemTime;

use futures::future::{BoxFuture, ready};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use super::walk::Walk;
use super::{Client, MessageInfo, Queue, State, info};
use crate::codec::unless_unreadable;
use crate::error::Result;
use crate::lookup::{Located, locate};
use crate::message::MessageId;
use crate::name::Name;

type Times = (Bound<SystemTime>, Bound<SystemTime>);

/// A query about to be made: add filters, then call [`stream`](Self::stream) or await it for a `Vec`.
/// Dropping either has no effect.
///
/// Ready and running messages come first, in the order of delivery, and then each other state in the order in which
/// they entered it. It reads a bucket at a time, so it is not a snapshot: a message that moves meanwhile may be missed
/// or come twice. The state and the kind narrow what is read; the other filters are applied to that.
#[must_use = "nothing is read until this is streamed or awaited"]
#[derive(Debug)]
pub struct List {
    client: Client,
    /// `None` means all.
    queue: Option<Name>,
    kinds: Result<Vec<Name>>,
    state: Option<State>,
    filters: Vec<Filter>,
}

#[derive(Debug)]
enum Filter {
    Host(String),
    Worker(String),
    HasErrors(bool),
    Field(String, Value),
    Published(Times),
    Started(Times),
    Ended(Times),
}

impl Client {
    /// Lists the messages of all queues, in the order of the queues' names.
    pub fn list(&self) -> List {
        List { client: self.clone(), queue: None, kinds: Ok(Vec::new()), state: None, filters: Vec::new() }
    }
}

impl<T> Queue<T> {
    /// Lists the queue's messages. One that cannot be read is reported through `tracing` and left out.
    pub fn list(&self) -> List {
        List { queue: Some(self.name.clone()), kinds: Ok(self.kinds.clone()), ..self.client.list() }
    }

    /// The message with this id, at about the same cost at any backlog. Dropping the future has no effect.
    pub async fn get(&self, id: MessageId) -> Result<Option<MessageInfo>> {
        Ok(self.get_with_place(id).await?.map(|(info, _)| info))
    }

    pub(super) async fn get_with_place(&self, id: MessageId) -> Result<Option<(MessageInfo, Located)>> {
        let ctx = self.client.context()?;
        let Some(queue) = self.find().await? else { return Ok(None) };
        let get = || async {
            let mut unread = None;
            while let Some(found) = locate(&*ctx.store, queue, id).await? {
                let slot = (found.message.slot.clone(), State::of(found.message.log(), found.is_locked));
                if let Some(info) = info::read(&*ctx.store, &self.name, &[slot]).await?.pop() {
                    return Ok(Some((info, found)));
                }
                // Either it has moved on, or this is the second time at the same place.
                if unread.replace(found.message.slot.path.clone()).as_ref() == Some(&found.message.slot.path) {
                    return Err(crate::codec::unreadable(&found.message.slot.path, "its body is missing or damaged"));
                }
            }
            Ok(None)
        };
        ctx.patiently(get).await
    }
}

impl List {
    /// Only those in this state.
    pub fn state(self, state: State) -> Self {
        Self { state: Some(state), ..self }
    }

    /// Only those of this kind, or of any of the kinds if called more than once.
    pub fn kind(self, kind: &str) -> Self {
        let kinds = self.kinds.and_then(|kinds| Ok([kinds, vec![Name::new("kind", kind)?]].concat()));
        Self { kinds, ..self }
    }

    /// Only those whose present or last run was on this host.
    pub fn host(self, host: &str) -> Self {
        self.filter(Filter::Host(host.to_owned()))
    }

    /// Only those whose present or last run was by the client of this [name](crate::Connect::name).
    pub fn worker(self, worker: &str) -> Self {
        self.filter(Filter::Worker(worker.to_owned()))
    }

    /// Only those that have met an error, or only those that have not.
    pub fn has_errors(self, has_errors: bool) -> Self {
        self.filter(Filter::HasErrors(has_errors))
    }

    /// Only those in which this field has this value. The merged fields are looked at first, and then the payload, if
    /// that is a JSON object. A name that begins with `/` is a JSON Pointer, such as `/customer/country`.
    pub fn field(self, name: &str, value: impl Into<Value>) -> Self {
        self.filter(Filter::Field(name.to_owned(), value.into()))
    }

    /// Only those published at these times.
    pub fn published(self, times: impl RangeBounds<SystemTime>) -> Self {
        self.filter(Filter::Published(bounds(times)))
    }

    /// Only those whose present or last run began at these times.
    pub fn started(self, times: impl RangeBounds<SystemTime>) -> Self {
        self.filter(Filter::Started(bounds(times)))
    }

    /// Only those that [ended](MessageInfo::ended_at) at these times.
    pub fn ended(self, times: impl RangeBounds<SystemTime>) -> Self {
        self.filter(Filter::Ended(bounds(times)))
    }

    fn filter(mut self, filter: Filter) -> Self {
        self.filters.push(filter);
        self
    }

    /// The messages, read as they are needed, in constant memory.
    pub fn stream(self) -> BoxStream<'static, Result<MessageInfo>> {
        let Self { client, queue, kinds, state, filters } = self;
        let is_of_all = queue.is_none();
        let walks = async move {
            let names = match queue {
                Some(name) => vec![name.as_str().to_owned()],
                None => client.queue_names().await?,
            };
            let kinds = kinds?;
            let walk = move |name: String| -> Result<Walk> {
                Ok(Walk::new(client.queue(&name)?.only_kinds(kinds.iter().map(Name::as_str))?, state))
            };
            Ok(stream::iter(names).map(walk)) as Result<_>
        };
        let pieces =
            stream::once(walks).try_flatten().map_ok(|walk| stream::try_unfold(walk, read_piece)).try_flatten();
        let pieces = pieces
            .map(move |piece| if is_of_all { unless_unreadable(piece).map(Option::unwrap_or_default) } else { piece });
        let messages = pieces.map_ok(|piece| stream::iter(piece).map(Ok)).try_flatten();
        messages.try_filter(move |info| ready(filters.iter().all(|filter| filter.passes(info)))).boxed()
    }
}

async fn read_piece(mut walk: Walk) -> Result<Option<(Vec<MessageInfo>, Walk)>> {
    let Some(slots) = walk.next_piece().await? else { return Ok(None) };
    let ctx = walk.queue.client.context()?;
    let mut piece = ctx.patiently(|| info::read(&*ctx.store, &walk.queue.name, &slots)).await?;
    piece.retain(|info| walk.queue.takes_kind(info.kind.as_deref()));
    Ok(Some((piece, walk)))
}

fn bounds(times: impl RangeBounds<SystemTime>) -> Times {
    (times.start_bound().cloned(), times.end_bound().cloned())
}

impl Filter {
    fn passes(&self, info: &MessageInfo) -> bool {
        match self {
            Self::Host(host) => info.host.as_ref() == Some(host),
            Self::Worker(worker) => info.worker.as_ref() == Some(worker),
            Self::HasErrors(has_errors) => info.errors.is_empty() != *has_errors,
            Self::Field(name, value) => {
                let find = |object: Value| {
                    if name.starts_with('/') { object.pointer(name) } else { object.get(name) }.cloned()
                };
                let in_payload = || find(serde_json::from_slice(&info.payload).ok()?);
                find(info.fields.clone().into()).or_else(in_payload).as_ref() == Some(value)
            }
            Self::Published(times) => times.contains(&info.published_at),
            Self::Started(times) => info.started_at.is_some_and(|time| times.contains(&time)),
            Self::Ended(times) => info.ended_at.is_some_and(|time| times.contains(&time)),
        }
    }
}

impl IntoFuture for List {
    type Output = Result<Vec<MessageInfo>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.stream().try_collect())
    }
}
