//! The inputs and outputs of one run of a command.

use std::ffi::OsString;
use std::process::ExitStatus;
use std::time::Duration;

use bytes::Bytes;
use coordq::{Job, Raw};

/// The inputs of one run of the command.
pub struct Launch<'a> {
    pub job: &'a Job<Raw>,
    pub command: &'a [OsString],
    /// Environment variables. A value of `None` removes the variable.
    pub variables: Vec<(&'static str, Option<String>)>,
    pub takes_stdout: bool,
    /// The time between SIGTERM and SIGKILL for processes that the command leaves behind when it exits.
    pub kill_after: Duration,
}

/// Something that a run reports to the worker.
pub enum Event {
    Stderr(Bytes),
    Unstartable(String),
    /// The command and its descendants are gone.
    Exited(Exited),
}

#[derive(Default)]
pub struct Exited {
    /// `None` if the command was ended at the worker's request.
    pub status: Option<ExitStatus>,
    pub stdout: Vec<u8>,
}
