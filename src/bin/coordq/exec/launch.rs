//! What goes into one run of a command, and what comes out.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use bytes::Bytes;
use coordq::{Job, Raw};

/// What one run of the command starts with.
pub struct Launch<'a> {
    pub job: &'a Job<Raw>,
    pub command: &'a [OsString],
    /// `None` removes a variable.
    pub variables: Vec<(&'static str, Option<String>)>,
    pub takes_stdout: bool,
    /// For the processes that the command leaves when it exits.
    pub kill_after: Duration,
}

pub enum Event {
    Stderr(Bytes),
    Unstartable(String),
    /// The command and its descendants are gone.
    Exited(Exited),
}

#[derive(Default)]
pub struct Exited {
    /// `None` if the worker had it ended.
    pub status: Option<ExitStatus>,
    pub stdout: Vec<u8>,
}
