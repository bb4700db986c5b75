//! A limit on how often messages start.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::error::Error;

/// So many messages in so much time, evenly spaced. As text it is `10/s`, `100/m` or `3/90s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// More than 0.
    pub count: u32,
    /// From a millisecond to a year.
    pub per: Duration,
}

impl Rate {
    /// `count` each second.
    pub const fn per_second(count: u32) -> Self {
        Self { count, per: Duration::from_secs(1) }
    }

    pub(crate) fn is_valid(self) -> bool {
        self.count > 0 && (Duration::from_millis(1)..=Duration::from_secs(366 * 86_400)).contains(&self.per)
    }

    pub(crate) fn interval_us(self) -> u64 {
        (self.per.as_micros() as u64).div_ceil(self.count.into())
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let per = humantime::format_duration(self.per).to_string().replace(' ', "");
        let unit = per.strip_prefix('1').filter(|unit| unit.chars().all(char::is_alphabetic));
        write!(f, "{}/{}", self.count, unit.unwrap_or(&per))
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (count, per) = text.split_once('/')?;
            let per = per.trim().to_ascii_lowercase();
            let per = if per.starts_with(char::is_alphabetic) { format!("1{per}") } else { per };
            Some(Self { count: count.trim().parse().ok()?, per: humantime::parse_duration(&per).ok()? })
        };
        parse().filter(|rate| rate.is_valid()).ok_or_else(|| {
            Error::invalid(format_args!("{text:?} is not a rate, such as 10/s or 3/5m, of more than 0 in up to a year"))
        })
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
        assert!(["10", "0/s", "-1/s", "1/0s", "0.5/s", "1/9y", "/"].iter().all(|text| shown(text).is_none()));
    }
}
