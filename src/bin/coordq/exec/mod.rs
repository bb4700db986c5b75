//! Running a user's command on a message.

mod blame;
#[cfg(unix)]
mod family;
mod launch;
#[cfg_attr(not(unix), path = "unsupervised.rs")]
mod pool;
mod program;
#[cfg(unix)]
mod protocol;
mod stderr;
#[cfg(unix)]
mod stdin;
#[cfg(unix)]
pub mod supervisor;
pub mod trace;
#[cfg(unix)]
mod tree;

pub use self::program::{Failed, Program, Terms};
