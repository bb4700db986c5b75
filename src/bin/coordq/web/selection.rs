//! Which messages of a queue a page shows, or an action applies to.

use super::overview::STATES;
use super::page::Fault;
use super::{links, show};
use crate::input::maybe::Maybe;
use coordq::{List, Queue, Raw, State};
use serde::Deserialize;

/// A pseudo-state that selects the dead messages which block their keys.
pub const BLOCKING: &str = "blocking";

/// The query parameters that select messages.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub queue: String,
    pub state: String,
    pub kind: String,
    pub key: String,
    pub error: String,
    /// An id or a title.
    pub find: String,
    pub from: String,
    /// Whether to render only the counts, as a page asks when it refreshes them.
    pub head: bool,
}

impl Selection {
    pub fn state(&self) -> Result<State, Fault> {
        let name = match &*self.state {
            "" => "ready",
            BLOCKING => "dead",
            name => name,
        };
        STATES
            .into_iter()
            .find(|state| state.as_str() == name)
            .ok_or_else(|| Fault::wrong(format_args!("{name:?} is not a state.")))
    }

    pub fn list(&self, queue: &Queue<Raw>) -> Result<List, Fault> {
        let list = queue
            .list()
            .state(self.state()?)
            .maybe(given(&self.kind), List::kind)
            .maybe(given(&self.key), List::key)
            .maybe(given(&self.error), List::error_contains);
        Ok(if self.state == BLOCKING { list.blocking() } else { list })
    }

    pub fn is_filtered(&self) -> bool {
        [&self.kind, &self.key, &self.error, &self.find].iter().any(|text| !text.is_empty()) || self.state == BLOCKING
    }

    /// Describes the filters in words.
    pub fn describe(&self) -> String {
        let filters = [("of the kind", &self.kind), ("with the key", &self.key), ("whose last error has", &self.error)];
        let filters = filters
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(what, text)| format!(" {what} “{}”", show::text(text)));
        filters.chain((self.state == BLOCKING).then(|| " that blocks its key".to_owned())).collect()
    }

    pub fn link(&self, page: &str) -> String {
        self.link_from(page, &self.from)
    }

    pub fn link_from(&self, page: &str, from: &str) -> String {
        let Self { queue, state, kind, key, error, find, .. } = self;
        links::to(
            page,
            [
                ("queue", &**queue),
                ("state", state),
                ("kind", kind),
                ("key", key),
                ("error", error),
                ("find", find),
                ("from", from),
            ],
        )
    }

    pub fn is_on(&self, tab: &str) -> bool {
        self.state == tab || self.state.is_empty() && tab == "ready"
    }

    pub fn tab(&self, tab: &str) -> String {
        links::to("queue", [("queue", &*self.queue), ("state", tab)])
    }
}

/// Returns `None` for an empty field, because a form also sends the fields that were left empty.
pub fn given(field: &str) -> Option<&str> {
    (!field.is_empty()).then_some(field)
}
