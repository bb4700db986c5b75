//! Consuming without a worker: one message at a time, or as a stream.

use std::fmt;
use std::future::IntoFuture;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{Stream, StreamExt};

use super::delivery::Delivery;
use crate::api::client::Client;
use crate::api::payload::FromPayload;
use crate::api::queue::Queue;
use crate::base::{ErrorKind, Result};
use crate::consume::{ClaimGuard, Consumer, ConsumerMode, Ending, Selection, Start, Starting, Until, duties};
use crate::maintenance::recover_stamped;

/// A builder for a subscription: add options, then await it. Dropping the future claims nothing.
#[must_use = "nothing happens until this is awaited"]
#[derive(Debug)]
pub struct Subscribe<T> {
    queue: Queue<T>,
    ending: Ending,
}

/// A [`Stream`] of deliveries, which wakes on watches and waits out any outage.
///
/// An error is always the last item: `QueueDestroyed`, `Closed`, or a refusal by the store. While deliveries are settled
/// quickly, the subscription prefetches messages, and it releases them if settling slows down. Dropping the subscription
/// also releases the prefetched messages.
#[must_use = "a subscription claims nothing unless it is polled"]
pub struct Subscription<T> {
    client: Client,
    consumer: Consumer,
    starting: Option<Starting>,
    payload: PhantomData<fn() -> T>,
}

impl<T: FromPayload> Queue<T> {
    /// Claims the next ready message, or returns `None` if there is none. Polling suits programs that run only occasionally:
    /// it also makes due messages ready and recovers the messages of dead clients. If the future is dropped, nothing stays
    /// claimed.
    ///
    /// If a payload is not a `T`, its message is made dead with that reason, and the next message is taken.
    pub async fn poll(&self) -> Result<Option<Delivery<T>>> {
        let ctx = self.client.context()?;
        let poll_once = async {
            let Some(queue) = self.find().await? else { return Ok(None) };
            if let Err(error) = recover_stamped(ctx).await {
                tracing::warn!(%error, "could not check for messages held by dead clients");
            }
            loop {
                let duties =
                    ctx.retry_transient(|| duties::SinglePass::with_sweeping(&self.client.engine, queue)).await?;
                match self.take_one(self.selection(queue), ConsumerMode::Poll).await {
                    Err(error) if error.kind() == ErrorKind::QueueDestroyed => return Ok(None),
                    // The due messages that were made ready so far were of other kinds, and more work remains.
                    Ok(None) if ctx.retry_transient(|| duties.is_worth_repeating()).await? => {}
                    outcome => return outcome,
                }
            }
        };
        // Boxed, because a debug build copies a caller's future on the stack several times.
        ctx.in_time(Box::pin(poll_once)).await?
    }

    /// Like [`poll`](Self::poll), but waits on a watch for up to `wait` if nothing is ready.
    pub async fn poll_timeout(&self, wait: Duration) -> Result<Option<Delivery<T>>> {
        let waited = tokio::time::sleep(wait);
        if let Some(delivery) = self.poll().await? {
            return Ok(Some(delivery));
        }
        tokio::select! {
            biased;
            // An outage must not be mistaken for an empty queue.
            () = waited => self.client.engine.ctx.store.session().borrow().trouble.clone().map_or(Ok(None), |cause| Err(cause.during("the store is out of reach"))),
            outcome = Box::pin(async { self.take_one(self.select().await?, ConsumerMode::LongPoll).await }) => outcome,
        }
    }

    async fn take_one(&self, selection: Selection, mode: ConsumerMode) -> Result<Option<Delivery<T>>> {
        Subscription::start(&self.client, selection, mode, Ending { limit: Some(1), ..Ending::default() })
            .next()
            .await
            .transpose()
    }

    /// Subscribes to the queue, creating the queue if it does not exist.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
    /// # let client = coordq::Client::connect("memory://").await?;
    /// use coordq::StreamExt;
    ///
    /// let numbers = client.queue::<u32>("numbers")?;
    /// numbers.publish_all(&[1, 2, 3]).await.all()?;
    /// let mut deliveries = numbers.subscribe().until_empty().await?;
    /// let mut sum = 0;
    /// while let Some(delivery) = deliveries.next().await {
    ///     let delivery = delivery?;
    ///     sum += delivery.payload();
    ///     delivery.ack().await?;
    /// }
    /// assert_eq!(sum, 6);
    /// # client.close().await }
    /// ```
    pub fn subscribe(&self) -> Subscribe<T> {
        Subscribe { queue: self.clone(), ending: Ending::default() }
    }
}

impl<T> Subscribe<T> {
    /// Ends the stream after `count` deliveries, and never claims more than that.
    pub fn limit(mut self, count: u64) -> Self {
        self.ending.limit = Some(count);
        self
    }

    /// Ends the stream when no message that the subscription could take is ready, running, retrying, or waiting behind a
    /// message in one of those states.
    pub fn until_empty(mut self) -> Self {
        self.ending.until = Some(Until::Empty);
        self
    }
}

impl<T: 'static> IntoFuture for Subscribe<T> {
    type Output = Result<Subscription<T>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { queue, ending } = self;
        Box::pin(async move {
            Ok(Subscription::start(&queue.client, queue.select().await?, ConsumerMode::Registered, ending))
        })
    }
}

impl<T> Subscription<T> {
    fn start(client: &Client, selection: Selection, mode: ConsumerMode, ending: Ending) -> Self {
        let consumer = Consumer::start(&client.engine, vec![selection], mode, ending);
        Self { client: client.clone(), consumer, starting: None, payload: PhantomData }
    }

    /// Stops claiming, and waits until prefetched messages are released and the acks under way have committed. Deliveries
    /// that you still hold stay claimed. Dropping the future is like dropping the subscription.
    pub async fn unsubscribe(self) -> Result<()> {
        if let Some(starting) = self.starting {
            starting.abort();
            let _ = starting.await;
        }
        self.client.engine.ctx.in_time(self.consumer.stop().flushed()).await
    }
}

impl<T: FromPayload> Stream for Subscription<T> {
    type Item = Result<Delivery<T>>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            let claim = match &mut this.starting {
                Some(starting) => {
                    let started = ready!(Pin::new(starting).poll(cx));
                    this.starting = None;
                    started.ok().flatten().and_then(ClaimGuard::unless_expired)
                }
                None => match ready!(this.consumer.poll_next(cx, 1)?).map(ClaimGuard::start) {
                    None => return Poll::Ready(None),
                    Some(Start::Now(claim)) => Some(claim),
                    Some(Start::Soon(starting)) => {
                        this.starting = Some(starting);
                        None
                    }
                },
            };
            if let Some(delivery) = claim.and_then(Delivery::decode) {
                return Poll::Ready(Some(Ok(delivery)));
            }
        }
    }
}

impl<T> fmt::Debug for Subscription<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}
