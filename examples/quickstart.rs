//! Publishes a few jobs and works through them.
//!
//!     cargo run --example quickstart                       # in memory
//!     cargo run --example quickstart zk://localhost:2181   # on a real store

use std::process::ExitCode;

use coordq::{Client, Job};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Email {
    to: String,
}

async fn quickstart(url: &str) -> coordq::Result<()> {
    let client = Client::connect(url).await?;
    let emails = client.queue::<Email>("quickstart")?;

    for to in ["sales@example.com", "support@example.com", "sales@example.com"] {
        // A title makes a message unique until it is completed.
        let receipt = emails.publish(&Email { to: to.into() }).title(&format!("welcome:{to}")).await?;
        let outcome = if receipt.is_duplicate() { "already queued" } else { "published" };
        println!("{outcome}: {to} as {}", receipt.id());
    }

    let log = client
        .worker()
        .handle(&emails, |job: Job<Email>| async move {
            println!("sending to {}", job.payload().to);
            Ok(())
        })
        .concurrency(4)
        .run_until_empty()
        .await?;
    println!("{} processed, {} failed", log.processed, log.failed);

    client.close().await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let url = std::env::args().nth(1).unwrap_or_else(|| "memory://".into());
    quickstart(&url).await.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
