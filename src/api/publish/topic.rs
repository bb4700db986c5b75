//! Topics: one publish that reaches several queues.

use std::collections::BTreeMap;
use std::fmt;
use std::future::IntoFuture;
use std::marker::PhantomData;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::sync::oneshot;

use super::options::{Request, common_options, title_option};
use super::outcomes::Outcomes;
use crate::api::client::Client;
use crate::api::payload::IntoPayload;
use crate::api::queue::Queue;
use crate::base::{Error, Result, answered};
use crate::catalog::bindings::{self, Bindings};
use crate::message::Draft;
use crate::publish::{FanoutMessage, Receipt, Receipts};
use crate::schema::Name;

/// A handle to a topic whose payloads are `T`. A publish to a topic is atomic: every bound queue gets its own copy of the
/// message, or none does. Cheap to clone.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
/// let client = coordq::Client::connect("memory://").await?;
/// let signups = client.topic::<String>("signups")?;
/// signups.bind(&client.queue("emails")?).await?;
/// signups.bind(&client.queue("billing")?).await?;
///
/// let receipts = signups.publish(&"ops@example.com".to_owned()).await?;
/// assert!(receipts.keys().eq(["billing", "emails"]));
/// # client.close().await }
/// ```
pub struct Topic<T> {
    client: Client,
    name: Name,
    payload: PhantomData<fn(T) -> T>,
}

/// A builder for publishing one message to a topic: add options, then await it for a receipt from each queue, by name.
///
/// The outcome means what it does for [`Publish`](crate::Publish), for all the queues together. If one queue is full, no
/// queue gets the message. A message with a title is a duplicate only in the queues that already have that title.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct TopicPublish(Request);

/// A builder for publishing many messages to a topic in order: add options, then await it for one outcome per message.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct TopicPublishAll(Request);

impl Client {
    /// A handle to the topic `name`, which exists for as long as a queue is bound to it. Use [`Raw`](crate::Raw) for bytes.
    ///
    /// # Errors
    /// `InvalidName` unless the name is 1 to 200 bytes long.
    pub fn topic<T>(&self, name: &str) -> Result<Topic<T>> {
        Ok(Topic { client: self.clone(), name: Name::new("topic name", name)?, payload: PhantomData })
    }

    /// The names of all topics, sorted. Dropping the future has no effect.
    pub async fn topic_names(&self) -> Result<Vec<String>> {
        let ctx = self.context()?;
        Ok(ctx.retry_transient(|| bindings::topics(ctx)).await?.iter().map(|name| name.as_str().to_owned()).collect())
    }
}

impl<T> Topic<T> {
    /// The topic's name.
    pub fn name(&self) -> &str {
        self.name.as_str()
    }

    /// Binds a queue to the topic, creating the queue if it does not exist. Returns `false` if the queue was bound already.
    /// The queue gets every publish that commits afterwards, until it is unbound or destroyed. If the future is dropped, the
    /// queue may or may not be bound.
    ///
    /// # Errors
    /// `TooLarge` if the topic has 32 queues.
    pub async fn bind(&self, queue: &Queue<T>) -> Result<bool> {
        self.client.raw_queue(queue.name())?.find_or_create().await?;
        self.set(queue, true).await
    }

    /// Undoes [`bind`](Self::bind), and returns whether the queue was bound. The queue keeps its messages.
    pub async fn unbind(&self, queue: &Queue<T>) -> Result<bool> {
        self.set(queue, false).await
    }

    async fn set(&self, queue: &Queue<T>, is_bound: bool) -> Result<bool> {
        let ctx = self.client.context()?;
        ctx.retry_transient(|| bindings::set(ctx, &self.name, &queue.name, is_bound)).await.map_err(Error::in_doubt)
    }

    /// The names of the bound queues, sorted. Dropping the future has no effect.
    pub async fn queues(&self) -> Result<Vec<String>> {
        let ctx = self.client.context()?;
        let Bindings { queues, .. } = ctx.retry_transient(|| Bindings::read(ctx, &self.name)).await?;
        Ok(queues.iter().map(|queue| queue.as_str().to_owned()).collect())
    }

    /// Publishes one message. A client's publishes to topics commit in the order in which they were first polled, and
    /// those that are awaited at the same time share transactions.
    ///
    /// The publish fails with `Unbound` if the topic has no queue, and with `TooLarge` if the copies do not fit in one
    /// transaction.
    pub fn publish(&self, payload: impl IntoPayload<T>) -> TopicPublish {
        TopicPublish(Request::new(&self.client, &self.name, [payload]))
    }

    /// Publishes many messages, each as [`publish`](Self::publish) does.
    pub fn publish_all(&self, payloads: impl IntoIterator<Item: IntoPayload<T>>) -> TopicPublishAll {
        TopicPublishAll(Request::new(&self.client, &self.name, payloads))
    }
}

async fn send(request: Request) -> Vec<Result<Receipts>> {
    let (client, topic, allows_unbound) = (request.client.clone(), request.target.clone(), request.allows_unbound);
    let submit = |drafts: std::collections::VecDeque<Result<Draft>>| {
        let (failure, mut items) = (Arc::default(), Vec::new());
        let item = |draft: Result<Draft>| {
            let (draft, (reply, outcome)) = (client.engine.ensure_open().and(draft)?, oneshot::channel());
            items.push(FanoutMessage {
                topic: topic.clone(),
                draft,
                allows_unbound,
                failure: Arc::clone(&failure),
                reply,
            });
            Ok(outcome)
        };
        let outcomes: Vec<Result<_>> = drafts.into_iter().map(item).collect();
        client.fanout.submit(items);
        join_all(outcomes.into_iter().map(move |outcome| async move {
            answered(outcome?).await.unwrap_or_else(|_| Err(Error::runtime_stopped()))
        }))
    };
    request.send("the topic ", submit).await
}

macro_rules! topic_options {
    ($builder:ty) => {
        common_options!($builder);

        impl $builder {
            /// Succeeds with no receipts if no queue is bound.
            pub fn allow_unbound(self) -> Self {
                Self(Request { allows_unbound: true, ..self.0 })
            }
        }
    };
}

topic_options!(TopicPublish);
topic_options!(TopicPublishAll);
title_option!(TopicPublish);

impl IntoFuture for TopicPublish {
    type Output = Result<BTreeMap<String, Receipt>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        send(self.0).map(|mut outcomes| outcomes.pop().unwrap_or_else(|| Err(Error::closed()))).boxed()
    }
}

impl IntoFuture for TopicPublishAll {
    type Output = Outcomes<BTreeMap<String, Receipt>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        send(self.0).map(Outcomes).boxed()
    }
}

impl<T> Clone for Topic<T> {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), name: self.name.clone(), payload: PhantomData }
    }
}

impl<T> fmt::Debug for Topic<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Topic").field("name", &self.name).finish_non_exhaustive()
    }
}
