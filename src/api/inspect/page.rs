//! Listing in pages. A page costs the same however far into the queue it is.

use std::time::Duration;

use futures::TryStreamExt;
use tokio::time::Instant;

use super::bookmark::Bookmark;
use super::info::MessageInfo;
use super::list::List;
use super::reading;
use super::walk::Walk;
use crate::base::{Error, Result};

/// The time after which a page is cut short. Filters that few messages pass would otherwise read the whole queue for one
/// page.
const SEARCH_TIME: Duration = Duration::from_millis(60);
const MAX_BYTES: usize = 4 << 20;

/// Part of a listing.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page {
    /// The page's messages. A page may be short, or even empty, and yet not be the last.
    pub messages: Vec<MessageInfo>,
    /// Where the next page begins, or `None` if this page is the last.
    pub next: Option<Bookmark>,
}

impl List {
    /// Reads up to `limit` messages from `start` on, or from the beginning. The page is cut short after about 60 ms of
    /// searching or 4 MiB of payloads. Dropping the future has no effect.
    ///
    /// # Errors
    /// `InvalidArgument` for a listing of all queues.
    pub async fn page(self, start: Option<Bookmark>, limit: usize) -> Result<Page> {
        if self.is_of_all() {
            return Err(Error::invalid("a listing of all queues cannot be paged; list one queue instead"));
        }
        let (states, filters, began) = (self.states.clone(), self.filters.clone(), Instant::now());
        let mut page = Page { messages: Vec::new(), next: start };
        let Some(queue) = self.queues().try_next().await? else { return Ok(page) };
        let (mut walk, mut bytes) = (Walk::new(queue, states).starting_at(start), 0);
        while page.messages.len() < limit && bytes < MAX_BYTES {
            // With filters, more messages may be read than fit the page. The bookmark then points just after the last
            // message that is taken.
            let most = if filters.is_empty() { limit - page.messages.len() } else { usize::MAX };
            let Some((addresses, marks)) = walk.next_marked(most).await? else {
                return Ok(Page { next: None, ..page });
            };
            let ctx = walk.queue.client.context()?;
            let mut found = ctx
                .retry_transient(|| reading::read(&*ctx.store, &walk.queue.name, &addresses))
                .await?
                .into_iter()
                .peekable();
            for ((address, _), mark) in addresses.iter().zip(marks) {
                let info = found.next_if(|info| info.id.uid == address.label.uid);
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
