//! What a client makes of a password that etcd refuses.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use tokio::time::Instant;

use crate::base::{Error, MutexExt, Result};
use crate::config::Secret;
use crate::store::credentials::Login;
use crate::store::shared_connection::REFUSAL_PAUSE;

/// Shared by all of a client's connections.
#[derive(Default)]
pub(super) struct Refusals {
    was_admitted: AtomicBool,
    last: Mutex<Option<(Instant, Secret, Error)>>,
}

impl Refusals {
    pub(super) fn note_admitted(&self) {
        self.was_admitted.store(true, SeqCst);
    }

    /// Repeats a recent refusal of the same password, since checking a password is costly for the server.
    pub(super) fn check(&self, login: &Login) -> Result<()> {
        match &*self.last.locked() {
            Some((at, password, error)) if *password == login.password && at.elapsed() < REFUSAL_PAUSE => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    /// Returns the error for the caller. The server and a password file cannot be changed at the same instant, so a
    /// running client takes a disagreement between them for an outage, and waits for it to pass.
    pub(super) fn note_refused(&self, login: &Login, refusal: Error) -> Error {
        let may_be_rotating = login.is_from_file && self.was_admitted.load(SeqCst);
        let error = if may_be_rotating { Error::unavailable(&refusal).caused_by(refusal) } else { refusal };
        *self.last.locked() = Some((Instant::now(), login.password.clone(), error.clone()));
        error
    }
}
