//! What an export says about a child's parents, which the importing queue has no other way to learn.

use std::collections::BTreeMap;

use crate::api::inspect::{Whole, present_among};
use crate::base::Result;
use crate::context::Context;
use crate::lookup::Tombstones;
use crate::message::parents::Losses;
use crate::message::{MessageId, ParentJson, State};
use crate::schema::QueueId;
use crate::store::Freshness;

/// The states of a message's parents. A parent that is neither present nor lost has completed with no result.
#[derive(Clone, Default)]
pub(super) struct Lineage {
    pub present: Vec<(MessageId, State)>,
    losses: Losses,
}

impl Lineage {
    pub(super) fn into_json(self) -> Vec<ParentJson> {
        let lost = [(self.losses.removed, ParentJson::REMOVED), (self.losses.without_result, ParentJson::RESULT_LOST)];
        let lost = lost.into_iter().filter_map(|(id, state)| Some((id?, state)));
        let present = self.present.into_iter().map(|(id, state)| (id, state.as_str()));
        present.chain(lost).map(|(id, state)| ParentJson { id, state: state.to_owned() }).collect()
    }
}

/// Reads the lineage of each of `messages`, in the same order.
pub(super) async fn lineages(ctx: &Context, queue: QueueId, messages: &[Whole]) -> Result<Vec<Lineage>> {
    let parents_of = |whole: &Whole| whole.parents.ids.clone();
    let all = Vec::from_iter(messages.iter().flat_map(parents_of));
    if all.is_empty() {
        return Ok(vec![Lineage::default(); messages.len()]);
    }
    let states =
        BTreeMap::from_iter(present_among(ctx, queue, &all).await?.into_iter().map(|(id, state)| (id.uid, state)));
    // The tombstones are read after the parents, so that a parent which is removed meanwhile does not pass for completed.
    let tombstones = ctx.retry_transient(|| Tombstones::read(&*ctx.store, queue, &all, Freshness::Monotonic)).await?;
    let lineage = |whole: &Whole| {
        let (parents, waits) = (parents_of(whole), whole.message.waits_for_parents());
        let mut losses = tombstones.add_to(whole.parents.losses, &parents);
        if !waits {
            // The child's wait is over. A removed parent has made the child dead once already, and must not do so again.
            losses = Losses { removed: None, without_result: losses.removed.or(losses.without_result) };
        }
        let present = parents.iter().filter_map(|&id| Some((id, *states.get(&id.uid)?)));
        let present = present.filter(|&(_, state)| waits || state == State::Completed);
        Lineage { present: present.collect(), losses }
    };
    Ok(messages.iter().map(lineage).collect())
}
