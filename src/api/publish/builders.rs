//! The builders for publishing one message or many to a queue.

use std::future::IntoFuture;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::options::{Request, common_options, title_option};
use super::outcomes::Outcomes;
use crate::api::client::Client;
use crate::api::payload::IntoPayload;
use crate::api::queue::Queue;
use crate::base::{Error, Result};
use crate::message::{Draft, MessageId};
use crate::publish::Receipt;
use crate::schema::Name;

/// A builder for publishing one message: add options, then await it.
///
/// `Ok` means that the message is stored, exactly once. After `OutcomeUnknown`, or if the future is dropped, the message may
/// or may not be stored. Every other error means that the message is not stored, and will not be stored later.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct Publish(pub(super) Request);

/// A builder for publishing many messages in order: add options, then await it for one outcome per message.
///
/// Each outcome means what it does for [`Publish`], and a message that is too large does not stop the others. If the queue
/// is full, the store is unreachable or the future is dropped, the messages up to some point are stored and the rest are
/// not.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct PublishAll(pub(super) Request);

impl<T> Queue<T> {
    /// Publishes one message. Publishes that are awaited at the same time share transactions, and those of one client
    /// commit in the order in which they were first polled.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
    /// let client = coordq::Client::connect("memory://").await?;
    /// let greetings = client.raw_queue("greetings")?;
    /// let first = greetings.publish("hello").title("welcome:42").await?;
    /// let second = greetings.publish("hello again").title("welcome:42").await?;
    /// assert!(second.is_duplicate() && second.id() == first.id());
    /// # client.close().await }
    /// ```
    pub fn publish(&self, payload: impl IntoPayload<T>) -> Publish {
        Publish(Request::new(&self.client, &self.name, [payload]))
    }

    /// Publishes many messages, as fast as the store takes them. Gives up when no message has been stored for as long as the
    /// request timeout.
    pub fn publish_all(&self, payloads: impl IntoIterator<Item: IntoPayload<T>>) -> PublishAll {
        PublishAll(Request::new(&self.client, &self.name, payloads))
    }
}

pub(super) async fn send(request: Request) -> Vec<Result<Receipt>> {
    let (publisher, queue) = (request.client.publisher.clone(), request.target.clone());
    request.send("", |drafts| publisher.publish(&queue, drafts)).await
}

macro_rules! queue_options {
    ($builder:ty) => {
        common_options!($builder);

        impl $builder {
            /// Makes the message wait until these messages of the same queue, its *parents*, have completed. Its handler can
            /// then [read their results](crate::Job::parent_results).
            ///
            /// A parent may have completed already. A dead parent keeps the child waiting, and removing a parent makes the
            /// child dead. A child can have up to 20,000 parents, and an id that this queue did not issue is refused. A
            /// child cannot also have a [`key`](Self::key).
            ///
            /// A result can be evicted before the child is published. [`PublishAll::then`] prevents that.
            pub fn after(self, parents: impl IntoIterator<Item = MessageId>) -> Self {
                self.with(|options| options.parents.extend(parents))
            }
        }
    };
}

queue_options!(Publish);
queue_options!(PublishAll);
title_option!(Publish);

impl Publish {
    /// Drops the trace context, for a message that will be published many times, long after the current trace has ended.
    pub(super) fn untraced(mut self) -> Self {
        self.0.trace.clear();
        self
    }

    /// Takes the builder apart, for a caller that stores the message in some other way, such as in a transaction.
    pub(crate) fn into_parts(mut self) -> Result<(Client, Name, Draft)> {
        let draft = self.0.take_drafts().pop_front().unwrap_or_else(|| Err(Error::closed()))?;
        Ok((self.0.client, self.0.target, draft))
    }
}

impl IntoFuture for Publish {
    type Output = Result<Receipt>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        send(self.0).map(|mut outcomes| outcomes.pop().unwrap_or_else(|| Err(Error::closed()))).boxed()
    }
}

impl IntoFuture for PublishAll {
    type Output = Outcomes<Receipt>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        send(self.0).map(Outcomes).boxed()
    }
}
