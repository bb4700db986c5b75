//! Code shared by the commands that publish: reading their input, and reporting which lines were stored.

use std::ffi::OsString;

use coordq::{MAX_PAYLOAD_BYTES, Outcomes, StreamExt};
use futures::FutureExt;
use futures::stream::{self, FuturesOrdered};
use tokio::io::AsyncReadExt;

use crate::input::lines::Lines;
use crate::input::options::Options;
use crate::output::exit::{Code, Exit, Result};
use crate::output::log::STALLED_READER;
use crate::output::progress::Progress;
use crate::output::stdout::{Destination, Output};

/// Enough batches that the store never has to wait for stdin.
const BATCHES_IN_FLIGHT: usize = 16;

const LINES_IN_FLIGHT: usize = 8192;

#[derive(clap::Args)]
pub struct Input {
    /// The payload, of at most 512 KiB [default: all of stdin]
    payload: Option<OsString>,
    /// Publish each non-empty line of stdin as a message, without its line ending
    #[arg(long, conflicts_with_all = ["payload", "title"])]
    pub lines: bool,
    /// Give the message a title; if another message has this title, store nothing and exit with 3
    #[arg(long)]
    pub title: Option<String>,
}

impl Input {
    /// Returns the payload from the argument or stdin, or `None` with `--lines`.
    pub async fn payload(&self) -> Result<Option<Vec<u8>>> {
        match &self.payload {
            _ if self.lines => Ok(None),
            Some(payload) => Ok(Some(payload.as_encoded_bytes().to_vec())),
            None => {
                read_stdin("over the payload limit of 512 KiB; for one message per line, use --lines").await.map(Some)
            }
        }
    }
}

pub fn stdin_lines() -> Lines<tokio::io::Stdin> {
    Lines::new(tokio::io::stdin(), MAX_PAYLOAD_BYTES, "the payload limit of 512 KiB")
}

/// Publishes each line of stdin, a batch at a time.
pub async fn publish_lines<R, F: Future<Output = Outcomes<R>>>(
    publish: impl Fn(Vec<&[u8]>) -> F,
    print: fn(&mut Output, &R),
    options: &Options,
    output: &mut Output,
) -> Result {
    let read = |mut lines: Lines<_>| async { Some((lines.next_batch().await, lines)) };
    let mut batches = std::pin::pin!(stream::unfold(stdin_lines(), read));
    let (mut in_flight, mut lines_in_flight) = (FuturesOrdered::new(), 0);
    let (mut report, mut is_reading) = (Report::default(), true);
    let mut interrupt = std::pin::pin!(crate::process::signal::shutdown_signal());
    // On a terminal, the ids show the progress.
    let progress = (output.destination != Destination::Terminal).then(|| Progress::counting("lines published", None));
    while is_reading || !in_flight.is_empty() {
        // A batch that waits for room would be overtaken by the next.
        let most_batches = if options.wait_for_room.is_some() { 1 } else { BATCHES_IN_FLIGHT };
        let has_room = in_flight.len() < most_batches && lines_in_flight < LINES_IN_FLIGHT;
        tokio::select! {
            biased;
            () = &mut interrupt, if is_reading => report.stop(Exit::interrupted()),
            Some((numbers, outcomes)) = in_flight.next() => {
                progress.iter().for_each(|progress| progress.add(Vec::len(&numbers)));
                for (number, outcome) in std::iter::zip::<Vec<u64>, Outcomes<R>>(numbers, outcomes) {
                    lines_in_flight -= 1;
                    outcome.iter().for_each(|receipt| print(output, receipt));
                    report.record(number, outcome.err().map(Exit::from));
                }
                let stalled = async {
                    if report.cause.is_none() {
                        interrupt.as_mut().await;
                        report.stop(Exit::interrupted());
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
                    let publish = publish(batch.iter().map(|line| &line.payload[..]).collect());
                    let numbers: Vec<u64> = batch.iter().map(|line| line.number).collect();
                    lines_in_flight += numbers.len();
                    in_flight.push_back(publish.map(|outcomes| (numbers, outcomes)));
                }
                Err(error) => report.stop(error),
            },
        }
        is_reading &= report.cause.is_none();
    }
    report.finish()
}

/// Reads all of stdin. If the input is over the payload limit, the error is "stdin is" followed by `too_large`.
pub async fn read_stdin(too_large: &str) -> Result<Vec<u8>> {
    let mut payload = Vec::new();
    let mut bounded = tokio::io::stdin().take(MAX_PAYLOAD_BYTES as u64 + 1);
    bounded.read_to_end(&mut payload).await.map_err(|error| Exit::io("cannot read stdin", error))?;
    if payload.len() > MAX_PAYLOAD_BYTES {
        return Err(Exit::failed(format_args!("stdin is {too_large}")));
    }
    Ok(payload)
}

/// Only warns if the ids cannot be printed, because the messages are stored and the exit code must say so.
pub async fn flush_ids(output: &mut Output) {
    if let Err(Exit { code: Code::Failed, message }) = output.flush().await {
        tracing::warn!("{message}");
    }
}

/// A record of which lines were stored, so that the user can resume after an early stop.
#[derive(Default)]
struct Report {
    cause: Option<Exit>,
    /// Ranges of consecutive lines with the same outcome: the first line, the last line and the outcome.
    ranges: Vec<(u64, u64, Code)>,
}

impl Report {
    fn stop(&mut self, cause: Exit) {
        self.cause.get_or_insert(cause);
    }

    fn record(&mut self, line: u64, failure: Option<Exit>) {
        let code = failure.as_ref().map_or(Code::Done, |failure| failure.code);
        match self.ranges.last_mut() {
            Some((_, last, known)) if *known == code => *last = line,
            _ => self.ranges.push((line, line, code)),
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
        let known: String = self.ranges.iter().filter_map(describe).collect();
        let rest = if known.is_empty() { "nothing is stored" } else { "the rest are not" };
        let is_in_doubt = self.ranges.iter().any(|&(.., code)| code == Code::OutcomeUnknown);
        let code = if is_in_doubt { Code::OutcomeUnknown } else { cause.code };
        Err(Exit::new(code, format_args!("{}; {known}{rest}", cause.message)))
    }
}
