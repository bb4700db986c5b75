//! `coordq bench`.

mod args;
mod features;
mod load;
mod waking;

use std::time::SystemTime;

use coordq::{Budget, Client};
use futures::future::{join_all, try_join_all};

pub use self::args::Args;
use self::load::{Figures, Load};
use crate::output::exit::{Exit, Result};
use crate::output::stdout::Output;

impl Args {
    pub async fn run(&self, url: &str, output: &mut Output) -> Result {
        let connections = 0..self.consumers.max(self.publishers);
        let clients = try_join_all(connections.map(|_| Client::connect(url).into_future())).await?;
        let started = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let name = |number| format!("bench-{started}-{}-{number}", std::process::id());
        let names = Vec::from_iter((0..self.queues).map(name));
        let open = |client: &Client| names.iter().map(|name| client.raw_queue(name)).collect();
        let queues = clients.iter().map(open).collect::<coordq::Result<_>>()?;
        let messages = self.messages_within_budget(&clients[0]).await?;
        let load = Load { args: self, messages, clients, queues, payload: vec![b'x'; self.bytes as usize] };
        let measured = tokio::select! {
            biased;
            () = crate::process::signal::shutdown_signal() => Err(Exit::interrupted()),
            measured = self.measure(&load, url) => measured,
        };
        let mut destroyed = Ok(());
        for queue in &load.queues[0] {
            destroyed = destroyed.and(queue.destroy().await.map(drop));
        }
        let closed: coordq::Result<()> = join_all(load.clients.iter().map(Client::close)).await.into_iter().collect();
        report(&measured?, output).await?;
        Ok(destroyed.and(closed)?)
    }

    /// The budget protects the servers, so a benchmark stays within it like any other publisher.
    async fn messages_within_budget(&self, client: &Client) -> Result<usize> {
        let Budget { max_bytes: Some(limit), used, .. } = client.budget().await? else {
            return Ok(self.messages as usize);
        };
        // The estimate includes the extra nodes of a message that uses any one feature.
        let (bytes, free) = (u64::from(self.bytes), limit.saturating_sub(used));
        let bytes_per_message = bytes + bytes / 8 + if self.all || bytes > 1024 { 1200 } else { 500 };
        let fitting = (free / bytes_per_message).max(1);
        if fitting < self.messages.into() {
            crate::output::log::say(format_args!(
                "timing only {fitting} messages, since the root's budget has no room for more; `coordq config max_bytes=SIZE` raises it"
            ));
        }
        Ok(fitting.min(self.messages.into()) as usize)
    }

    async fn measure(&self, load: &Load<'_>, url: &str) -> Result<Figures> {
        for queue in &load.queues[0] {
            queue.configure(|settings| (settings.max_messages, settings.max_bytes) = (u64::MAX, u64::MAX)).await?;
        }
        load.publish(None).await?;
        load.drain().await?;
        let publish_per_s = load.publish(None).await?;
        let (drain_per_s, logs) = load.drain().await?;
        let mut figures = vec![
            ("publish_per_s", publish_per_s),
            ("drain_per_s", drain_per_s),
            ("claims", logs.iter().map(|log| log.claims as f64).sum()),
            ("lost_races", logs.iter().map(|log| log.lost_races as f64).sum()),
        ];
        figures.extend(waking::measure(load).await?);
        if self.all {
            figures.extend(features::measure(load, url, publish_per_s).await?);
        }
        Ok(figures)
    }
}

async fn report(figures: &Figures, output: &mut Output) -> Result {
    let rounded = figures.iter().map(|&(name, value)| match value.fract() == 0.0 || value >= 100.0 {
        true => (name, serde_json::Value::from(value as u64)),
        false => (name, ((value * 1e3).round() / 1e3).into()),
    });
    let lines = Vec::from_iter(rounded.clone().map(|(name, value)| format!("{name:24} {value}")));
    output.result(lines.join("\n"), || rounded.collect());
    output.flush().await
}
