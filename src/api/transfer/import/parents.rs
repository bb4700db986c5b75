//! Checking that an imported child's parents are in the queue or in the import.

use std::collections::BTreeSet;

use super::journal::Journal;
use crate::base::Result;
use crate::context::Context;
use crate::message::MessageId;
use crate::message::portable::Portable;
use crate::message::tombstone::Loss;
use crate::publish::ParentCheck;
use crate::schema::layout::Log;

/// Records a loss in each child among `messages` whose parents are neither in the queue nor earlier in the import. An
/// export that `is_whole` has all the parents that its children need, even if the children's lines do not list them.
pub(super) async fn record_missing_parents(
    ctx: &Context,
    journal: &Journal,
    is_whole: bool,
    messages: impl Iterator<Item = &mut Portable>,
) -> Result<()> {
    let (mut earlier, mut children) = (BTreeSet::new(), Vec::new());
    for message in messages {
        earlier.insert(message.id.uid);
        let mut needed = needed_parents(message, is_whole);
        needed.retain(|(id, _)| !journal.has(id.uid) && !earlier.contains(&id.uid));
        children.extend((!needed.is_empty()).then_some((message, needed)));
    }
    if children.is_empty() {
        return Ok(());
    }
    let ids = Vec::from_iter(children.iter().flat_map(|(_, needed)| needed.iter().map(|&(id, _)| id)));
    let check = ctx.retry_transient(|| ParentCheck::of(ctx, journal.queue, &ids)).await?;
    for (child, needed) in children {
        for loss in [Loss::Message, Loss::Result] {
            let ids = Vec::from_iter(needed.iter().filter(|(_, parent_loss)| *parent_loss == loss).map(|&(id, _)| id));
            child.add_losses(check.losses_on_import(&ids, loss, journal.queue));
        }
    }
    Ok(())
}

fn needed_parents(child: &Portable, is_whole: bool) -> Vec<(MessageId, Loss)> {
    let loss = if child.has_waited { Loss::Result } else { Loss::Message };
    let all = || child.draft.options.parents.iter().filter(|_| !is_whole).map(|&id| (id, loss)).collect();
    let mut needed: Vec<_> = child.needed_parents.clone().unwrap_or_else(all);
    // A dead child is exported before its waiting parents, and runs only if an operator retries it.
    needed.retain(|&(_, loss)| child.log != Log::Dead || loss == Loss::Result);
    needed
}
