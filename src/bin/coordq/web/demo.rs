//! Sample traffic, so that the dashboard can be seen without a cluster.

use std::future::pending;
use std::time::Duration;

use coordq::{Client, Failure, Job, State};
use serde_json::{Value, json};
use tokio::time::sleep;

pub const URL: &str = "memory://demo";
const SECOND: Duration = Duration::from_secs(1);

pub async fn start() -> coordq::Result<()> {
    let shop = Client::connect(URL).name("shop").await?;
    for name in ["emails", "thumbnails", "ledger", "reports"] {
        let configure = |settings: &mut coordq::Settings| {
            (settings.max_attempts, settings.keep_completed, settings.max_completed) = (3, true, 200)
        };
        shop.queue::<Value>(name)?.configure(configure).await?;
    }
    let (signups, reports) = (shop.topic::<Value>("signups")?, shop.queue("reports")?);
    signups.bind(&shop.queue("emails")?).await?;
    signups.bind(&shop.queue("thumbnails")?).await?;
    reports.publish(&json!({ "report": "sales" })).cron("nightly", "30 2 * * *").zone("Europe/Paris").await?;
    shop.queue("emails")?
        .publish(&json!({ "to": "ops@example.com" }))
        .kind("digest")
        .cron("digest", "* * * * *")
        .await?;
    // Nothing consumes these messages, so that the dashboard has a warning to show.
    let parts =
        reports.publish_all(&["north", "south", "west"].map(|region| json!({ "region": region }))).kind("part").await;
    reports
        .publish(&json!({ "report": "total" }))
        .kind("total")
        .after(parts.iter().flatten().map(coordq::Receipt::id))
        .await?;
    reports.publish(&json!({ "report": "audit" })).title("audit:q4").hold().await?;
    shop.queue("ledger")?.publish(&json!({ "cents": 0 })).key("account:13").await?;

    let mailer = Client::connect(URL).name("mailer").await?;
    tokio::spawn(mailer.worker().handle(&mailer.queue("emails")?, send).concurrency(6).run_until(pending()));
    let clerk = Client::connect(URL).name("clerk").await?;
    let worker = clerk.worker().handle(&clerk.queue("thumbnails")?, resize).handle(&clerk.queue("ledger")?, book);
    tokio::spawn(worker.concurrency(8).run_until(pending()));
    tokio::spawn(async move {
        for tick in 0..u64::MAX {
            // Errors are ignored, so that the traffic does not end when a paused queue fills up.
            let _ = publish_traffic(&shop, tick).await;
            sleep(SECOND / 5).await;
        }
    });
    Ok(())
}

async fn publish_traffic(shop: &Client, tick: u64) -> coordq::Result<()> {
    let (emails, ledger) = (shop.queue::<Value>("emails")?, shop.queue::<Value>("ledger")?);
    if tick % 3000 == 2999 {
        emails.clear(State::Dead).await?;
    }
    let wave = 7.0 + 5.0 * (tick as f64 / 40.0).sin() + 2.0 * (tick as f64 / 9.0).sin();
    let batch = Vec::from_iter(
        (0..wave as u64).map(|n| json!({ "to": format!("user{}@example.com", tick * 14 + n), "order": tick * 14 + n })),
    );
    emails.publish_all(&batch).kind("receipt").await.all()?;
    let account = if tick % 500 == 1 { 13 } else { tick % 12 };
    ledger.publish(&json!({ "cents": 100 + tick % 900 })).key(&format!("account:{account}")).await?;
    if tick.is_multiple_of(10) {
        emails.publish(&json!({ "to": "user1@example.com" })).kind("reminder").delay(40 * SECOND).await?;
        shop.topic::<Value>("signups")?.publish(&json!({ "user": tick })).kind("signup").await?;
    }
    Ok(())
}

async fn send(job: Job<Value>) -> Result<(), Failure> {
    sleep(SECOND / 7).await;
    match job.payload()["order"].as_u64() {
        Some(order) if order % 2800 == 2 => Err(Failure::permanent("550 5.1.1 no such mailbox")),
        Some(order) if order % 97 == 0 && job.attempt() < 3 => Err("451 4.7.1 greylisted; try again later".into()),
        _ => Ok(()),
    }
}

async fn resize(job: Job<Value>) -> Result<Value, Failure> {
    for step in 0..10 {
        job.report(&format!("{step} of 10 sizes"))?;
        sleep(SECOND * 4 / 5).await;
    }
    Ok(json!({ "sizes": 10 }))
}

async fn book(job: Job<Value>) -> Result<(), Failure> {
    sleep(SECOND / 10).await;
    if job.payload()["cents"] == 0 { Err(Failure::permanent("an entry must have an amount")) } else { Ok(()) }
}
