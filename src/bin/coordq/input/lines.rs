//! Splitting input into messages, one per line.

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use crate::output::exit::{Exit, Result};

const BATCH_LINES: usize = 4096;
const BUFFER_BYTES: usize = 1 << 20;
const BOM: &[u8] = "\u{feff}".as_bytes();

pub struct Line {
    /// The line number, starting at 1 and counting empty lines.
    pub number: u64,
    pub payload: Vec<u8>,
}

/// A reader that returns non-empty lines in batches, and limits the length of a line.
pub struct Lines<R> {
    input: BufReader<R>,
    read: u64,
    max_bytes: usize,
    /// How error messages describe `max_bytes`.
    limit: &'static str,
    /// An error that is held back until the lines before it have been returned.
    error: Option<Exit>,
}

impl<R: AsyncRead + Unpin> Lines<R> {
    pub fn new(input: R, max_bytes: usize, limit: &'static str) -> Self {
        Self { input: BufReader::with_capacity(BUFFER_BYTES, input), read: 0, max_bytes, limit, error: None }
    }

    /// Returns the next non-empty line, and any later lines that have already arrived. An empty batch means the end of
    /// the input.
    pub async fn next_batch(&mut self) -> Result<Vec<Line>> {
        let mut batch = Vec::new();
        while self.error.is_none() && (batch.is_empty() || batch.len() < BATCH_LINES && self.has_whole_line()) {
            match self.next_line().await {
                Ok(Some(payload)) if payload.is_empty() => {}
                Ok(Some(payload)) => batch.push(Line { number: self.read, payload }),
                Ok(None) => break,
                Err(error) => self.error = Some(error),
            }
        }
        self.error.clone().filter(|_| batch.is_empty()).map_or(Ok(batch), Err)
    }

    fn has_whole_line(&self) -> bool {
        self.input.buffer().contains(&b'\n')
    }

    async fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        let mut bounded = (&mut self.input).take((BOM.len() + self.max_bytes + "\r\n".len() + 1) as u64);
        if bounded.read_until(b'\n', &mut line).await.map_err(|error| Exit::io("cannot read the input", error))? == 0 {
            return Ok(None);
        }
        self.read += 1;
        if self.read == 1 && (line.starts_with(&[0xff, 0xfe]) || line.starts_with(&[0xfe, 0xff])) {
            return Err(Exit::failed(
                "the input is UTF-16; save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`",
            ));
        }
        if self.read == 1 && line.starts_with(BOM) {
            line.drain(..BOM.len());
        }
        let is_unended = line.pop_if(|byte| *byte == b'\n').is_none();
        line.pop_if(|byte| *byte == b'\r');
        if self.read == 1 && is_unended && line.contains(&b'\r') {
            return Err(Exit::failed("the input's lines end in CR alone; pipe it through `tr '\\r' '\\n'`"));
        }
        if line.len() > self.max_bytes {
            return Err(Exit::failed(format_args!("line {} is over {}", self.read, self.limit)));
        }
        Ok(Some(line))
    }
}
