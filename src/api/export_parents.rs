//! What an export must say of a child's parents, since the queue that it is imported to has no other way to know.

use std::collections::BTreeMap;

use super::reading::Whole;
use super::waiting::unfinished_among;
use crate::context::Context;
use crate::error::Result;
use crate::message::parents::Losses;
use crate::message::portable::Lineage;
use crate::store::Freshness;
use crate::token::Generation;
use crate::tombstones::Tombstones;

/// One for each of `messages`.
pub(super) async fn lineages(ctx: &Context, queue: Generation, messages: &[Whole]) -> Result<Vec<Lineage>> {
    let waits = |whole: &&Whole| whole.message.waits_for_parents();
    let parents_of = |whole: &Whole| whole.parents.ids.clone();
    let all = Vec::from_iter(messages.iter().flat_map(parents_of));
    if all.is_empty() {
        return Ok(vec![Lineage::default(); messages.len()]);
    }
    let unfinished =
        unfinished_among(ctx, queue, &Vec::from_iter(messages.iter().filter(waits).flat_map(parents_of))).await?;
    let states = BTreeMap::from_iter(unfinished.into_iter().map(|(id, state)| (id.uid, state.as_str())));
    // After the parents, so that one which is removed meanwhile does not pass for completed.
    let tombstones = ctx.patiently(|| Tombstones::read(&*ctx.store, queue, &all, Freshness::Monotonic)).await?;
    let lineage = |whole: &Whole| {
        let (parents, losses) = (parents_of(whole), tombstones.add_to(whole.parents.losses, &whole.parents.ids));
        if !waits(&whole) {
            // A parent that was removed has made it dead once, and must not do so again.
            let losses = Losses { removed: None, without_result: losses.removed.or(losses.without_result) };
            return Lineage { parents, unfinished: Vec::new(), losses };
        }
        let unfinished = parents.iter().filter_map(|&id| Some((id, *states.get(&id.uid)?))).collect();
        Lineage { parents, unfinished, losses }
    };
    Ok(messages.iter().map(lineage).collect())
}
