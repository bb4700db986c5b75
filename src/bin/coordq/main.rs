//! The `coordq` command. It uses only the library's public API.

mod amend;
mod bench;
mod child;
mod config;
mod digests;
mod exit;
mod get;
mod lines;
mod ls;
mod output;
mod parse;
mod poll;
mod publish;
mod reaper;
mod remove;
mod stats;
mod subscribe;
mod work;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use coordq::Client;
use tracing_subscriber::EnvFilter;

use crate::exit::{Exit, Result};
use crate::output::Output;

const EXAMPLES: &str = "\
Exit codes: 0 done, 1 failed, 2 wrong usage, 3 nothing to do, 4 outcome unknown.

Examples:
  export COORDQ_URL=zk://localhost:2181
  coordq publish emails 'hello'
  coordq publish emails --lines < addresses.txt
  coordq work emails --concurrency 8 -- ./send-email
  coordq stats";

/// A work queue on ZooKeeper or etcd.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    /// The store: zk://HOST[:PORT][,HOST...][/ROOT], or the same with etcd://
    #[arg(long, global = true, env = "COORDQ_URL", hide_env_values = true, display_order = 100)]
    url: Option<String>,
    /// Print results as JSON, one object a line
    #[arg(long, global = true, display_order = 101)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Publish(Box<publish::Args>),
    Poll(poll::Args),
    Subscribe(subscribe::Args),
    Work(work::Args),
    Stats(stats::Args),
    Ls(ls::Args),
    Get(get::Get),
    Await(get::Await),
    #[command(flatten)]
    Amend(amend::Command),
    Clear(remove::Clear),
    Destroy(remove::Destroy),
    Config(config::Args),
    /// Stop all consumers of a queue from taking messages; those that are running finish
    Pause(config::Switch),
    /// Let a paused queue's consumers go on
    Resume(config::Switch),
    Digests(digests::Args),
    Bench(bench::Args),
    #[command(name = reaper::COMMAND, hide = true)]
    Reaper,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if matches!(cli.command, Command::Reaper) {
        return reaper::serve();
    }
    let is_lasting = matches!(cli.command, Command::Work(_) | Command::Subscribe(_));
    let filter = EnvFilter::try_from_env("COORDQ_LOG");
    let filter = filter.unwrap_or_else(|_| EnvFilter::new(if is_lasting { "coordq=info" } else { "coordq=warn" }));
    let has_colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_ansi(has_colour);
    logs.with_writer(std::io::stderr).log_internal_errors(false).init();

    let outcome = tokio::runtime::Builder::new_current_thread().enable_all().build().map(|runtime| {
        let outcome = runtime.block_on(run(cli));
        // A read of stdin cannot be cancelled, and must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    outcome
        .unwrap_or_else(|error| Err(Exit::io("cannot start", error)))
        .map_or_else(Exit::report, |()| ExitCode::SUCCESS)
}

async fn run(cli: Cli) -> Result {
    let url = cli.url.filter(|url| !url.is_empty());
    let url =
        url.ok_or_else(|| Exit::usage("no store given: pass --url or set COORDQ_URL, e.g. zk://localhost:2181"))?;
    let output = &mut Output::new(cli.json);
    let is_memory = url.trim().to_ascii_lowercase().starts_with("memory:");
    let connect = match &cli.command {
        // Named, so that its consumers share the store.
        Command::Bench(args) => return args.run(if is_memory { "memory://bench" } else { &url }, output).await,
        _ if is_memory => {
            return Err(Exit::usage("memory:// ends with this command, messages and all; use zk:// or etcd://"));
        }
        Command::Work(work::Args { name: Some(name), .. }) => Client::connect(&url).name(name),
        _ => Client::connect(&url),
    };
    let client = &connect.await?;
    let outcome = match cli.command {
        Command::Publish(args) => args.run(client, output).await,
        Command::Poll(args) => args.run(client, output).await,
        Command::Subscribe(args) => args.run(client, output).await,
        Command::Work(args) => args.run(client).await,
        Command::Stats(args) => args.run(client, output).await,
        Command::Ls(args) => args.run(client, output).await,
        Command::Get(args) => args.run(client, output).await,
        Command::Await(args) => args.run(client, output).await,
        Command::Amend(command) => command.run(client, output).await,
        Command::Clear(args) => args.run(client, output).await,
        Command::Config(args) => args.run(client, output).await,
        Command::Pause(args) => args.set_paused(client, true).await,
        Command::Resume(args) => args.set_paused(client, false).await,
        Command::Digests(args) => args.run(client, output).await,
        Command::Destroy(args) => args.run(client, output).await,
        Command::Bench(_) | Command::Reaper => Ok(()),
    };
    // What the command did stands, so this does not change its exit code.
    if let Err(error) = client.close().await {
        tracing::warn!("{error}");
    }
    outcome
}
