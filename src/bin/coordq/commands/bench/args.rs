//! What `coordq bench` is asked to time.

use std::time::Duration;

use coordq::MAX_PAYLOAD_BYTES;

use crate::input::parse;

/// Time publishing, draining and latency, on queues of its own that it removes; their limits are lifted
#[derive(clap::Args)]
#[command(after_help = "It publishes and drains twice, and reports the second round: the first warms the servers.")]
pub struct Args {
    /// How many messages to publish and drain
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(1..))]
    pub messages: u32,
    /// The size of each payload
    #[arg(long, value_name = "B", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=MAX_PAYLOAD_BYTES as i64))]
    pub bytes: u32,
    /// How many workers drain, each with a connection of its own
    #[arg(long, value_name = "C", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub consumers: u16,
    /// How many connections publish
    #[arg(long, value_name = "P", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub publishers: u16,
    /// How many queues the messages are spread over
    #[arg(long, value_name = "Q", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub queues: u16,
    /// How long each handler sleeps in the drain
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, default_value = "0s", value_parser = parse::duration)]
    pub handler: Duration,
    /// How many handlers each worker runs at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub concurrency: u16,
    /// Also leave the workers idle for this long, and report their use of the processor and the store's writes
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, value_parser = parse::duration)]
    pub idle: Option<Duration>,
    /// Also time the other ways to publish and consume, each feature, inspection and recovery
    #[arg(long, conflicts_with = "queues")]
    pub all: bool,
}
