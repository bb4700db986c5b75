//! Tests that start their own clusters, which they break, fill or lock. Tests whose names begin with `long_` run only when
//! asked for by name.

/// Makes each `async fn(Server)` into a test on each server.
macro_rules! on_own_clusters {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "starts ZooKeeper: run scripts/test"]
            async fn zookeeper() {
                super::$test(crate::config::Server::ZooKeeper).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            #[ignore = "starts etcd: run scripts/test"]
            async fn etcd() {
                super::$test(crate::config::Server::Etcd).await;
            }
        }
    )*};
}

mod cluster;
mod partition;
mod reticent;
mod troupe;

mod alarm;
mod chaos;
mod crowds;
mod endurance;
mod heap;
mod logins;
mod manual;
mod names;
mod quorum;
mod refusals;
mod restores;

mod space;
mod tls;
mod tokens;
