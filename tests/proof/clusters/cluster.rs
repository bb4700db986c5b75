//! A cluster that one test starts with `scripts/dev-cluster`, and that is stopped when the test ends.

use std::process::Command;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::Client;
use crate::config::Server;
use crate::suite::common::eventually;

const PORTS: u16 = 60;
/// The variable that gives a test in a child process its first port. Otherwise the child could pick the same ports as its
/// parent or a sibling.
pub const HANDED_DOWN: &str = "COORDQ_TEST_FIRST_PORT";

/// Finds a range of [`PORTS`] free ports that no other test of this process has, and returns the first.
pub fn free_ports() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let is_free =
        |&first: &u16| (first..first + PORTS).all(|port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok());
    // The range lies below the system's ephemeral ports. The search starts at an offset that another run is unlikely to
    // use.
    let next = || 10_000 + (NEXT.fetch_add(1, Relaxed) + (std::process::id() % 10) as u16 * 18) % 180 * PORTS;
    std::iter::repeat_with(next).take(180).find(is_free).expect("no ports are free")
}

pub struct Cluster {
    pub server: Server,
    pub members: usize,
    /// The first of the cluster's [`PORTS`] ports. Member `i`, counted from 0, serves clients on `port + i + 1`.
    pub port: u16,
    pub dir: TempDir,
    pub env: Vec<(&'static str, String)>,
}

impl Cluster {
    /// Prepares a cluster, without starting it.
    pub fn new(server: Server, members: usize) -> Self {
        let port = std::env::var(HANDED_DOWN).map_or_else(|_| free_ports(), |port| port.parse().unwrap());
        Self { server, members, port, dir: TempDir::new().unwrap(), env: Vec::new() }
    }

    /// `options` are etcd's flags, or lines of zoo.cfg.
    pub async fn start(mut self, options: &[String]) -> Self {
        self.env.push(("COORDQ_SERVER_OPTIONS", options.join("\n")));
        self.run("start").await;
        self
    }

    fn command(&self, action: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/dev-cluster"));
        command.args([action, self.server.scheme(), &self.members.to_string()]).envs(self.env.clone());
        command.env("COORDQ_CLUSTER_DIR", self.dir.path()).env("COORDQ_CLUSTER_PORT", self.port.to_string());
        command
    }

    pub async fn run(&self, action: &str) {
        let output = tokio::process::Command::from(self.command(action)).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    pub fn address(&self, offset: usize) -> String {
        format!("127.0.0.1:{}", usize::from(self.port) + offset)
    }

    pub fn hosts(&self) -> Vec<String> {
        (1..=self.members).map(|offset| self.address(offset)).collect()
    }

    pub fn url(&self, options: &str) -> String {
        format!("{}://{}/app/queues?{options}", self.server.scheme(), self.hosts().join(","))
    }

    pub async fn etcd(&self, member: usize) -> etcd_client::Client {
        etcd_client::Client::connect([self.address(member + 1)], None).await.unwrap()
    }

    /// Compacts all of etcd's history.
    pub async fn compact(&self) {
        let mut etcd = self.etcd(0).await;
        let revision = etcd.get("any", None).await.unwrap().header().unwrap().revision();
        etcd.compact(revision, Some(etcd_client::CompactionOptions::new().with_physical())).await.unwrap();
    }

    pub fn pid_file(&self, member: usize) -> std::path::PathBuf {
        self.dir.path().join(format!("{}/{}/pid", self.server.scheme(), member + 1))
    }

    pub fn pid(&self, member: usize) -> i32 {
        std::fs::read_to_string(self.pid_file(member)).unwrap().trim().parse().unwrap()
    }

    pub fn signal(&self, member: usize, signal: Signal) {
        kill_process(Pid::from_raw(self.pid(member)).unwrap(), signal).unwrap();
    }

    /// Runs a script in the cluster's directory, with `etcdctl` set to reach the first member.
    pub async fn shell(&self, script: &str) {
        let mut shell = tokio::process::Command::new("sh");
        shell.args(["-ec", script]).current_dir(&self.dir).env("ETCDCTL_ENDPOINTS", self.address(1));
        let output = shell.output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
    }

    /// Returns once the members have ended.
    pub async fn kill_all(&self) {
        (0..self.members).for_each(|member| self.signal(member, Signal::KILL));
        // A process that has ended, and that nobody has waited for yet, has no command line.
        let has_ended =
            |member| std::fs::read(format!("/proc/{}/cmdline", self.pid(member))).unwrap_or_default().is_empty();
        eventually("the members have ended", async || (0..self.members).all(has_ended)).await;
    }

    /// Copies the members' files as of one instant, as a snapshot of their disks would.
    pub async fn back_up(&self) {
        (0..self.members).for_each(|member| self.signal(member, Signal::STOP));
        self.shell(&format!("cp -a {} backup", self.server.scheme())).await;
        (0..self.members).for_each(|member| self.signal(member, Signal::CONT));
    }

    /// Kills the members, and starts them again on the files of the backup.
    pub async fn restore(&self) {
        self.kill_all().await;
        self.shell(&format!("rm -r {0}; mv backup {0}", self.server.scheme())).await;
        self.run("revive").await;
    }

    /// One of the figures that a member reports, by ZooKeeper's name for it or by etcd's.
    pub async fn figure(&self, member: usize, [on_zookeeper, on_etcd]: [&str; 2]) -> Option<String> {
        let (question, name) = match self.server {
            Server::ZooKeeper => (if on_zookeeper.starts_with("zk_") { "mntr" } else { "srvr" }, on_zookeeper),
            Server::Etcd => ("GET /metrics HTTP/1.0\r\n\r\n", on_etcd),
        };
        let (mut stream, mut reply) = (TcpStream::connect(self.address(member + 1)).await.ok()?, String::new());
        stream.write_all(question.as_bytes()).await.ok()?;
        timeout(Duration::from_secs(2), stream.read_to_string(&mut reply)).await.ok()?.ok()?;
        reply.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    }

    /// Waits until every member answers through the leader, and returns the leader's index.
    pub async fn leader(&self) -> usize {
        let mut leader = None;
        eventually("the cluster is whole", async || {
            leader = None;
            for (member, host) in self.hosts().iter().enumerate() {
                let Ok(client) = Client::connect(format!("{}://{host}?connect_timeout=1s", self.server.scheme())).await
                else {
                    return false;
                };
                let _ = client.close().await;
                let role = self.figure(member, ["Mode:", "etcd_server_is_leader "]).await;
                leader = leader.or(matches!(role.as_deref(), Some("leader" | "1")).then_some(member));
            }
            leader.is_some()
        })
        .await;
        leader.unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.command("stop").status();
    }
}
