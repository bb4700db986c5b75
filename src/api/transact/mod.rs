//! Transactions over an ack, publishes and the user's own keys.

mod own_keys;
mod transaction;

pub(crate) use self::own_keys::{is_under, outside};
pub use self::transaction::Transaction;
