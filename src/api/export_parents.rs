//! What an export must say of a child's parents, since the queue that it is imported to has no other way to know.

use std::collections::BTreeMap;

use super::State;
use super::reading::Whole;
use super::waiting::present_among;
use crate::context::Context;
use crate::error::Result;
use crate::message::parents::Losses;
use crate::message::portable::Lineage;
use crate::store::Freshness;
use crate::token::Generation;
use crate::tombstones::Tombstones;

/// One for each of `messages`.
pub(super) async fn lineages(ctx: &Context, queue: Generation, messages: &[Whole]) -> Result<Vec<Lineage>> {
    let parents_of = |whole: &Whole| whole.parents.ids.clone();
    let all = Vec::from_iter(messages.iter().flat_map(parents_of));
    if all.is_empty() {
        return Ok(vec![Lineage::default(); messages.len()]);
    }
    let states =
        BTreeMap::from_iter(present_among(ctx, queue, &all).await?.into_iter().map(|(id, state)| (id.uid, state)));
    // After the parents, so that one which is removed meanwhile does not pass for completed.
    let tombstones = ctx.patiently(|| Tombstones::read(&*ctx.store, queue, &all, Freshness::Monotonic)).await?;
    let lineage = |whole: &Whole| {
        let (parents, waits) = (parents_of(whole), whole.message.waits_for_parents());
        let mut losses = tombstones.add_to(whole.parents.losses, &parents);
        if !waits {
            // A parent that was removed has made it dead once, and must not do so again.
            losses = Losses { removed: None, without_result: losses.removed.or(losses.without_result) };
        }
        let present = parents.iter().filter_map(|&id| Some((id, *states.get(&id.uid)?)));
        let present = present.filter(|&(_, state)| waits || state == State::Completed);
        Lineage { present: present.map(|(id, state)| (id, state.as_str())).collect(), parents, losses }
    };
    Ok(messages.iter().map(lineage).collect())
}
