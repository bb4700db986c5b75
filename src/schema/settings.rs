//! A queue's stored settings.

use std::time::Duration;

use super::rate::Rate;
use crate::base::{Error, Result};

/// The settings of a queue, which are stored with the queue and apply to all its clients. Change them with
/// [`Queue::configure`](crate::Queue::configure).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Publishing is refused once the queue has this many messages, in all states together. The default is 250,000.
    pub max_messages: u64,
    /// Publishing is refused once the queue has this many bytes of payloads, headers, errors, fields and results. The
    /// default is 128 MiB.
    pub max_bytes: u64,
    /// How many times a message may fail before it is dead, unless the message has its own limit. The default is 25.
    pub max_attempts: u32,
    /// How many times a consumer may crash while running a message before the message is dead. The last crash counts only
    /// if the message was running alone. The default is 5.
    pub max_crashes: u32,
    /// The wait after a message's first failure. The wait doubles with each further failure. The default is 1 s.
    pub min_backoff: Duration,
    /// The longest wait after a failure, before jitter adds up to a tenth. The default is 1 h.
    pub max_backoff: Duration,
    /// Whether every completed message is kept. By default, a completed message is kept only if it has a result or merged
    /// fields, or was published with [`keep`](crate::Publish::keep).
    pub keep_completed: bool,
    /// The most completed messages to keep. The default is 10,000.
    ///
    /// This limit and [`max_completed_age`](Self::max_completed_age) both apply. To use only one of them, call
    /// [`keep_completed_for`](Self::keep_completed_for) or [`keep_last_completed`](Self::keep_last_completed).
    pub max_completed: u64,
    /// How long to keep completed messages. The default is a day.
    pub max_completed_age: Duration,
    /// Whether the queue is paused. No message is claimed from a paused queue.
    pub paused: bool,
    /// The most messages that may run at once, in all consumers together. By default there is no limit.
    pub max_running: Option<u32>,
    /// How often messages may start, in all consumers together. By default there is no limit.
    pub rate: Option<Rate>,
    /// Whether a dead message blocks its [key](crate::Publish::key), so that later messages with that key wait. The
    /// default is `true`.
    pub dead_blocks_key: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_messages: 250_000,
            max_bytes: 128 << 20,
            max_attempts: 25,
            max_crashes: 5,
            min_backoff: Duration::from_secs(1),
            max_backoff: Duration::from_secs(3600),
            keep_completed: false,
            max_completed: 10_000,
            max_completed_age: Duration::from_secs(24 * 3600),
            paused: false,
            max_running: None,
            rate: None,
            dead_blocks_key: true,
        }
    }
}

/// [`Settings`] in the form in which they are stored and exported.
#[derive(Clone, PartialEq, prost::Message, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SettingsRecord {
    #[prost(uint64, tag = "1")]
    max_messages: u64,
    #[prost(uint64, tag = "2")]
    max_bytes: u64,
    #[prost(uint32, tag = "3")]
    max_attempts: u32,
    #[prost(uint32, tag = "4")]
    max_crashes: u32,
    #[prost(uint64, tag = "5")]
    min_backoff_ms: u64,
    #[prost(uint64, tag = "6")]
    max_backoff_ms: u64,
    #[prost(bool, tag = "7")]
    keep_completed: bool,
    #[prost(uint64, tag = "8")]
    max_completed: u64,
    #[prost(uint64, tag = "9")]
    max_completed_age_ms: u64,
    #[prost(bool, tag = "10")]
    paused: bool,
    #[prost(uint32, optional, tag = "11")]
    max_running: Option<u32>,
    #[prost(uint32, optional, tag = "12")]
    rate_count: Option<u32>,
    #[prost(uint64, optional, tag = "13")]
    rate_per_ms: Option<u64>,
    #[prost(bool, optional, tag = "14")]
    dead_blocks_key: Option<bool>,
}

impl TryFrom<SettingsRecord> for Settings {
    type Error = Error;

    fn try_from(record: SettingsRecord) -> Result<Self> {
        let settings = Self {
            max_messages: record.max_messages,
            max_bytes: record.max_bytes,
            max_attempts: record.max_attempts,
            max_crashes: record.max_crashes,
            min_backoff: Duration::from_millis(record.min_backoff_ms),
            max_backoff: Duration::from_millis(record.max_backoff_ms),
            keep_completed: record.keep_completed,
            max_completed: record.max_completed,
            max_completed_age: Duration::from_millis(record.max_completed_age_ms),
            paused: record.paused,
            max_running: record.max_running,
            rate: record
                .rate_count
                .map(|count| Rate { count, per: Duration::from_millis(record.rate_per_ms.unwrap_or(0)) }),
            dead_blocks_key: record.dead_blocks_key.unwrap_or(true),
        };
        settings.check().map(|()| settings)
    }
}

impl From<&Settings> for SettingsRecord {
    fn from(settings: &Settings) -> Self {
        let ms = |duration: Duration| duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        Self {
            max_messages: settings.max_messages,
            max_bytes: settings.max_bytes,
            max_attempts: settings.max_attempts,
            max_crashes: settings.max_crashes,
            min_backoff_ms: ms(settings.min_backoff),
            max_backoff_ms: ms(settings.max_backoff),
            keep_completed: settings.keep_completed,
            max_completed: settings.max_completed,
            max_completed_age_ms: ms(settings.max_completed_age),
            paused: settings.paused,
            max_running: settings.max_running,
            rate_count: settings.rate.map(|rate| rate.count),
            rate_per_ms: settings.rate.map(|rate| ms(rate.per)),
            dead_blocks_key: Some(settings.dead_blocks_key),
        }
    }
}

impl Settings {
    /// Keeps every completed message for this long, however many there are. A full queue still evicts the oldest.
    pub fn keep_completed_for(&mut self, age: Duration) {
        (self.keep_completed, self.max_completed, self.max_completed_age) = (true, Self::ANY_NUMBER, age);
    }

    /// Keeps the last `count` completed messages, however old they are. A full queue still evicts the oldest.
    pub fn keep_last_completed(&mut self, count: u64) {
        (self.keep_completed, self.max_completed, self.max_completed_age) = (true, count, Self::FOR_EVER);
    }

    /// The [`max_completed`](Self::max_completed) that sets no limit. It is the largest integer that every JSON reader
    /// keeps exact.
    pub const ANY_NUMBER: u64 = (1 << 53) - 1;

    /// The [`max_completed_age`](Self::max_completed_age) that sets no limit.
    pub const FOR_EVER: Duration = Duration::from_millis(Self::ANY_NUMBER);

    /// Whether each claim needs a permit from the queue's gate.
    pub(crate) fn is_limited(&self) -> bool {
        self.max_running.is_some() || self.rate.is_some()
    }

    pub(crate) fn check(&self) -> Result<()> {
        let zeroes = [
            ("max_messages", self.max_messages == 0),
            ("max_bytes", self.max_bytes == 0),
            ("max_attempts", self.max_attempts == 0),
            ("max_crashes", self.max_crashes == 0),
            ("max_completed", self.max_completed == 0),
            ("max_running", self.max_running == Some(0)),
            ("max_completed_age", self.max_completed_age.is_zero()),
        ];
        match zeroes.into_iter().find(|&(_, is_zero)| is_zero) {
            Some((name, _)) => Err(Error::invalid(format_args!("{name} must be more than 0"))),
            None if self.min_backoff > self.max_backoff => {
                Err(Error::invalid("min_backoff must not be longer than max_backoff"))
            }
            None if self.rate.is_some_and(|rate| !rate.is_valid()) => Err(Error::invalid(
                "a rate must have a count above 0, and a time of whole milliseconds, from 1ms to a year",
            )),
            None => Ok(()),
        }
    }

    /// The wait after a message has failed `failures` times. Up to a tenth is added at random, so that messages which
    /// failed together do not all come back together.
    pub(crate) fn backoff(&self, failures: u32, random: u64) -> Duration {
        let doubled = self.min_backoff.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
        let wait = doubled.min(self.max_backoff);
        wait.saturating_add(wait / 10_000 * (random % 1000) as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_doubles_to_its_limit_with_a_tenth_of_jitter() {
        let seconds = |failures, random| Settings::default().backoff(failures, random).as_secs_f64();
        assert_eq!([1, 2, 3, 12, 13, u32::MAX].map(|failures| seconds(failures, 0)), [1., 2., 4., 2048., 3600., 3600.]);
        assert_eq!((seconds(1, 500), seconds(13, 999).floor()), (1.05, 3959.));
    }
}
