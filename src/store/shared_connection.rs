//! Lends a backend's connection to calls while a background task keeps it alive.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::Watch;
use super::session::Session;
use super::txn::CommitError;
use crate::base::{Error, Result};

/// An overloaded ZooKeeper stops reading instead of refusing, and both clients queue without bound.
const MAX_IN_FLIGHT: usize = 64;
/// How long closing waits for the server. After that the session is left to expire.
pub(super) const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// A refused login is not tried again at the pace of a failover.
pub(super) const REFUSAL_PAUSE: Duration = Duration::from_secs(1);

pub(super) fn pause_after(cause: &Error, usual: Duration) -> Duration {
    if cause.is_transient() { usual } else { REFUSAL_PAUSE }
}

pub(super) struct SharedConnection<C> {
    connection: watch::Receiver<Option<C>>,
    session: watch::Receiver<Session>,
    stop: CancellationToken,
    replace: Arc<Notify>,
    in_flight: Semaphore,
    request_timeout: Duration,
}

/// The background task's end. The task drops it when it has said goodbye to the server.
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
        let keeper = Self {
            connection: reporter.connection.subscribe(),
            session: reporter.session.subscribe(),
            stop: reporter.stop.clone(),
            replace: reporter.replace.clone(),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            request_timeout,
        };
        (keeper, reporter)
    }

    pub(super) fn session(&self) -> watch::Receiver<Session> {
        self.session.clone()
    }

    pub(super) fn replace_session(&self) {
        self.replace.notify_one();
    }

    /// Runs `request` on the current connection, and gives up on it if that breaks.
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

    /// Arms a watch.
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
        // Under the session's lock, so that a call never pairs this connection with the link before it.
        self.session.send_modify(|session| {
            session.connected();
            self.connection.send_replace(Some(connection));
        });
    }

    pub(super) fn disconnected(&self, cause: Error) {
        self.connection.send_replace(None);
        self.session.send_modify(|session| session.disconnected(cause));
    }

    /// Takes the connection away from calls, without calling it trouble.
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
