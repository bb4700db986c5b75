//! The handle to one queue.

use std::fmt;
use std::marker::PhantomData;

use super::client::Client;
use super::payload::Raw;
use crate::base::{Error, Result};
use crate::catalog::{bindings, queues};
use crate::consume::{Selection, SetAside};
use crate::maintenance::empty_trash;
use crate::message::{Kinds, State};
use crate::schema::{Name, QueueId};

/// A handle to a queue whose payloads are `T`. Cheap to clone.
///
/// The queue is created by the first publish, or by the first consumer that waits on it. A queue that does not exist reads
/// as empty, and reading it does not create it.
pub struct Queue<T> {
    pub(crate) client: Client,
    pub(crate) name: Name,
    /// Which kinds consumers of this handle take.
    pub(crate) kinds: Kinds,
    pub(crate) set_aside: SetAside,
    /// The condition on which this handle changes a message by its id.
    pub(super) as_seen: Option<AsSeen>,
    payload: PhantomData<fn(T) -> T>,
}

/// The state in which a person saw some messages, and when. See [`Queue::as_seen`].
#[derive(Clone, Copy)]
pub(super) struct AsSeen {
    pub state: State,
    pub at: std::time::SystemTime,
}

impl Client {
    /// A handle to the queue `name`, whose payloads are `T` as JSON. The queue itself is created on first use.
    ///
    /// # Errors
    /// `InvalidName` unless the name is 1 to 200 bytes long. Any text will do.
    pub fn queue<T>(&self, name: &str) -> Result<Queue<T>> {
        Ok(Queue::new(self.clone(), Name::new("queue name", name)?))
    }

    /// Like [`queue`](Self::queue), for payloads of plain bytes.
    pub fn raw_queue(&self, name: &str) -> Result<Queue<Raw>> {
        self.queue(name)
    }
}

impl<T> Queue<T> {
    pub(super) fn new(client: Client, name: Name) -> Self {
        Self {
            client,
            name,
            as_seen: None,
            kinds: Kinds::default(),
            set_aside: SetAside::default(),
            payload: PhantomData,
        }
    }

    /// The queue's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// A handle that polls, subscribes to, handles and lists only messages of these kinds. Other messages stay ready for
    /// other consumers. If `kinds` is empty, the handle takes every kind.
    ///
    /// # Errors
    /// `InvalidName` unless each kind is 1 to 200 bytes long.
    pub fn only_kinds(&self, kinds: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        let mut queue = Self { as_seen: self.as_seen, ..Self::new(self.client.clone(), self.name.clone()) };
        for kind in kinds {
            queue.kinds.push(Name::new("kind", kind.as_ref())?);
        }
        Ok(queue)
    }

    /// A handle whose changes by id, such as [`delete`](Self::delete), apply only to a message that is in `state` and
    /// entered that state no later than `seen_at`. Any other message is [`Unchanged`](crate::Amended::Unchanged). Use this
    /// handle to act on messages that a person was shown, and that may have changed since.
    pub fn as_seen(&self, state: State, seen_at: std::time::SystemTime) -> Self {
        Self { as_seen: Some(AsSeen { state, at: seen_at }), ..self.clone() }
    }

    /// Removes the queue with all its messages, including running ones, and its schedules and topic bindings. Returns
    /// whether the queue existed. Its subscriptions and workers end with `QueueDestroyed`. A later publish creates a new,
    /// empty queue of the same name.
    ///
    /// The queue disappears atomically, and then its nodes are deleted. If the future is dropped during the deletion, the
    /// next `destroy` of any queue finishes the job.
    pub async fn destroy(&self) -> Result<bool> {
        let ctx = self.client.context()?;
        let found = self.find().await?;
        if let Some(queue) = found {
            let is_alarmed = super::clear_under_alarm::is_alarmed(ctx).await?;
            match is_alarmed {
                true => ctx.retry_transient(|| bindings::warn_if_bound(ctx, &self.name)).await?,
                false => ctx.retry_transient(|| bindings::unbind_from_all(ctx, &self.name)).await?,
            }
            ctx.retry_transient(|| queues::discard(ctx, &self.name, queue, is_alarmed))
                .await
                .map_err(Error::in_doubt)?;
            tracing::info!(queue = ?self.name, "destroyed the queue");
        }
        // The deletion as a whole has no time limit, since the work grows with the size of the queue.
        while let Err(error) = empty_trash(&*ctx.store).await {
            let explain = |error: Error| {
                error.during("the queue is destroyed, but some of its data remains; destroy it again to free the space")
            };
            if !error.is_transient() {
                return Err(explain(error));
            }
            self.find().await.map_err(explain)?;
        }
        Ok(found.is_some())
    }

    pub(super) async fn find(&self) -> Result<Option<QueueId>> {
        let ctx = self.client.context()?;
        ctx.retry_transient(|| queues::find(ctx, &self.name)).await
    }

    pub(crate) async fn find_or_create(&self) -> Result<QueueId> {
        let ctx = self.client.context()?;
        ctx.retry_transient(|| queues::find_or_create(ctx, &self.name)).await
    }

    /// Describes the messages that a consumer of this handle takes. Creates the queue if it does not exist.
    pub(crate) async fn select(&self) -> Result<Selection> {
        let ctx = self.client.context()?;
        Ok(self.selection(ctx.retry_transient(|| queues::find_or_create_for_consumer(ctx, &self.name)).await?))
    }

    pub(super) fn selection(&self, queue: QueueId) -> Selection {
        Selection { name: self.name.clone(), queue, kinds: self.kinds.clone(), set_aside: self.set_aside.clone() }
    }

    /// The same handle, for code that does not care about the payload's type.
    pub(crate) fn untyped(&self) -> Queue<()> {
        self.retyped()
    }

    fn retyped<U>(&self) -> Queue<U> {
        let Self { client, name, kinds, set_aside, as_seen, payload: _ } = self;
        Queue {
            as_seen: *as_seen,
            client: client.clone(),
            name: name.clone(),
            kinds: kinds.clone(),
            set_aside: set_aside.clone(),
            payload: PhantomData,
        }
    }
}

impl<T> Clone for Queue<T> {
    fn clone(&self) -> Self {
        self.retyped()
    }
}

impl<T> fmt::Debug for Queue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("name", &self.name).field("kinds", &self.kinds).finish_non_exhaustive()
    }
}
