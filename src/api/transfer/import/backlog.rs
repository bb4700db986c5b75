//! The lines that an import has checked and not yet stored.

use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};

use tempfile::SpooledTempFile;

use crate::base::{Error, ErrorKind, Result};

/// An import that is run again holds back as many lines as the earlier run read, and those may not fit in memory.
const MAX_BYTES_IN_MEMORY: usize = 32 << 20;
const BYTES_AT_ONCE: usize = 4 << 20;
/// The byte that ends each line in the spool. It never occurs in valid JSON.
const SEPARATOR: u8 = 0;

/// A first-in, first-out buffer of lines, which spills to a temporary file when it grows large.
pub(super) struct Backlog {
    spool: SpooledTempFile,
    /// The span of the spool that is still to be taken.
    start: u64,
    end: u64,
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self { spool: SpooledTempFile::new(MAX_BYTES_IN_MEMORY), start: 0, end: 0 }
    }

    pub(super) fn push(&mut self, line: &[u8]) -> Result<()> {
        self.spool.seek(SeekFrom::Start(self.end)).map_err(unusable)?;
        self.spool.write_all(&[line, &[SEPARATOR]].concat()).map_err(unusable)?;
        self.end += line.len() as u64 + 1;
        Ok(())
    }

    /// Removes and returns the oldest lines. Returns no lines only if the backlog is empty.
    pub(super) fn take_some(&mut self) -> Result<Vec<Vec<u8>>> {
        self.spool.seek(SeekFrom::Start(self.start)).map_err(unusable)?;
        let (mut lines, mut bytes) = (Vec::new(), 0);
        let mut unread = BufReader::new(io::Read::take(&mut self.spool, self.end - self.start)).split(SEPARATOR);
        while bytes < BYTES_AT_ONCE
            && let Some(line) = unread.next().transpose().map_err(unusable)?
        {
            bytes += line.len() + 1;
            lines.push(line);
        }
        self.start += bytes as u64;
        if self.start == self.end {
            *self = Self::new();
        }
        Ok(lines)
    }
}

fn unusable(cause: io::Error) -> Error {
    let cause =
        format!("cannot hold the lines to import in a temporary file (set TMPDIR to choose its folder): {cause}");
    Error::new(ErrorKind::TooLarge, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_keep_their_order_when_they_outgrow_memory() {
        let (mut backlog, line) = (Backlog::new(), |number: u8| vec![number; MAX_BYTES_IN_MEMORY / 16]);
        (1..=20).for_each(|number| backlog.push(&line(number)).unwrap());
        assert!(backlog.spool.is_rolled());
        let mut taken = backlog.take_some().unwrap();
        backlog.push(&line(21)).unwrap();
        while let more @ [_, ..] = &backlog.take_some().unwrap()[..] {
            taken.extend_from_slice(more);
        }
        assert!(taken.into_iter().eq((1..=21).map(line)));
    }
}
