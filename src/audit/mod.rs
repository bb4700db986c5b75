//! Audits: searching the tree for damage that coordq itself never causes, and repairing it.

mod auditor;
mod locks;
mod messages;
mod strays;
mod wait_lists;

pub use self::auditor::Finding;
pub(crate) use self::auditor::{Auditor, reseal};
