//! Room for a settle that stores more than its claim has allowed for, as one with a large result does.

use tokio::time::Instant;

use super::budget;
use super::ticket::Member;
use crate::context::Context;
use crate::error::Result;
use crate::message::Change;

fn may_pin_a_result(member: &Member) -> bool {
    member.change.parts().any(Change::may_pin_a_result)
}

/// Returns at once for any other member. Fails with `StoreFull`.
pub(super) async fn await_room(ctx: &Context, member: &Member) -> Result<()> {
    if member.large_settle_bytes().is_none() {
        return Ok(());
    }
    if may_pin_a_result(member) {
        ctx.room_over_budget.open_by(|_| budget::as_space(ctx)).await?;
    }
    tokio::try_join!(biased; ctx.room_to_settle.open(&*ctx.store), ctx.room_in_file.open(&*ctx.store)).map(drop)
}

/// `false` if the member has to [wait](await_room) first.
pub(super) fn take_room(ctx: &Context, member: &Member) -> bool {
    let Some(bytes) = member.large_settle_bytes() else { return true };
    let of_budget = may_pin_a_result(member).then_some(&ctx.room_over_budget);
    let gauges = || [&ctx.room_to_settle, &ctx.room_in_file].into_iter().chain(of_budget);
    let has_room = gauges().all(|gauge| gauge.is_open(Instant::now()));
    if has_room {
        gauges().for_each(|gauge| gauge.spend(1, bytes));
    }
    has_room
}
