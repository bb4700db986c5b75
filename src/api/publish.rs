//! Publishing, as the caller sees it.

use std::future::IntoFuture;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Client, IntoPayload, Queue};
use crate::error::{Error, Result};
use crate::message::{Draft, MessageId};
use crate::name::{Name, Priority};

/// Proof that a message is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub(super) id: MessageId,
    pub(super) is_duplicate: bool,
}

impl Receipt {
    /// The message's id. For a duplicate, it is the id of the message that already had the title.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// Whether nothing was stored because another message has the same title.
    pub fn is_duplicate(&self) -> bool {
        self.is_duplicate
    }
}

/// One message about to be published: add options, then await it.
///
/// `Ok` means stored, exactly once. `OutcomeUnknown` means that it may have been, and so does dropping the future.
/// Every other error means that it is not stored, now or later.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct Publish(Request);

/// Many messages about to be published, in order: add options, then await it for one outcome per message.
///
/// Each outcome means what it does for [`Publish`], and one message's failure does not stop the others. If the future
/// is dropped, the messages up to some point are stored and the rest are not.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct PublishAll(Request);

#[derive(Debug)]
struct Request {
    client: Client,
    queue: Name,
    payloads: Vec<Result<Bytes>>,
    /// Everything but the payload, or the first option that was wrong.
    options: Result<Draft>,
}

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
        Publish(self.request([payload]))
    }

    /// Publishes many messages, as fast as the store takes them. It gives up when none has been stored for as long
    /// as the request timeout.
    pub fn publish_all(&self, payloads: impl IntoIterator<Item: IntoPayload<T>>) -> PublishAll {
        PublishAll(self.request(payloads))
    }

    fn request(&self, payloads: impl IntoIterator<Item: IntoPayload<T>>) -> Request {
        let payloads = payloads.into_iter().map(super::payload::sealed::Encode::encode).collect();
        Request { client: self.client.clone(), queue: self.name.clone(), payloads, options: Ok(Draft::default()) }
    }
}

impl Request {
    fn set<V>(mut self, value: Result<V>, apply: impl FnOnce(&mut Draft, V)) -> Self {
        self.options = self.options.and_then(|mut draft| value.map(|value| apply(&mut draft, value)).map(|()| draft));
        self
    }

    async fn send(self) -> Vec<Result<Receipt>> {
        let draft = |payload: Result<Bytes>| Ok(Draft { payload: payload?, ..self.options.clone()? });
        let mut outcomes =
            self.client.publisher.publish(&self.queue, self.payloads.into_iter().map(draft).collect()).await;
        for error in outcomes.iter_mut().filter_map(|outcome| outcome.as_mut().err()) {
            *error = error.clone().during(format_args!("cannot publish to {:?}", self.queue));
        }
        outcomes
    }
}

macro_rules! common_options {
    ($builder:ty) => {
        impl $builder {
            /// Routes the message: a consumer that names kinds takes only those. Any text of 1 to 200 bytes.
            pub fn kind(self, kind: &str) -> Self {
                Self(self.0.set(Name::new("kind", kind), |draft, kind| draft.kind = Some(kind)))
            }

            /// From 0 to 9, and 4 unless set. Higher goes first.
            pub fn priority(self, priority: u8) -> Self {
                Self(self.0.set(Priority::new(priority), |draft, priority| draft.priority = priority))
            }
        }
    };
}

common_options!(Publish);
common_options!(PublishAll);

impl Publish {
    /// Makes the message unique in its queue until it is completed or deleted. Until then, publishing the same title
    /// stores nothing and gives a [duplicate](Receipt::is_duplicate) receipt. Any text of 1 to 200 bytes.
    pub fn title(self, title: &str) -> Self {
        Self(self.0.set(Name::new("title", title), |draft, title| draft.title = Some(title)))
    }
}

impl IntoFuture for Publish {
    type Output = Result<Receipt>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.0.send().map(|mut outcomes| outcomes.pop().unwrap_or_else(|| Err(Error::closed()))).boxed()
    }
}

impl IntoFuture for PublishAll {
    type Output = Vec<Result<Receipt>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.0.send().boxed()
    }
}
