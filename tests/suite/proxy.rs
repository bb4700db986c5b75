//! A TCP proxy on loopback that a test can break.

use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Open,
    /// Connections are closed, as by a server that has stopped.
    Cut,
    /// Connections stay up and carry nothing, as across a partition.
    #[cfg_attr(not(all(feature = "zookeeper", feature = "etcd")), allow(dead_code))]
    Silent,
}

pub struct Proxy {
    pub address: String,
    mode: Arc<watch::Sender<Mode>>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, mode) = (listener.local_addr().unwrap().to_string(), Arc::new(watch::Sender::new(Mode::Open)));
        let modes = mode.subscribe();
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, server.clone(), modes.clone()));
            }
        });
        Self { address, mode, _task: AbortOnDropHandle::new(task) }
    }

    pub fn set(&self, mode: Mode) {
        self.mode.send_replace(mode);
    }
}

async fn carry(mut client: TcpStream, server: String, mut mode: watch::Receiver<Mode>) {
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    tokio::select! {
        biased;
        _ = mode.wait_for(|&mode| mode != Mode::Open) => {}
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
    }
    let _ = mode.wait_for(|&mode| mode != Mode::Silent).await;
}
