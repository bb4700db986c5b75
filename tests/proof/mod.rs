//! Tests that the promises hold under faults. The same [`actors`] run in a [`simulation`] and on real clusters, and the
//! same [`checker`] checks the [`history`] that either records.

mod actors;
#[cfg_attr(not(all(target_os = "linux", feature = "zookeeper", feature = "etcd")), allow(dead_code))]
mod checker;
#[cfg(all(target_os = "linux", feature = "zookeeper", feature = "etcd"))]
mod clusters;
mod extras;
mod features;
mod history;
mod restores;
mod simulation;
mod story;
