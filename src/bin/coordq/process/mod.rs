//! The life of a long-running command: signals, shutdown and its metrics endpoint.

pub mod shutdown;
pub mod signal;
pub mod telemetry;
