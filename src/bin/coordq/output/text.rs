//! Formatting text for terminals: colours, escaping, tables, times and sizes.

use std::fmt::{Display, Write};
use std::io::IsTerminal;
use std::time::{Duration, SystemTime};

use anstyle::{AnsiColor, Style};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

pub fn has_colour(stream: &impl IsTerminal) -> bool {
    let is_set =
        |name, is_off: fn(&std::ffi::OsStr) -> bool| std::env::var_os(name).is_some_and(|value| is_off(&value));
    stream.is_terminal() && !is_set("NO_COLOR", |value| !value.is_empty()) && !is_set("TERM", |value| value == "dumb")
}

/// Applies `style` to `text` if stdout shows colour.
pub fn painted(text: impl Display, style: Style) -> String {
    static HAS_COLOUR: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| has_colour(&std::io::stdout()));
    if *HAS_COLOUR { format!("{style}{text}{style:#}") } else { text.to_string() }
}

/// Makes `bytes` safe to show on a terminal, by escaping invalid UTF-8 and every control character that is not in
/// `kept`.
pub fn printable(bytes: &[u8], kept: &str) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() && !kept.contains(c) { text.extend(c.escape_default()) } else { text.push(c) }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Escapes DEL and the C1 control characters, which JSON leaves as they are and some terminals obey.
pub fn json_line(json: &str) -> String {
    json.chars().fold(String::with_capacity(json.len()), |mut text, c| {
        let _ = if c.is_control() { write!(text, "\\u{:04x}", c as u32) } else { text.write_char(c) };
        text
    })
}

/// Masks the password of any URL in `text`. An error may repeat an argument, which may be a misplaced URL.
pub fn without_passwords(text: &str) -> String {
    let hide = |word: &str| {
        let (scheme, rest) = word.split_once("://")?;
        let (login, rest) = rest.rsplit_once('@')?;
        Some(format!("{scheme}://{}:***@{rest}", login.split_once(':')?.0))
    };
    text.split(' ').map(|word| hide(word).unwrap_or_else(|| word.to_owned())).collect::<Vec<_>>().join(" ")
}

/// Formats a table without borders, which would get in the way of `grep` and `awk`.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = (Style, Vec<String>)>) -> String {
    let (styles, rows): (Vec<Style>, Vec<Vec<String>>) = rows.into_iter().unzip();
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header.to_vec());
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| printable(cell.as_bytes(), "")).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    let lines = table.lines().zip([BOLD].into_iter().chain(styles));
    lines.map(|(line, style)| painted(line.trim_end(), style)).collect::<Vec<_>>().join("\n")
}

pub fn or_dash(text: Option<String>) -> String {
    text.filter(|text| !text.is_empty()).unwrap_or_else(|| "-".to_owned())
}

/// Formats a duration in whole seconds, using at most its two largest units.
pub fn age(age: Duration) -> String {
    let units = [("d", 86_400, u64::MAX), ("h", 3600, 24), ("m", 60, 60), ("s", 1, 60)];
    let parts = units.map(|(unit, seconds, most)| (age.as_secs() / seconds % most, unit));
    let shown = parts.iter().skip_while(|&&(count, _)| count == 0).take(2).filter(|&&(count, _)| count > 0);
    let text: String = shown.map(|(count, unit)| format!("{count}{unit}")).collect();
    if text.is_empty() { "0s".to_owned() } else { text }
}

/// Formats a time relative to now, as in `3m ago` or `in 2h`.
pub fn distance(time: &SystemTime) -> String {
    time.elapsed().map_or_else(|ahead| format!("in {}", age(ahead.duration())), |ago| format!("{} ago", age(ago)))
}

/// Formats a time in the local zone, followed by its distance from now.
pub fn moment(time: SystemTime) -> String {
    let local = jiff::Timestamp::try_from(time).map(|time| time.to_zoned_datetime(jiff::tz::TimeZone::system()));
    let shown = local.map_or_else(|_| timestamp(time), |local| local.strftime("%Y-%m-%d %H:%M:%S%:z").to_string());
    format!("{shown} ({})", distance(&time))
}

pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// Formats a count with its noun, as in `1 key` or `2 keys`.
pub fn some(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(number), if number == 1 { "" } else { "s" })
}

/// Formats a size with no space, so that `awk` sees one field.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string().replace(' ', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_has_its_two_largest_units() {
        let ages = [0, 59, 61, 3601, 5400, 90_000, 400 * 86_400].map(|seconds| age(Duration::from_secs(seconds)));
        assert_eq!(ages, ["0s", "59s", "1m1s", "1h", "1h30m", "1d1h", "400d"]);
    }
}
