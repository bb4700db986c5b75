//! A listing in pages, each of which costs the same however far in it is.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::Instant;

use super::walk::Walk;
use super::{List, MessageInfo, reading};
use crate::error::{Error, Result};
use crate::layout::Place;

/// Filters that few messages pass would otherwise read the whole queue for one page.
const SEARCH_TIME: Duration = Duration::from_millis(60);
const MAX_BYTES: usize = 4 << 20;

/// Part of a listing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// It may be short, or even empty, and yet not be the last.
    pub messages: Vec<MessageInfo>,
    /// Where the next page begins. `None` is the end.
    pub next: Option<Bookmark>,
}

/// A place in a queue's listing, which stays good when the messages around it go. Print it with `Display` and read it
/// back with `FromStr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bookmark {
    pub(super) place: Place,
    /// The order in that bucket of the last message before it.
    pub(super) after: u64,
}

impl List {
    /// Up to `limit` messages from `start` on, or from the beginning. It gives what it has after about 60 ms of searching
    /// or 4 MiB of payloads. Dropping the future has no effect.
    ///
    /// # Errors
    /// `InvalidArgument` for a listing of all queues.
    pub async fn page(self, start: Option<Bookmark>, limit: usize) -> Result<Page> {
        if self.is_of_all() {
            return Err(Error::invalid("only the listing of one queue has pages"));
        }
        let (states, filters, began) = (self.states.clone(), self.filters.clone(), Instant::now());
        let mut page = Page { messages: Vec::new(), next: start };
        let Some(queue) = self.queues().try_next().await? else { return Ok(page) };
        let (mut walk, mut bytes) = (Walk::new(queue, states).starting_at(start), 0);
        while page.messages.len() < limit && bytes < MAX_BYTES {
            // With filters, more is read than may be needed, and the bookmark is put back to the last that is taken.
            let most = if filters.is_empty() { limit - page.messages.len() } else { usize::MAX };
            let Some((slots, marks)) = walk.next_marked(most).await? else { return Ok(Page { next: None, ..page }) };
            let ctx = walk.queue.client.context()?;
            let mut found =
                ctx.patiently(|| reading::read(&*ctx.store, &walk.queue.name, &slots)).await?.into_iter().peekable();
            for ((slot, _), mark) in slots.iter().zip(marks) {
                let info = found.next_if(|info| info.id.uid == slot.label.uid);
                let info = info.filter(|info| walk.queue.kinds.take(info.kind.as_deref()) && filters.pass(info));
                bytes += info.as_ref().map_or(0, |info| info.payload.len());
                page.messages.extend(info);
                if page.messages.len() == limit {
                    return Ok(Page { next: Some(mark), ..page });
                }
            }
            page.next = walk.passed.or(page.next);
            if began.elapsed() > SEARCH_TIME && page.next.is_some() {
                break;
            }
        }
        Ok(page)
    }
}

impl fmt::Display for Bookmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.place, self.after)
    }
}

impl FromStr for Bookmark {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse =
            |(place, after): (&str, &str)| Some(Self { place: Place::parse(place)?, after: after.parse().ok()? });
        text.split_once('.').and_then(parse).ok_or_else(|| Error::invalid(format_args!("{text:?} is not a bookmark")))
    }
}
