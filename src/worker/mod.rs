//! Workers, which run handlers on messages and shut down gracefully.

mod builder;
mod failure;
mod plan;
mod run;
mod signal;

pub use self::builder::Worker;
pub use self::failure::Failure;
pub use self::plan::WorkLog;
pub use self::signal::shutdown_signal;
