//! How a command ends: its exit code, and what it says on stderr.

use std::fmt::Display;
use std::process::ExitCode;

use coordq::ErrorKind;

use crate::output::log::say;

pub type Result<T = (), E = Exit> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Code {
    /// The command stopped early without an error, as when the reader of its output has gone.
    Done = 0,
    Failed = 1,
    Usage = 2,
    NothingToDo = 3,
    OutcomeUnknown = 4,
}

/// The error type of all commands: an exit code, and a message for stderr that may be empty.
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

    pub fn interrupted() -> Self {
        Self::failed("interrupted")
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

    /// Appends a consequence, or advice, to the message.
    pub fn and(self, consequence: impl Display) -> Self {
        Self::new(self.code, format_args!("{}; {consequence}", self.message))
    }

    pub fn report(self) -> ExitCode {
        if !self.message.is_empty() {
            say(self.message);
        }
        ExitCode::from(self.code as u8)
    }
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
