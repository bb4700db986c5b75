//! The protocol between a worker and a supervisor. Each message is a four-byte length followed by a protobuf.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use prost::{Message, Oneof};
use tokio::io::AsyncRead;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::launch::{Exited, Launch};

/// The argument that makes `coordq` a supervisor, and the name of such a process.
pub const SUPERVISOR: &str = "supervise-cmd";

/// A message from the worker to a supervisor.
#[derive(Oneof)]
pub enum Order {
    /// Start a command. A supervisor acts only on a whole message, so a worker that dies while sending this starts
    /// nothing.
    #[prost(message, tag = 1)]
    Start(Start),
    /// Send SIGTERM now, and SIGKILL after at most this many milliseconds. Ignored if no command is running.
    #[prost(uint64, tag = 2)]
    End(u64),
}

/// A message from a supervisor to the worker.
#[derive(Oneof)]
pub enum Report {
    /// The supervisor's first message. Its signal handlers are installed, so shutdown signals do not end it.
    #[prost(message, tag = 1)]
    Ready(()),
    #[prost(bytes, tag = 2)]
    Stderr(Bytes),
    /// The supervisor has received a shutdown signal.
    #[prost(message, tag = 3)]
    ShutdownSignal(()),
    /// The command could not start, for this reason.
    #[prost(string, tag = 4)]
    Unstartable(String),
    /// The command and its descendants are gone.
    #[prost(message, tag = 5)]
    Ended(Ended),
}

#[derive(Message)]
pub struct Start {
    #[prost(bytes = "vec", repeated, tag = 1)]
    pub command: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = 2)]
    pub variables: Vec<Variable>,
    #[prost(bytes = "bytes", tag = 3)]
    pub stdin: Bytes,
    #[prost(bool, tag = 4)]
    pub takes_stdout: bool,
    #[prost(uint64, tag = 5)]
    pub kill_after_ms: u64,
}

#[derive(Message)]
pub struct Variable {
    #[prost(string, tag = 1)]
    pub name: String,
    /// `None` removes the variable.
    #[prost(string, optional, tag = 2)]
    pub value: Option<String>,
}

#[derive(Message)]
pub struct Ended {
    /// The raw status from `wait`, or `None` if the command was still running when the worker asked to end it.
    #[prost(int32, optional, tag = 1)]
    pub status: Option<i32>,
    #[prost(bytes = "vec", tag = 2)]
    pub stdout: Vec<u8>,
    /// Whether some descendants could not be killed, such as another user's processes. The supervisor then exits.
    #[prost(bool, tag = 3)]
    pub has_survivors: bool,
}

#[derive(Message)]
struct OrderFrame {
    #[prost(oneof = "Order", tags = "1, 2")]
    order: Option<Order>,
}

#[derive(Message)]
struct ReportFrame {
    #[prost(oneof = "Report", tags = "1, 2, 3, 4, 5")]
    report: Option<Report>,
}

impl Order {
    pub fn end(kill_after: Duration) -> Self {
        Self::End(millis(kill_after))
    }

    pub fn into_frame(self) -> Vec<u8> {
        frame(&OrderFrame { order: Some(self) })
    }
}

impl Report {
    pub fn into_frame(self) -> Vec<u8> {
        frame(&ReportFrame { report: Some(self) })
    }
}

impl From<&Launch<'_>> for Start {
    fn from(launch: &Launch<'_>) -> Self {
        let variable = |(name, value): &(&str, Option<String>)| Variable { name: (*name).into(), value: value.clone() };
        Self {
            command: launch.command.iter().map(|word| word.as_encoded_bytes().to_vec()).collect(),
            variables: launch.variables.iter().map(variable).collect(),
            stdin: Bytes::copy_from_slice(launch.job.payload()),
            takes_stdout: launch.takes_stdout,
            kill_after_ms: millis(launch.kill_after),
        }
    }
}

impl From<Ended> for Exited {
    fn from(ended: Ended) -> Self {
        Self { status: ended.status.map(std::os::unix::process::ExitStatusExt::from_raw), stdout: ended.stdout }
    }
}

/// A reader of messages from a socket. Each method returns `None` once the other process has gone, and is safe to
/// cancel.
pub struct Receiver<R>(FramedRead<R, LengthDelimitedCodec>);

impl<R: AsyncRead + Unpin> Receiver<R> {
    pub fn new(socket: R) -> Self {
        Self(FramedRead::new(socket, LengthDelimitedCodec::new()))
    }

    pub async fn order(&mut self) -> Option<Order> {
        self.next::<OrderFrame>().await?.order
    }

    pub async fn report(&mut self) -> Option<Report> {
        self.next::<ReportFrame>().await?.report
    }

    async fn next<M: Message + Default>(&mut self) -> Option<M> {
        M::decode(self.0.next().await?.ok()?).ok()
    }
}

fn frame(message: &impl Message) -> Vec<u8> {
    let body = message.encode_to_vec();
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

/// The cap is longer than any process lives, and small enough to add to an `Instant` without overflow.
fn millis(duration: Duration) -> u64 {
    duration.as_millis().min(1 << 40) as u64
}
