//! The supervisor: a helper process that runs a worker's commands one at a time, and ends each with all its
//! descendants.
//!
//! The supervisor's stdin is a socket to the worker. The socket closes however the worker ends, so commands are ended
//! even after a kill -9.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use coordq::MAX_PAYLOAD_BYTES;
use futures::FutureExt;
use rustix::process::WaitStatus;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf, pipe};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::protocol::{Ended, Order, Receiver, Report, SUPERVISOR, Start};
use super::tree::Tree;
use super::{family, stdin};
use crate::process::signal::shutdown_signal;

/// The time between SIGTERM and SIGKILL when the worker has gone. It is shorter than any session timeout that a server
/// grants, so the command ends before its message can run again.
const KILL_AFTER_WITHOUT_WORKER: Duration = Duration::from_millis(500);
const CHUNK_BYTES: usize = 16 * 1024;

/// If this process was started as a supervisor, serves the worker until dismissed and returns the exit code.
pub fn serve_if_asked() -> Option<ExitCode> {
    std::env::args_os().nth(1).filter(|argument| argument == SUPERVISOR)?;
    #[cfg(target_os = "linux")]
    let _ = std::ffi::CString::new(SUPERVISOR).map(|name| rustix::thread::set_name(&name));
    family::adopt_orphans();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    Some(match runtime.and_then(|runtime| runtime.block_on(serve())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("coordq: cannot supervise commands: {error}");
            ExitCode::FAILURE
        }
    })
}

async fn serve() -> io::Result<()> {
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let (reader, writer) = UnixStream::from_std(socket)?.into_split();
    let (mut orders, reports) = (Orders(Some(Receiver::new(reader))), Reports(Mutex::new(writer)));
    // This installs the signal handlers, so that the supervisor survives a signal to all of a service's processes.
    shutdown_signal().now_or_never();
    reports.send(Report::Ready(())).await;
    while let Some(start) = orders.next_start().await {
        let report = supervise(start, &mut orders, &reports).await;
        let report = report.map_or_else(|error| Report::Unstartable(error.to_string()), Report::Ended);
        // Surviving processes would be mistaken for descendants of the next command.
        let must_retire = matches!(report, Report::Ended(Ended { has_survivors: true, .. }));
        reports.send(report).await;
        if must_retire {
            break;
        }
    }
    Ok(())
}

/// Runs one command until it and all its descendants are gone. An error means that the command did not start.
async fn supervise(start: Start, orders: &mut Orders, reports: &Reports) -> io::Result<Ended> {
    let mut command = command_for(&start)?;
    let stderr = OutputPipe::attach(|pipe| command.stderr(pipe))?;
    let stdout = start.takes_stdout.then(|| OutputPipe::attach(|pipe| command.stdout(pipe))).transpose()?;
    let mut tree = Tree::spawn(command)?;

    let gone = CancellationToken::new();
    let pass_on_signal = async {
        if gone.run_until_cancelled(shutdown_signal()).await.is_some() {
            reports.send(Report::ShutdownSignal(())).await;
        }
    };
    let wait_and_clean_up = async {
        let ended = wait_and_clean_up(&mut tree, stdout, Duration::from_millis(start.kill_after_ms), orders).await;
        gone.cancel();
        ended
    };
    Ok(tokio::join!(biased; pass_on_signal, pass_on_stderr(stderr, reports, &gone), wait_and_clean_up).2)
}

async fn wait_and_clean_up(
    tree: &mut Tree,
    mut stdout: Option<OutputPipe>,
    kill_after: Duration,
    orders: &mut Orders,
) -> Ended {
    let is_over = CancellationToken::new();
    let until_over = async {
        let kill_delay = tokio::select! {
            biased;
            kill_delay = orders.next_end() => kill_delay,
            () = async { tree.command_exit().await; tree.last_work().await } => kill_after,
        };
        is_over.cancel();
        (kill_delay, tree.status())
    };
    let (result, (kill_delay, status)) = tokio::join!(biased; read_result(&mut stdout, &is_over), until_over);
    let is_gone = tokio::select! {
        biased;
        is_gone = end(tree, kill_delay, orders) => is_gone,
        // Output written after SIGTERM is not part of the result, but must be drained so that its writer does not
        // block.
        never = discard(stdout) => match never {},
    };
    Ended { status: status.map(WaitStatus::as_raw), stdout: result, has_survivors: !is_gone }
}

fn command_for(start: &Start) -> io::Result<Command> {
    let mut words = start.command.iter().map(|word| OsStr::from_bytes(word));
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).stdin(stdin::holding(&start.stdin)?);
    for variable in &start.variables {
        match &variable.value {
            Some(value) => command.env(&variable.name, value),
            None => command.env_remove(&variable.name),
        };
    }
    Ok(command)
}

/// Sends SIGTERM, and then SIGKILL after `kill_delay`, or sooner if the worker asks. Returns whether the tree is gone.
async fn end(tree: &mut Tree, kill_delay: Duration, orders: &mut Orders) -> bool {
    tree.terminate();
    let mut kill_at = Instant::now() + kill_delay;
    loop {
        tokio::select! {
            biased;
            () = tree.gone() => return true,
            kill_delay = orders.next_end() => kill_at = kill_at.min(Instant::now() + kill_delay),
            () = sleep_until(kill_at) => return tree.kill().await,
        }
    }
}

async fn read_result(stdout: &mut Option<OutputPipe>, cutoff: &CancellationToken) -> Vec<u8> {
    let mut result = Vec::new();
    while let Some(pipe) = stdout
        && let Some(chunk) = pipe.next_chunk(cutoff).await
    {
        result.extend(chunk);
        if result.len() > MAX_PAYLOAD_BYTES {
            // Closing the pipe stops a command whose output has no end.
            *stdout = None;
        }
    }
    result
}

async fn discard(stdout: Option<OutputPipe>) -> Infallible {
    if let Some(mut pipe) = stdout {
        let _ = tokio::io::copy(&mut pipe.reader, &mut tokio::io::sink()).await;
    }
    std::future::pending().await
}

async fn pass_on_stderr(mut pipe: OutputPipe, reports: &Reports, gone: &CancellationToken) {
    while let Some(chunk) = pipe.next_chunk(gone).await {
        reports.send(Report::Stderr(chunk.into())).await;
    }
}

/// The reading end of a command's stdout or stderr.
struct OutputPipe {
    reader: pipe::Receiver,
    is_finished: bool,
}

impl OutputPipe {
    fn attach<T>(give_to_command: impl FnOnce(Stdio) -> T) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        give_to_command(writer.into());
        Ok(Self { reader: pipe::Receiver::from_owned_fd(reader.into())?, is_finished: false })
    }

    /// Reads the next chunk. After `cutoff`, returns whatever is in the pipe as the last chunk. End-of-file may never
    /// come, because the writing end may have been passed to any process.
    async fn next_chunk(&mut self, cutoff: &CancellationToken) -> Option<Vec<u8>> {
        if self.is_finished {
            return None;
        }
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        if cutoff.run_until_cancelled(self.reader.read_buf(&mut chunk)).await.is_none() {
            self.is_finished = true;
            // Read directly, because the runtime may not have noticed the last bytes yet.
            chunk.resize(rustix::io::ioctl_fionread(&self.reader).ok()? as usize, 0);
            let read = rustix::io::read(&self.reader, &mut chunk[..]).ok()?;
            chunk.truncate(read);
        }
        Some(chunk).filter(|chunk| !chunk.is_empty())
    }
}

/// The incoming orders from the worker. Holds `None` once the worker has gone.
struct Orders(Option<Receiver<OwnedReadHalf>>);

impl Orders {
    async fn next_start(&mut self) -> Option<Start> {
        loop {
            if let Order::Start(start) = self.0.as_mut()?.order().await? {
                return Some(start);
            }
        }
    }

    /// Waits until the worker asks to end the command or goes away, and returns the time to allow between SIGTERM and
    /// SIGKILL. Safe to cancel.
    async fn next_end(&mut self) -> Duration {
        let Some(receiver) = &mut self.0 else { return std::future::pending().await };
        if let Some(Order::End(kill_delay_ms)) = receiver.order().await {
            return Duration::from_millis(kill_delay_ms);
        }
        self.0 = None;
        KILL_AFTER_WITHOUT_WORKER
    }
}

struct Reports(Mutex<OwnedWriteHalf>);

impl Reports {
    /// Ignores a failed write, because [`Orders`] detects that the worker has gone.
    async fn send(&self, report: Report) {
        let _ = self.0.lock().await.write_all(&report.into_frame()).await;
    }
}
