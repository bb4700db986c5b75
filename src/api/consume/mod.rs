//! Polling and subscribing, and the message in a consumer's hands.

mod delivery;
mod subscribe;

pub(crate) use self::delivery::completion;
pub use self::delivery::{Delivery, Job};
pub use self::subscribe::{Subscribe, Subscription};
