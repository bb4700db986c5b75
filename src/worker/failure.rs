//! What a handler returns when it fails.

use std::any::Any;
use std::fmt;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why a handler failed. Any error converts into it with `?`, and any text with `.into()`.
#[derive(Debug)]
pub struct Failure(Cause);

impl Failure {
    pub(super) fn from_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
        format!("the handler panicked: {}", text.unwrap_or("no message")).into()
    }
}

impl<E: Into<Cause>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self(cause.into())
    }
}

/// The error, followed by its sources.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)?;
        std::iter::successors(self.0.source(), |cause| cause.source()).try_for_each(|cause| write!(f, ": {cause}"))
    }
}
