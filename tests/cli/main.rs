//! The real `coordq` program, against real servers.
#![cfg(all(unix, any(feature = "zookeeper", feature = "etcd")))]

/// Makes each `async fn(Shell)` into a test on each server.
macro_rules! on_servers {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[cfg(feature = "zookeeper")]
            #[tokio::test]
            #[ignore = "needs ZooKeeper: run scripts/test"]
            async fn zookeeper() {
                super::$test($crate::shell::Shell::on("zk")).await;
            }

            #[cfg(feature = "etcd")]
            #[tokio::test]
            #[ignore = "needs etcd: run scripts/test"]
            async fn etcd() {
                super::$test($crate::shell::Shell::on("etcd")).await;
            }
        }
    )*};
}

#[path = "../common/mod.rs"]
mod common;
mod shell;

mod coordinating;
#[cfg(target_os = "linux")]
mod descendants;
mod large;
mod lifecycle;
#[cfg(feature = "zookeeper")]
mod logins;
mod manual;
mod messages;
#[cfg(feature = "zookeeper")]
mod moving_in;
mod operating;
mod releases;
mod schedules;
mod shutdown;
mod usage;
mod web;
mod working;
