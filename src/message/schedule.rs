//! A cron schedule as it is stored and exported, and when it ticks.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::cron_rules;
use super::draft::{Draft, Options, When};
use crate::base::env::{ms_of, time_from_ms};
use crate::base::{Error, ErrorKind, Result};
use crate::schema::{Name, Priority};

/// A schedule's payload is kept small because each tick writes the whole schedule again.
const MAX_PAYLOAD_BYTES: usize = 16 * 1024;
const MAX_CATCH_UP: u32 = 100;
/// A tick that is late by no more than this counts as on time, rather than as missed.
const LEEWAY_MS: u64 = 5000;

/// A cron schedule: when it ticks, how far it has got, and the message that each tick publishes.
#[derive(Clone, PartialEq, prost::Message, serde::Serialize, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Schedule {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub expression: String,
    #[prost(string, tag = "3")]
    pub zone: String,
    #[prost(uint32, tag = "4")]
    pub catch_up: u32,
    #[prost(bool, tag = "5")]
    pub skips_if_unfinished: bool,
    /// Every tick up to this time has been dealt with.
    #[prost(uint64, tag = "6")]
    pub done_until_ms: u64,
    #[prost(uint64, optional, tag = "7")]
    pub last_tick_ms: Option<u64>,
    #[prost(string, tag = "8")]
    payload_base64: String,
    #[prost(string, optional, tag = "9")]
    pub kind: Option<String>,
    #[prost(string, optional, tag = "10")]
    key: Option<String>,
    #[prost(uint32, tag = "11")]
    priority: u32,
    #[prost(btree_map = "string, string", tag = "12")]
    headers: BTreeMap<String, String>,
    #[prost(uint32, optional, tag = "13")]
    max_attempts: Option<u32>,
    #[prost(uint64, optional, tag = "14")]
    expires_in_ms: Option<u64>,
    #[prost(bool, tag = "15")]
    keep: bool,
}

impl Schedule {
    /// Makes each tick publish a message with the draft's payload and options.
    pub(crate) fn publishing(self, Draft { payload, options }: &Draft) -> Result<Self> {
        let is_for_one_message = options.title.is_some() || options.unique.is_some() || !options.parents.is_empty();
        let expires_in_ms = match options.expires {
            _ if is_for_one_message || options.due.is_some() || options.is_held => Err(()),
            Some(When::At(_)) => Err(()),
            lifetime => Ok(lifetime.map(|lifetime| lifetime.ms(0))),
        };
        let refusal =
            "a schedule's message cannot be titled, unique, held or delayed, have parents, or expire at a fixed time";
        let schedule = Self {
            payload_base64: BASE64_STANDARD.encode(payload),
            kind: options.kind.as_ref().map(|kind| kind.as_str().to_owned()),
            key: options.key.as_ref().map(|key| key.as_str().to_owned()),
            priority: options.priority.level().into(),
            headers: options.headers.clone(),
            max_attempts: options.max_attempts,
            expires_in_ms: expires_in_ms.map_err(|()| Error::invalid(refusal))?,
            keep: options.is_kept,
            ..self
        };
        schedule.checked()
    }

    /// Refuses an expression or a zone that might not mean what its author intended. Only a new schedule must pass this
    /// check.
    pub(crate) fn check_is_clear(&self) -> Result<()> {
        cron_rules::check_expression(&self.expression)?;
        cron_rules::check_zone(&self.zone)
    }

    /// Whether both schedules have the same expression and zone, apart from spelling.
    pub(crate) fn has_times_of(&self, other: &Self) -> bool {
        self.zone.eq_ignore_ascii_case(&other.zone)
            && matches!((self.calendar(), other.calendar()), (Ok(own), Ok(others)) if own.cron == others.cron)
    }

    /// Refuses a schedule that cannot tick. Every schedule that any release has stored passes this check.
    pub(crate) fn checked(self) -> Result<Self> {
        self.calendar()?;
        if self.draft(0)?.payload.len() > MAX_PAYLOAD_BYTES {
            Err(Error::new(ErrorKind::TooLarge, "a schedule's payload is at most 16 KiB"))
        } else if self.catch_up > MAX_CATCH_UP {
            Err(Error::invalid(format_args!("a schedule catches up on at most {MAX_CATCH_UP} ticks")))
        } else {
            Ok(self)
        }
    }

    pub(crate) fn name(&self) -> Result<Name> {
        Name::new("schedule name", &self.name)
    }

    /// The message of one tick.
    pub(crate) fn draft(&self, tick_ms: u64) -> Result<Draft> {
        let (name, tick) = (self.name()?, humantime::format_rfc3339_seconds(time_from_ms(tick_ms)).to_string());
        let mut headers = self.headers.clone();
        headers.extend([("coordq-cron".to_owned(), self.name.clone()), ("coordq-tick".to_owned(), tick)]);
        let options = Options {
            title: self.skips_if_unfinished.then_some(name),
            kind: self.kind.as_deref().map(|kind| Name::new("kind", kind)).transpose()?,
            key: self.key.as_deref().map(|key| Name::new("key", key)).transpose()?,
            priority: Priority::new(self.priority.try_into().unwrap_or(u8::MAX))?,
            headers,
            max_attempts: self.max_attempts,
            expires: self.expires_in_ms.map(|ms| When::After(Duration::from_millis(ms))),
            is_kept: self.keep,
            ..Options::default()
        };
        let payload = BASE64_STANDARD.decode(&self.payload_base64).map_err(Error::invalid)?;
        Ok(Draft { payload: payload.into(), options: options.checked()?.into() })
    }

    pub(crate) fn calendar(&self) -> Result<Calendar> {
        let Self { expression, zone, .. } = self;
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let cron = parser.parse(Name::new("cron expression", expression)?.as_str()).map_err(|cause| {
            Error::invalid(format_args!(
                "{expression:?} is not a cron expression, such as \"30 2 * * MON-FRI\": {cause}"
            ))
        })?;
        let zone = TimeZone::get(zone)
            .map_err(|_| Error::invalid(format_args!("{zone:?} is not a time zone, such as UTC or Europe/Paris")))?;
        Ok(Calendar { cron, zone })
    }
}

/// A parsed cron expression and its time zone, from which the times of ticks are computed.
pub(crate) struct Calendar {
    cron: Cron,
    zone: TimeZone,
}

impl Calendar {
    pub(crate) fn ticks_after(&self, after_ms: u64) -> impl Iterator<Item = u64> {
        let next = move |&after_ms: &u64| {
            let after = Timestamp::try_from(time_from_ms(after_ms - after_ms % 1000)).ok()?;
            let tick = self.cron.find_next_occurrence(&after.to_zoned_datetime(self.zone.clone()), false).ok()?;
            Some(ms_of(tick.timestamp().try_into().ok()?)).filter(|&tick_ms| tick_ms > after_ms)
        };
        std::iter::successors(next(&after_ms), next)
    }

    /// The ticks to publish at `now_ms`: either the ticks that are on time or the last `catch_up` ticks, whichever are
    /// more.
    pub(crate) fn due(&self, done_until_ms: u64, now_ms: u64, catch_up: usize) -> VecDeque<u64> {
        // Looking back twice as far each time keeps the work small however long the downtime was.
        let mut reach_ms = LEEWAY_MS;
        loop {
            let from_ms = done_until_ms.max(now_ms.saturating_sub(reach_ms));
            let mut ticks = VecDeque::from_iter(self.ticks_after(from_ms).take_while(|&tick_ms| tick_ms <= now_ms));
            if ticks.len() >= catch_up || from_ms == done_until_ms {
                ticks.drain(..if reach_ms > LEEWAY_MS { ticks.len().saturating_sub(catch_up) } else { 0 });
                return ticks;
            }
            reach_ms = reach_ms.saturating_mul(2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calendar(expression: &str) -> Calendar {
        Schedule { expression: expression.into(), zone: "america/new_york".into(), ..Schedule::default() }
            .calendar()
            .unwrap()
    }

    fn ms(time: &str) -> u64 {
        ms_of(humantime::parse_rfc3339(time).unwrap())
    }

    /// The next `count` ticks, in local time with the offset.
    fn ticks(expression: &str, after: &str, count: usize) -> String {
        let calendar = calendar(expression);
        let local = |ms| Timestamp::try_from(time_from_ms(ms)).unwrap().to_zoned_datetime(calendar.zone.clone());
        let shown = calendar.ticks_after(ms(after)).take(count).map(|ms| local(ms).strftime("%d %H:%M%z").to_string());
        shown.collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_time_that_is_skipped_ticks_when_the_gap_ends() {
        let before = "2030-03-09T00:00:00Z";
        assert_eq!(ticks("30 2 * * *", before, 3), "09 02:30-0500, 10 03:00-0400, 11 02:30-0400");
        assert_eq!(ticks("30 1 * * *", before, 3), "09 01:30-0500, 10 01:30-0500, 11 01:30-0400");
        assert_eq!(ticks("30 2 * * SUN", before, 2), "10 03:00-0400, 17 02:30-0400");
        assert_eq!(ticks("30 * * * *", "2030-03-10T06:00:00Z", 2), "10 01:30-0500, 10 03:30-0400");
    }

    #[test]
    fn a_time_that_is_repeated_ticks_once_wherever_the_search_begins() {
        assert_eq!(ticks("30 1 * * *", "2030-11-02T00:00:00Z", 3), "02 01:30-0400, 03 01:30-0400, 04 01:30-0500");
        for restart in ["05:45", "06:00", "06:15", "06:45"] {
            assert_eq!(ticks("30 1 * * *", &format!("2030-11-03T{restart}:00Z"), 1), "04 01:30-0500");
        }
        assert_eq!(ticks("30 1 * * SUN", "2030-11-02T00:00:00Z", 2), "03 01:30-0400, 10 01:30-0500");
        assert_eq!(ticks("30 * * * *", "2030-11-03T05:00:00Z", 2), "03 01:30-0400, 03 01:30-0500");
    }

    #[test]
    fn catching_up_is_bounded() {
        let (then, now) = (ms("2020-01-01T00:00:00Z"), ms("2030-01-01T00:00:30Z"));
        let ago = |expression, most| {
            Vec::from_iter(calendar(expression).due(then, now, most).iter().map(|t| (now - t) / 1000))
        };
        assert_eq!(ago("* * * * *", 0), [] as [u64; 0]);
        assert_eq!(ago("* * * * *", 3), [150, 90, 30]);
        assert_eq!(ago("* * * * * *", 1), [4, 3, 2, 1, 0]);
        assert!(calendar("* * * * * *").due(now + 9000, now, 100).is_empty());
    }
}
