//! `coordq retry` and `coordq delete`, which select messages by id, by title or with filters.

use std::time::SystemTime;

use coordq::{Client, List, MessageId, Queue, Raw, State, StreamExt};
use futures::TryStreamExt;
use futures::stream::{self, BoxStream};
use serde_json::json;

use crate::commands::amend::Named;
use crate::commands::ls;
use crate::input::consent::Consent;
use crate::input::existing;
use crate::input::filters::Filters;
use crate::input::maybe::Maybe;
use crate::output::exit::{Code, Exit, Result};
use crate::output::log::say;
use crate::output::progress::Progress;
use crate::output::stdout::Output;

const RETRIABLE: &[State] = &[State::Dead, State::Retrying, State::Scheduled];
const DELETABLE: &[State] =
    &[State::Ready, State::Scheduled, State::Retrying, State::Held, State::Dead, State::Completed, State::Waiting];

/// Make dead, retrying or scheduled messages ready now; a dead message gets its attempts back
///
/// With ids, prints the id of each changed message. With filters, prints how many messages were changed, and selects
/// dead and retrying messages unless --state is given.
#[derive(clap::Args)]
#[command(mut_arg("ids", |ids| ids.required_unless_present("dead")))]
#[command(override_usage = "coordq retry [OPTIONS] <QUEUE> <ID...|--title TITLE|--dead|FILTERS>")]
pub struct Retry {
    /// Short for --state dead
    #[arg(long, conflicts_with_all = ["ids", "title"])]
    dead: bool,
    #[command(flatten)]
    picked: Picked,
}

/// Delete messages that are not running
///
/// With ids, prints the id of each deleted message. With filters, asks first, and prints how many messages were
/// deleted.
#[derive(clap::Args)]
#[command(override_usage = "coordq delete [OPTIONS] <QUEUE> <ID...|--title TITLE|FILTERS>")]
pub struct Delete {
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    picked: Picked,
}

#[derive(clap::Args)]
#[command(mut_arg("ids", |ids| ids.required_unless_present("Filters").conflicts_with("Filters")))]
#[command(mut_arg("title", |title| title.conflicts_with("Filters")))]
struct Picked {
    #[command(flatten)]
    named: Named,
    /// List the messages that would be changed, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    filters: Filters,
}

impl Retry {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let Self { mut picked, dead } = self;
        picked.filters.state.extend(dead.then_some(State::Dead));
        let queue = picked.check(client, "retried", RETRIABLE, &[State::Dead, State::Retrying]).await?;
        if picked.dry_run {
            return picked.print_dry_run(&queue, "retried", RETRIABLE, output).await;
        } else if picked.named.names_any() {
            return picked.named.each(client, output, "retry", Queue::retry).await;
        }
        let retried = change_all(&queue, picked.list(&queue).retry(), "retried", None, output).await?;
        if picked.filters.state == [State::Dead] {
            let left = picked.list(&queue).stream().try_fold(0_u64, async |count, _| Ok(count + 1)).await?;
            if left > 0 {
                say(format_args!(
                    "matching messages that are dead now: {left}. Each has died since, or could not be retried because a \
                     newer message has its title. See `coordq ls --state dead`"
                ));
            }
        }
        nothing_to_do_if(retried == 0)
    }
}

impl Delete {
    pub async fn run(self, client: &Client, output: &mut Output) -> Result {
        let Self { mut picked, consent } = self;
        let queue = picked.check(client, "deleted", DELETABLE, DELETABLE).await?;
        if picked.dry_run {
            return picked.print_dry_run(&queue, "deleted", DELETABLE, output).await;
        } else if picked.named.names_any() {
            return picked.named.each(client, output, "delete", Queue::delete).await;
        }
        let (mut total, mut asked) = (None, None);
        if consent.is_needed()? {
            asked = Some(SystemTime::now());
            let count = *total.insert(picked.list(&queue).stream().try_fold(0, async |count, _| Ok(count + 1)).await?);
            nothing_to_do_if(count == 0)?;
            consent.ask(format_args!("Delete {count} of the messages in {:?}?", queue.name())).await?;
        }
        nothing_to_do_if(
            change_all(&queue, picked.list(&queue).maybe(asked, entered_by).delete(), "deleted", total, output).await?
                == 0,
        )
    }
}

impl Picked {
    async fn check(
        &mut self,
        client: &Client,
        done: &str,
        possible: &[State],
        default: &[State],
    ) -> Result<Queue<Raw>> {
        if let Some(state) = self.filters.state.iter().find(|state| !possible.contains(state)) {
            return Err(Exit::usage(format_args!("{state} messages cannot be {done}")));
        }
        if self.filters.state.is_empty() {
            self.filters.state = if self.filters.blocking { vec![State::Dead] } else { default.to_vec() };
        }
        existing::queue(client, &self.named.queue, Code::NothingToDo).await
    }

    fn list(&self, queue: &Queue<Raw>) -> List {
        self.filters.narrow(queue.list())
    }

    async fn print_dry_run(&self, queue: &Queue<Raw>, done: &str, possible: &[State], output: &mut Output) -> Result {
        let count = if self.named.names_any() {
            let mut found = Vec::new();
            for id in self.named.ids(queue).await? {
                found.extend(queue.get(id).await?.filter(|message| possible.contains(&message.state)).map(Ok));
            }
            ls::print(stream::iter(found), false, output).await?
        } else {
            ls::print(self.list(queue).stream(), false, output).await?
        };
        say(format_args!("{count} would be {done}; nothing was changed"));
        nothing_to_do_if(count == 0)
    }
}

/// Excludes messages that entered their state after the user was asked to confirm.
pub fn entered_by(list: List, asked: SystemTime) -> List {
    list.entered(..=asked)
}

fn nothing_to_do_if(is_empty: bool) -> Result {
    if is_empty { Err(Exit::quiet(Code::NothingToDo)) } else { Ok(()) }
}

/// Runs `changes` to its end, then prints and returns the number of changed messages.
pub async fn change_all(
    queue: &Queue<Raw>,
    changes: BoxStream<'_, coordq::Result<MessageId>>,
    done: &'static str,
    total: Option<u64>,
    output: &mut Output,
) -> Result<u64> {
    let (progress, mut count) = (Progress::counting(done, total), 0);
    let mut changes = changes.take_until(Box::pin(crate::process::signal::shutdown_signal()));
    while let Some(change) = changes.next().await {
        change.map_err(|error| Exit::from(error).and(format_args!("{count} were {done} before that")))?;
        count += 1;
        progress.add(1);
    }
    drop(progress);
    if changes.take_result().is_some() {
        return Err(Exit::failed(format_args!("interrupted; at least {count} were {done}")));
    }
    output.result(count, || json!({ "queue": queue.name(), done: count }));
    output.flush().await.map(|()| count)
}
