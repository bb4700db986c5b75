//! Polling and subscribing, and the claimed messages that consumers receive.

mod delivery;
mod subscribe;

pub(crate) use self::delivery::completion;
pub use self::delivery::{Delivery, Job};
pub use self::subscribe::{Subscribe, Subscription};
