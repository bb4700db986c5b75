//! The connection to a cluster, which all calls share while a background task keeps it alive.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Watch;
use super::session::Session;
use super::txn::CommitError;
use crate::base::{Error, Result};

/// The most requests that may be in flight. An overloaded ZooKeeper stops reading instead of refusing requests, and both
/// client libraries would queue them without bound.
const MAX_IN_FLIGHT: usize = 64;
/// How long closing waits for the server. After that the session is left to expire.
pub(super) const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause after a lasting error such as a refused login, which should not be retried as quickly as a failover.
pub(super) const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

pub(super) fn pause_after(cause: &Error, usual: Duration) -> Duration {
    if cause.is_transient() { usual } else { REFUSAL_PAUSE }
}

/// The callers' side of the connection. `C` is the backend's handle, which is cloned for each call.
pub(super) struct SharedConnection<C> {
    connection: watch::Receiver<Option<C>>,
    session: watch::Receiver<Session>,
    stop: CancellationToken,
    replace: Arc<Notify>,
    in_flight: Semaphore,
    request_timeout: Duration,
}

/// The background task's side of a [`SharedConnection`], through which the task publishes the connection and the session's
/// state. The task drops this once it has closed its session on the server.
pub(super) struct Reporter<C> {
    connection: watch::Sender<Option<C>>,
    pub session: watch::Sender<Session>,
    pub stop: CancellationToken,
    /// Asks for the session to be replaced.
    pub replace: Arc<Notify>,
}

/// How far a call got before it failed.
pub(super) enum Failed {
    Unsent(Error),
    Unanswered(Error),
}

impl<C: Clone> SharedConnection<C> {
    pub(super) fn new(request_timeout: Duration) -> (Self, Reporter<C>) {
        let reporter = Reporter {
            connection: watch::Sender::new(None),
            session: watch::Sender::default(),
            stop: CancellationToken::new(),
            replace: Arc::default(),
        };
        let shared = Self {
            connection: reporter.connection.subscribe(),
            session: reporter.session.subscribe(),
            stop: reporter.stop.clone(),
            replace: reporter.replace.clone(),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            request_timeout,
        };
        (shared, reporter)
    }

    pub(super) fn session(&self) -> watch::Receiver<Session> {
        self.session.clone()
    }

    pub(super) fn replace_session(&self) {
        self.replace.notify_one();
    }

    /// Runs `request` on the current connection. Gives up if the connection breaks or the request timeout passes.
    pub(super) async fn call<T, F: Future<Output = T>>(&self, request: impl FnOnce(C) -> F) -> Result<T, Failed> {
        if self.stop.is_cancelled() {
            return Err(Failed::Unsent(Error::closed()));
        }
        let deadline = Instant::now() + self.request_timeout;
        let Ok(_permit) = timeout_at(deadline, self.in_flight.acquire()).await else {
            return Err(Failed::Unsent(self.trouble()));
        };
        let link = self.session.borrow().link;
        let Some(connection) = self.connection.borrow().clone() else {
            return Err(Failed::Unsent(self.trouble()));
        };
        tokio::select! {
            biased;
            reply = timeout_at(deadline, request(connection)) => reply.map_err(|_| Failed::Unanswered(self.trouble())),
            () = Session::link_changed(self.session(), link) => Err(Failed::Unanswered(self.trouble())),
        }
    }

    /// Starts a watch with `arm`. The watch also fires when the connection breaks.
    pub(super) async fn watch<F>(&self, arm: impl FnOnce(C) -> F) -> Result<Watch>
    where
        F: Future<Output = Result<Watch>>,
    {
        let link = self.session.borrow().link;
        Ok(Session::or_link_changed(self.session(), link, self.call(arm).await??))
    }

    pub(super) async fn close(&self) {
        self.stop.cancel();
        let _ = timeout(GOODBYE_TIMEOUT, self.session().wait_for(|_| false)).await;
    }

    fn trouble(&self) -> Error {
        let trouble = self.session.borrow().trouble.clone();
        trouble.unwrap_or_else(|| Error::unavailable("the store did not answer"))
    }
}

impl<C> Drop for SharedConnection<C> {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl<C> Reporter<C> {
    pub(super) fn connected(&self, connection: C) {
        // The connection is published under the session's lock, so that a call never pairs it with the previous link's
        // number.
        self.session.send_modify(|session| {
            session.connected();
            self.connection.send_replace(Some(connection));
        });
    }

    pub(super) fn disconnected(&self, cause: Error) {
        self.connection.send_replace(None);
        self.session.send_modify(|session| session.disconnected(cause));
    }

    /// Stops giving the connection to calls, without reporting an error. Returns the connection, if there was one.
    pub(super) fn withdraw(&self) -> Option<C> {
        self.session.send_modify(|session| session.link += 1);
        self.connection.send_replace(None)
    }
}

impl From<Failed> for Error {
    fn from(failed: Failed) -> Self {
        let (Failed::Unsent(error) | Failed::Unanswered(error)) = failed;
        error
    }
}

impl From<Failed> for CommitError {
    fn from(failed: Failed) -> Self {
        match failed {
            Failed::Unsent(error) => Self::NotApplied(error),
            Failed::Unanswered(error) => Self::Unknown(error),
        }
    }
}
