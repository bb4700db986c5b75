//! Relays between the members of a cluster, which can cut one member off from the others while its clients stay connected.

use std::path::PathBuf;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::cluster::Cluster;
use crate::suite::common::proxy::{Mode, relay};

const RELAY_OFFSET: usize = 30;

pub struct Partition {
    /// For each member, the links to it from each member.
    links: Vec<Vec<watch::Sender<Mode>>>,
    _relays: Vec<AbortOnDropHandle<()>>,
}

impl Partition {
    /// Starts the relays. This must be called before the cluster is started.
    pub async fn prepare(cluster: &mut Cluster) -> Self {
        cluster.env.push(("COORDQ_PEER_RELAY", RELAY_OFFSET.to_string()));
        let members = 0..cluster.members;
        let row = |_| members.clone().map(|_| watch::Sender::new(Mode::Open)).collect();
        let (links, mut relays): (Vec<Vec<_>>, _) = (members.clone().map(row).collect(), Vec::new());
        for (to, offset) in members.clone().flat_map(|to| [(to, 11 + to), (to, 21 + to)]) {
            let listener = TcpListener::bind(cluster.address(offset + RELAY_OFFSET)).await.unwrap();
            let (links, pid_files): (_, Vec<_>) =
                (links[to].clone(), members.clone().map(|m| cluster.pid_file(m)).collect());
            let mode_of =
                move |from: std::net::SocketAddr| links[owner_of(from.port(), &pid_files).unwrap_or(to)].subscribe();
            relays.push(relay(listener, cluster.address(offset), mode_of));
        }
        Self { links, _relays: relays }
    }

    pub fn set(&self, member: usize, mode: Mode) {
        for other in 0..self.links.len() {
            self.links[member][other].send_replace(mode);
            self.links[other][member].send_replace(mode);
        }
    }
}

/// The index of the member whose process has a socket on that local port. The source address cannot tell members apart,
/// since they all connect from the same one.
fn owner_of(port: u16, pid_files: &[PathBuf]) -> Option<usize> {
    let tables = ["tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
    let sockets: Vec<PathBuf> = rows
        .filter(|row| row[1].ends_with(&format!(":{port:04X}")))
        .map(|row| format!("socket:[{}]", row[9]).into())
        .collect();
    pid_files.iter().position(|file| {
        let pid = std::fs::read_to_string(file).unwrap_or_default();
        let mut descriptors = std::fs::read_dir(format!("/proc/{}/fd", pid.trim())).into_iter().flatten().flatten();
        descriptors.any(|descriptor| descriptor.path().read_link().is_ok_and(|target| sockets.contains(&target)))
    })
}
