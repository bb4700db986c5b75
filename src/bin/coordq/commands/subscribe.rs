//! `coordq subscribe`.

use coordq::{Client, Delivery, ErrorKind, Raw, StreamExt};
use futures::future::join_all;
use futures::stream::FuturesUnordered;

use crate::input::existing;
use crate::output::exit::{Exit, Result};
use crate::output::log::STALLED_READER;
use crate::output::stdout::{Destination, Output, quiet_if_closed, reader_gone};
use crate::process::shutdown::Shutdown;

/// The most messages in one batch. Messages that are available together share one write and one sync.
const BATCH: usize = 1024;

/// Print a line for each message, and ack it once it is written (to a file: once it is on disk)
#[derive(clap::Args)]
#[command(after_help = "Payloads are written exactly. If they may hold line breaks, use --json.")]
pub struct Args {
    /// The queue, which is created if needed
    queue: String,
    /// Allow stdout to be a pipe; messages still in the pipe are lost if its reader dies
    #[arg(long)]
    auto_ack: bool,
    /// Take only messages of this kind; can be given more than once
    #[arg(long)]
    kind: Vec<String>,
    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Stop when no message is ready, running or retrying, or waiting for such a message
    #[arg(long)]
    until_empty: bool,
}

impl Args {
    pub async fn run(self, client: &Client, shutdown: &Shutdown, output: &mut Output) -> Result {
        if output.destination == Destination::Pipe && !self.auto_ack {
            return Err(Exit::usage(
                "stdout is a pipe, which cannot confirm what its reader has used; \
                 pass --auto-ack to ack each message once it is written, or use `coordq work`",
            ));
        }
        let mut stop = std::pin::pin!(async {
            tokio::select! {
                () = shutdown.begun.cancelled() => {}
                () = reader_gone() => shutdown.begun.cancel(),
            }
        });
        let subscribe = async {
            let mut subscribe = existing::or_new(client, &self.queue).await?.only_kinds(&self.kind)?.subscribe();
            if let Some(count) = self.count {
                subscribe = subscribe.limit(count);
            }
            if self.until_empty {
                subscribe = subscribe.until_empty();
            }
            Ok::<_, Exit>(subscribe.await?)
        };
        let Some(subscription) = shutdown.begun.run_until_cancelled(subscribe).await else { return Ok(()) };
        let mut batches = subscription?.ready_chunks(BATCH);
        output.start_on_a_fresh_line();
        let mut acks = FuturesUnordered::new();
        loop {
            let batch = tokio::select! {
                biased;
                () = &mut stop => break,
                Some(outcomes) = acks.next() => {
                    warn_of_lost_acks(outcomes);
                    continue;
                }
                batch = batches.next() => match batch {
                    Some(batch) => all_or_released(batch)?,
                    None => break,
                },
            };
            batch.iter().for_each(|delivery| output.delivery(delivery, b"\n"));
            // Finish a write that is under way, unless the reader has stalled, so that no message is printed twice.
            let mut write = std::pin::pin!(output.commit());
            let (written, is_stopping) = tokio::select! {
                biased;
                written = &mut write => (Some(written), false),
                () = &mut stop => (tokio::time::timeout(STALLED_READER, write).await.ok(), true),
            };
            if let Some(Ok(())) = written {
                acks.push(join_all(batch.into_iter().map(Delivery::ack)));
            } else {
                // Closing the client waits for these releases.
                batch.into_iter().for_each(|delivery| drop(delivery.release()));
                written.transpose().map_err(quiet_if_closed)?;
            }
            if is_stopping {
                break;
            }
        }
        drop(batches);
        let last: Vec<coordq::Result<()>> = acks.concat().await;
        Ok(last.into_iter().collect::<coordq::Result<()>>()?)
    }
}

fn all_or_released(batch: Vec<coordq::Result<Delivery<Raw>>>) -> coordq::Result<Vec<Delivery<Raw>>> {
    let error = batch.iter().find_map(|delivery| delivery.as_ref().err().cloned());
    let deliveries = batch.into_iter().flatten();
    let Some(error) = error else { return Ok(deliveries.collect()) };
    deliveries.for_each(|delivery| drop(delivery.release()));
    Err(error)
}

/// Only warns, because a subscriber keeps going through any outage. The stream itself reports fatal errors.
fn warn_of_lost_acks(outcomes: Vec<coordq::Result<()>>) {
    let errors: Vec<_> = outcomes.into_iter().filter_map(|outcome| outcome.err()).collect();
    if let Some(first) = errors.first().filter(|first| first.kind() != ErrorKind::QueueDestroyed) {
        tracing::warn!("{} messages that were written may come again: {first}", errors.len());
    }
}
