//! Reading a queue's counts: its totals plus every lane's share, in one snapshot.

use super::ledger::Ledger;
use super::record::read_records;
use crate::codec;
use crate::error::Result;
use crate::layout;
use crate::message::{Tally, TallyRecord};
use crate::rules::Rules;
use crate::store::{Child, Freshness, Node, Path, Store};
use crate::token::{Generation, OwnerId};

/// Owners that come during a count spoil it. After this many tries, one that is off by their work will do.
const TRIES: usize = 4;

pub(crate) struct Census {
    pub tally: Tally,
    pub rules: Rules,
    pub totals: Node,
    /// `false` if some lane was missed, or could not be read.
    pub is_exact: bool,
    pub owners: usize,
    /// The seats of owners that are alive.
    pub consumers: usize,
}

impl Census {
    /// `None` means that the queue was destroyed.
    pub(crate) async fn take(store: &(dyn Store + 'static), queue: Generation) -> Result<Option<Self>> {
        let ids =
            |listing: &[Child]| listing.iter().filter_map(|child| OwnerId::parse(&child.name)).collect::<Vec<_>>();
        let mut owners = ids(&store.list(&layout::owners(), Freshness::Monotonic).await?);
        let mut tries = 0;
        loop {
            let records = read_records(store, &owners).await?;
            let lanes = records.iter().flat_map(|(owner, record)| record.lanes(*owner));
            let paths: Vec<Path> = [queue.settings(), queue.totals()].into_iter().chain(lanes).collect();
            let snapshot = store.snapshot(&paths, &[layout::owners(), layout::alive()], Freshness::Monotonic).await?;
            let present = ids(&snapshot.dirs[0]);
            tries += 1;
            let has_newcomer = present.iter().any(|owner| !owners.contains(owner));
            if tries < TRIES && has_newcomer {
                owners = present;
                continue;
            }

            let [Some(settings), Some(totals), lanes @ ..] = &snapshot.nodes[..] else { return Ok(None) };
            let stored = codec::or_report(codec::decode::<TallyRecord>(&paths[1], totals));
            let mut is_exact = stored.is_some() && present.iter().all(|id| records.iter().any(|(read, _)| read == id));
            let mut tally = Tally::from(stored.unwrap_or_default());
            for (path, lane) in paths[2..].iter().zip(lanes).filter_map(|(path, lane)| Some((path, lane.as_ref()?))) {
                let ledger = codec::or_report(Ledger::decode(path, lane));
                is_exact &= ledger.is_some();
                tally += ledger.map(|(_, ledger)| ledger.get(queue)).unwrap_or_default();
            }
            let alive: Vec<_> =
                snapshot.dirs[1].iter().filter_map(|child| Some(OwnerId::parse_alive(&child.name)?.0)).collect();
            let seats = records.iter().filter(|(owner, _)| alive.contains(owner)).flat_map(|(_, record)| &record.seats);
            return Ok(Some(Self {
                tally,
                rules: Rules::decode(queue, settings)?,
                totals: totals.clone(),
                is_exact,
                owners: present.len(),
                consumers: seats.filter(|seat| seat.queue == queue.0).count(),
            }));
        }
    }
}
