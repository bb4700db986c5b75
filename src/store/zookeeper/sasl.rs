//! Finds out whether a server refuses the DIGEST-MD5 mechanism itself, rather than the password. The client library reports
//! both as the same error.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink};
use tokio::time::timeout;

use crate::store::probe::DirectHost;

const PATIENCE: Duration = Duration::from_secs(3);
const SASL: i32 = 102;
const CLOSE_SESSION: i32 = -11;
const AUTH_FAILED: i32 = -115;

/// Whether the server refuses the first step of a login, which names no user and no password.
pub(super) async fn refuses_digest_md5(direct_host: &DirectHost) -> bool {
    let ask = async { first_step(direct_host.dial().await?).await.ok() };
    timeout(PATIENCE, ask).await == Ok(Some(AUTH_FAILED))
}

/// Opens a session, sends the first step of a SASL login, and returns the error code of the reply.
async fn first_step(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<i32> {
    // The connect request: the protocol's version, the last zxid seen, a timeout, no session id, and a password of 16 zero
    // bytes.
    send(&mut stream, &[0, 0, 0, PATIENCE.as_millis() as i32, 0, 0, 16, 0, 0, 0, 0]).await?;
    let granted_bytes = stream.read_u32().await?;
    copy(&mut (&mut stream).take(granted_bytes.into()), &mut sink()).await?;
    // The SASL request: its number, its type, and an empty token.
    send(&mut stream, &[1, SASL, 0]).await?;
    // Skips the reply's length, the request's number, and a zxid.
    stream.read_exact(&mut [0; 16]).await?;
    let code = stream.read_i32().await?;
    let _ = send(&mut stream, &[2, CLOSE_SESSION]).await;
    Ok(code)
}

async fn send(stream: &mut (impl AsyncWrite + Unpin), words: &[i32]) -> io::Result<()> {
    let length = size_of_val(words) as i32;
    let frame: Vec<u8> = [length].iter().chain(words).flat_map(|word| word.to_be_bytes()).collect();
    stream.write_all(&frame).await?;
    stream.flush().await
}
