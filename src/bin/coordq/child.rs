//! Running a user's command on a message.

use std::ffi::OsString;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use coordq::{Job, MAX_PAYLOAD_BYTES, Raw};
use futures::FutureExt;
use futures::future::maybe_done;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::exit::{Exit, Result};
use crate::reaper::Reaper;

/// `EX_DATAERR`: the input is wrong, so running it again would not help.
const REJECTS: i32 = 65;
const KEPT_STDERR_BYTES: usize = 900;
/// Something that the command left running may keep its pipes open for ever.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

pub struct Program {
    /// Never empty.
    command: Vec<OsString>,
    /// Whether its stdout is the result.
    has_result: bool,
    reaper: Reaper,
}

pub enum Failed {
    /// The message is not at fault and no other would fare better, as when the command cannot start.
    Blameless(Exit),
    Attempt(String),
    Permanently(String),
}

impl Program {
    pub fn new(command: Vec<OsString>, has_result: bool) -> Result<Self> {
        let reaper = Reaper::start().map_err(|error| Exit::io("cannot start a helper process", error))?;
        Ok(Self { command, has_result, reaper })
    }

    /// Gives its stdout, if that is the result. Dropping the future kills the command, with whatever it has started.
    pub async fn run(&self, job: &Job<Raw>) -> Result<Raw, Failed> {
        let name = &self.command[0];
        let mut command = tokio::process::Command::new(name);
        command.args(&self.command[1..]).stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command.stdout(if self.has_result { Stdio::piped() } else { Stdio::inherit() });
        command.env("COORDQ_ID", job.id().to_string()).env("COORDQ_TOKEN", job.token().to_string());
        command.env("COORDQ_ATTEMPT", job.attempt().to_string());
        // A group of its own can be killed whole, and does not get the Ctrl-C that asks the worker to let it finish.
        #[cfg(unix)]
        command.process_group(0);
        let hint = if name.to_string_lossy().contains(' ') { " (there is no shell; use sh -c for one)" } else { "" };
        let mut child = command
            .spawn()
            .map_err(|error| Failed::Blameless(Exit::io(&format!("cannot run {name:?}{hint}"), error)))?;
        let group = self.reaper.watch(child.id());

        let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (mut result, mut complaint) = (Vec::new(), Vec::new());
        let status = {
            let feed = async {
                if let Some(mut stdin) = stdin {
                    // A command is free not to read its input.
                    let _ = stdin.write_all(job.payload()).await;
                }
                std::future::pending::<()>().await
            };
            let mut read_result = pin!(maybe_done(keep_start(stdout, &mut result)));
            let mut read_complaint = pin!(maybe_done(pass_on_and_keep_end(stderr, &mut complaint)));
            let status = tokio::select! {
                status = child.wait() => status,
                _ = async { tokio::join!(feed, read_result.as_mut(), read_complaint.as_mut()) } => child.wait().await,
            };
            if status.as_ref().is_ok_and(|status| status.success()) {
                // A result is never cut short, so this waits for whoever still has that pipe.
                tokio::select! {
                    () = read_result => {}
                    () = read_complaint.as_mut().then(|()| std::future::pending()) => {}
                }
            }
            group.forget();
            let _ = tokio::time::timeout(LAST_OUTPUT, read_complaint).await;
            status.map_err(|error| Failed::Attempt(format!("cannot wait for {name:?}: {error}")))?
        };

        let complaint = String::from_utf8_lossy(&complaint);
        let error = || format!("{status}: {}", complaint.trim()).trim_end_matches(": ").to_owned();
        match status.code() {
            Some(0) if result.len() > MAX_PAYLOAD_BYTES => {
                Err(Failed::Permanently("its result is over the limit of 512 KiB".into()))
            }
            Some(0) => Ok(result.into()),
            Some(REJECTS) => Err(Failed::Permanently(error())),
            _ => Err(Failed::Attempt(error())),
        }
    }
}

/// Keeps just enough to tell that a result is too large.
async fn keep_start(pipe: Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>) {
    if let Some(mut pipe) = pipe {
        let _ = (&mut pipe).take(MAX_PAYLOAD_BYTES as u64 + 1).read_to_end(kept).await;
        let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
    }
}

async fn pass_on_and_keep_end(pipe: Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>) {
    let (Some(mut pipe), mut stderr, mut chunk) = (pipe, tokio::io::stderr(), Vec::with_capacity(16 * 1024)) else {
        return;
    };
    while pipe.read_buf(&mut chunk).await.is_ok_and(|read| read > 0) {
        kept.extend_from_slice(&chunk);
        kept.drain(..kept.len().saturating_sub(KEPT_STDERR_BYTES));
        let _ = (stderr.write_all(&chunk).await, stderr.flush().await);
        chunk.clear();
    }
}
