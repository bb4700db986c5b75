//! Results on stdout. Writes happen off the runtime's thread, so a slow reader never costs the client its session.

use std::fmt::{Display, Write as _};
use std::io::{self, IsTerminal, Write as _};

use base64::Engine;
use coordq::{Delivery, Raw};
use serde_json::{Value, json};

use crate::exit::{Code, Exit, Result};

/// How long a command that is told to stop waits for the reader of its output.
pub const STALLED_READER: std::time::Duration = std::time::Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    Terminal,
    File,
    /// A pipe or a socket: what was written may never be read.
    Pipe,
    Other,
}

pub struct Output {
    pub is_json: bool,
    pub destination: Destination,
    buffer: Vec<u8>,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, destination: destination(), buffer: Vec::new() }
    }

    pub fn line(&mut self, text: impl Display) {
        let _ = writeln!(self.buffer, "{text}");
    }

    pub fn json(&mut self, object: &Value) {
        // JSON leaves DEL and the C1 controls as they are, and some terminals obey them.
        let escape = |mut text: String, c: char| {
            let _ = if c.is_control() { write!(text, "\\u{:04x}", c as u32) } else { text.write_char(c) };
            text
        };
        self.line(object.to_string().chars().fold(String::new(), escape));
    }

    /// `object` with `--json`, and otherwise `text`.
    pub fn result(&mut self, text: impl Display, object: impl FnOnce() -> Value) {
        if self.is_json { self.json(&object()) } else { self.line(text) }
    }

    /// The payload's exact bytes and then `end`. A terminal gets them as text, and `--json` gets the whole message.
    pub fn delivery(&mut self, delivery: &Delivery<Raw>, end: &[u8]) {
        if self.is_json {
            let object = json!({
                "id": delivery.id(),
                "title": delivery.title(),
                "kind": delivery.kind(),
                "priority": delivery.priority(),
                "crashes": delivery.crashes(),
                "token": delivery.token(),
            });
            self.json(&with_payload(object, delivery.payload()));
        } else if self.destination == Destination::Terminal {
            self.line(printable(delivery.payload(), "\n\t").trim_end_matches('\n'));
        } else {
            self.buffer.extend_from_slice(delivery.payload());
            self.buffer.extend_from_slice(end);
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
        let buffer = std::mem::take(&mut self.buffer);
        let write = move || {
            let mut stdout = stdout_file()?;
            stdout.write_all(&buffer)?;
            if syncs { stdout.sync_data() } else { Ok(()) }
        };
        tokio::task::spawn_blocking(write).await?
    }
}

pub fn quiet_if_closed(error: io::Error) -> Exit {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Exit::quiet(Code::Done),
        _ => Exit::io("cannot write to stdout", error),
    }
}

/// `Stdout` itself cannot be synced, and reports success for a descriptor that is not open for writing.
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

pub fn with_payload(mut object: Value, payload: &[u8]) -> Value {
    match std::str::from_utf8(payload) {
        Ok(text) => object["payload"] = text.into(),
        Err(_) => object["payload_base64"] = base64::prelude::BASE64_STANDARD.encode(payload).into(),
    }
    object
}

/// Text that a terminal only shows. Bytes that are not UTF-8, and control characters but those in `kept`, are escaped.
pub fn printable(bytes: &[u8], kept: &str) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() && !kept.contains(c) { text.extend(c.escape_default()) } else { text.push(c) }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// A table for people, with no rules to get in the way of `grep` and `awk`.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header.to_vec());
    table.add_rows(
        rows.into_iter().map(|row| row.iter().map(|cell| printable(cell.as_bytes(), "")).collect::<Vec<_>>()),
    );
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// To the second, and in no more than two units.
pub fn age(age: std::time::Duration) -> String {
    let text = humantime::format_duration(std::time::Duration::from_secs(age.as_secs())).to_string();
    text.split(' ').take(2).collect()
}
