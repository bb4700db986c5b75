//! A replacement for the pool of supervisors on systems other than Unix. Ending a run kills the command at once, and
//! leaves its descendants running.

use std::io::{self, Seek, Write};
use std::process::{Output, Stdio};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::task::TaskTracker;

use super::launch::{Event, Exited, Launch};
use crate::process::shutdown::Shutdown;

pub struct Pool(TaskTracker);

pub struct Run {
    /// `None` once the command has exited or been killed.
    output: Option<BoxFuture<'static, io::Result<Output>>>,
    exited: Exited,
}

impl Pool {
    pub fn new(_: &Shutdown) -> io::Result<Self> {
        Ok(Self(TaskTracker::new()))
    }

    pub async fn start(&self, launch: &Launch<'_>) -> io::Result<Run> {
        let mut stdin = tempfile::tempfile()?;
        stdin.write_all(launch.job.payload())?;
        stdin.rewind()?;
        let mut command = tokio::process::Command::new(&launch.command[0]);
        command.args(&launch.command[1..]).stdin(stdin).stderr(Stdio::piped()).kill_on_drop(true);
        command.stdout(if launch.takes_stdout { Stdio::piped() } else { Stdio::inherit() });
        for (name, value) in &launch.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let output = self.0.track_future(command.spawn()?.wait_with_output());
        Ok(Run { output: Some(output.boxed()), exited: Exited::default() })
    }

    pub fn running(&self) -> usize {
        self.0.len()
    }
}

impl Run {
    pub fn end(&mut self, _: Duration) {
        self.output = None;
    }

    pub async fn next(&mut self) -> Event {
        let Some(output) = &mut self.output else { return Event::Exited(std::mem::take(&mut self.exited)) };
        let output = output.await;
        self.output = None;
        output.map_or_else(
            |error| Event::Unstartable(error.to_string()),
            |output| {
                self.exited = Exited { status: Some(output.status), stdout: output.stdout };
                Event::Stderr(output.stderr.into())
            },
        )
    }
}
