//! A command's stdin, which holds the whole payload before the command starts.

use std::fs::File;
use std::io::{self, PipeReader, Seek, Write};
use std::process::Stdio;

/// Returns a pipe if the payload fits in one, because programs that poll their stdin refuse a file. Otherwise returns
/// an anonymous file.
pub fn holding(payload: &[u8]) -> io::Result<Stdio> {
    let stdin = filled_pipe(payload).map(Stdio::from).or_else(|_| filled_file(payload).map(Stdio::from));
    stdin.map_err(|error| io::Error::new(error.kind(), format!("cannot make a temporary file for its stdin: {error}")))
}

fn filled_pipe(payload: &[u8]) -> io::Result<PipeReader> {
    let (reader, mut writer) = io::pipe()?;
    #[cfg(target_os = "linux")]
    if rustix::pipe::fcntl_getpipe_size(&writer)? < payload.len() {
        rustix::pipe::fcntl_setpipe_size(&writer, payload.len())?;
    }
    rustix::io::ioctl_fionbio(&writer, true)?;
    writer.write_all(payload)?;
    Ok(reader)
}

fn filled_file(payload: &[u8]) -> io::Result<File> {
    // The file is in memory, so it needs no writable directory and leaves nothing on disk.
    #[cfg(any(target_os = "linux", target_os = "freebsd"))]
    let mut file = File::from(rustix::fs::memfd_create("payload", rustix::fs::MemfdFlags::CLOEXEC)?);
    #[cfg(not(any(target_os = "linux", target_os = "freebsd")))]
    let mut file = tempfile::tempfile()?;
    file.write_all(payload)?;
    file.rewind()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_stands_in_for_a_pipe_gives_the_whole_payload() {
        let payload = vec![7; coordq::MAX_PAYLOAD_BYTES];
        let cat = std::process::Command::new("cat").arg("/dev/stdin").stdin(filled_file(&payload).unwrap()).output();
        assert!(cat.unwrap().stdout == payload);
    }
}
