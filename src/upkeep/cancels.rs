//! Forgets the cancels that have been carried out.

use crate::error::Result;
use crate::layout::Place;
use crate::rules::{Cancel, Rules};
use crate::store::{Freshness, Path, Store};
use crate::token::Generation;

/// `rules` without the cancels whose messages have left their places.
pub(crate) async fn without_lapsed(store: &(dyn Store + 'static), queue: Generation, rules: &Rules) -> Result<Rules> {
    let mut rules = rules.clone();
    rules.notices.cancels.retain(|cancel| Place::parse(&cancel.place).is_some());
    let path = |cancel: &Cancel| Some(queue.bucket(Place::parse(&cancel.place)?).messages.join(&cancel.name));
    let paths: Vec<Path> = rules.notices.cancels.iter().filter_map(path).collect();
    let mut nodes = store.read_all(&paths, Freshness::Monotonic).await?.into_iter();
    rules.notices.cancels.retain(|_| nodes.next().flatten().is_some());
    Ok(rules)
}

pub(super) async fn run_once(store: &(dyn Store + 'static), queue: Generation) -> Result<()> {
    while let Some(stored) = Rules::read(store, queue).await? {
        let rules = without_lapsed(store, queue, &stored).await?;
        if rules.notices == stored.notices || store.try_commit(&[rules.update(queue)]).await? {
            break;
        }
    }
    Ok(())
}
