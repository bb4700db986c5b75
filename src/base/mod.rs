//! Small tools that know nothing of queues.

mod cache;
mod duration;
pub(crate) mod env;
mod error;
mod sync;

pub(crate) use self::cache::BoundedCache;
pub(crate) use self::duration::format_duration;
pub use self::duration::parse_duration;
pub(crate) use self::error::panic_text;
pub use self::error::{Error, ErrorKind, Result};
pub(crate) use self::sync::{MutexExt, answered};
