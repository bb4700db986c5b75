//! The flags of `coordq bench`.

use std::time::Duration;

use coordq::MAX_PAYLOAD_BYTES;

use crate::input::parse;

/// Measure publishing, draining and latency on temporary queues that have no size limits
#[derive(clap::Args)]
#[command(
    after_help = "The benchmark publishes and drains twice. The first round warms the servers up, and the second is reported."
)]
pub struct Args {
    /// How many messages to publish and drain
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub messages: u32,
    /// The size of each payload
    #[arg(long, value_name = "B", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=MAX_PAYLOAD_BYTES as i64))]
    pub bytes: u32,
    /// How many workers drain the queues, each with its own connection
    #[arg(long, value_name = "C", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub consumers: u16,
    /// How many connections publish
    #[arg(long, value_name = "P", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub publishers: u16,
    /// How many queues the messages are spread over
    #[arg(long, value_name = "Q", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub queues: u16,
    /// How long each handler sleeps while the queues are drained
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, default_value = "0s", value_parser = parse::duration)]
    pub handler: Duration,
    /// How many handlers each worker runs at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub concurrency: u16,
    /// Also leave the workers idle for this long, and report their CPU use and the number of writes to the store
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    pub idle: Option<Duration>,
    /// Also time the other ways to publish and consume, each feature, inspection and recovery
    #[arg(long, conflicts_with = "queues")]
    pub all: bool,
}
