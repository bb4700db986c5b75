//! `coordq import`.

use std::path::{Path, PathBuf};

use coordq::{Client, Import, Imported};
use serde_json::json;
use tokio::io::AsyncRead;

use crate::commands::adopt;
use crate::input::lines::Lines;
use crate::output::exit::{Code, Exit, Result};
use crate::output::progress::Progress;
use crate::output::stdout::Output;

/// Enough for a payload and a result of 512 KiB each, with every byte escaped as six, plus the rest of the message.
const MAX_LINE_BYTES: usize = 8 << 20;

/// Load the output of `coordq export` into a queue on any store, or migrate from another library's queue
///
/// Messages keep their ids, states and errors, but running messages become ready. A message whose id is already in the
/// queue is skipped. If an import is interrupted or stops at a bad line, run it again from the start: no message is
/// stored twice. If the lines have no ids, leave them unchanged up to that point, or the input counts as a different
/// file and all its lines are stored.
#[derive(clap::Args)]
pub struct Args {
    /// The queue, which is created if needed; an unused queue with no settings of its own takes the export's settings
    queue: String,
    /// The file [default: stdin]; with --from, the old queue's path
    #[arg(value_name = "PATH")]
    file: Option<PathBuf>,
    #[command(flatten)]
    adopt: adopt::Flags,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        if let Some((kind, path)) = self.adopt.from.zip(self.file.as_ref()) {
            let path = path.to_str().ok_or_else(|| Exit::usage("the old queue's path is not UTF-8"))?;
            return self.adopt.run(&client.raw_queue(&self.queue)?, kind, path, output).await;
        }
        let input: Box<dyn AsyncRead + Unpin> = match self.file.filter(|path| path != Path::new("-")) {
            Some(path) => {
                Box::new(tokio::fs::File::open(&path).await.map_err(|e| Exit::io(&format!("cannot read {path:?}"), e))?)
            }
            None => Box::new(tokio::io::stdin()),
        };
        let mut import = client.raw_queue(&self.queue)?.import();
        let read = tokio::select! {
            read = read_all(Lines::new(input, MAX_LINE_BYTES, "the limit of 8 MiB"), &mut import) => read,
            () = crate::process::signal::shutdown_signal() => Err(Exit::interrupted()),
        };
        let so_far = import.imported().stored;
        let stopped = |exit: Exit| {
            let code = if exit.code == Code::Usage { Code::Failed } else { exit.code };
            Exit {
                code,
                ..exit.and(format_args!(
                    "stored so far: {so_far}. To go on, remove the cause and run the whole import again. Leave the lines that were accepted as they are"
                ))
            }
        };
        if read.map_err(stopped)? == 0 {
            return Err(Exit::new(Code::NothingToDo, "the input is empty"));
        }
        let Imported { stored, skipped, duplicates, .. } =
            import.finish().await.map_err(|error| stopped(error.into()))?;
        let equals = if duplicates > 0 { format!(" ({duplicates} beside an equal message)") } else { String::new() };
        output.result(
            format_args!("stored {stored}{equals}, skipped {skipped} already imported"),
            || json!({ "queue": self.queue, "stored": stored, "skipped": skipped, "duplicates": duplicates }),
        );
        output.flush().await
    }
}

/// Adds every line to the import, and returns the number of lines that were not blank.
async fn read_all(mut lines: Lines<impl AsyncRead + Unpin>, import: &mut Import) -> Result<usize> {
    let (progress, mut count) = (Progress::counting("lines imported", None), 0);
    loop {
        let batch = lines.next_batch().await?;
        if batch.is_empty() {
            return Ok(count);
        }
        let added = batch.iter().filter(|line| !line.payload.trim_ascii().is_empty()).try_for_each(|line| {
            count += 1;
            import.add(&line.payload).map_err(|error| Exit::failed(format_args!("line {}: {error}", line.number)))
        });
        import.flush().await.map_err(|error| match error.kind() {
            coordq::ErrorKind::QueueFull => Exit::from(error).and("`coordq config` raises its limits"),
            _ => error.into(),
        })?;
        added?;
        progress.add(batch.len());
    }
}
