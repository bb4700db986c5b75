//! A counter in the store that stays exact while its workers are killed, because each message is acked in the
//! transaction that counts it.
//!
//!     cargo run --example counter zk://localhost:2181

use std::process::{Child, Command};
use std::time::Duration;

use coordq::{Client, ErrorKind, Failure, Job};

const MESSAGES: u64 = 1000;
const COUNTER: &str = "/coordq-example/counter";

async fn count(client: Client, job: Job<u64>) -> Result<(), Failure> {
    loop {
        let mut transaction = client.transaction();
        let sum: u64 = transaction.get(COUNTER).await?.map_or(Ok(0), |sum| serde_json::from_slice(&sum))?;
        transaction.set(COUNTER, (sum + job.payload()).to_string()).ack(&job);
        match transaction.commit().await {
            // Another worker has counted since this one read.
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            outcome => return Ok(outcome.map(drop)?),
        }
    }
}

fn start_worker(url: &str) -> std::io::Result<Child> {
    Command::new(std::env::current_exe()?).args([url, "worker"]).spawn()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let url = std::env::args().nth(1).ok_or("give the URL of a ZooKeeper or etcd cluster")?;
    let client = Client::connect(&url).await?;
    let ones = client.queue::<u64>("counter-example")?;
    if std::env::args().nth(2).is_some() {
        let own = client.clone();
        client.worker().handle(&ones, move |job| count(own.clone(), job)).run_until_empty().await?;
        return Ok(client.close().await?);
    }

    ones.configure(|settings| settings.max_crashes = 100).await?;
    ones.publish_all(&[1; MESSAGES as usize]).await.into_iter().try_for_each(|outcome| outcome.map(drop))?;
    let (mut workers, mut kills) = ([start_worker(&url)?, start_worker(&url)?], 0);
    while ones.stats().await?.ready > 0 && kills < 10 {
        tokio::time::sleep(Duration::from_millis(200)).await;
        let mut victim = std::mem::replace(&mut workers[kills % 2], start_worker(&url)?);
        victim.kill().and_then(|()| victim.wait())?;
        kills += 1;
    }
    println!("killed {kills} workers; waiting for their messages to be recovered");
    workers.iter_mut().try_for_each(|worker| worker.wait().map(drop))?;

    let mut tidy = client.transaction();
    let sum = tidy.get(COUNTER).await?.unwrap_or_default();
    println!("the counter is {}, after {MESSAGES} messages", String::from_utf8_lossy(&sum));
    assert_eq!(*sum, *MESSAGES.to_string().as_bytes());
    tidy.delete(COUNTER);
    tidy.commit().await?;
    ones.destroy().await?;
    Ok(client.close().await?)
}
