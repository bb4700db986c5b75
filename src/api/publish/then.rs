//! Publishing several messages, the *parts*, and then a child that waits for them all.

use std::future::IntoFuture;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::builders::{Publish, PublishAll};
use super::options::Request;
use crate::base::{Error, ErrorKind, Result};
use crate::catalog::queues;
use crate::maintenance::ResultReservation;
use crate::message::parents;
use crate::publish::Receipt;
use crate::publish::admission::{self, IfUnsealed, Need};

/// A future that publishes some parts and then their child. It is returned by [`PublishAll::then`].
///
/// Nothing is stored if any of the messages is invalid, or if the queue has no room for them all and the parts are not set
/// to wait for room. If the store fails midway, the error says how many parts are stored. Those parts run, and there is no
/// child. Dropping the future can have the same effect.
#[must_use = "nothing is published until this is awaited"]
#[derive(Debug)]
pub struct PublishThen {
    parts: Request,
    child: Request,
}

/// The receipts of [`PublishAll::then`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Family {
    /// The parts' receipts, in the order of the parts.
    pub parts: Vec<Receipt>,
    /// The child's receipt. Give its id to [`Queue::outcome`](crate::Queue::outcome) to wait for the whole family.
    pub child: Receipt,
}

impl PublishAll {
    /// Also publishes `child`, to the same queue, to run [after](Publish::after) all of these messages. Their results are
    /// kept for the child from the start, however early they finish and whatever the queue's `max_completed`.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
    /// # let reports = coordq::Client::connect("memory://").await?.raw_queue("reports")?;
    /// let regions = reports.publish_all(["north", "south"]).kind("part");
    /// let family = regions.then(reports.publish("total").kind("sum")).await?;
    /// assert_eq!(reports.waits_for(family.child.id()).await?.len(), 2);
    /// # Ok(()) }
    /// ```
    pub fn then(self, child: Publish) -> PublishThen {
        PublishThen { parts: self.0, child: child.0 }
    }
}

impl PublishThen {
    /// Makes every check that is possible before anything is stored. Returns the room that the parts and the child need.
    fn check(&self) -> Result<Need> {
        let Self { parts, child } = self;
        if !Arc::ptr_eq(&parts.client.engine, &child.client.engine) || parts.target != child.target {
            return Err(Error::invalid("a child must be published to the same queue as its parts, by the same client"));
        }
        let mut need = Need::default();
        for (number, draft) in (1..).zip(parts.clone().take_drafts()) {
            need += Need::of(&draft.map_err(|error| error.during(format_args!("part {number}")))?);
        }
        for draft in child.clone().take_drafts() {
            let draft = draft.map_err(|error| error.during("the child"))?;
            parents::check_count(draft.options.parents.len() + parts.payloads.len(), draft.options.key.is_some())?;
            need += Need::of(&draft);
            need += Need::for_parents(parts.payloads.len());
        }
        Ok(need)
    }

    async fn send(self) -> Result<Family> {
        let (client, name) = (self.parts.client.clone(), self.parts.target.clone());
        let ctx = client.context()?;
        let prepare = async {
            let need = self.check()?;
            let queue = ctx.retry_transient(|| queues::find_or_create(ctx, &name)).await?;
            let others = self.child.options.as_ref().map_or(&[][..], |options| &options.parents);
            if !others.is_empty() {
                ctx.retry_transient(|| crate::publish::ParentCheck::of(ctx, queue, others)).await?.losses_of(others)?;
            }
            if self.parts.patience.is_zero() {
                let parts = self.parts.payloads.len();
                let admitted = admission::admit(ctx, queue, need, Need::default(), IfUnsealed::Repair(&name)).await;
                admitted.map_err(|error| {
                    error.during(format_args!("it needs room for {parts} parts and their child at once"))
                })?;
            }
            ResultReservation::from_now(ctx, queue).await
        };
        let reservation = prepare.await.map_err(|error| error.during(format_args!("cannot publish to {name:?}")))?;
        reservation.during(ctx, self.publish()).await
    }

    async fn publish(self) -> Result<Family> {
        let patience = self.child.patience.max(self.parts.patience);
        let outcomes = super::builders::send(self.parts).await;
        let (total, parts) = (outcomes.len(), Vec::from_iter(outcomes.iter().flatten().copied()));
        let errors = || outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        if let Some(error) = errors().find(|error| error.kind() == ErrorKind::OutcomeUnknown).or(errors().next()) {
            let stored = parts.len();
            return Err(error
                .clone()
                .during(format_args!("{stored} of {total} parts are stored, and the child is not")));
        }
        let child = Publish(Request { patience, ..self.child }).after(parts.iter().map(Receipt::id)).await;
        let child = child.map_err(|error| {
            error.during(format_args!("the {total} parts are stored, but publishing the child gave an error"))
        })?;
        Ok(Family { parts, child })
    }
}

impl IntoFuture for PublishThen {
    type Output = Result<Family>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}
