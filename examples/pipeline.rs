//! Three agents share one queue, and each takes only the tasks addressed to it. A large expense waits for a person.
//!
//!     cargo run --example pipeline [URL]

use coordq::{Client, Failure, Job, Queue, State, Unique};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
struct Expense {
    number: u32,
    cents: u64,
}

/// A handler can run twice, so the hand-over to the next stage has an idempotency key.
fn hand_over(tasks: &Queue<Expense>, expense: &Expense, stage: &str) -> coordq::Publish {
    let key = format!("{stage}:{}", expense.number);
    tasks.publish(expense).kind(stage).title(&key).unique(Unique::For(Duration::from_secs(24 * 3600)))
}

async fn check(tasks: Queue<Expense>, job: Job<Expense>) -> Result<(), Failure> {
    let expense = job.payload();
    if expense.cents == 0 {
        return Err(Failure::permanent("there is nothing to pay"));
    }
    let approval = hand_over(&tasks, expense, "approve");
    if expense.cents > 50_000 { approval.hold() } else { approval }.await?;
    Ok(())
}

async fn approve(tasks: Queue<Expense>, job: Job<Expense>) -> Result<(), Failure> {
    let approver = job.fields().remove("approved_by").unwrap_or_else(|| "the rules".into());
    println!("expense {} is approved by {approver}", job.payload().number);
    hand_over(&tasks, job.payload(), "pay").await?;
    Ok(())
}

async fn pay(job: Job<Expense>) -> Result<(), Failure> {
    job.merge(&json!({ "paid_cents": job.payload().cents }))?;
    Ok(())
}

/// Each stage could as well be a process of its own.
async fn run_agents(client: &Client, tasks: &Queue<Expense>) -> coordq::Result<()> {
    let (for_check, for_approve) = (tasks.clone(), tasks.clone());
    let worker = client
        .worker()
        .handle_kind(tasks, "check", move |job| check(for_check.clone(), job))
        .handle_kind(tasks, "approve", move |job| approve(for_approve.clone(), job))
        .handle_kind(tasks, "pay", pay);
    worker.run_until_empty().await.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> coordq::Result<()> {
    let url = std::env::args().nth(1).unwrap_or_else(|| "memory://".into());
    let client = Client::connect(url).name("expense-agents").await?;
    let tasks = client.queue::<Expense>("pipeline-example")?;
    for (number, cents) in [(1, 1_250), (2, 98_000), (3, 0)] {
        hand_over(&tasks, &Expense { number, cents }, "check").await?;
    }
    run_agents(&client, &tasks).await?;

    // What a person would do with `coordq ls`, `coordq merge` and `coordq unhold`.
    for task in tasks.list().state(State::Held).await? {
        println!("{} waits for a person", task.id);
        let _ = tasks.merge(task.id, &json!({ "approved_by": "the treasurer" })).await?;
        let _ = tasks.unhold(task.id).await?;
    }
    run_agents(&client, &tasks).await?;

    for task in tasks.list().kind("pay").state(State::Completed).await? {
        println!("{} paid {} cents", task.worker.unwrap_or_default(), task.fields["paid_cents"]);
    }
    for task in tasks.list().has_errors(true).await? {
        println!("{} is {}: {}", task.title.unwrap_or_default(), task.state, task.errors[0].text);
    }
    tasks.destroy().await?;
    client.close().await
}
