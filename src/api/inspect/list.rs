//! Looking at messages without claiming them.

use std::ops::{Bound, RangeBounds};
use std::time::SystemTime;

use futures::future::{BoxFuture, ready};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;

use super::info::MessageInfo;
use super::reading;
use super::walk::Walk;
use crate::api::client::Client;
use crate::api::queue::Queue;
use crate::base::env::time_from_ms;
use crate::base::{Error, Result};
use crate::lookup::{Located, locate};
use crate::message::{Kinds, MessageId, State, Stored};
use crate::schema::Name;
use crate::schema::codec::unless_unreadable;

type Times = (Bound<SystemTime>, Bound<SystemTime>);

/// A query for messages: add filters, then call [`stream`](Self::stream) or await the query for a `Vec`. Dropping the stream
/// or the future has no effect. [`retry`](Self::retry), [`delete`](Self::delete) and similar methods change the messages
/// that the query finds.
///
/// Ready and running messages come first, in the order of delivery. The messages of each other state follow, in the order in
/// which they entered that state. The query reads in batches, so it is not a snapshot: a message that moves meanwhile may be
/// missed or listed twice. Filtering by state or kind reduces how much is read. The other filters are applied after reading.
#[must_use = "nothing is read until this is streamed or awaited"]
#[derive(Debug)]
pub struct List {
    pub(crate) client: Client,
    /// `None` means all queues.
    queue: Option<Name>,
    /// The kinds that the queue's handle takes. `kinds` must stay within these.
    allowed: Kinds,
    kinds: Result<Kinds>,
    /// Empty means all states.
    pub(crate) states: Vec<State>,
    pub(crate) filters: Filters,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Filters(Vec<Filter>);

#[derive(Clone, Debug)]
enum Filter {
    Key(String),
    BlocksKey,
    Host(String),
    Worker(String),
    HasErrors(bool),
    ErrorContains(String),
    Field(String, Value),
    Published(Times),
    Entered(Times),
    Started(Times),
    Ended(Times),
}

impl Client {
    /// Lists the messages of all queues, in the order of the queues' names.
    pub fn list(&self) -> List {
        List {
            client: self.clone(),
            queue: None,
            allowed: Kinds::default(),
            kinds: Ok(Kinds::default()),
            states: Vec::new(),
            filters: Filters::default(),
        }
    }
}

impl<T> Queue<T> {
    /// Lists the queue's messages. A message that cannot be read is reported through `tracing` and left out.
    pub fn list(&self) -> List {
        List { queue: Some(self.name.clone()), allowed: self.kinds.clone(), ..self.client.list() }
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
                let address = (found.message.address.clone(), State::of(found.message.log(), found.is_locked));
                if let Some(info) = reading::read(&*ctx.store, &self.name, &[address]).await?.pop() {
                    return Ok(Some((info, found)));
                }
                // The message may have moved since it was located. Failing twice at the same address means damage.
                if unread.replace(found.message.address.path.clone()).as_ref() == Some(&found.message.address.path) {
                    return Err(crate::schema::codec::unreadable(
                        &found.message.address.path,
                        "its body is missing or damaged",
                    ));
                }
            }
            Ok(None)
        };
        ctx.retry_transient(get).await
    }
}

impl List {
    /// Only messages in this state, or in any of the states if called more than once.
    pub fn state(mut self, state: State) -> Self {
        self.states.push(state);
        self
    }

    /// Only messages of this kind, or of any of the kinds if called more than once. It is an error to name a kind that the
    /// queue's handle does not take.
    pub fn kind(self, kind: &str) -> Self {
        if !self.allowed.take(Some(kind)) {
            let error = Error::invalid(format_args!("this handle of the queue does not take the kind {kind:?}"));
            return Self { kinds: Err(error), ..self };
        }
        let kinds =
            self.kinds.and_then(|mut kinds| Name::new("kind", kind).map(|kind| kinds.push(kind)).map(|()| kinds));
        Self { kinds, ..self }
    }

    /// Only messages with this key.
    pub fn key(self, key: &str) -> Self {
        self.filter(Filter::Key(key.to_owned()))
    }

    /// Only dead messages that [block their keys](MessageInfo::blocks_key).
    pub fn blocking(mut self) -> Self {
        self.states.extend(self.states.is_empty().then_some(State::Dead));
        self.filter(Filter::BlocksKey)
    }

    /// Only messages whose present or last run was on this host.
    pub fn host(self, host: &str) -> Self {
        self.filter(Filter::Host(host.to_owned()))
    }

    /// Only messages whose present or last run was by a client with this [name](crate::Connect::name).
    pub fn worker(self, worker: &str) -> Self {
        self.filter(Filter::Worker(worker.to_owned()))
    }

    /// Only messages that have a recorded error or, with `false`, only messages that have none.
    pub fn has_errors(self, has_errors: bool) -> Self {
        self.filter(Filter::HasErrors(has_errors))
    }

    /// Only messages whose last error contains this text.
    pub fn error_contains(self, text: &str) -> Self {
        self.filter(Filter::ErrorContains(text.to_owned()))
    }

    /// Only messages in which this field has this value. The field is looked for in the merged fields first, and then in the
    /// payload, if the payload is a JSON object. A name that begins with `/` is a JSON Pointer, such as `/customer/country`.
    pub fn field(self, name: &str, value: impl Into<Value>) -> Self {
        self.filter(Filter::Field(name.to_owned(), value.into()))
    }

    /// Only messages published within these times.
    pub fn published(self, times: impl RangeBounds<SystemTime>) -> Self {
        self.filter(Filter::Published(bounds(times)))
    }

    /// Only messages that entered their present state within these times. When you ask a person to confirm a change, use
    /// this filter to leave out the messages that arrived after the question.
    pub fn entered(self, times: impl RangeBounds<SystemTime>) -> Self {
        self.filter(Filter::Entered(bounds(times)))
    }

    /// Only messages whose present or last run began within these times.
    pub fn started(self, times: impl RangeBounds<SystemTime>) -> Self {
        self.filter(Filter::Started(bounds(times)))
    }

    /// Only messages that [ended](MessageInfo::ended_at) within these times.
    pub fn ended(self, times: impl RangeBounds<SystemTime>) -> Self {
        self.filter(Filter::Ended(bounds(times)))
    }

    fn filter(mut self, filter: Filter) -> Self {
        self.filters.0.push(filter);
        self
    }

    pub(super) fn is_of_all(&self) -> bool {
        self.queue.is_none()
    }

    /// A handle to each queue that the query covers, restricted to the query's kinds.
    pub(crate) fn queues(self) -> BoxStream<'static, Result<Queue<()>>> {
        let Self { client, queue, allowed, kinds, .. } = self;
        let handles = async move {
            let names = match queue {
                Some(name) => vec![name.as_str().to_owned()],
                None => client.queue_names().await?,
            };
            let kinds = kinds.map(|kinds| if kinds.are_all() { allowed } else { kinds })?;
            let handle = move |name: String| {
                let mut queue = client.queue(&name)?;
                queue.kinds = kinds.clone();
                Ok(queue)
            };
            Ok(stream::iter(names).map(handle)) as Result<_>
        };
        stream::once(handles).try_flatten().boxed()
    }

    /// The messages, read as they are needed, in constant memory.
    pub fn stream(self) -> BoxStream<'static, Result<MessageInfo>> {
        let (states, filters, is_of_all) = (self.states.clone(), self.filters.clone(), self.is_of_all());
        let pieces = self
            .queues()
            .map_ok(move |queue| stream::try_unfold(Walk::new(queue, states.clone()), read_piece))
            .try_flatten();
        let pieces = pieces
            .map(move |piece| if is_of_all { unless_unreadable(piece).map(Option::unwrap_or_default) } else { piece });
        let messages = pieces.map_ok(|piece| stream::iter(piece).map(Ok)).try_flatten();
        messages.try_filter(move |info| ready(filters.pass(info))).boxed()
    }
}

async fn read_piece(mut walk: Walk) -> Result<Option<(Vec<MessageInfo>, Walk)>> {
    let Some(addresses) = walk.next_piece().await? else { return Ok(None) };
    let ctx = walk.queue.client.context()?;
    let mut piece = ctx.retry_transient(|| reading::read(&*ctx.store, &walk.queue.name, &addresses)).await?;
    piece.retain(|info| walk.queue.kinds.take(info.kind.as_deref()));
    Ok(Some((piece, walk)))
}

fn bounds(times: impl RangeBounds<SystemTime>) -> Times {
    (times.start_bound().cloned(), times.end_bound().cloned())
}

impl Filters {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether [`pass_stored`](Self::pass_stored) applies all the filters, so that no payload has to be read.
    pub(crate) fn go_by_headers(&self) -> bool {
        self.0.iter().all(|filter| matches!(filter, Filter::Entered(_)))
    }

    /// Whether the message passes the filters that need only its own node. The other filters are ignored.
    pub(crate) fn pass_stored(&self, message: &Stored) -> bool {
        let entered = time_from_ms(message.record.entered_at_ms());
        self.0.iter().all(|filter| !matches!(filter, Filter::Entered(times) if !times.contains(&entered)))
    }

    pub(crate) fn pass(&self, info: &MessageInfo) -> bool {
        self.0.iter().all(|filter| filter.passes(info))
    }
}

impl Filter {
    fn passes(&self, info: &MessageInfo) -> bool {
        match self {
            Self::Key(key) => info.key.as_ref() == Some(key),
            Self::BlocksKey => info.blocks_key,
            Self::Host(host) => info.host.as_ref() == Some(host),
            Self::Worker(worker) => info.worker.as_ref() == Some(worker),
            Self::HasErrors(has_errors) => info.errors.is_empty() != *has_errors,
            Self::ErrorContains(text) => info.errors.last().is_some_and(|error| error.text.contains(text)),
            Self::Field(name, value) => {
                let find = |object: Value| {
                    if name.starts_with('/') { object.pointer(name) } else { object.get(name) }.cloned()
                };
                let in_payload = || find(serde_json::from_slice(&info.payload).ok()?);
                find(info.fields.clone().into()).or_else(in_payload).as_ref() == Some(value)
            }
            Self::Published(times) => times.contains(&info.published_at),
            Self::Entered(times) => times.contains(&info.entered_at),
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
