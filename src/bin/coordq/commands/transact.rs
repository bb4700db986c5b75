//! `coordq transact` and `coordq read`.

use coordq::Client;
use serde_json::json;

use crate::commands::publishing::{flush_ids, read_stdin};
use crate::commands::topic::print_in;
use crate::input::transaction::Plan;
use crate::output::exit::{Code, Exit, Result};
use crate::output::stdout::{Output, with_bytes};

const FORMAT: &str = r#"A transaction is a JSON object with any of these members:
  "check":   {"KEY": "VALUE"}   commit only if each key has that value; null means that the key must not exist
  "set":     {"KEY": "VALUE"}   null deletes the key
  "publish": [{"queue": "QUEUE", "payload": "TEXT"}]   each may have a title, kind, key, priority, delay and headers
  "result":  "TEXT"             the result of the message that `work --transact` or `poll --transact` acks
A key is an etcd key or a ZooKeeper path outside coordq's root."#;

/// Check and write your own keys and publish to any queues, in one transaction; exit with 3 if a check fails
#[derive(clap::Args)]
#[command(after_help = FORMAT)]
pub struct Args {
    /// The transaction [default: all of stdin]
    #[arg(id = "transaction", value_name = "JSON")]
    text: Option<String>,
}

/// Print the value of one of your own keys, as transactions see it; exit with 3 if the key does not exist
#[derive(clap::Args)]
pub struct Read {
    /// An etcd key or a ZooKeeper path outside coordq's root
    key: String,
}

impl Args {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let plan = Plan::parse(&match self.text {
            Some(text) => text.into_bytes(),
            None => read_stdin("a transaction of over 512 KiB").await?,
        })?;
        if plan.result.is_some() {
            return Err(Exit::usage("only a transaction that acks a message can have a result"));
        }
        for (message, receipt) in plan.publish.iter().zip(plan.commit(client, None).await?) {
            print_in(output, &message.queue, &receipt);
        }
        flush_ids(output).await;
        Ok(())
    }
}

impl Read {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let value = client.transaction().get(&self.key).await?.ok_or_else(|| Exit::quiet(Code::NothingToDo))?;
        match output.is_json {
            true => output.json(&with_bytes(json!({ "key": self.key }), "value", &value)),
            false => output.bytes(&value, b""),
        }
        output.flush().await
    }
}
