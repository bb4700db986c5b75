//! Values as people type them.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, SystemTime};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use coordq::{State, Unique};

pub fn duration(text: &str) -> Result<Duration, String> {
    // The parser would take it for months.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err("write m for minutes, or months for months".into());
    }
    humantime::parse_duration(&text.to_lowercase()).map_err(|cause| cause.to_string())
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    Some(duration(text)?)
        .filter(|length| !length.is_zero() && *length <= YEAR)
        .ok_or_else(|| "expected more than 0, and up to a year".into())
}

/// RFC 3339, or a date and time in the local zone.
pub fn time(text: &str) -> Result<SystemTime, String> {
    let local =
        |_| Ok(text.parse::<jiff::civil::DateTime>()?.to_zoned_datetime(jiff::tz::TimeZone::system())?.timestamp());
    let time = text.parse::<jiff::Timestamp>().or_else(local).and_then(SystemTime::try_from);
    time.map_err(|_: jiff::Error| {
        "expected a time such as 2030-01-31T09:00:00Z, or 2030-01-31 09:00 for local time".into()
    })
}

/// A time, or how long ago.
pub fn past_time(text: &str) -> Result<SystemTime, String> {
    match duration(text) {
        Ok(ago) => Ok(SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH)),
        Err(_) => time(text).map_err(|cause| format!("{cause}, or how long ago, such as 2h")),
    }
}

/// A port alone is on loopback.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let port = text.to_ascii_lowercase().trim_start_matches("localhost").trim_start_matches(':').parse::<u16>();
    let address = port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
    address.map_err(|_| "expected a port, or an address such as 127.0.0.1:8420 or [::1]:8420".into())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=')
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .ok_or_else(|| "expected KEY=VALUE".into())
}

pub fn unique(text: &str) -> Result<Unique, String> {
    match text.to_ascii_lowercase().as_str() {
        "until-started" => Ok(Unique::UntilStarted),
        "until-ended" => Ok(Unique::UntilEnded),
        "while-running" => Ok(Unique::WhileRunning),
        _ => duration(text)
            .map(Unique::For)
            .map_err(|_| "expected until-started, until-ended, while-running or a duration".into()),
    }
}

pub fn state() -> impl TypedValueParser<Value = State> {
    let named = |name: String| {
        State::ALL.iter().copied().find(|state| name.eq_ignore_ascii_case(state.as_str())).ok_or("no such state")
    };
    PossibleValuesParser::new(State::ALL.iter().map(|state| state.as_str())).try_map(named)
}
