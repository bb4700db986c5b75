//! Helpers that the library's tests and the command's tests share.

pub mod proxy;

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How long a test waits for something that should happen. It is generous, because only a failing test waits so long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The counts of a queue's messages that tests check most often.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub ready: u64,
    pub running: u64,
    pub completed: u64,
}

/// The addresses of the servers in the test cluster for `scheme`.
pub fn hosts(scheme: &str) -> Vec<String> {
    let variable = format!("COORDQ_TEST_{}", scheme.to_uppercase());
    let url = std::env::var(&variable).unwrap_or_else(|_| panic!("{variable} is not set; run scripts/test"));
    url.split_once("://").expect("a URL").1.split(',').map(str::to_owned).collect()
}

/// A root that no other test uses.
pub fn fresh_root() -> String {
    format!("tests/{:016x}", getrandom::u64().unwrap())
}

/// Waits until `holds` returns `true`. Panics with the description `what` if that takes longer than [`PATIENCE`].
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds().await {
        assert!(Instant::now() < deadline, "never happened: {what}");
        sleep(Duration::from_millis(20)).await;
    }
}

/// Awaits `event`, and panics if that takes longer than [`PATIENCE`].
pub async fn soon<T>(event: impl IntoFuture<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, event).await.expect("it never happened")
}
