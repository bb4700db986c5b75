//! The state that all requests share.

use std::sync::Arc;

use axum::extract::State;
use coordq::{Client, Queue, Raw};

use super::cache::Cache;
use super::page::Fault;
use super::sampler::{Sample, Sampler};

pub struct Site {
    pub client: Client,
    pub sampler: Sampler,
    pub cache: Cache,
    pub is_read_only: bool,
}

pub type Shared = State<Arc<Site>>;

impl Site {
    /// Returns the latest sample. Every page calls this first, so that none shows old figures during an outage.
    pub(super) fn sample(&self) -> Result<Arc<Sample>, Fault> {
        self.sampler.latest().map_err(Fault::unreachable)
    }

    pub(super) fn queue(&self, name: &str) -> Result<Queue<Raw>, Fault> {
        self.sample()?;
        Ok(self.client.raw_queue(name)?)
    }
}
