//! Durations as people type them.

use std::time::Duration;

use humantime::DurationError;

use super::error::{Error, Result};

/// Longer than anything that coordq can store, and short enough to add to any clock.
const LONGEST: Duration = Duration::from_secs(10_000 * 31_557_600);
const FORM: &str = "write a number and a unit, such as 90s or 1h30m";

/// Reads a duration such as `90s`, `1.5h` or `1h30m`, as the `coordq` command, a URL's options and a
/// [`Rate`](crate::Rate) do.
///
/// The units are `ms`, `s`, `m`, `h`, `d`, `w`, `months` and `y`, or their longer names. A day is 24 hours, a month
/// 30.44 days, and a year 365.25 days. Only `0` needs no unit.
///
/// # Errors
/// `InvalidArgument`, with the form to use, for any other text. That includes `1M`, which could be a minute or a month,
/// and any duration but 0 that is under a millisecond or over 10,000 years.
///
/// ```
/// assert_eq!(coordq::parse_duration("1h30m")?.as_secs(), 5400);
/// assert!(coordq::parse_duration("90").is_err());
/// # Ok::<(), coordq::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    read(text.trim()).map_err(Error::invalid)
}

/// Formats a duration with no spaces, in a form that [`parse_duration`] reads.
pub(crate) fn format_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string().replace(' ', "")
}

fn read(text: &str) -> Result<Duration, String> {
    if text.is_empty() {
        return Err(format!("the duration is empty; {FORM}"));
    } else if text.starts_with(['-', '−']) {
        return Err(format!("a duration cannot be negative; {FORM}"));
    } else if let Some(usual) = from_iso_8601(text) {
        return Err(format!("ISO 8601 durations are not supported; write {usual}"));
    } else if text == "0" {
        return Ok(Duration::ZERO);
    }
    // The terms are added here, because humantime panics on some sums that overflow.
    let sum = terms(text).try_fold(Duration::ZERO, |sum, term| read_term(term).map(|term| sum.saturating_add(term)))?;
    if sum > LONGEST {
        Err(too_long())
    } else if !sum.is_zero() && sum < Duration::from_millis(1) {
        Err("coordq counts in milliseconds; write 0, or 1ms or more".to_owned())
    } else {
        Ok(sum)
    }
}

/// Splits `1h 30m` into `1h` and ` 30m`.
fn terms(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let after_unit = text.trim_start_matches(|c: char| !c.is_alphabetic()).trim_start_matches(char::is_alphabetic);
        let term = &text[..text.len() - after_unit.len()];
        text = after_unit;
        Some(term).filter(|term| !term.is_empty())
    })
}

fn read_term(term: &str) -> Result<Duration, String> {
    let (number, unit) = term.split_at(term.find(char::is_alphabetic).unwrap_or(term.len()));
    let number = number.trim();
    // humantime skips spaces within a number, and would read `1 5m` as 15 minutes.
    if !number.splitn(2, '.').all(|digits| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err(format!("{:?} is not a number with a unit; {FORM}", term.trim()));
    } else if unit.is_empty() {
        return Err(format!("{number} needs a unit, such as {number}s or {number}m"));
    } else if unit == "M" {
        return Err("a capital M is ambiguous; write m for minutes, or months for months".to_owned());
    }
    humantime::parse_duration(&format!("{number}{}", unit.to_lowercase())).map_err(|cause| match cause {
        DurationError::NumberOverflow if number.contains('.') => {
            format!("{number}{unit} has too many digits; write whole numbers, such as 1h20m")
        }
        DurationError::NumberOverflow => too_long(),
        _ => format!("{unit:?} is not a unit of time; write ms, s, m, h, d, w, months or y"),
    })
}

fn too_long() -> String {
    "the duration is too long; write at most 10000y".to_owned()
}

/// Turns `P1MT5M` into `1months5m`.
fn from_iso_8601(text: &str) -> Option<String> {
    let text = text.to_lowercase().replace(',', ".");
    let period = text.strip_prefix('p')?;
    let (date, time) = period.split_once('t').unwrap_or((period, ""));
    let usual = date.replace('m', "months") + time;
    usual.starts_with(|c: char| c.is_ascii_digit()).then_some(usual)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clear_durations_are_read() {
        for (text, ms) in [
            ("0", 0),
            ("0s", 0),
            (" 90s\n", 90_000),
            ("1h30m", 5_400_000),
            ("1H 30m", 5_400_000),
            ("1.5 hours", 5_400_000),
            ("5MS", 5),
            ("2 Min", 120_000),
            ("1s500ms500ms", 2000),
            ("2000us", 2),
            ("7d", 604_800_000),
        ] {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_millis(ms), "{text:?}");
        }
    }

    #[test]
    fn a_refusal_names_the_cause_and_the_form_to_use() {
        for (text, cause) in [
            ("", "empty"),
            ("-5s", "negative"),
            ("1M", "m for minutes"),
            ("1h 30 M", "m for minutes"),
            ("PT5M", "ISO 8601 durations are not supported; write 5m"),
            ("p1m2dt3h", "write 1months2d3h"),
            ("90", "such as 90s"),
            ("1h30", "30 needs a unit"),
            ("1 5m", "\"1 5m\" is not a number"),
            ("1,5h", "not a number"),
            ("1h-5m", "not a number"),
            ("1:30", "1h30m"),
            ("soon", "1h30m"),
            ("1mo", "\"mo\" is not a unit"),
            ("500us", "1ms or more"),
            ("1.33333h", "too many digits"),
            ("10001y", "too long"),
            ("99999999999999999999s", "too long"),
            ("18446744073709551615s 1000ms", "too long"),
        ] {
            let error = parse_duration(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }
}
