//! A command's stderr, which is forwarded to the worker's stderr, scanned for progress reports, and used to explain a
//! failure.

use coordq::{Job, Raw};

use crate::output::log;

/// The prefix of a line that reports progress.
const PROGRESS: &str = "coordq-progress:";
const KEPT_BYTES: usize = 900;

/// The last [`KEPT_BYTES`] of a command's stderr.
#[derive(Default)]
pub struct Stderr {
    kept: Vec<u8>,
}

impl Stderr {
    pub fn take_in(&mut self, job: &Job<Raw>, chunk: &[u8]) {
        self.kept.extend_from_slice(chunk);
        report_progress(job, &self.kept, chunk.len());
        self.kept.drain(..self.kept.len().saturating_sub(KEPT_BYTES));
        log::pass_on(chunk);
    }

    /// Returns `cause`, followed by the end of the command's stderr without its progress lines.
    pub fn explain(&self, cause: impl std::fmt::Display) -> String {
        let kept = String::from_utf8_lossy(&self.kept);
        let tail: String = kept.split_inclusive('\n').filter(|line| !line.starts_with(PROGRESS)).collect();
        format!("{cause}: {}", tail.trim()).trim_end_matches(": ").to_owned()
    }
}

/// Reports the last progress line that ends within the final `new_bytes` of `stderr`.
fn report_progress(job: &Job<Raw>, stderr: &[u8], new_bytes: usize) {
    let start = stderr[..stderr.len() - new_bytes].iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
    let lines = stderr[start..].split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    if let Some(text) = lines.rev().find_map(|line| line.strip_prefix(PROGRESS.as_bytes())).map(<[u8]>::trim_ascii) {
        let progress =
            serde_json::from_slice(text).unwrap_or_else(|_| serde_json::Value::from(String::from_utf8_lossy(text)));
        if let Err(error) = job.report(&progress) {
            tracing::warn!(id = %job.id(), "{error}");
        }
    }
}
