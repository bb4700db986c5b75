//! How a command ends: its exit code, and what it says on stderr.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use coordq::ErrorKind;

use crate::output::printable;

pub type Result<T = (), E = Exit> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// The command stopped early, and that is what was wanted.
    Done = 0,
    Failed = 1,
    Usage = 2,
    NothingToDo = 3,
    OutcomeUnknown = 4,
}

#[derive(Clone, Debug)]
pub struct Exit {
    pub code: Code,
    pub message: String,
}

impl Exit {
    pub fn new(code: Code, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    pub fn quiet(code: Code) -> Self {
        Self::new(code, "")
    }

    pub fn usage(message: impl Display) -> Self {
        Self::new(Code::Usage, message)
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(Code::Failed, message)
    }

    pub fn io(operation: &str, error: std::io::Error) -> Self {
        Self::failed(format_args!("{operation}: {error}"))
    }

    pub fn no_queue(code: Code, name: &str) -> Self {
        Self::new(code, format_args!("there is no queue {name:?}; `coordq stats` lists them"))
    }

    pub fn report(self) -> ExitCode {
        if !self.message.is_empty() {
            say(self.message);
        }
        ExitCode::from(self.code as u8)
    }
}

/// Writes a line to stderr, if that is still there.
pub fn say(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "coordq: {}", printable(message.to_string().as_bytes(), ""));
}

impl From<coordq::Error> for Exit {
    fn from(error: coordq::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::InvalidUrl | ErrorKind::InvalidName | ErrorKind::InvalidArgument => Code::Usage,
            ErrorKind::OutcomeUnknown => Code::OutcomeUnknown,
            _ => Code::Failed,
        };
        Self::new(code, error)
    }
}
