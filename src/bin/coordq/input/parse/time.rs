//! Parsers for the times that users type.

use std::time::{Duration, SystemTime};

use jiff::civil::{DateTime, Time, date};
use jiff::fmt::temporal::{Pieces, PiecesOffset, TimeZoneAnnotationKind};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

const FORM: &str = "a time such as 2030-01-31T09:00:00Z, or 2030-01-31 09:00 for local time";
const EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
/// From the epoch to the end of the year 9999.
const END: Duration = Duration::from_secs(253_402_300_800);

/// Parses RFC 3339, or a date and time in either a bracketed zone or the local zone.
pub fn time(text: &str) -> Result<SystemTime, String> {
    let pieces = pieces(text)?;
    let Some(time) = pieces.time() else {
        let date = pieces.date();
        return Err(format!("a date alone could mean its start or its end; write {date}T00:00 or {date}T23:59:59"));
    };
    let local = pieces.date().to_datetime(time);
    instant(local, offset(&pieces, local)?).ok_or_else(out_of_range)
}

/// Parses a time, a date (meaning the start of that day), or a duration (meaning that long ago). Nothing was published
/// before 1970, so earlier times are clamped to 1970.
pub fn past_time(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    if !begins_with_date(text) {
        let ago = coordq::parse_duration(text).map_err(|cause| format!("{cause}; or write {FORM}"))?;
        return Ok(SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH).max(SystemTime::UNIX_EPOCH));
    }
    let pieces = pieces(text)?;
    let midnight = pieces.date().to_datetime(Time::midnight());
    match pieces.time() {
        _ if midnight <= EPOCH => Ok(SystemTime::UNIX_EPOCH),
        Some(_) => time(text),
        None => {
            // Where midnight is skipped or repeated, the day still has one start.
            let (AmbiguousOffset::Unambiguous { offset }
            | AmbiguousOffset::Gap { before: offset, .. }
            | AmbiguousOffset::Fold { before: offset, .. }) = zone(&pieces)?.to_ambiguous_timestamp(midnight).offset();
            instant(midnight, offset).ok_or_else(out_of_range)
        }
    }
}

/// Whether `text` begins like `2030-` or `20300131T`, which no duration does.
fn begins_with_date(text: &str) -> bool {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let digits = text.len() - rest.len();
    digits > 0 && rest.starts_with('-') || digits == 8 && (rest.is_empty() || rest.starts_with(['T', 't']))
}

fn pieces(text: &str) -> Result<Pieces<'_>, String> {
    let text = text.trim();
    let first_number = text.trim_start_matches('+').split('-').next().and_then(|digits| digits.parse::<u64>().ok());
    Pieces::parse(text).map_err(|cause| match first_number {
        Some(year) if year > 9999 && text.contains('-') => out_of_range(),
        _ if begins_with_date(text) => format!("{cause}; write {FORM}"),
        _ => format!("expected {FORM}"),
    })
}

/// The offset from UTC that `local` is written in.
fn offset(pieces: &Pieces, local: DateTime) -> Result<Offset, String> {
    let written = match pieces.offset() {
        // `Z` gives the instant, and says nothing of the offset in a bracketed zone.
        Some(PiecesOffset::Zulu) => return Ok(Offset::UTC),
        Some(offset) if pieces.time_zone_annotation().is_none() => return Ok(offset.to_numeric_offset()),
        _ => pieces.to_numeric_offset(),
    };
    let with = |offset: Offset| Pieces::from(local).with_offset(offset).to_string();
    match (zone(pieces)?.to_ambiguous_timestamp(local).offset(), written) {
        (AmbiguousOffset::Unambiguous { offset }, Some(written)) if written != offset => Err(format!(
            "the offset contradicts the zone in brackets; write {} for the zone's, or {}",
            with(offset),
            with(written)
        )),
        (AmbiguousOffset::Unambiguous { offset }, _) => Ok(offset),
        (AmbiguousOffset::Fold { before, after }, Some(written)) if [before, after].contains(&written) => Ok(written),
        (AmbiguousOffset::Fold { before, after }, _) => Err(format!(
            "that time comes twice, as the clocks go back; write {} for the first, or {} for the second",
            with(before),
            with(after)
        )),
        (AmbiguousOffset::Gap { before, after }, _) => Err(format!(
            "that time does not exist, as the clocks go forward; write {} or {}",
            with(after),
            with(before)
        )),
    }
}

/// The zone in brackets, or else the local one.
fn zone(pieces: &Pieces) -> Result<TimeZone, String> {
    match pieces.time_zone_annotation().map(|annotation| annotation.kind()) {
        Some(TimeZoneAnnotationKind::Offset(offset)) => Ok(TimeZone::fixed(*offset)),
        Some(TimeZoneAnnotationKind::Named(name)) => {
            // The database has a few abbreviations, such as EST, which ignores summer time.
            let name = name.as_str();
            let is_clear = name.contains('/') || ["UTC", "GMT"].iter().any(|utc| utc.eq_ignore_ascii_case(name));
            let zone = TimeZone::get(name).ok().filter(|zone| is_clear && !zone.is_unknown());
            zone.ok_or_else(|| format!("{name:?} is not the full name of a time zone, such as UTC or Europe/Paris"))
        }
        Some(_) => Err(format!("expected {FORM}")),
        None => match (TimeZone::try_system(), std::env::var_os("TZ")) {
            (Ok(zone), _) => Ok(zone),
            // A machine with no zone set, as many containers are, runs on UTC.
            (Err(_), None) => Ok(TimeZone::UTC),
            (Err(_), Some(name)) => Err(format!(
                "the variable TZ is {name:?}, which is not a time zone; set it to a name such as Europe/Paris, or write \
                 an offset, as in 2030-01-31T09:00+01:00"
            )),
        },
    }
}

/// Computes the instant from the civil time, because jiff's timestamps end a day before the year 9999 does.
fn instant(local: DateTime, offset: Offset) -> Option<SystemTime> {
    let since_epoch = Duration::try_from(local.duration_since(EPOCH) - offset.duration_since(Offset::UTC)).ok()?;
    SystemTime::UNIX_EPOCH.checked_add(since_epoch).filter(|_| since_epoch < END)
}

fn out_of_range() -> String {
    format!("the year must be from 1970 to 9999; write {FORM}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utc(text: &str) -> SystemTime {
        humantime::parse_rfc3339(text).unwrap()
    }

    #[test]
    fn a_time_is_read_in_the_offset_or_zone_that_it_names() {
        for (text, expected) in [
            (" 2030-01-31T09:00:00.5Z\n", "2030-01-31T09:00:00.5Z"),
            ("2030-01-31 09:00-05:00", "2030-01-31T14:00:00Z"),
            ("2030-01-31T09:00[Asia/Tokyo]", "2030-01-31T00:00:00Z"),
            ("2030-01-31T09:00+09:00[Asia/Tokyo]", "2030-01-31T00:00:00Z"),
            ("2030-01-31T09:00Z[Asia/Tokyo]", "2030-01-31T09:00:00Z"),
            ("2030-11-03T01:30-05:00[America/New_York]", "2030-11-03T06:30:00Z"),
            ("9999-12-31T23:59:59Z", "9999-12-31T23:59:59Z"),
        ] {
            assert_eq!(time(text), Ok(utc(expected)), "{text}");
            assert_eq!(past_time(text), Ok(utc(expected)), "{text}");
        }
    }

    #[test]
    fn a_refused_time_names_the_cause_and_the_form_to_use() {
        for (text, cause) in [
            ("2030-01-31", "2030-01-31T00:00 or 2030-01-31T23:59:59"),
            ("2030-03-10T02:30[America/New_York]", "does not exist"),
            ("2030-11-03T01:30[America/New_York]", "2030-11-03T01:30:00-04:00 for the first"),
            (
                "2030-07-01T09:00+01:00[Europe/Paris]",
                "contradicts the zone in brackets; write 2030-07-01T09:00:00+02:00",
            ),
            ("2030-07-01T09:00[EST]", "full name"),
            ("2030-07-01T09:00[Mars/Olympus]", "full name"),
            ("2030-02-30T09:00Z", "day"),
            ("0030-01-31T09:00Z", "1970 to 9999"),
            ("9999-12-31T23:00-05:00", "1970 to 9999"),
            ("10000-01-01T00:00Z", "1970 to 9999"),
            ("1900000000", "2030-01-31T09:00:00Z"),
            ("", "2030-01-31T09:00:00Z"),
        ] {
            let error = time(text).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_filter_takes_a_date_as_the_start_of_that_day() {
        assert_eq!(past_time("2030-01-31[Asia/Tokyo]"), Ok(utc("2030-01-30T15:00:00Z")));
        // That day began at 01:00.
        assert_eq!(past_time("2018-11-04[America/Sao_Paulo]"), Ok(utc("2018-11-04T03:00:00Z")));
        assert_eq!(past_time("1900-01-01"), Ok(SystemTime::UNIX_EPOCH));
        assert_eq!(past_time("9000y"), Ok(SystemTime::UNIX_EPOCH));
    }
}
