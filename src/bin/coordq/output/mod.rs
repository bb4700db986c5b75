//! The command's output: results on stdout, and logs, progress and errors on stderr.

pub mod exit;
pub mod fullness;
pub mod log;
pub mod message;
pub mod progress;
pub mod stdout;
pub mod text;
