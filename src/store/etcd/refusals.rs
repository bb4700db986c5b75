//! How a client handles a password that etcd refuses.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::Instant;

use crate::base::{Error, MutexExt, Result};
use crate::config::Secret;
use crate::store::credentials::Login;
use crate::store::shared_connection::REFUSAL_PAUSE;

/// The outcome of earlier logins, which all of a client's connections share.
#[derive(Default)]
pub(super) struct Refusals {
    was_admitted: AtomicBool,
    last: Mutex<Option<(Instant, Secret, Error)>>,
}

impl Refusals {
    pub(super) fn record_admitted(&self) {
        self.was_admitted.store(true, SeqCst);
    }

    /// Fails with the earlier error if the same password was refused recently, since checking a password is costly for the
    /// server.
    pub(super) fn check(&self, login: &Login) -> Result<()> {
        match &*self.last.locked() {
            Some((at, password, error)) if *password == login.password && at.elapsed() < REFUSAL_PAUSE => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    /// Records a refusal, and returns the error for the caller. The server and a password file cannot be changed at the
    /// same instant. So a client that has connected before treats a refused password from a file as an outage, and waits
    /// for it to pass.
    pub(super) fn record_refused(&self, login: &Login, refusal: Error) -> Error {
        let may_be_rotating = login.is_from_file && self.was_admitted.load(SeqCst);
        let error = if may_be_rotating { Error::unavailable(&refusal).caused_by(refusal) } else { refusal };
        *self.last.locked() = Some((Instant::now(), login.password.clone(), error.clone()));
        error
    }
}
