//! `coordq publish`.

use std::ffi::OsString;
use std::future::IntoFuture;
use std::time::{Duration, SystemTime};

use coordq::{Client, MAX_PAYLOAD_BYTES, Queue, Raw, Receipt, StreamExt, Unique};
use futures::FutureExt;
use futures::stream::{self, FuturesOrdered};
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::exit::{Code, Exit, Result};
use crate::get::print_outcome;
use crate::lines::Lines;
use crate::log::say;
use crate::output::{Destination, Output, STALLED_READER};
use crate::progress::Progress;
use crate::{existing, parse};

/// Enough that the store never waits for stdin.
const BATCHES_IN_FLIGHT: usize = 16;
const LINES_IN_FLIGHT: usize = 8192;

/// Publish a message, or one for each line of stdin, and print its id once it is stored
#[derive(clap::Args)]
pub struct Args {
    /// The queue, which is made if need be
    queue: String,
    /// The payload, of at most 512 KiB [default: all of stdin]
    payload: Option<OsString>,
    /// Publish each line of stdin that is not empty, without its line ending
    #[arg(long, conflicts_with_all = ["payload", "title"])]
    lines: bool,
    /// Store nothing, and exit with 3, while another message has this title
    #[arg(long)]
    title: Option<String>,
    /// Route it to the consumers that take this kind
    #[arg(long)]
    kind: Option<String>,
    /// From 0 to 9; higher goes first
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u8).range(0..=9))]
    priority: u8,
    /// Add a header; can be given more than once
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse::pair)]
    header: Vec<(String, String)>,
    /// Make it ready only after this long, such as 90s or 1h30m
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    delay: Option<Duration>,
    /// Make it ready at this time: RFC 3339, or local if it has no zone
    #[arg(long, value_name = "TIME", conflicts_with = "delay", value_parser = parse::time)]
    at: Option<SystemTime>,
    /// Make it dead instead of running it, if it has not started within this long
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    expires_in: Option<Duration>,
    /// The same, if it has not started by this time
    #[arg(long, value_name = "TIME", conflicts_with = "expires_in", value_parser = parse::time)]
    expires_at: Option<SystemTime>,
    /// How often it may fail before it is dead [default: the queue's setting]
    #[arg(long, value_name = "N")]
    max_attempts: Option<u32>,
    /// Store it as held, until `coordq unhold` lets it go
    #[arg(long)]
    hold: bool,
    /// Keep it once it is completed, even with no result
    #[arg(long)]
    keep: bool,
    /// Make it unique, by its title or else its kind and payload: until-started, until-ended, while-running, or for a
    /// duration
    #[arg(long, value_name = "SPAN", value_parser = parse::unique)]
    unique: Option<Unique>,
    /// Replace an equal message that has not started
    #[arg(long)]
    replace: bool,
    /// If the queue or the store is full, wait this long for room
    #[arg(long, value_name = "DURATION", value_parser = parse::duration)]
    wait_for_room: Option<Duration>,
    /// Wait until it ends and print its result instead of its id, as `coordq await` does
    #[arg(long, conflicts_with = "lines")]
    wait: bool,
    /// Give up waiting after this long, and exit with 4; the message stays
    #[arg(long, value_name = "DURATION", requires = "wait", value_parser = parse::duration)]
    timeout: Option<Duration>,
}

/// Applies the options that `Publish` and `PublishAll` have in common.
macro_rules! with_options {
    ($args:expr, $builder:expr) => {{
        let mut builder = $builder.priority($args.priority).wait_for_room($args.wait_for_room.unwrap_or_default());
        builder = $args.kind.iter().fold(builder, |builder, kind| builder.kind(kind));
        builder = $args.header.iter().fold(builder, |builder, (name, value)| builder.header(name, value));
        builder = $args.delay.iter().fold(builder, |builder, &delay| builder.delay(delay));
        builder = $args.at.iter().fold(builder, |builder, &time| builder.at(time));
        builder = $args.expires_in.iter().fold(builder, |builder, &lifetime| builder.expires_in(lifetime));
        builder = $args.expires_at.iter().fold(builder, |builder, &time| builder.expires_at(time));
        builder = $args.max_attempts.iter().fold(builder, |builder, &attempts| builder.max_attempts(attempts));
        builder = $args.unique.iter().fold(builder, |builder, &unique| builder.unique(unique));
        builder = if $args.hold { builder.hold() } else { builder };
        builder = if $args.keep || $args.wait { builder.keep() } else { builder };
        if $args.replace { builder.replace() } else { builder }
    }};
}

impl Args {
    pub async fn run(mut self, client: &Client, output: &mut Output) -> Result {
        let queue = existing::or_new(client, &self.queue).await?;
        if self.lines {
            return self.publish_lines(&queue, output).await;
        }
        let payload = match self.payload.take() {
            Some(payload) => payload.into_encoded_bytes(),
            None => read_stdin().await?,
        };
        let publish = with_options!(self, queue.publish(payload));
        let receipt = self.title.iter().fold(publish, |publish, title| publish.title(title)).await?;
        if self.wait {
            if receipt.is_duplicate() {
                say(format_args!("an equal message was published first; waiting for that one, {}", receipt.id()));
            }
            return print_outcome(&queue, receipt.id(), self.timeout, output).await;
        }
        print(output, receipt);
        flush_ids(output).await;
        if receipt.is_duplicate() {
            return Err(Exit::new(Code::NothingToDo, "an equal message was published first"));
        }
        Ok(())
    }

    async fn publish_lines(&self, queue: &Queue<Raw>, output: &mut Output) -> Result {
        let read = |mut lines: Lines<_>| async { Some((lines.next_batch().await, lines)) };
        let mut batches = std::pin::pin!(stream::unfold(
            Lines::new(tokio::io::stdin(), MAX_PAYLOAD_BYTES, "the payload limit of 512 KiB"),
            read
        ));
        let (mut in_flight, mut lines_in_flight) = (FuturesOrdered::new(), 0);
        let (mut report, mut is_reading) = (Report::default(), true);
        let mut interrupt = std::pin::pin!(coordq::shutdown_signal());
        // On a terminal, the ids show the progress.
        let progress =
            (output.destination != Destination::Terminal).then(|| Progress::counting("lines published", None));
        while is_reading || !in_flight.is_empty() {
            // A batch that waits for room would be overtaken by the next.
            let most_batches = if self.wait_for_room.is_some() { 1 } else { BATCHES_IN_FLIGHT };
            let has_room = in_flight.len() < most_batches && lines_in_flight < LINES_IN_FLIGHT;
            tokio::select! {
                biased;
                () = &mut interrupt, if is_reading => report.stop(Exit::failed("interrupted")),
                Some((numbers, outcomes)) = in_flight.next() => {
                    progress.iter().for_each(|progress| progress.add(Vec::len(&numbers)));
                    for (number, outcome) in std::iter::zip::<Vec<u64>, Vec<coordq::Result<Receipt>>>(numbers, outcomes) {
                        lines_in_flight -= 1;
                        outcome.iter().for_each(|&receipt| print(output, receipt));
                        report.note(number, outcome.err().map(Exit::from));
                    }
                    let stalled = async {
                        if report.cause.is_none() {
                            interrupt.as_mut().await;
                            report.stop(Exit::failed("interrupted"));
                        }
                        tokio::time::sleep(STALLED_READER).await;
                    };
                    tokio::select! {
                        () = flush_ids(output) => {}
                        () = stalled => {}
                    }
                }
                Some(batch) = batches.next(), if is_reading && has_room => match batch {
                    Ok(batch) if batch.is_empty() => is_reading = false,
                    Ok(batch) => {
                        let publish = with_options!(self, queue.publish_all(batch.iter().map(|line| &line.payload)));
                        let numbers: Vec<u64> = batch.iter().map(|line| line.number).collect();
                        lines_in_flight += numbers.len();
                        in_flight.push_back(publish.into_future().map(|outcomes| (numbers, outcomes)));
                    }
                    Err(error) => report.stop(error),
                },
            }
            is_reading &= report.cause.is_none();
        }
        report.finish()
    }
}

async fn read_stdin() -> Result<Vec<u8>> {
    let mut payload = Vec::new();
    let mut bounded = tokio::io::stdin().take(MAX_PAYLOAD_BYTES as u64 + 1);
    bounded.read_to_end(&mut payload).await.map_err(|error| Exit::io("cannot read stdin", error))?;
    if payload.len() > MAX_PAYLOAD_BYTES {
        return Err(Exit::failed("stdin is over the payload limit of 512 KiB; for a message a line, use --lines"));
    }
    Ok(payload)
}

fn print(output: &mut Output, receipt: Receipt) {
    output.result(receipt.id(), || json!({ "id": receipt.id(), "duplicate": receipt.is_duplicate() }));
}

/// The messages are stored whether or not their ids can be printed, and the exit code must say so.
async fn flush_ids(output: &mut Output) {
    if let Err(Exit { code: Code::Failed, message }) = output.flush().await {
        tracing::warn!("{message}");
    }
}

/// What became of the lines, so that a run that stops early can be picked up where it ended.
#[derive(Default)]
struct Report {
    cause: Option<Exit>,
    /// First line, last line, and what became of them.
    runs: Vec<(u64, u64, Code)>,
}

impl Report {
    fn stop(&mut self, cause: Exit) {
        self.cause.get_or_insert(cause);
    }

    fn note(&mut self, line: u64, failure: Option<Exit>) {
        let code = failure.as_ref().map_or(Code::Done, |failure| failure.code);
        match self.runs.last_mut() {
            Some((_, last, known)) if *known == code => *last = line,
            _ => self.runs.push((line, line, code)),
        }
        failure.into_iter().for_each(|cause| self.stop(cause));
    }

    fn finish(self) -> Result {
        let Some(cause) = self.cause else { return Ok(()) };
        let describe = |&(first, last, code): &(u64, u64, Code)| match code {
            Code::Done => Some(format!(
                "{} stored; ",
                if first == last { format!("line {first} is") } else { format!("lines {first}-{last} are") }
            )),
            Code::OutcomeUnknown if first == last => Some(format!("line {first} may be stored; ")),
            Code::OutcomeUnknown => Some(format!("lines {first}-{last} may be stored; ")),
            _ => None,
        };
        let known: String = self.runs.iter().filter_map(describe).collect();
        let rest = if known.is_empty() { "nothing is stored" } else { "the rest are not" };
        let is_in_doubt = self.runs.iter().any(|&(.., code)| code == Code::OutcomeUnknown);
        let code = if is_in_doubt { Code::OutcomeUnknown } else { cause.code };
        Err(Exit::new(code, format_args!("{}; {known}{rest}", cause.message)))
    }
}
