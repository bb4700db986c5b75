//! One suite for all three stores. It is compiled into the library, so that it can inject faults below the public API.

/// Makes each `async fn(Site)` into a test on each store. With the memory store the clock is paused, so waits take no time.
macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use $crate::suite::site::{Kind, Site};

            #[tokio::test(start_paused = true)]
            async fn memory() {
                super::$test(Site::new(Kind::Memory).await).await;
            }

            on_servers!($test);
        }
    )*};
}

/// Makes an `async fn(Site)` of the parent module into a test on ZooKeeper and a test on etcd.
macro_rules! on_servers {
    ($test:ident) => {
        #[cfg(feature = "zookeeper")]
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs ZooKeeper: run scripts/test"]
        async fn zookeeper() {
            super::$test(Site::new(Kind::ZooKeeper).await).await;
        }

        #[cfg(feature = "etcd")]
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs etcd: run scripts/test"]
        async fn etcd() {
            super::$test(Site::new(Kind::Etcd).await).await;
        }
    };
}

#[path = "../common/mod.rs"]
pub mod common;
pub mod faulty;
pub mod site;

mod adopting;
mod agents;
mod auditing;
mod budget;
mod cancelling;
mod consuming;
mod crashes;
mod cron;
mod crowds;
mod damage;
mod dependencies;
mod expiry;
mod fixture;
mod formats;
mod inspecting;
mod keys;
mod large;
mod limits;
mod lost_replies;
mod moving;
#[cfg(all(feature = "zookeeper", feature = "etcd"))]
mod network;
mod observing;
mod publishing;
pub mod reporting;
mod restores;
mod retries;
mod round_trips;
mod scheduling;
mod sessions;
mod store;
mod throttling;
mod topics;
mod transactions;
mod uniqueness;
mod workers;
