//! Looking through the tree for what coordq itself never leaves, and mending it.

mod auditor;
mod locks;
mod messages;
mod strays;
mod wait_lists;

pub use self::auditor::Finding;
pub(crate) use self::auditor::{Auditor, reseal};
