//! `coordq publish`.

use std::ffi::OsString;
use std::future::IntoFuture;

use coordq::{Client, MAX_PAYLOAD_BYTES, Queue, Raw, Receipt, StreamExt};
use futures::FutureExt;
use futures::stream::{self, FuturesOrdered};
use serde_json::json;
use tokio::io::AsyncReadExt;

use crate::exit::{Code, Exit, Result};
use crate::lines::Lines;
use crate::output::{Output, STALLED_READER};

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
}

impl Args {
    pub async fn run(mut self, client: &Client, output: &mut Output) -> Result {
        let queue = client.raw_queue(&self.queue)?;
        if self.lines {
            return self.publish_lines(&queue, output).await;
        }
        let payload = match self.payload.take() {
            Some(payload) => payload.into_encoded_bytes(),
            None => read_stdin().await?,
        };
        let mut publish = queue.publish(payload).priority(self.priority);
        if let Some(title) = &self.title {
            publish = publish.title(title);
        }
        if let Some(kind) = &self.kind {
            publish = publish.kind(kind);
        }
        let receipt = publish.await?;
        print(output, receipt);
        flush_ids(output).await;
        if receipt.is_duplicate() {
            return Err(Exit::new(Code::NothingToDo, "a message with this title is in the queue already"));
        }
        Ok(())
    }

    async fn publish_lines(&self, queue: &Queue<Raw>, output: &mut Output) -> Result {
        let read = |mut lines: Lines<_>| async { Some((lines.next_batch().await, lines)) };
        let mut batches = std::pin::pin!(stream::unfold(Lines::new(tokio::io::stdin()), read));
        let (mut in_flight, mut lines_in_flight) = (FuturesOrdered::new(), 0);
        let (mut report, mut is_reading) = (Report::default(), true);
        let mut interrupt = std::pin::pin!(coordq::shutdown_signal());
        while is_reading || !in_flight.is_empty() {
            let has_room = in_flight.len() < BATCHES_IN_FLIGHT && lines_in_flight < LINES_IN_FLIGHT;
            tokio::select! {
                biased;
                () = &mut interrupt, if is_reading => report.stop(Exit::failed("interrupted")),
                Some((numbers, outcomes)) = in_flight.next() => {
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
                        let mut publish = queue.publish_all(batch.iter().map(|line| &line.payload)).priority(self.priority);
                        if let Some(kind) = &self.kind {
                            publish = publish.kind(kind);
                        }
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
            Code::Done => Some(format!("lines {first}-{last} are stored; ")),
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
