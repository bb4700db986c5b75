//! Formatting values for the pages. The templates escape HTML, and this module escapes invisible characters.

use crate::output::text::printable;
pub use crate::output::text::{distance, some};

/// Characters that would reorder the text around them.
const BIDI: [std::ops::RangeInclusive<char>; 2] = ['\u{202a}'..='\u{202e}', '\u{2066}'..='\u{2069}'];

fn visible(bytes: &[u8], kept: &str) -> String {
    let show =
        |c: char| if BIDI.iter().any(|range| range.contains(&c)) { c.escape_unicode().to_string() } else { c.into() };
    let text = printable(bytes, kept);
    if text.is_ascii() { text } else { text.chars().map(show).collect() }
}

pub fn text(text: &str) -> String {
    visible(text.as_bytes(), "")
}

/// Like [`text`], but keeps line breaks and tabs.
pub fn block(bytes: &[u8]) -> String {
    visible(bytes, "\n\t")
}

pub fn excerpt(bytes: &[u8]) -> String {
    const CHARS: usize = 120;
    let start = visible(&bytes[..bytes.len().min(4 * CHARS + 4)], "\n");
    start.chars().take(CHARS).chain(start.chars().nth(CHARS).map(|_| '…')).collect()
}

pub fn count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

pub fn rate(rate: f64) -> String {
    if rate > 0.0 && rate < 10.0 { format!("{rate:.1}") } else { count(rate.round() as u64) }
}
