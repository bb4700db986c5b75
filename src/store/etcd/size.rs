//! How large a transaction is as etcd sees it, and whether etcd takes it.

use super::keys::Keys;
use crate::store::load::Load;
use crate::store::path::Path;
use crate::store::txn::Op;

/// An appended node's order is its revision, then its position among the appends of its transaction.
pub(super) const POSITION_BITS: u32 = 14;

/// Whether compares and writes fit a server that takes `limit` of either in one transaction.
pub(super) fn fits(load: Load, limit: usize) -> bool {
    let writes = load.steps + load.appended_dirs * (POSITION_BITS as usize + 1);
    let width = nesting_width(load.conditions, limit);
    load.conditions <= limit
        && load.steps < 1 << POSITION_BITS
        && writes <= limit.max((width - 1) * limit.saturating_sub(width))
}

/// About how large a request is, and so its entry in the raft log.
#[derive(Clone, Copy)]
pub(super) struct Size {
    pub bytes: usize,
    pub steps: usize,
}

impl Size {
    pub(super) fn of(keys: &Keys, ops: &[Op], then_read: &[Path]) -> Self {
        const FRAMING: usize = 12;
        let load = ops.iter().map(Op::load).fold(Load::of_reads(then_read), |sum, load| sum + load);
        Self { bytes: load.bytes_with_framing(keys.root().len() + FRAMING), steps: load.steps }
    }
}

/// A nested transaction may hold the limit less the size of its parent, so half of the limit holds the most.
pub(super) fn nesting_width(compares: usize, limit: usize) -> usize {
    compares.max(limit / 2)
}
