//! The size of a transaction as etcd measures it, and whether etcd accepts that size.

use super::keys::Keys;
use crate::store::load::Load;
use crate::store::path::Path;
use crate::store::txn::Op;

/// The bits of an appended node's order that hold its position among the appends of its transaction. The higher bits hold
/// the revision.
pub(super) const POSITION_BITS: u32 = 14;

/// Whether `load` fits on a server that allows `limit` compares and `limit` writes in one transaction.
pub(super) fn fits(load: Load, limit: usize) -> bool {
    let writes = load.steps + load.appended_dirs * (POSITION_BITS as usize + 1);
    let width = nesting_width(load.conditions, limit);
    load.conditions <= limit
        && load.steps < 1 << POSITION_BITS
        && writes <= limit.max((width - 1) * limit.saturating_sub(width))
}

/// The approximate size of a request, and so of its entry in the raft log.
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

/// How many operations the outer transaction may have when writes are nested. Each nested transaction may hold `limit` less
/// the size of its parent, so a parent of half the limit holds the most writes in all.
pub(super) fn nesting_width(compares: usize, limit: usize) -> usize {
    compares.max(limit / 2)
}
