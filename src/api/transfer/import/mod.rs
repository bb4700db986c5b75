//! Reading an export into a queue, in a way that can be interrupted and run again.

mod backlog;
mod importer;
mod journal;
mod parents;
mod run;

pub use self::importer::{Import, Imported};
