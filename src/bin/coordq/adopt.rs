//! `coordq import --from`.

use coordq::{Adopted, Queue, Raw, Recipe, StreamExt};
use serde_json::json;

use crate::exit::{Exit, Result};
use crate::log::say;
use crate::output::Output;
use crate::progress::Progress;

#[derive(clap::Args)]
#[command(next_help_heading = "Moving in")]
pub struct Flags {
    /// Drain the live queue that this recipe keeps at PATH on the same cluster; exit with 1 if any item stays
    #[arg(long, value_name = "RECIPE", ignore_case = true, requires = "file")]
    pub from: Option<Kind>,
    /// Go on moving what its producers add, until a signal
    #[arg(long, requires = "from")]
    follow: bool,
    /// Curator's lockPath, without which an item that such a consumer is working on runs twice; or the zk gem's root for locks
    #[arg(long, value_name = "PATH", requires = "from")]
    locks: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    Curator,
    Kazoo,
    ZkGem,
    EtcdRecipe,
}

impl Flags {
    pub async fn run(self, queue: &Queue<Raw>, kind: Kind, path: &str, output: &mut Output) -> Result {
        let recipe = match kind {
            Kind::Curator => Recipe::Curator,
            Kind::Kazoo => Recipe::Kazoo,
            Kind::ZkGem => Recipe::ZkGem,
            Kind::EtcdRecipe => Recipe::Etcd,
        };
        let adopt = self.locks.iter().fold(queue.adopt(recipe, path), |adopt, locks| adopt.locks(locks));
        let mut news = if self.follow { adopt.follow() } else { adopt }.stream();
        let (progress, mut moved, mut stayed) = (Progress::counting("items moved", None), 0, 0);
        let move_all = async {
            while let Some(news) = news.next().await.transpose()? {
                let (name, why) = match news {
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
            () = coordq::shutdown_signal() => if self.follow { Ok(()) } else { Err(Exit::failed("interrupted")) },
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
}
