//! The position from which a paged listing continues.

use std::fmt;
use std::str::FromStr;

use crate::base::{Error, Result};
use crate::schema::layout::Place;

/// A position in a queue's listing, which stays valid when the messages around it are removed. Print it with `Display` and
/// read it back with `FromStr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bookmark {
    pub(super) place: Place,
    /// The position, within that bucket, of the last message before the bookmark.
    pub(super) after: u64,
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
