//! `coordq export`.

use std::io;
use std::path::{Path, PathBuf};

use coordq::{Client, State, StreamExt};
use tempfile::TempPath;

use crate::input::existing;
use crate::output::exit::{Code, Exit, Result};
use crate::output::progress::Progress;
use crate::output::stdout::{Destination, Output};
use crate::output::text::json_line;

/// Write a queue's settings and all its messages as JSON Lines, for `coordq import`
///
/// An export changes nothing. It includes every message that stays in the queue for the whole of the export.
#[derive(clap::Args)]
pub struct Args {
    /// The queue
    queue: String,
    /// The file, which is replaced only once the export is complete [default: stdout]
    file: Option<PathBuf>,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let queue = existing::queue(client, &self.queue, Code::Failed).await?;
        let path = self.file.filter(|path| path != Path::new("-")).map(|path| path.canonicalize().unwrap_or(path));
        let unwritable = |error| Exit::io(&format!("cannot write {:?}", path.clone().unwrap_or_default()), error);
        let temporary = path.as_deref().map(|path| redirect(output, path)).transpose().map_err(unwritable)?.flatten();

        let stats = queue.stats().await?;
        let total = State::ALL.iter().map(|&state| stats.count(state)).sum();
        let progress =
            (output.destination != Destination::Terminal).then(|| Progress::counting("exported", Some(total)));
        let write = async {
            let mut lines = queue.export();
            while let Some(line) = lines.next().await {
                match line {
                    Ok(line) => output.line(json_line(&line)),
                    // This error comes after all readable messages, and those are worth keeping.
                    Err(error) if error.kind() == coordq::ErrorKind::Unreadable => return Ok(Err(error)),
                    Err(error) => return Err(error.into()),
                }
                progress.iter().for_each(|progress| progress.add(1));
                if output.is_full() {
                    output.flush().await?;
                }
            }
            Ok(Ok(()))
        };
        let completeness = tokio::select! {
            written = write => written,
            () = crate::process::signal::shutdown_signal() => Err(Exit::interrupted()),
        }?;
        output.commit().await.map_err(crate::output::stdout::quiet_if_closed)?;
        if let Some((temporary, path)) = temporary.zip(path.as_ref()) {
            let mut kept = path.clone().into_os_string();
            kept.push(if completeness.is_ok() { "" } else { ".partial" });
            temporary.persist(&kept).map_err(|failure| unwritable(failure.error))?;
            return completeness.map_err(|error| Exit::from(error).and(format_args!("the rest is in {kept:?}")));
        }
        Ok(completeness?)
    }
}

/// Redirects the output to a temporary file beside `path`, and returns the temporary file's path. If `path` exists and
/// is not a regular file, the output goes straight to `path`.
fn redirect(output: &mut Output, path: &Path) -> io::Result<Option<TempPath>> {
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return std::fs::File::create(path).map(|file| output.redirect(file)).map(|()| None);
    }
    let (file, temporary) = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?.into_parts();
    output.redirect(file);
    Ok(Some(temporary))
}
