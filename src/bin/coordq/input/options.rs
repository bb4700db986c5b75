//! The flags that describe a message, shared by `publish`, `topic publish` and `cron add`.

use std::time::{Duration, SystemTime};

use coordq::Unique;

use crate::input::parse;

/// The message flags that `cron add` accepts too.
#[derive(clap::Args)]
pub struct Traits {
    /// Route the message to the consumers that take this kind
    #[arg(long)]
    pub kind: Option<String>,
    /// Run messages with this key one at a time, in order
    #[arg(long)]
    pub key: Option<String>,
    /// From 0 to 9; higher goes first
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u8).range(0..=9))]
    pub priority: u8,
    /// Add a header; can be given more than once
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse::pair)]
    pub header: Vec<(String, String)>,
    /// Expire this long after publishing: the message then becomes dead instead of starting an attempt
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    pub expires_in: Option<Duration>,
    /// How many times the message may fail before it is dead [default: the queue's setting]
    #[arg(long, value_name = "N")]
    pub max_attempts: Option<u32>,
    /// Keep the message after it completes, even if it has no result
    #[arg(long)]
    pub keep: bool,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub traits: Traits,
    /// Make the message ready only after this long, such as 90s or 1h30m
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    pub delay: Option<Duration>,
    /// Make the message ready at this time: RFC 3339, or local time if it has no zone
    #[arg(long, value_name = "TIME", conflicts_with = "delay", value_parser = parse::time)]
    pub at: Option<SystemTime>,
    /// Expire at this time: the message then becomes dead instead of starting an attempt
    #[arg(long, value_name = "TIME", conflicts_with = "expires_in", value_parser = parse::time)]
    pub expires_at: Option<SystemTime>,
    /// Hold the message until `coordq unhold`
    #[arg(long)]
    pub hold: bool,
    /// Make the message unique: until-started, until-ended, while-running, or for a duration. Messages are equal if
    /// they have the same title or, with no title, the same kind, payload, key and parents
    #[arg(long, value_name = "SPAN", value_parser = parse::unique)]
    pub unique: Option<Unique>,
    /// Replace an equal message that is not running
    #[arg(long)]
    pub replace: bool,
    /// If the queue or the store is full, wait this long for room
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    pub wait_for_room: Option<Duration>,
}

/// Applies [`Traits`] to a builder. This and `with_options` are macros because each kind of publish has its own builder
/// type.
macro_rules! with_traits {
    ($args:expr, $builder:expr) => {{
        use $crate::input::maybe::Maybe as _;
        let mut builder = $builder.priority($args.priority);
        builder = builder.maybe($args.kind.as_deref(), |builder, kind| builder.kind(kind));
        builder = builder.maybe($args.key.as_deref(), |builder, key| builder.key(key));
        builder = $args.header.iter().fold(builder, |builder, (name, value)| builder.header(name, value));
        builder = builder.maybe($args.expires_in, |builder, lifetime| builder.expires_in(lifetime));
        builder = builder.maybe($args.max_attempts, |builder, attempts| builder.max_attempts(attempts));
        if $args.keep { builder.keep() } else { builder }
    }};
}

macro_rules! with_options {
    ($args:expr, $builder:expr) => {{
        use $crate::input::maybe::Maybe as _;
        let mut builder = $crate::input::options::with_traits!($args.traits, $builder);
        builder = builder.wait_for_room($args.wait_for_room.unwrap_or_default());
        builder = builder.maybe($args.delay, |builder, delay| builder.delay(delay));
        builder = builder.maybe($args.at, |builder, time| builder.at(time));
        builder = builder.maybe($args.expires_at, |builder, time| builder.expires_at(time));
        builder = builder.maybe($args.unique, |builder, unique| builder.unique(unique));
        builder = if $args.hold { builder.hold() } else { builder };
        if $args.replace { builder.replace() } else { builder }
    }};
}

pub(crate) use {with_options, with_traits};
