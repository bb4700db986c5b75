//! A short-lived cache of rendered pages, so that requests for the same page share one read of the store.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::time::{Instant, timeout};

use super::page::Fault;
use super::sampler::INTERVAL;

const RENDER_TIMEOUT: Duration = Duration::from_secs(5);

type Entries = HashMap<String, (Instant, Shared<BoxFuture<'static, Result<String, Fault>>>)>;

#[derive(Default)]
pub struct Cache(Mutex<Entries>);

impl Cache {
    pub async fn get(
        &self,
        key: String,
        render: impl Future<Output = Result<String, Fault>> + Send + 'static,
    ) -> Result<String, Fault> {
        let rendering = {
            let mut entries = self.entries();
            entries.retain(|_, (since, _)| since.elapsed() < INTERVAL);
            let render = timeout(RENDER_TIMEOUT, render)
                .map(|html| html.unwrap_or_else(|_| Err(Fault::unreachable("it did not answer within 5 s"))));
            entries.entry(key).or_insert_with(|| (Instant::now(), render.boxed().shared())).1.clone()
        };
        rendering.await
    }

    pub fn clear(&self) {
        self.entries().clear();
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn ten_tabs_share_a_reading_until_it_is_old() {
        let cache = Cache::default();
        let ask = |tab: u32| cache.get("page".into(), async move { Ok(tab.to_string()) }).map(Result::unwrap);
        assert_eq!(join_all((0..10).map(ask)).await, ["0"; 10]);
        tokio::time::sleep(INTERVAL).await;
        assert_eq!(ask(10).await, "10");
    }
}
