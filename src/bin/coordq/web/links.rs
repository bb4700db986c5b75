//! The URLs of the dashboard's pages. Names go in the query string, where any character can be escaped.

use coordq::{MessageId, State};
use url::form_urlencoded::Serializer;

/// The URL of `page` with `pairs` as its query, leaving out empty values.
pub fn to<'a>(page: &str, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let pairs = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    format!("{page}?{}", Serializer::new(String::new()).extend_pairs(pairs).finish())
}

pub fn queue(name: &str) -> String {
    to("queue", [("queue", name)])
}

pub fn state(name: &str, state: State) -> String {
    to("queue", [("queue", name), ("state", state.as_str())])
}

pub fn blocked(name: &str) -> String {
    to("queue", [("queue", name), ("state", "blocking")])
}

pub fn message(queue: &str, id: &MessageId) -> String {
    to("message", [("queue", queue), ("id", &id.to_string())])
}
