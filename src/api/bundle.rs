//! Publishes to any queues that commit together, for topics, transactions and moving in.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use futures::future::{OptionFuture, try_join_all};
use tokio::time::Instant;

use super::equals::{Contest, contest};
use super::vetting::{needs_vetting, vet};
use super::{Receipt, catalog};
use crate::audit::reseal;
use crate::context::Context;
use crate::engine::Engine;
use crate::error::{Error, ErrorKind, Result};
use crate::layout::Log;
use crate::message::{Change, Draft, MessageId, transition};
use crate::name::Name;
use crate::owner::{Outcome, Rejection};
use crate::rules::Rules;
use crate::store::{Op, Path};
use crate::sync::Lock;
use crate::token::{Generation, Serials};
use crate::upkeep::room::{Measured, Need, Room};

/// etcd takes 128 conditions, and each queue needs three or more.
pub(super) const MAX_QUEUES: usize = 32;
/// The rooms are only a cache, which must not grow with the number of queues ever used.
const MAX_ROOMS: usize = 4096;

/// What a client keeps from one bundle to the next.
#[derive(Default)]
pub(super) struct Bundler {
    rooms: Mutex<BTreeMap<Name, Room>>,
    serials: Mutex<Serials>,
}

/// One try at it.
pub(super) struct Bundle {
    change: Change,
    fates: Vec<Fate>,
    /// How many new messages each queue gets.
    counts: BTreeMap<Name, u64>,
}

/// What [`Bundle::seal`] keeps for reading the outcome.
pub(super) struct Sealed(Vec<Fate>, BTreeMap<Name, u64>);

#[derive(Clone, Copy)]
enum Fate {
    /// Stored by this bundle, for this publish or for an equal before it.
    New {
        queue: Generation,
        /// Its bucket is 0 until the commit says which.
        id: MessageId,
        is_duplicate: bool,
    },
    DuplicateOf(MessageId),
}

impl Bundler {
    /// `freed` is a digest that the same transaction gives up, so an equal can take it.
    pub(super) async fn plan(
        &self,
        engine: &Engine,
        publishes: &[(Name, Draft)],
        freed: Option<&Path>,
    ) -> Result<Bundle> {
        let ctx = &*engine.ctx;
        let names = BTreeSet::from_iter(publishes.iter().map(|(name, _)| name));
        if names.len() > MAX_QUEUES {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format_args!("one transaction publishes to at most {MAX_QUEUES} queues"),
            ));
        }
        let find = async |name| Ok((name, self.find(ctx, name).await?)) as Result<_>;
        let queues = BTreeMap::<&Name, Generation>::from_iter(try_join_all(names.into_iter().map(find)).await?);
        let publishes = &vetted(ctx, publishes, &queues).await?;
        let contest = async |(name, draft): &(Name, Draft)| {
            let (queue, replaces) = (queues[name], draft.options.replaces);
            let contested = draft.digest().filter(|&digest| Some(&queue.digest(digest)) != freed).map(async |digest| {
                let path = queue.digest(digest);
                ctx.patiently(|| contest(engine.helper(queue), &path, replaces)).await
            });
            OptionFuture::from(contested).await.unwrap_or(Ok(Contest::Free))
        };
        let contests = try_join_all(publishes.iter().map(contest)).await?;

        // A duplicate needs no room.
        let (mut needs, mut rules) = (BTreeMap::<&Name, Need>::new(), BTreeMap::new());
        for ((name, draft), contest) in publishes.iter().zip(&contests) {
            let need = match contest {
                Contest::Duplicate(_) => continue,
                Contest::Won(old) => Need::of(draft).in_place_of(old),
                Contest::Free => Need::of(draft),
            };
            *needs.entry(name).or_default() += need;
            ctx.patiently(|| ctx.take_room_to_publish(draft.bytes())).await?;
        }
        for (name, need) in needs {
            let taken = self.take_room(ctx, name, queues[name], need).await;
            rules.insert(name, taken.map_err(|error| error.during(format_args!("cannot publish to {name:?}")))?);
        }

        let mut bundle = Bundle { change: Change::new(Generation::NONE), fates: Vec::new(), counts: BTreeMap::new() };
        let (mut digests, mut shards) = (BTreeMap::new(), BTreeSet::new());
        for ((name, draft), contest) in publishes.iter().zip(contests) {
            let (queue, digest) = (queues[name], draft.digest().map(|digest| queues[name].digest(digest)));
            let old = match (contest, digest.as_ref().and_then(|digest| digests.get(digest))) {
                (_, Some(_)) if draft.options.replaces => {
                    return Err(Error::invalid("a message cannot replace one of the same transaction"));
                }
                (_, Some(&fate)) => Err(fate),
                (Contest::Duplicate(id), _) => {
                    // If the equal starts or ends first, this one is needed after all.
                    bundle
                        .change
                        .also
                        .push(Change { ops: Vec::from_iter(digest.clone().map(Op::exists)), ..Change::new(queue) });
                    digests.extend(digest.clone().map(|digest| (digest, Fate::DuplicateOf(id))));
                    Err(Fate::DuplicateOf(id))
                }
                (Contest::Won(old), _) => Ok(Some(old)),
                (Contest::Free, _) => Ok(None),
            };
            let fate = old.map(|old| {
                let serial = self.serials.locked().next(&*ctx.env);
                let (mut change, id) = transition::publish(queue, draft, serial, ctx.env.now_ms(), old.as_deref());
                // A node may be named only once.
                if let Some(shard) = digest
                    .iter()
                    .map(|digest| digest.parent())
                    .find(|shard| old.is_some() && !shards.insert(shard.clone()))
                {
                    change.mend(&shard);
                }
                if let Some(replaced) = old.and_then(|old| old.replaced) {
                    engine.trimmer.note(&replaced.slot.bucket);
                    engine.trimmer.note_tombstones(queue);
                }
                digests.extend(digest.clone().map(|digest| (digest, Fate::New { queue, id, is_duplicate: true })));
                *bundle.counts.entry(name.clone()).or_default() += 1;
                bundle.change.also.push(change.under(&rules[name]));
                Fate::New { queue, id, is_duplicate: false }
            });
            bundle.fates.push(fate.unwrap_or_else(|fate| fate));
        }
        Ok(bundle)
    }

    async fn find(&self, ctx: &Context, name: &Name) -> Result<Generation> {
        if let Some(room) = self.rooms.locked().get(name) {
            return Ok(room.queue);
        }
        ctx.patiently(|| catalog::find_or_create(ctx, name)).await
    }

    async fn take_room(&self, ctx: &Context, name: &Name, queue: Generation, need: Need) -> Result<Rules> {
        let take = |room: &mut Room| {
            (room.queue == queue && room.fits(need, Instant::now())).then(|| {
                room.take(need);
                room.rules.clone()
            })
        };
        if let Some(rules) = self.rooms.locked().get_mut(name).and_then(take) {
            return Ok(rules);
        }
        // For a queue that is gone any rules will do, since the lane turns the bundle back.
        let mut room = loop {
            match ctx.patiently(|| Room::measure(ctx, queue, need, Need::default())).await? {
                Measured::Room(room) => break room,
                Measured::Unsealed(_) => reseal(ctx, name, queue).await?,
                Measured::QueueGone | Measured::Undecided => return Ok(Rules::default()),
            }
        };
        let (rules, mut rooms) = (take(&mut room).unwrap_or_default(), self.rooms.locked());
        if rooms.len() >= MAX_ROOMS {
            rooms.clear();
        }
        rooms.insert(name.clone(), *room);
        Ok(rules)
    }

    /// Whether a plan for these would make none of them.
    pub(super) fn knows_all(&self, queues: &[Name]) -> bool {
        let rooms = self.rooms.locked();
        queues.iter().all(|queue| rooms.contains_key(queue))
    }

    /// The receipts, or `None` if nothing was done and it is worth planning again.
    pub(super) fn conclude(
        &self,
        ctx: &Context,
        Sealed(fates, counts): Sealed,
        outcome: Outcome,
    ) -> Result<Option<Vec<Receipt>>> {
        let buckets = match outcome {
            Ok(applied) => applied.buckets,
            Err(Rejection::Failed(error)) => return Err(error),
            Err(rejection) => {
                if matches!(rejection, Rejection::QueueGone | Rejection::Outdated) {
                    self.rooms.locked().clear();
                }
                return Ok(None);
            }
        };
        counts.iter().for_each(|(name, &count)| ctx.meters.of(name).published.increment(count));
        let receipt = |fate| match fate {
            Fate::DuplicateOf(id) => Receipt { id, is_duplicate: true },
            Fate::New { queue, mut id, is_duplicate } => {
                id.origin.bucket = buckets.of((queue, id.origin.log));
                Receipt { id, is_duplicate }
            }
        };
        Ok(Some(fates.into_iter().map(receipt).collect()))
    }

    /// Tries once, with `ops` as well.
    pub(super) async fn commit(&self, engine: &Engine, bundle: Bundle, ops: Vec<Op>) -> Result<Option<Vec<Receipt>>> {
        let (change, sealed) = bundle.seal(ops);
        let owner = engine.owner().await?;
        let outcome = super::commit::answer(&engine.ctx, owner.publish(change, None)).await;
        sealed.note_waiting(engine);
        self.conclude(&engine.ctx, sealed, outcome)
    }
}

async fn vetted(
    ctx: &Context,
    publishes: &[(Name, Draft)],
    queues: &BTreeMap<&Name, Generation>,
) -> Result<Vec<(Name, Draft)>> {
    let mut publishes = publishes.to_vec();
    for (&name, &queue) in queues {
        let own = publishes.iter_mut().filter(|(to, draft)| to == name && needs_vetting(draft, true));
        let own: Vec<&mut Draft> = own.map(|(_, draft)| draft).collect();
        let drafts: Vec<&Draft> = own.iter().map(|draft| &**draft).collect();
        let vetted = ctx.patiently(|| vet(ctx, queue, &drafts)).await?;
        for (draft, vetted) in own.into_iter().zip(vetted) {
            *draft = vetted.map_err(|error| error.during(format_args!("cannot publish to {name:?}")))?;
        }
    }
    Ok(publishes)
}

impl Bundle {
    pub(super) fn has_duplicates(&self) -> bool {
        self.counts.values().sum::<u64>() < self.fates.len() as u64
    }

    /// Adds a change to a message. `false` if one of the two went by rules that are out of date.
    pub(super) fn add(&mut self, mut change: Change) -> bool {
        // A digest that it gives up goes straight to the equal that is published with it.
        for op in self.change.also.iter_mut().flat_map(|part| &mut part.ops) {
            if let Op::Create { path, data } = op
                && change.ops.iter().any(|own| own.path() == path)
            {
                change.mend(path);
                *op = Op::WriteOwned { path: path.clone(), data: data.clone(), is_new: false };
            }
        }
        let agrees = self
            .change
            .also
            .iter()
            .all(|part| part.queue != change.queue || part.settings.is_none_or(|its| Some(its) == change.settings));
        self.change.also.push(change);
        agrees
    }

    pub(super) fn seal(self, ops: Vec<Op>) -> (Change, Sealed) {
        let goes_alone = ops.iter().any(|op| op.path().outside_key().is_some());
        (Change { ops, goes_alone, ..self.change }, Sealed(self.fates, self.counts))
    }
}

impl Sealed {
    pub(super) fn note_waiting(&self, engine: &Engine) {
        for fate in &self.0 {
            if let Fate::New { queue, id, .. } = fate
                && id.origin.log == Log::Waiting
            {
                engine.trimmer.note_waiting(*queue);
            }
        }
    }
}
