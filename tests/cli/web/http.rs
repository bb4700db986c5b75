//! Just enough HTTP to send any header that a browser or a proxy might.

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::common::soon;

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

pub async fn get(address: &str, path: &str) -> Reply {
    send(address, &format!("GET {path}"), &[], "").await
}

/// `request` is a method and a path. The host is `address` unless `headers` has another.
pub async fn send(address: &str, request: &str, headers: &[&str], body: &str) -> Reply {
    let host = format!("Host: {address}");
    let has_host = headers.iter().any(|header| header.starts_with("Host:"));
    let headers: String =
        headers.iter().chain((!has_host).then_some(&&*host)).map(|line| format!("{line}\r\n")).collect();
    let text = format!("{request} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    soon(exchange(address, &text)).await.unwrap()
}

async fn exchange(address: &str, request: &str) -> std::io::Result<Reply> {
    let (mut stream, mut head) = (BufReader::new(TcpStream::connect(address).await?), String::new());
    stream.write_all(request.as_bytes()).await?;
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await? > 0 {}
    let head = head.to_lowercase();
    let length = head.lines().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body).await?;
    Ok(Reply { status: head[9..12].parse().unwrap(), head, body: String::from_utf8_lossy(&body).into_owned() })
}
