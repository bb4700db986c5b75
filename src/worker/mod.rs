//! Running handlers on messages.

mod failure;
mod run;
mod signal;

use std::fmt;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::failure::Failure;
use self::run::Run;
pub use self::signal::shutdown_signal;
use crate::api::{Client, Delivery, FromPayload, Job, Queue};
use crate::consume::{Claim, Consumer, Ending, Selection, Stay, Until};
use crate::error::{Error, Result};
use crate::name::Name;

/// Runs handlers on the messages of one or more queues, which share its slots fairly.
///
/// A handler that returns `Ok` has its message acked. One that fails or panics has it released a second later, to
/// run again. A handler is cancelled, by dropping its future, when its claim is in doubt.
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
    concurrency: usize,
    shutdown_timeout: Duration,
    ending: Ending,
}

/// What a worker did in one run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkLog {
    /// Handlers that ran to their end, those that failed included.
    pub processed: u64,
    /// Handlers that returned an error or panicked.
    pub failed: u64,
    /// Handlers that were stopped, by the shutdown timeout or because their claim was in doubt.
    pub cancelled: u64,
    /// Transactions that tried to claim messages.
    pub claims: u64,
    /// Those among them that another consumer got in ahead of.
    pub lost_races: u64,
}

/// Starts the handler, or gives `None` if the payload does not decode.
type Handler = Box<dyn Fn(Claim) -> Option<(Claim, BoxFuture<'static, Result<(), Failure>>)> + Send + Sync>;

struct Route {
    queue: Queue<()>,
    handler: Handler,
}

impl Client {
    /// A worker with no handlers yet, that runs one message at a time.
    pub fn worker(&self) -> Worker {
        Worker {
            client: self.clone(),
            routes: Ok(Vec::new()),
            concurrency: 1,
            shutdown_timeout: Duration::from_secs(25),
            ending: Ending::default(),
        }
    }
}

impl Worker {
    /// Runs `handler` on the messages of `queue`, but for the kinds that have a handler of their own.
    pub fn handle<T, H, F>(mut self, queue: &Queue<T>, handler: H) -> Self
    where
        T: FromPayload + Send + 'static,
        H: Fn(Job<T>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let handler = std::sync::Arc::new(handler);
        let handler: Handler = Box::new(move |claim| {
            let ((job, claim), handler) = (Delivery::decode(claim)?.into_parts(), handler.clone());
            // Called inside the future, so that a panic before its first await is caught too.
            Some((claim, async move { handler(job).await }.boxed()))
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
    pub fn handle_kind<T, H, F>(self, queue: &Queue<T>, kind: &str, handler: H) -> Self
    where
        T: FromPayload + Send + 'static,
        H: Fn(Job<T>) -> F + Send + Sync + 'static,
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        match queue.only_kinds([kind]) {
            Ok(queue) => self.handle(&queue, handler),
            Err(error) => Self { routes: Err(error), ..self },
        }
    }

    /// How many handlers may run at once, each as a task of its own. With 1, the default, they run in order.
    pub fn concurrency(mut self, slots: usize) -> Self {
        self.concurrency = slots;
        self
    }

    /// How long running handlers get to finish once the worker is told to stop: 25 s unless set.
    /// Then they are cancelled and their messages released.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = timeout;
        self
    }

    /// Also stops after `count` messages, and never claims more than that.
    pub fn limit(mut self, count: u64) -> Self {
        self.ending.limit = Some(count);
        self
    }

    /// Also stops when no message that it could take is ready or running, here or anywhere else.
    pub fn stop_when_empty(mut self) -> Self {
        self.ending.until = Some(Until::Empty);
        self
    }

    /// Also stops when it has nothing to do right now, whatever is running elsewhere.
    pub fn stop_when_idle(mut self) -> Self {
        self.ending.until = Some(Until::Idle);
        self
    }

    /// Works until the queues are [empty](Self::stop_when_empty). Otherwise like [`run_until`](Self::run_until).
    pub async fn run_until_empty(self) -> Result<WorkLog> {
        self.stop_when_empty().run_until(std::future::pending()).await
    }

    /// Works until `shutdown` completes, waiting out any outage. Then it stops claiming, lets the running handlers
    /// finish, and returns once their acks are confirmed.
    ///
    /// Dropping the future cancels the handlers at once and releases their messages.
    ///
    /// # Errors
    /// `InvalidArgument` if it has no handler, no slot, or two handlers for the same messages. `QueueDestroyed` if one
    /// of its queues is. `OutcomeUnknown` if the last acks could not be confirmed.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<WorkLog> {
        let routes = self.routes?;
        if routes.is_empty() || self.concurrency == 0 {
            return Err(Error::invalid("a worker needs at least one handler, and a concurrency of at least 1"));
        }
        let mut shutdown = std::pin::pin!(shutdown);
        let selections = tokio::select! {
            biased;
            () = &mut shutdown => return Ok(WorkLog::default()),
            selections = select(&routes) => selections?,
        };
        let engine = self.client.engine;
        let consumer = Consumer::start(&engine, selections, Stay::Seated, self.ending);
        let stop = CancellationToken::new();
        let run = Run::new(engine, routes, self.concurrency, self.shutdown_timeout);
        // A task of its own: handing each message over from the thread of `block_on` would cost more than running it.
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

/// One selection for each queue, with the kinds of all its routes.
async fn select(routes: &[Route]) -> Result<Vec<Selection>> {
    let mut selections: Vec<Selection> = Vec::new();
    for Route { queue, .. } in routes {
        match selections.iter_mut().find(|selection| selection.name == queue.name) {
            Some(selection) if selection.kinds.is_empty() || queue.kinds.is_empty() => selection.kinds.clear(),
            Some(selection) => selection.kinds.extend(queue.kinds.iter().cloned()),
            None => selections.push(Selection { set_aside: Default::default(), ..queue.find_or_create().await? }),
        }
    }
    Ok(selections)
}

impl Route {
    fn check(&self, client: &Client, others: &[Self]) -> Result<()> {
        let Queue { name, kinds, .. } = &self.queue;
        let overlaps =
            |theirs: &[Name]| kinds.is_empty() && theirs.is_empty() || kinds.iter().any(|k| theirs.contains(k));
        if !std::sync::Arc::ptr_eq(&self.queue.client.engine, &client.engine) {
            Err(Error::invalid(format_args!("the queue {name:?} belongs to another client than the worker")))
        } else if others.iter().any(|other| other.queue.name == *name && overlaps(&other.queue.kinds)) {
            Err(Error::invalid(format_args!("the worker has two handlers for the same messages of {name:?}")))
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("concurrency", &self.concurrency).finish_non_exhaustive()
    }
}
