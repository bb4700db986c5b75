//! Publishing, as the caller sees it.

use std::collections::VecDeque;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Client, IntoPayload, Queue};
use crate::error::{Error, Result};
use crate::message::{Draft, MessageId, Options, Unique, When};
use crate::name::{Name, Priority};

/// Proof that a message is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub(super) id: MessageId,
    pub(super) is_duplicate: bool,
}

impl Receipt {
    /// The message's id. For a duplicate, it is the id of the equal that was there first.
    pub fn id(&self) -> MessageId {
        self.id
    }

    /// Whether nothing was stored because an equal message is there.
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
/// Each outcome means what it does for [`Publish`], and a message that is too large does not stop the others. If the
/// queue is full, the store is out of reach or the future is dropped, the messages up to some point are stored and the
/// rest are not.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct PublishAll(Request);

#[derive(Debug)]
struct Request {
    client: Client,
    queue: Name,
    payloads: Vec<Result<Bytes>>,
    /// Or the first that was wrong.
    options: Result<Options>,
    patience: Duration,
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
        Request {
            client: self.client.clone(),
            queue: self.name.clone(),
            payloads,
            options: Ok(Options::default()),
            patience: Duration::ZERO,
        }
    }
}

impl Request {
    fn set(mut self, apply: impl FnOnce(&mut Options) -> Result<()>) -> Self {
        self.options = self.options.and_then(|mut options| apply(&mut options).map(|()| options));
        self
    }

    async fn send(self) -> Vec<Result<Receipt>> {
        let options = self.options.and_then(Options::checked).map(Arc::new);
        let draft = |payload: Result<Bytes>| Ok(Draft { payload: payload?, options: options.clone()? });
        let mut drafts: VecDeque<Result<Draft>> = self.payloads.into_iter().map(draft).collect();
        let mut outcomes = Vec::new();
        let (mut patience, mut backoff) = (Box::pin(tokio::time::sleep(self.patience)), None);
        while !self.patience.is_zero() {
            // Whatever follows a message that finds the queue full fails with it, so the order is kept.
            let mut tried = self.client.publisher.publish(&self.queue, drafts.clone()).await;
            let is_full = |outcome: &Result<_>| outcome.as_ref().is_err_and(Error::is_for_want_of_room);
            let done = tried.iter().position(is_full).unwrap_or(tried.len());
            let is_rest_unsent =
                tried[done..].iter().zip(drafts.range(done..)).all(|(o, draft)| is_full(o) || draft.is_err());
            let done = if is_rest_unsent { done } else { tried.len() };
            outcomes.extend(tried.drain(..done));
            drafts.drain(..done);
            if done > 0 {
                (patience, backoff) = (Box::pin(tokio::time::sleep(self.patience)), None);
            }
            if drafts.is_empty() {
                break;
            }
            tokio::select! {
                biased;
                () = &mut patience => break,
                () = backoff.get_or_insert_with(|| self.client.engine.ctx.env.backoff()).wait() => {}
            }
        }
        outcomes.extend(self.client.publisher.publish(&self.queue, drafts).await);
        for error in outcomes.iter_mut().filter_map(|outcome| outcome.as_mut().err()) {
            *error = error.clone().during(format_args!("cannot publish to {:?}", self.queue));
        }
        outcomes
    }
}

macro_rules! common_options {
    ($builder:ty) => {
        impl $builder {
            fn with(self, apply: impl FnOnce(&mut Options)) -> Self {
                Self(self.0.set(|options| {
                    apply(options);
                    Ok(())
                }))
            }

            /// Routes the message: a consumer that names kinds takes only those. Any text of 1 to 200 bytes.
            pub fn kind(self, kind: &str) -> Self {
                Self(self.0.set(|options| Name::new("kind", kind).map(|kind| options.kind = Some(kind))))
            }

            /// From 0 to 9, and 4 unless set. Higher goes first.
            pub fn priority(self, priority: u8) -> Self {
                Self(self.0.set(|options| Priority::new(priority).map(|priority| options.priority = priority)))
            }

            /// Adds a header, whose name is 1 to 200 bytes long. There may be 64, of 8 KiB in all.
            pub fn header(self, name: &str, value: &str) -> Self {
                let insert = |options: &mut Options| options.headers.insert(name.to_owned(), value.to_owned());
                Self(self.0.set(|options| Name::new("header name", name).map(|_| drop(insert(options)))))
            }

            /// Schedules it: it becomes ready this long after it is published, and never sooner.
            pub fn delay(self, delay: Duration) -> Self {
                self.with(|options| options.due = Some(When::After(delay)))
            }

            /// Schedules it for this time, by the clock of the consumer that makes it ready.
            pub fn at(self, time: SystemTime) -> Self {
                self.with(|options| options.due = Some(When::At(time)))
            }

            /// If it has not started this long after it is published, it becomes dead when its turn comes.
            pub fn expires_in(self, lifetime: Duration) -> Self {
                self.with(|options| options.expires = Some(When::After(lifetime)))
            }

            /// Like [`expires_in`](Self::expires_in), at this time.
            pub fn expires_at(self, time: SystemTime) -> Self {
                self.with(|options| options.expires = Some(When::At(time)))
            }

            /// How often it may fail before it is dead, in place of the queue's setting.
            pub fn max_attempts(self, attempts: u32) -> Self {
                self.with(|options| options.max_attempts = Some(attempts))
            }

            /// Stores it as held: it waits until someone [lets it go](Queue::unhold).
            pub fn hold(self) -> Self {
                self.with(|options| options.is_held = true)
            }

            /// Keeps it once it is completed, so that its [outcome](Queue::outcome) can be had even with no result.
            pub fn keep(self) -> Self {
                self.with(|options| options.is_kept = true)
            }

            /// Makes it unique by its title or, if it has none, by its kind and payload. While an equal is there,
            /// publishing stores nothing and gives a [duplicate](Receipt::is_duplicate) receipt.
            pub fn unique(self, unique: Unique) -> Self {
                self.with(|options| options.unique = Some(unique))
            }

            /// If it is unique and an equal is there that has not started, deletes that one and stores this.
            pub fn replace(self) -> Self {
                self.with(|options| options.replaces = true)
            }

            /// If the queue or the store is full, waits for room, and fails only after `patience` without any.
            /// Later publishes may go ahead of it meanwhile.
            pub fn wait_for_room(self, patience: Duration) -> Self {
                Self(Request { patience, ..self.0 })
            }
        }
    };
}

common_options!(Publish);
common_options!(PublishAll);

impl Publish {
    /// Names the message, and makes it [unique](Self::unique) in its queue: unless told otherwise, until it is
    /// completed, dead or deleted. Any text of 1 to 200 bytes.
    pub fn title(self, title: &str) -> Self {
        Self(self.0.set(|options| Name::new("title", title).map(|title| options.title = Some(title))))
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
