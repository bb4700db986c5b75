//! A progress bar on stderr, for work that turns out to be long. It shows only on a terminal.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio_util::task::AbortOnDropHandle;

const SHOWN_AFTER: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(100);

static CURRENT: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// A progress bar or spinner, which is erased from the terminal when dropped.
pub struct Progress {
    bar: ProgressBar,
    _ticker: AbortOnDropHandle<()>,
}

impl Progress {
    /// Counts `things`, out of `total` if that is known.
    pub fn counting(things: &'static str, total: Option<u64>) -> Self {
        let template = match total {
            Some(_) => "{wide_bar} {human_pos}/{human_len} {msg}, {eta} left",
            None => "{spinner} {human_pos} {msg}, {elapsed}",
        };
        Self::start(template, things, total)
    }

    pub fn doing(what: &'static str) -> Self {
        Self::start("{spinner} {msg}, {elapsed}", what, None)
    }

    fn start(template: &str, message: &'static str, total: Option<u64>) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar =
            ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden()).with_style(style).with_message(message);
        *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = Some(bar.clone());
        let shown = bar.clone();
        let ticker = tokio::spawn(async move {
            tokio::time::sleep(SHOWN_AFTER).await;
            shown.set_draw_target(ProgressDrawTarget::stderr());
            while !shown.is_hidden() {
                shown.tick();
                tokio::time::sleep(TICK).await;
            }
        });
        Self { bar, _ticker: AbortOnDropHandle::new(ticker) }
    }

    pub fn add(&self, count: usize) {
        self.bar.inc(count as u64);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Takes the bar off the terminal while something else is written there.
pub fn suspended<T>(write: impl FnOnce() -> T) -> T {
    let bar = CURRENT.lock().unwrap_or_else(PoisonError::into_inner).clone();
    match bar.filter(|bar| !bar.is_hidden()) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}
