//! `coordq import --from`, which migrates messages from another library's queue.

use coordq::{Adopt, AdoptPreview, Adopted, Queue, Raw, Recipe, StreamExt};
use serde_json::json;

use crate::input::consent::Consent;
use crate::output::exit::{Exit, Result};
use crate::output::log::say;
use crate::output::progress::Progress;
use crate::output::stdout::Output;

const NAMES_SHOWN: usize = 10;

#[derive(clap::Args)]
#[command(mut_arg("force", |force| force.requires("from").help(
    "Do not ask before moving nodes that may not be the recipe's items; needed to move such nodes when stdin is not a terminal"
)))]
#[command(next_help_heading = "Moving in")]
pub struct Flags {
    /// Move all items from this recipe's live queue at PATH on the same cluster; exit with 1 if any item is left behind
    #[arg(long, value_name = "RECIPE", ignore_case = true, requires = "file")]
    pub from: Option<Kind>,
    /// Keep moving the items that the old producers add, until stopped by a signal
    #[arg(long, requires = "from")]
    follow: bool,
    /// Where the old consumers keep their locks: Curator's lockPath, or the zk gem's lock root if it is not the default
    #[arg(long, value_name = "PATH", requires = "from")]
    locks: Option<String>,
    /// Declare that the old consumers have no lock path; Curator needs either this flag or --locks
    #[arg(long, requires = "from", conflicts_with = "locks")]
    no_locks: bool,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    Curator,
    CuratorDelay,
    CuratorId,
    Kazoo,
    ZkGem,
    EtcdRecipe,
}

impl Flags {
    pub async fn run(self, queue: &Queue<Raw>, kind: Kind, path: &str, output: &mut Output) -> Result {
        let recipe = match kind {
            Kind::Curator => Recipe::Curator,
            Kind::CuratorDelay => Recipe::CuratorDelay,
            Kind::CuratorId => Recipe::CuratorId,
            Kind::Kazoo => Recipe::Kazoo,
            Kind::ZkGem => Recipe::ZkGem,
            Kind::EtcdRecipe => Recipe::Etcd,
        };
        let adopt = self.locks.iter().fold(queue.adopt(recipe, path), |adopt, locks| adopt.locks(locks));
        let adopt = if self.no_locks { adopt.no_locks() } else { adopt };
        let adopt = if self.follow { adopt.follow() } else { adopt };
        let mut events = self.with_consent(adopt, path).await?.stream();
        let (progress, mut moved, mut stayed) = (Progress::counting("items moved", None), 0, 0);
        let move_all = async {
            while let Some(event) = events.next().await.transpose()? {
                let (name, why) = match event {
                    Adopted::Locked { item: name } if !self.follow => (name, "an old consumer has its lock".to_owned()),
                    Adopted::Left { item, reason } => (item, reason),
                    Adopted::Moved { .. } => {
                        moved += 1;
                        progress.add(1);
                        continue;
                    }
                    _ => continue,
                };
                stayed += 1;
                say(format_args!("{name:?} stays where it is: {why}"));
            }
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = move_all => outcome,
            () = crate::process::signal::shutdown_signal() => if self.follow { Ok(()) } else { Err(Exit::interrupted()) },
        };
        drop(progress);
        outcome.map_err(|exit: Exit| exit.and(format_args!("moved so far: {moved}. It is safe to run again")))?;
        if moved + stayed == 0 && !self.follow {
            say(format_args!("there are no items at {path:?}"));
        }
        output.result(
            format_args!("moved {moved}, left {stayed}"),
            || json!({ "queue": queue.name(), "moved": moved, "left": stayed }),
        );
        output.flush().await?;
        if stayed > 0 && !self.follow { Err(Exit::failed("")) } else { Ok(()) }
    }

    /// Asks the user before anything is moved from a path that has nodes which may not be the recipe's items.
    async fn with_consent(&self, adopt: Adopt, path: &str) -> Result<Adopt> {
        if self.consent.force {
            return Ok(adopt.force());
        }
        let AdoptPreview { items, doubtful, .. } = adopt.preview().await?;
        if self.follow && items.is_empty() && doubtful.is_empty() {
            say(format_args!("there are no items at {path:?} yet"));
        }
        if doubtful.is_empty() {
            return Ok(adopt);
        }
        let count = doubtful.len() + items.len();
        let names = doubtful.iter().chain(&items).take(NAMES_SHOWN).map(|name| format!("{name:?}"));
        let names =
            Vec::from_iter(names.chain((count > NAMES_SHOWN).then(|| format!("and {} more", count - NAMES_SHOWN))));
        say(format_args!(
            "{path:?} is not plainly a queue of that recipe. Moving in would delete {count} of its nodes{}, and make \
             messages of them: {}",
            if self.follow { " and any that come later" } else { "" },
            names.join(", "),
        ));
        self.consent.is_needed()?;
        self.consent.ask("Take them?").await.map(|()| adopt.force())
    }
}
