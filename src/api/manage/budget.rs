//! Reading and changing the budget of the whole root.

use crate::api::client::Client;
use crate::base::{Error, Result};
use crate::counts::budget::{RootBudget, footprints, total};

/// How much of the store all the queues of a root may take together.
///
/// The budget counts what the store needs for a message: the message's own bytes, and about 450 more for each node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Budget {
    /// Publishing fails with `StoreFull` at this size. `None` means that the root has no budget.
    pub max_bytes: Option<u64>,
    /// Whether `max_bytes` is the store's default: 160 MiB on ZooKeeper, which suits a heap of 512 MB, and usually none
    /// elsewhere.
    pub is_default: bool,
    /// How many bytes the queues take now.
    pub used: u64,
}

impl Budget {
    /// For [`Client::set_budget`]: no budget at all.
    pub const UNLIMITED: u64 = u64::MAX;
    /// The smallest budget that can be set.
    const LEAST: u64 = 64 << 10;
}

impl Client {
    /// The root's budget and how much of it is used. This counts every queue. Dropping the future has no effect.
    pub async fn budget(&self) -> Result<Budget> {
        let ctx = self.context()?;
        let read = || async { tokio::try_join!(biased; RootBudget::read(ctx), footprints(ctx)) };
        let (root, footprints) = ctx.retry_transient(read).await?;
        Ok(Budget { max_bytes: root.limit, is_default: root.is_default(), used: total(&footprints) })
    }

    /// Sets the root's budget for all its clients. `None` restores the store's default. A running publisher applies the new
    /// budget the next time it counts its queue. If the future is dropped, the budget may or may not be set.
    ///
    /// # Errors
    /// `InvalidArgument` for less than 64 KiB.
    pub async fn set_budget(&self, max_bytes: Option<u64>) -> Result<()> {
        if max_bytes.is_some_and(|bytes| bytes < Budget::LEAST) {
            return Err(Error::invalid("the budget of a root must be at least 64KiB"));
        }
        let ctx = self.context()?;
        ctx.retry_transient(|| RootBudget::set(ctx, max_bytes)).await.map_err(Error::in_doubt)
    }
}
