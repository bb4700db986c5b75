//! Finding space in the store for a settle that stores more than its claim allowed for, such as a settle with a large
//! result.

use tokio::time::Instant;

use super::ticket::PendingWrite;
use crate::base::Result;
use crate::context::Context;
use crate::counts::budget;
use crate::message::Change;

fn may_keep_a_result(write: &PendingWrite) -> bool {
    write.request.changes.iter().any(Change::may_keep_a_result)
}

/// Waits until the space limits allow a large settle, or fails with `StoreFull`. Returns at once for any other request.
pub(super) async fn await_space(ctx: &Context, write: &PendingWrite) -> Result<()> {
    if write.large_settle_bytes().is_none() {
        return Ok(());
    }
    if may_keep_a_result(write) {
        ctx.space_over_budget.open_by(|_| budget::as_space(ctx)).await?;
    }
    tokio::try_join!(biased; ctx.space_to_settle.open(&*ctx.store), ctx.space_in_file.open(&*ctx.store)).map(drop)
}

/// Charges a large settle to the space limits. Returns `false` if the settle has to [wait](await_space) first.
pub(super) fn take_space(ctx: &Context, write: &PendingWrite) -> bool {
    let Some(bytes) = write.large_settle_bytes() else { return true };
    let of_budget = may_keep_a_result(write).then_some(&ctx.space_over_budget);
    let limits = || [&ctx.space_to_settle, &ctx.space_in_file].into_iter().chain(of_budget);
    let has_space = limits().all(|limit| limit.is_open(Instant::now()));
    if has_space {
        limits().for_each(|limit| limit.spend(1, bytes));
    }
    has_space
}
