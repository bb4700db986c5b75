//! An operator's changes to messages and to settings.

mod amend;
mod budget;
mod bulk;
mod changes;
mod configure;

pub use self::amend::Amended;
pub use self::budget::Budget;
