//! The `Worker` builder: its handlers, its options, and the methods that run it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::failure::Failure;
use super::plan::{Handler, Pace, Route, StopRule, WorkLog};
use super::run::WorkerRun;
use crate::api::{Client, FromPayload, IntoResult, Job, Queue, completion};
use crate::base::{Error, ErrorKind, Result};
use crate::consume::{Consumer, ConsumerMode, Ending, Selection, Until};

const QUEUES_AT_ONCE: usize = 16;

/// A consumer that runs handlers on the messages of one or more queues. The queues share the worker's slots fairly.
///
/// A handler that returns `Ok` completes its message, with the value as the message's [result](IntoResult). A handler that
/// returns a [`Failure`], panics or runs out of time has failed. A handler is cancelled, by dropping its future, when its
/// claim is in doubt or someone [cancels](Queue::cancel) its message.
///
/// If a message has been through a crash, and one more crash would make it dead, the worker runs that message alone. So a
/// message that kills its process becomes dead, and the messages that ran beside it do not.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
/// use coordq::{Client, Job};
///
/// let client = Client::connect("memory://").await?;
/// let ports = client.queue::<String>("ports")?;
/// ports.publish(&"8080".to_owned()).await?;
///
/// let log = client
///     .worker()
///     .handle(&ports, |job: Job<String>| async move {
///         let port: u16 = job.payload().parse()?;
///         println!("{port}");
///         Ok(())
///     })
///     .concurrency(8)
///     .run_until_empty()
///     .await?;
/// assert_eq!((log.processed, log.failed), (1, 0));
/// # client.close().await }
/// ```
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    client: Client,
    routes: Result<Vec<Route>>,
    pace: Pace,
    rule: Option<StopRule>,
    ending: Ending,
}

impl Client {
    /// A worker with no handlers yet, that runs one message at a time.
    pub fn worker(&self) -> Worker {
        Worker {
            client: self.clone(),
            routes: Ok(Vec::new()),
            pace: Pace {
                slots: 1,
                pause: Duration::ZERO,
                timeout: None,
                backoff: None,
                shutdown_timeout: Duration::from_secs(25),
            },
            rule: None,
            ending: Ending::default(),
        }
    }
}

impl Worker {
    /// Runs `handler` on the messages of `queue`, except for the kinds that have a handler of their own.
    pub fn handle<T, H, F, R>(mut self, queue: &Queue<T>, handler: H) -> Self
    where
        T: FromPayload + Send + 'static,
        H: Fn(Job<T>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
        R: IntoResult,
    {
        let handler = Arc::new(handler);
        let handler: Handler = Arc::new(move |claim| {
            let ((job, claim), handler) = (Job::decode(claim)?, handler.clone());
            // Called inside the future, so that a panic before its first await is caught too.
            Some((claim, async move { handler(job).await.map(|result| completion(result).0) }.boxed()))
        });
        let route = Route { queue: queue.untyped(), handler };
        self.routes = self.routes.and_then(|mut routes| {
            route.check(&self.client, &routes)?;
            routes.push(route);
            Ok(routes)
        });
        self
    }

    /// Runs `handler` on the messages of one kind in `queue`.
    pub fn handle_kind<T, H, F, R>(self, queue: &Queue<T>, kind: &str, handler: H) -> Self
    where
        T: FromPayload + Send + 'static,
        H: Fn(Job<T>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<R, Failure>> + Send + 'static,
        R: IntoResult,
    {
        match queue.only_kinds([kind]) {
            Ok(queue) => self.handle(&queue, handler),
            Err(error) => Self { routes: Err(error), ..self },
        }
    }

    /// How many handlers may run at once, each as a task of its own. With 1, the default, they run in order.
    pub fn concurrency(mut self, slots: usize) -> Self {
        self.pace.slots = slots;
        self
    }

    /// Limits how long each run of a handler may take. A handler that takes longer is cancelled, and counts as failed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.pace.timeout = Some(timeout);
        self
    }

    /// Sets a fixed wait before a failed message is retried, in place of the queue's growing back-off.
    pub fn backoff(mut self, backoff: Duration) -> Self {
        self.pace.backoff = Some(backoff);
        self
    }

    /// How long each slot rests after a message, before it takes the next.
    pub fn pause_between(mut self, pause: Duration) -> Self {
        (self.pace.pause, self.ending.is_paced) = (pause, !pause.is_zero());
        self
    }

    /// How long running handlers get to finish once the worker is told to stop: 25 s unless set.
    /// Then they are cancelled and their messages released.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.pace.shutdown_timeout = timeout;
        self
    }

    /// Also stops after `count` messages, and never claims more than that.
    pub fn limit(mut self, count: u64) -> Self {
        self.ending.limit = Some(count);
        self
    }

    /// Also stops when no message that the worker could take is ready, running, retrying, or waiting behind a message in one
    /// of those states. Messages that are running in other workers count too.
    pub fn stop_when_empty(mut self) -> Self {
        self.ending.until = Some(Until::Empty);
        self
    }

    /// Also stops when the worker has nothing to do right now, whatever is running elsewhere.
    pub fn stop_when_idle(mut self) -> Self {
        self.ending.until = Some(Until::Idle);
        self
    }

    /// Waits for one message and runs it. Otherwise like [`run_until`](Self::run_until).
    pub async fn run_one(self) -> Result<WorkLog> {
        self.limit(1).run_until(std::future::pending()).await
    }

    /// Works for as long as `rule` returns `true`. The rule is called at the start and after each message. Otherwise like
    /// [`run_until`](Self::run_until): when the rule returns `false`, the running handlers are allowed to finish.
    pub async fn run_while(self, rule: impl FnMut(&WorkLog) -> bool + Send + 'static) -> Result<WorkLog> {
        Self { rule: Some(Box::new(rule)), ..self }.run_until(std::future::pending()).await
    }

    /// Works until the queues are [empty](Self::stop_when_empty). Otherwise like [`run_until`](Self::run_until).
    pub async fn run_until_empty(self) -> Result<WorkLog> {
        self.stop_when_empty().run_until(std::future::pending()).await
    }

    /// Works until `shutdown` completes, waiting out any outage. Then the worker stops claiming, lets the running handlers
    /// finish, and returns once their acks are confirmed.
    ///
    /// Dropping the future cancels the handlers at once and releases their messages.
    ///
    /// # Errors
    /// `InvalidArgument` if the worker has no handler, a concurrency of 0, or two handlers for the same messages.
    /// `QueueDestroyed` if one of its queues is destroyed. `OutcomeUnknown` if the last acks could not be confirmed.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<WorkLog> {
        let routes = self.routes?;
        if routes.is_empty() || self.pace.slots == 0 {
            return Err(Error::invalid("a worker needs at least one handler, and a concurrency of at least 1"));
        }
        let mut shutdown = std::pin::pin!(shutdown);
        let selections = tokio::select! {
            biased;
            () = &mut shutdown => return Ok(WorkLog::default()),
            selections = select(&routes) => selections?,
        };
        let engine = self.client.engine;
        let consumer = Consumer::start(&engine, selections, ConsumerMode::Registered, self.ending);
        let stop = CancellationToken::new();
        let run = WorkerRun::new(engine, routes, self.pace, self.rule);
        // The run gets its own task, because handing each message over from the thread of `block_on` would cost more than
        // running the message.
        let mut run = AbortOnDropHandle::new(tokio::spawn(run.work(consumer, stop.clone())));
        let finished = tokio::select! {
            biased;
            finished = &mut run => finished,
            () = shutdown => {
                stop.cancel();
                run.await
            }
        };
        finished.unwrap_or_else(|error| match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_) => Err(Error::closed()),
        })
    }
}

/// Returns one selection for each queue, with the kinds of all that queue's routes. An unreadable queue is reported and left
/// out, unless no other queue remains.
async fn select(routes: &[Route]) -> Result<Vec<Selection>> {
    let (mut selections, mut unreadable): (Vec<Selection>, _) = (Vec::new(), None);
    let finds = Vec::from_iter(routes.iter().map(|route| route.queue.select()));
    let found: Vec<_> = stream::iter(finds).buffered(QUEUES_AT_ONCE).collect().await;
    for (Route { queue, .. }, found) in routes.iter().zip(found) {
        match selections.iter_mut().find(|selection| selection.name == queue.name) {
            Some(selection) => selection.kinds.widen(&queue.kinds),
            None => match found {
                Ok(found) => selections.push(Selection { set_aside: Default::default(), ..found }),
                Err(error) if error.kind() == ErrorKind::Unreadable => {
                    tracing::error!(queue = ?queue.name, %error, "cannot read this queue, so the worker skips it");
                    unreadable = Some(error);
                }
                Err(error) => return Err(error),
            },
        }
    }
    unreadable.filter(|_| selections.is_empty()).map_or(Ok(selections), Err)
}

impl Route {
    fn check(&self, client: &Client, others: &[Self]) -> Result<()> {
        let Queue { name, kinds, .. } = &self.queue;
        if !Arc::ptr_eq(&self.queue.client.engine, &client.engine) {
            Err(Error::invalid(format_args!("the queue {name:?} belongs to another client than the worker")))
        } else if others.iter().any(|other| other.queue.name == *name && kinds.clash_with(&other.queue.kinds)) {
            Err(Error::invalid(format_args!("the worker has two handlers for the same messages of {name:?}")))
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("concurrency", &self.pace.slots).finish_non_exhaustive()
    }
}
