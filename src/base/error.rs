//! The one error type of the library.

use std::fmt::Display;
use std::sync::Arc;

/// A `Result` whose error is a coordq [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong: a [`kind`](Error::kind) to match on, and a message that names the cause.
///
/// Where the cause is another library's error, that error is also its [`source`](std::error::Error::source).
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    source: Option<Cause>,
}

/// An error's source. It is shared, because one failure can be the outcome of many calls.
#[derive(Clone, Debug)]
struct Cause(Arc<dyn std::error::Error + Send + Sync>);

/// Lets `source` give the cause itself, which callers can downcast, rather than the `Arc` around it.
impl std::ops::Deref for Cause {
    type Target = dyn std::error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

// A cause is never changed, so a panic cannot leave it broken.
impl std::panic::UnwindSafe for Cause {}
impl std::panic::RefUnwindSafe for Cause {}

/// The kinds of [`Error`]. A write that fails with any kind but [`OutcomeUnknown`](Self::OutcomeUnknown) did not
/// happen, and will not happen later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The URL is malformed, has an option that is unknown or out of range, or names a file that cannot be used.
    InvalidUrl,
    /// A queue name, title or other name is empty or longer than 200 bytes.
    InvalidName,
    /// An id, a number or a combination of options makes no sense.
    InvalidArgument,
    /// The payload is over [`MAX_PAYLOAD_BYTES`](crate::MAX_PAYLOAD_BYTES), or a write is too large for the store.
    TooLarge,
    /// The value could not be written as JSON.
    Encode,
    /// This build cannot do what the URL asks for.
    Unsupported,
    /// The store could not be reached, or did not answer in time.
    Unavailable,
    /// The URL names ZooKeeper and the server is etcd, or the other way round.
    WrongServer,
    /// TLS failed: a certificate is not trusted or was refused, or only one side speaks TLS.
    Tls,
    /// The user or the password is wrong, or the store needs a login and there is none.
    LoginFailed,
    /// The store does not let this client read or write under the root.
    PermissionDenied,
    /// The store is at or near its quota, or the root is at its [budget](crate::Budget). Nothing is lost, and work resumes
    /// once enough has been freed.
    StoreFull,
    /// The store refused the request for some other reason.
    Refused,
    /// The write may or may not have happened, and the library could not find out in time.
    OutcomeUnknown,
    /// The claim was taken away, so the message may be running elsewhere.
    ClaimLost,
    /// The message is running, so it cannot be changed.
    Running,
    /// The message was cancelled while it ran, so it is dead, however the consumer tried to settle it.
    Cancelled,
    /// A key that the transaction read has changed since. Build the transaction again.
    Conflict,
    /// No queue is bound to the topic.
    Unbound,
    /// A parent's result cannot be read: the result was evicted or deleted, or the parent was removed or is unfinished.
    ResultMissing,
    /// The queue is at its limit of messages or bytes.
    QueueFull,
    /// A dead message cannot be retried, because an equal unique message has been published since it died.
    Duplicate,
    /// The queue was destroyed while in use.
    QueueDestroyed,
    /// Something under the root is damaged, foreign, or in a newer format.
    Unreadable,
    /// The client was closed.
    Closed,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().into(), source: None }
    }

    /// Keeps the error that the message was made from.
    pub(crate) fn caused_by(self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Cause(Arc::new(source))), ..self }
    }

    pub(crate) fn unavailable(cause: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
    }

    pub(crate) fn invalid(cause: impl Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, cause)
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the client is closed")
    }

    /// For a write whose task was dropped before it could answer.
    pub(crate) fn runtime_stopped() -> Self {
        Self::new(ErrorKind::OutcomeUnknown, "the client's runtime has stopped")
    }

    pub(crate) fn claim_lost() -> Self {
        Self::new(
            ErrorKind::ClaimLost,
            "the claim was lost: this client was out of touch for longer than its orphan grace",
        )
    }

    /// Puts the operation that failed before the cause.
    pub(crate) fn during(self, operation: impl Display) -> Self {
        Self { message: format!("{operation}: {}", self.message).into(), ..self }
    }

    /// Combines two errors. The result has the kind and source of `earlier`, and both texts, with the earlier text first.
    #[cfg(any(feature = "zookeeper", feature = "etcd"))]
    pub(crate) fn beside(self, earlier: Self) -> Self {
        Self { message: format!("{earlier}; {}", self.message).into(), ..earlier }
    }

    /// Turns a transient error into `OutcomeUnknown`, for a write that was retried until time ran out and may have committed
    /// on any of the tries.
    pub(crate) fn in_doubt(self) -> Self {
        if self.is_transient() {
            Self { kind: ErrorKind::OutcomeUnknown, ..self.during("it may or may not have happened") }
        } else {
            self
        }
    }

    /// Whether the same request may succeed if it is simply made again.
    pub(crate) fn is_transient(&self) -> bool {
        self.kind == ErrorKind::Unavailable
    }

    /// Whether a publish that failed with this error may succeed later, once the queue or the store is less full.
    pub(crate) fn is_for_want_of_room(&self) -> bool {
        matches!(self.kind, ErrorKind::QueueFull | ErrorKind::StoreFull)
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

pub(crate) fn panic_text(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("no message")
}
