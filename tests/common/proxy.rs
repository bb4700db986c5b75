//! A TCP proxy on loopback that a test can break.

use std::net::SocketAddr;

use tokio::io::{copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// How a proxy treats its connections.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(dead_code, reason = "no single test binary uses every mode")]
pub enum Mode {
    Open,
    /// Connections are closed, as by a server that has stopped.
    Cut,
    /// The caller's side of each connection is closed, while the server's side stays up and silent.
    CutForCaller,
    /// Connections stay up and carry nothing, as across a partition.
    Silent,
    /// Requests arrive, and replies are dropped.
    Deaf,
}

pub struct Proxy {
    pub address: String,
    mode: watch::Sender<Mode>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, (mode, modes)) = (listener.local_addr().unwrap().to_string(), watch::channel(Mode::Open));
        Self { address, mode, _task: relay(listener, server, move |_| modes.clone()) }
    }

    pub fn set(&self, mode: Mode) {
        self.mode.send_replace(mode);
    }
}

/// Forwards each connection to `server`, in the mode that `mode_of` gives for the connection's source address.
pub fn relay(
    listener: TcpListener,
    server: String,
    mode_of: impl Fn(SocketAddr) -> watch::Receiver<Mode> + Send + 'static,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((client, from)) = listener.accept().await {
            tokio::spawn(carry(client, server.clone(), mode_of(from)));
        }
    }))
}

async fn carry(mut client: TcpStream, server: String, mut mode: watch::Receiver<Mode>) {
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
    let mut reply_mode = mode.clone();
    let answer = async {
        tokio::select! {
            biased;
            _ = reply_mode.wait_for(|&mode| mode == Mode::Deaf) => {}
            _ = copy(&mut replies, &mut to_client) => return,
        }
        let mut nowhere = sink();
        tokio::select! {
            _ = reply_mode.wait_for(|&mode| mode != Mode::Deaf) => {}
            _ = copy(&mut replies, &mut nowhere) => {}
        }
    };
    tokio::select! {
        biased;
        _ = mode.wait_for(|mode| matches!(mode, Mode::Cut | Mode::CutForCaller | Mode::Silent)) => {}
        () = answer => return,
        _ = copy(&mut requests, &mut to_server) => return,
    }
    let _ = mode.wait_for(|&mode| mode != Mode::Silent).await;
    drop(client);
    let _ = mode.wait_for(|&mode| mode != Mode::CutForCaller).await;
}
