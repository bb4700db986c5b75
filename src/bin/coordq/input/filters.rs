//! The flags that select messages, shared by `ls`, `retry` and `delete`.

use std::ops::Bound;
use std::time::SystemTime;

use coordq::{List, State};

use crate::input::maybe::Maybe;
use crate::input::parse;

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// Only messages in this state; can be given more than once
    #[arg(long, ignore_case = true, value_delimiter = ',', value_parser = parse::state())]
    pub state: Vec<State>,
    /// Only messages of this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    /// Only messages with this key
    #[arg(long)]
    key: Option<String>,
    /// Only dead messages that block later messages with the same key
    #[arg(long)]
    pub blocking: bool,
    /// Only messages published more than this long ago, such as 7d, or before this time (local, unless it has a zone)
    #[arg(long, visible_alias = "before", value_name = "AGE", allow_hyphen_values = true, value_parser = parse::past_time)]
    older_than: Option<SystemTime>,
    /// Only messages published within this long, such as 2h, or since this time
    #[arg(long, visible_alias = "since", value_name = "AGE", allow_hyphen_values = true, value_parser = parse::past_time)]
    newer_than: Option<SystemTime>,
    /// Only messages that are running, or last ran, on this host
    #[arg(long)]
    host: Option<String>,
    /// Only messages that are running, or last ran, in the worker with this name
    #[arg(long)]
    worker: Option<String>,
    /// Only messages that have errors; with =false, only messages that have none
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    has_errors: Option<bool>,
    /// Only messages whose last error contains this text (case-sensitive)
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    error: Option<String>,
    /// Only messages whose merged fields or JSON payload have this field; VALUE is read as JSON, or else as text
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse::pair)]
    field: Vec<(String, String)>,
}

impl Filters {
    pub fn narrow(&self, mut list: List) -> List {
        list = self.state.iter().copied().fold(list, List::state);
        list = self.kind.iter().fold(list, |list, kind| list.kind(kind));
        list = list.maybe(self.key.as_deref(), List::key);
        list = if self.blocking { list.blocking() } else { list };
        list = list.maybe(self.host.as_deref(), List::host);
        list = list.maybe(self.worker.as_deref(), List::worker);
        list = list.maybe(self.has_errors, List::has_errors);
        list = list.maybe(self.error.as_deref(), List::error_contains);
        for (name, value) in &self.field {
            list = list
                .field(name, serde_json::from_str(value).unwrap_or_else(|_| serde_json::Value::from(value.as_str())));
        }
        match (self.newer_than, self.older_than) {
            (None, None) => list,
            (from, to) => list.published((
                from.map_or(Bound::Unbounded, Bound::Included),
                to.map_or(Bound::Unbounded, Bound::Excluded),
            )),
        }
    }
}
