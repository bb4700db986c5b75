//! The `coordq` command. It uses only the library's public API.

mod commands;
mod exec;
mod help;
mod input;
mod output;
mod process;
mod web;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use coordq::Client;

use crate::commands::{
    amend, bench, bulk, config, cron, digests, doctor, export, get, import, ls, poll, publish, remove, stats,
    subscribe, topic, transact, work, workers,
};
use crate::exec::trace;
use crate::output::exit::{Code, Exit, Result};
use crate::output::log::Manner;
use crate::output::stdout::Output;
use crate::output::{log, text};
use crate::process::shutdown::{Limits, Shutdown};

/// A work queue on ZooKeeper or etcd.
#[derive(Parser)]
#[command(name = "coordq", version)]
struct Cli {
    /// The store: zk://[USER@]HOST[:PORT][,HOST...][/ROOT], or the same with etcd://
    #[arg(long, global = true, env = "COORDQ_URL", hide_env_values = true, display_order = 100)]
    url: Option<String>,
    /// Print results as JSON, one object per line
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
    Workers(workers::Args),
    Web(web::Args),
    Ls(ls::Args),
    Get(get::Get),
    Await(get::Await),
    Results(get::Results),
    Retry(bulk::Retry),
    Delete(bulk::Delete),
    #[command(flatten)]
    Amend(amend::Command),
    Clear(remove::Clear),
    Destroy(remove::Destroy),
    Config(config::Args),
    /// Stop all consumers of a queue from taking messages; running messages still finish
    Pause(config::Switch),
    /// Let a paused queue's consumers take messages again
    Resume(config::Switch),
    #[command(subcommand)]
    Cron(cron::Command),
    #[command(subcommand)]
    Topic(topic::Command),
    Transact(transact::Args),
    Read(transact::Read),
    Digests(digests::Args),
    Doctor(doctor::Args),
    Export(export::Args),
    Import(import::Args),
    Bench(bench::Args),
    /// Print a script that completes coordq's commands and flags in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// Returns `None` for the commands that claim no messages, which handle signals themselves.
    fn shutdown_limits(&self) -> Option<Limits> {
        match self {
            Self::Work(args) => Some(args.shutdown_limits()),
            Self::Poll(args) => Some(args.shutdown_limits()),
            Self::Subscribe(_) => Some(Limits::default()),
            _ => None,
        }
    }
}

fn main() -> ExitCode {
    #[cfg(unix)]
    if let Some(code) = exec::supervisor::serve_if_asked() {
        return code;
    }
    let cli = help::add_to(Cli::command()).try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches));
    let cli = match cli {
        Ok(cli) => cli,
        Err(error) if text::without_passwords(&error.to_string()) == error.to_string() => error.exit(),
        Err(error) => {
            eprintln!("{}The store's URL goes after --url.", text::without_passwords(&error.to_string()));
            return ExitCode::from(Code::Usage as u8);
        }
    };
    log::start(match cli.command {
        Command::Work(_) => Manner::Worker { is_json: cli.json },
        Command::Subscribe(_) | Command::Web(_) => Manner::Lasting,
        _ => Manner::Brief,
    });
    match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let code = runtime.block_on(run_and_report(cli));
            // A read of stdin cannot be cancelled, and must not keep the process alive.
            runtime.shutdown_background();
            code
        }
        Err(error) => {
            let code = Exit::io("cannot start", error).report();
            log::flush();
            code
        }
    }
}

async fn run_and_report(cli: Cli) -> ExitCode {
    let shutdown = Shutdown::default();
    if let Some(limits) = cli.command.shutdown_limits() {
        shutdown.listen(limits);
    }
    let code = run(cli, &shutdown).await.map_or_else(Exit::report, |()| ExitCode::SUCCESS);
    tokio::select! {
        _ = tokio::task::spawn_blocking(log::flush) => {}
        () = shutdown.must_exit() => {}
    }
    code
}

async fn run(cli: Cli, shutdown: &Shutdown) -> Result {
    let output = &mut Output::new(cli.json);
    if let Command::Completions { shell } = cli.command {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "coordq", &mut script);
        output.line(String::from_utf8_lossy(&script).trim_end());
        return output.flush().await;
    }
    if let Command::Web(args @ web::Args { demo: true, .. }) = &cli.command {
        return args.run(web::DEMO_URL, output).await;
    }
    let url = cli.url.filter(|url| !url.is_empty());
    let url =
        url.ok_or_else(|| Exit::usage("no store given: pass --url or set COORDQ_URL, e.g. zk://localhost:2181"))?;
    let is_memory = url.trim().to_ascii_lowercase().starts_with("memory:");
    let connect = match &cli.command {
        // The memory store needs a name, so that all of the benchmark's clients share it.
        Command::Bench(args) => return args.run(if is_memory { "memory://bench" } else { &url }, output).await,
        _ if is_memory => {
            return Err(Exit::usage("memory:// loses its messages when this command ends; use zk:// or etcd://"));
        }
        Command::Doctor(args) => return args.run(&url, output).await,
        Command::Web(args) => return args.run(&url, output).await,
        Command::Work(args) => args.prepare(Client::connect(&url))?,
        _ => Client::connect(&url),
    };
    let connect = connect.propagate(trace::FromEnvironment::read()).into_future();
    let client = &match shutdown.begun.run_until_cancelled(connect).await {
        Some(connected) => connected?,
        None if matches!(cli.command, Command::Poll(_)) => return Err(Exit::interrupted()),
        None => return Ok(()),
    };
    let outcome = match cli.command {
        Command::Publish(args) => args.run(client, output).await,
        Command::Poll(args) => shutdown.bound(args.run(client, &url, shutdown, output)).await,
        Command::Subscribe(args) => shutdown.bound(args.run(client, shutdown, output)).await,
        Command::Work(args) => args.run(client, &url, shutdown).await,
        Command::Stats(args) => args.run(client, output).await,
        Command::Ls(args) => args.run(client, output).await,
        Command::Get(args) => args.run(client, output).await,
        Command::Await(args) => args.run(client, output).await,
        Command::Amend(command) => command.run(client, output).await,
        Command::Clear(args) => args.run(client, output).await,
        Command::Config(args) => args.run(client, output).await,
        Command::Pause(args) => args.set_paused(client, true).await,
        Command::Resume(args) => args.set_paused(client, false).await,
        Command::Results(args) => args.run(client, output).await,
        Command::Cron(command) => command.run(client, output).await,
        Command::Topic(command) => command.run(client, output).await,
        Command::Transact(args) => args.run(client, output).await,
        Command::Read(args) => args.run(client, output).await,
        Command::Digests(args) => args.run(client, output).await,
        Command::Destroy(args) => args.run(client, output).await,
        Command::Workers(args) => args.run(client, output).await,
        Command::Retry(args) => args.run(client, output).await,
        Command::Delete(args) => args.run(client, output).await,
        Command::Export(args) => args.run(client, output).await,
        Command::Import(args) => args.run(client, output).await,
        Command::Bench(_) | Command::Completions { .. } | Command::Doctor(_) | Command::Web(_) => Ok(()),
    };
    // The command's work is already done, so a failure to close does not change the exit code.
    match shutdown.overdue.run_until_cancelled(client.close()).await {
        Some(Ok(())) => {}
        Some(Err(error)) => tracing::warn!("{error}"),
        None => {
            tracing::warn!(
                "closed without removing this client's data, which other clients will remove: the store did not answer in time"
            )
        }
    }
    outcome
}
