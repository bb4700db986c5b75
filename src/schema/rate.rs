//! A limit on how often messages start.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::base::{Error, format_duration, parse_duration};

/// A limit on how often messages start: `count` messages in each period of `per`, evenly spaced.
///
/// As text, a rate is written like `10/s`, `100/m` or `3/90s`, where the time is a unit or a [duration](parse_duration).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// How many messages may start in each period. It must be more than 0.
    pub count: u32,
    /// The length of the period, from a millisecond to a year. Below a second, it must be whole milliseconds.
    pub per: Duration,
}

impl Rate {
    /// A rate of `count` messages each second.
    pub const fn per_second(count: u32) -> Self {
        Self { count, per: Duration::from_secs(1) }
    }

    pub(crate) fn is_valid(self) -> bool {
        // The period is stored in milliseconds, and rounding a short period would change the rate greatly.
        let is_stored_well = self.per >= Duration::from_secs(1) || self.per.subsec_nanos().is_multiple_of(1_000_000);
        self.count > 0
            && is_stored_well
            && (Duration::from_millis(1)..=Duration::from_secs(366 * 86_400)).contains(&self.per)
    }

    pub(crate) fn interval_us(self) -> u64 {
        (self.per.as_micros() as u64).div_ceil(self.count.into())
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let per = format_duration(self.per);
        let unit = per.strip_prefix('1').filter(|unit| unit.chars().all(char::is_alphabetic));
        write!(f, "{}/{}", self.count, unit.unwrap_or(&per))
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |cause: &dyn fmt::Display| {
            Error::invalid(format_args!("{text:?} is not a rate, such as 10/s or 3/5m: {cause}"))
        };
        let (count, per) = text.split_once('/').ok_or_else(|| refuse(&"it needs a count, a slash and a time"))?;
        let count = count.trim().parse().ok().filter(|&count| count > 0);
        let count = count.ok_or_else(|| refuse(&"the count must be a whole number from 1; for 0.5/s, write 1/2s"))?;
        let per = per.trim();
        let is_unit_alone = !per.is_empty() && per.chars().all(char::is_alphabetic);
        let per = if is_unit_alone { parse_duration(&format!("1{per}")) } else { parse_duration(per) };
        let rate = Self { count, per: per.map_err(|cause| refuse(&cause))? };
        if rate.is_valid() { Ok(rate) } else { Err(refuse(&"the time must be whole milliseconds, from 1ms to a year")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_reads_as_people_type_it() {
        let shown = |text: &str| text.parse::<Rate>().ok().map(|rate| rate.to_string());
        let good = ["10/s", " 10 / Sec", "100/min", "3/90s", "5/1d"].map(|text| shown(text).unwrap());
        assert_eq!(good, ["10/s", "10/s", "100/m", "3/1m30s", "5/day"]);
    }

    #[test]
    fn a_short_period_that_would_be_stored_rounded_is_not_valid() {
        assert!(!Rate { count: 1, per: Duration::from_micros(1500) }.is_valid());
        assert!(Rate { count: 1, per: Duration::from_millis(2) }.is_valid());
    }

    #[test]
    fn a_refused_rate_names_the_cause() {
        for (text, cause) in [
            ("10", "a slash"),
            ("0/s", "whole number"),
            ("-1/s", "whole number"),
            ("0.5/s", "1/2s"),
            ("5/", "empty"),
            ("5/60", "60s"),
            ("5/1M", "m for minutes"),
            ("5/M", "m for minutes"),
            ("5/PT1M", "write 1m"),
            ("1/0s", "from 1ms"),
            ("1/1.5ms", "whole milliseconds"),
            ("1/9y", "to a year"),
        ] {
            let error = text.parse::<Rate>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
