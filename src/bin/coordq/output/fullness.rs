//! The levels of fullness at which `doctor` and the dashboard warn.

/// A little over half of etcd's quota, because at half a client with `compact=` compacts the history by itself.
pub const WARN_AT_PERCENT_OF_QUOTA: u64 = 55;
pub const WARN_AT_PERCENT_OF_BUDGET: u64 = 80;
