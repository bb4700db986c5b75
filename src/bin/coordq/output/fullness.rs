//! From how full `doctor` and the dashboard warn.

/// Of etcd's quota. It is a little over the half at which a client with `compact=` drops the history by itself.
pub const WARN_AT_PERCENT_OF_QUOTA: u64 = 55;
pub const WARN_AT_PERCENT_OF_BUDGET: u64 = 80;
