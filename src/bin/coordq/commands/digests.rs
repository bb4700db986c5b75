//! `coordq digests`.

use std::time::Duration;

use coordq::{Client, ReapLimits, Reaped, StreamExt};
use serde_json::json;

use crate::input::parse;
use crate::output::exit::{Code, Result};
use crate::output::stdout::Output;
use crate::output::text::timestamp;

/// List the records (digests) by which duplicates are recognised, or remove those that have expired or lost their
/// message
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// Remove expired and orphaned digests, continuing from where the last pass stopped, and print the counts
    #[arg(long)]
    reap: bool,
    /// The most digests to examine [default: 1000]
    #[arg(long, value_name = "N", requires = "reap")]
    limit: Option<u64>,
    /// The longest time to run for [default: 1s]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, requires = "reap", value_parser = parse::duration)]
    max_time: Option<Duration>,
    /// Treat a digest as orphaned only if it is at least this old [default: 1m]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true, requires = "reap", value_parser = parse::duration)]
    min_age: Option<Duration>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = crate::input::existing::queue(client, &self.queue, Code::Failed).await?;
        if self.reap {
            let mut limits = ReapLimits::default();
            limits.max_digests = self.limit.unwrap_or(limits.max_digests);
            limits.max_time = self.max_time.unwrap_or(limits.max_time);
            limits.min_age = self.min_age.unwrap_or(limits.min_age);
            let Reaped { examined, expired, orphaned, is_finished, .. } = queue.reap_digests(&limits).await?;
            let rest = if is_finished { "" } else { "; run it again for the rest" };
            output.result(
                format_args!("examined {examined}, removed {expired} expired and {orphaned} orphaned{rest}"),
                || json!({ "examined": examined, "expired": expired, "orphaned": orphaned, "finished": is_finished }),
            );
            return output.flush().await;
        }
        let mut digests = queue.digests();
        while let Some(digest) = digests.next().await.transpose()? {
            let (made_at, expires_at) = (timestamp(digest.made_at), digest.expires_at.map(timestamp));
            output.result(
                format_args!("{}  {}  {made_at}  {}", digest.digest, digest.id, expires_at.as_deref().unwrap_or("-")),
                || json!({ "digest": digest.digest, "id": digest.id, "made_at": made_at, "expires_at": expires_at }),
            );
            if output.is_full() {
                output.flush().await?;
            }
        }
        output.flush().await
    }
}
