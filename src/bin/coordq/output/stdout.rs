//! Results on stdout. Writes happen off the runtime's thread, so a slow reader never makes the client lose its session.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write as _};
use std::sync::Arc;

use base64::Engine;
use coordq::{Delivery, Raw};
use serde_json::{Value, json};

use crate::output::exit::{Code, Exit, Result};
use crate::output::text::{json_line, printable};

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Terminal,
    File,
    /// A pipe or a socket: what was written may never be read.
    Pipe,
    Other,
}

/// A buffered writer for a command's results, as text or as JSON.
pub struct Output {
    pub is_json: bool,
    pub destination: Destination,
    buffer: Vec<u8>,
    /// The file to write to instead of stdout.
    file: Option<Arc<File>>,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, destination: destination(), buffer: Vec::new(), file: None }
    }

    pub fn redirect(&mut self, file: File) {
        let is_file = file.metadata().is_ok_and(|metadata| metadata.is_file());
        (self.destination, self.file) =
            (if is_file { Destination::File } else { Destination::Other }, Some(Arc::new(file)));
    }

    pub fn line(&mut self, text: impl Display) {
        let _ = writeln!(self.buffer, "{text}");
    }

    pub fn json(&mut self, object: &Value) {
        self.line(json_line(&object.to_string()));
    }

    /// Prints `object` with `--json`, and otherwise `text`.
    pub fn result(&mut self, text: impl Display, object: impl FnOnce() -> Value) {
        if self.is_json { self.json(&object()) } else { self.line(text) }
    }

    /// Prints the payload followed by `end` or, with `--json`, the whole message.
    pub fn delivery(&mut self, delivery: &Delivery<Raw>, end: &[u8]) {
        if self.is_json {
            let object = json!({
                "id": delivery.id(),
                "title": delivery.title(),
                "kind": delivery.kind(),
                "key": delivery.key(),
                "priority": delivery.priority(),
                "headers": delivery.headers(),
                "fields": delivery.fields(),
                "attempt": delivery.attempt(),
                "crashes": delivery.crashes(),
                "token": delivery.token(),
            });
            self.json(&with_bytes(object, "payload", delivery.payload()));
        } else {
            self.bytes(delivery.payload(), end);
        }
    }

    /// Prints `bytes` unchanged, followed by `end`. On a terminal, prints them as escaped text with a final newline.
    pub fn bytes(&mut self, bytes: &[u8], end: &[u8]) {
        if self.destination == Destination::Terminal {
            self.line(printable(bytes, "\n\t").trim_end_matches('\n'));
        } else {
            self.buffer.extend_from_slice(bytes);
            self.buffer.extend_from_slice(end);
        }
    }

    /// If the output file ends in a partial line from an interrupted run, adds a newline. Otherwise the redelivered
    /// message would be joined to the partial line.
    pub fn start_on_a_fresh_line(&mut self) {
        let last_byte = || -> io::Result<u8> {
            let (mut file, mut byte) = (std::fs::File::open("/dev/stdout")?, [0]);
            file.seek(io::SeekFrom::End(-1))?;
            file.read_exact(&mut byte).map(|()| byte[0])
        };
        if self.destination == Destination::File && last_byte().is_ok_and(|byte| byte != b'\n') {
            self.buffer.push(b'\n');
        }
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= 64 * 1024
    }

    /// Writes what is buffered. A closed pipe ends the command quietly.
    pub async fn flush(&mut self) -> Result {
        self.write(false).await.map_err(quiet_if_closed)
    }

    /// Writes what is buffered and, to a file, waits until it is on disk.
    pub async fn commit(&mut self) -> io::Result<()> {
        self.write(self.destination == Destination::File).await
    }

    async fn write(&mut self, syncs: bool) -> io::Result<()> {
        let (buffer, file, is_shown) =
            (std::mem::take(&mut self.buffer), self.file.clone(), self.destination == Destination::Terminal);
        let write = move || {
            let file = file.map_or_else(|| stdout_file().map(Arc::new), Ok)?;
            let write = || (&*file).write_all(&buffer);
            if is_shown { crate::output::progress::suspended(write) } else { write() }?;
            if syncs { file.sync_data() } else { Ok(()) }
        };
        tokio::task::spawn_blocking(write).await?
    }
}

/// Completes if stdout is a pipe whose reader has gone, without waiting for a write to fail.
pub async fn reader_gone() {
    if destination() != Destination::Pipe || !tokio::task::spawn_blocking(|| hangs_up(true)).await.unwrap_or(false) {
        std::future::pending().await
    }
}

pub fn is_reader_gone() -> bool {
    destination() == Destination::Pipe && hangs_up(false)
}

#[cfg(unix)]
fn hangs_up(waits: bool) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let limit = (!waits).then(Timespec::default);
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], limit.as_ref()))
        .is_ok_and(|events| events > 0)
}

#[cfg(not(unix))]
fn hangs_up(_: bool) -> bool {
    false
}

pub fn quiet_if_closed(error: io::Error) -> Exit {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Exit::quiet(Code::Done),
        _ => Exit::io("cannot write the output", error),
    }
}

/// Stdout as a `File`, because `Stdout` cannot be synced, and reports success for a descriptor that is not open for
/// writing.
fn stdout_file() -> io::Result<std::fs::File> {
    #[cfg(unix)]
    let handle = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned();
    #[cfg(windows)]
    let handle = std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned();
    handle.map(Into::into)
}

fn destination() -> Destination {
    match stdout_file().and_then(|stdout| stdout.metadata()).map(|metadata| metadata.file_type()) {
        _ if io::stdout().is_terminal() => Destination::Terminal,
        Ok(kind) if kind.is_file() => Destination::File,
        #[cfg(unix)]
        Ok(kind) if std::os::unix::fs::FileTypeExt::is_char_device(&kind) => Destination::Other,
        _ => Destination::Pipe,
    }
}

/// Adds `bytes` to `object` as the string field `name` or, if they are not UTF-8, as the field `{name}_base64`.
pub fn with_bytes(mut object: Value, name: &str, bytes: &[u8]) -> Value {
    match std::str::from_utf8(bytes) {
        Ok(text) => object[name] = text.into(),
        Err(_) => object[format!("{name}_base64")] = base64::prelude::BASE64_STANDARD.encode(bytes).into(),
    }
    object
}
