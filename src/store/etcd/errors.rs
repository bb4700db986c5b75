//! Classifies and translates etcd's errors. etcd uses one status code for errors with different meanings, so they are told
//! apart by their text.

use crate::base::{Error, ErrorKind};
use crate::store::Space;
use crate::store::credentials::Credentials;

const USERS_CHANGED: &str = "revision of auth store is old";
const BAD_TOKEN: &[&str] = &["invalid auth token", USERS_CHANGED, "user name is empty"];
const BAD_REQUEST: &[&str] = &["too many operations", "request is too large", "duplicate key"];

pub(super) fn says_any(error: &etcd_client::Error, phrases: &[&str]) -> bool {
    matches!(error, etcd_client::Error::GRpcStatus(status) if phrases.iter().any(|p| status.message().contains(p)))
}

/// Whether this error proves that a write was not applied and never will be. etcd can report any other error for a write
/// that is applied.
pub(super) fn is_unapplied(error: &etcd_client::Error) -> bool {
    [BAD_TOKEN, BAD_REQUEST, &["permission denied", "too many requests", "lease not found"]]
        .iter()
        .any(|phrases| says_any(error, phrases))
}

pub(super) fn is_about_access(reason: &str) -> bool {
    BAD_TOKEN.iter().chain(&["permission denied"]).any(|phrase| reason.contains(phrase))
}

fn denied(credentials: &Credentials) -> Error {
    let who = credentials.who();
    let cause = format!(
        "etcd denies {who} permission; its role needs readwrite on the URL's root as a prefix, such as /coordq/"
    );
    Error::new(ErrorKind::PermissionDenied, cause)
}

pub(super) fn translate(error: etcd_client::Error, credentials: &Credentials) -> Error {
    explain(&error, credentials).caused_by(error)
}

fn explain(error: &etcd_client::Error, credentials: &Credentials) -> Error {
    let text = match error {
        etcd_client::Error::GRpcStatus(status) => status.message().trim_start_matches("etcdserver: ").to_owned(),
        other => other.to_string(),
    };
    let says = |phrases: &[&str]| says_any(error, phrases);
    if says(&["authentication failed"]) {
        Error::new(
            ErrorKind::LoginFailed,
            format_args!("etcd refused {}: {}", credentials.who(), credentials.wrong_login()),
        )
    } else if says(&[USERS_CHANGED]) && credentials.login.is_none() {
        // A client that is identified by its certificate has no token to renew, and only needs to retry.
        Error::unavailable("etcd: a user or a role changed during the request")
    } else if says(BAD_TOKEN) && credentials.login.is_none() {
        Error::new(ErrorKind::LoginFailed, "etcd needs a login: put USER:PASSWORD@ in the URL, or set COORDQ_USER")
    } else if says(BAD_TOKEN) {
        Error::new(ErrorKind::LoginFailed, format_args!("etcd refused the token of {}: {text}", credentials.who()))
    } else if says(&["permission denied"]) {
        denied(credentials)
    } else if says(&["space exceeded"]) {
        Space::alarm()
    } else if says(BAD_REQUEST) {
        Error::new(ErrorKind::Refused, format_args!("etcd refused the request: {text}"))
    } else {
        Error::unavailable(format_args!("etcd: {text}"))
    }
}
