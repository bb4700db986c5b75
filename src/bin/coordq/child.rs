//! Running a user's command on a message.

use std::ffi::OsString;
use std::process::Stdio;

use coordq::{Job, Raw};
use tokio::io::AsyncWriteExt;

use crate::exit::{Exit, Result};
use crate::reaper::Reaper;

pub struct Program {
    /// Never empty.
    command: Vec<OsString>,
    reaper: Reaper,
}

pub enum Failed {
    /// The command could not start, so no other message would fare better.
    ToStart(Exit),
    Message(String),
}

impl Program {
    pub fn new(command: Vec<OsString>) -> Result<Self> {
        Ok(Self { command, reaper: Reaper::start().map_err(|error| Exit::io("cannot start a helper process", error))? })
    }

    /// Dropping the future kills the command, with whatever it has started.
    pub async fn run(&self, job: &Job<Raw>) -> Result<(), Failed> {
        let mut command = tokio::process::Command::new(&self.command[0]);
        command.args(&self.command[1..]).stdin(Stdio::piped()).kill_on_drop(true);
        command.env("COORDQ_ID", job.id().to_string()).env("COORDQ_TOKEN", job.token().to_string());
        // Neither a release nor a crash spends an attempt.
        command.env("COORDQ_ATTEMPT", "1");
        // A group of its own can be killed whole, and does not get the Ctrl-C that asks the worker to let it finish.
        #[cfg(unix)]
        command.process_group(0);
        let cannot_start = |error| Failed::ToStart(Exit::io(&format!("cannot run {:?}", self.command[0]), error));
        let mut child = command.spawn().map_err(cannot_start)?;
        let group = self.reaper.watch(child.id());

        let stdin = child.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A command is free not to read its input.
                let _ = stdin.write_all(job.payload()).await;
            }
        };
        let status = tokio::select! {
            status = child.wait() => status,
            () = feed => child.wait().await,
        };
        group.forget();
        match status {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => Err(Failed::Message(format!("{:?} ended with {status}", self.command[0]))),
            Err(error) => Err(Failed::Message(format!("cannot wait for {:?}: {error}", self.command[0]))),
        }
    }
}
