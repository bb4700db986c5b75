//! Parsers for the values of flags.

mod time;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use coordq::{State, Unique};

pub use self::time::{past_time, time};

pub fn duration(text: &str) -> Result<Duration, String> {
    coordq::parse_duration(text).map_err(|cause| cause.to_string())
}

pub fn positive_duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    Some(duration(text)?)
        .filter(|length| !length.is_zero() && *length <= YEAR)
        .ok_or_else(|| "expected more than 0, and up to a year".into())
}

/// Parses a socket address. A port alone means that port on loopback.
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
            .map_err(|cause| format!("expected until-started, until-ended, while-running or a duration: {cause}")),
    }
}

pub fn state() -> impl TypedValueParser<Value = State> {
    let named = |name: String| {
        State::ALL.iter().copied().find(|state| name.eq_ignore_ascii_case(state.as_str())).ok_or("no such state")
    };
    PossibleValuesParser::new(State::ALL.iter().map(|state| state.as_str())).try_map(named)
}
