//! Acks, publishes and writes to the user's own keys that happen together or not at all.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;

use super::own_keys::{OwnKeys, outside};
use crate::api::client::Client;
use crate::api::consume::Job;
use crate::api::key_guards::conflict;
use crate::api::payload::sealed::{Encode, EncodeResult};
use crate::api::payload::{IntoResult, Raw};
use crate::api::publish::Publish;
use crate::base::{Error, ErrorKind, Result};
use crate::commit::{Rejection, WriteOutcome, WriteRequest};
use crate::consume::{Claim, TransactionalAck};
use crate::context::Context;
use crate::message::Draft;
use crate::publish::{PendingReceipts, Receipt};
use crate::schema::Name;
use crate::store::Freshness;

/// The limits are the same on every store, so a transaction that works on one store works on all.
const MAX_KEYS: usize = 64;
const MAX_PUBLISHES: usize = 1000;

/// A set of operations that [`commit`](Self::commit) applies atomically: acking a message, publishing to any queues, and
/// writing keys of your own in the same cluster. If the transaction includes the ack, each of its effects happens exactly
/// once.
///
/// A *key* here is an etcd key or a ZooKeeper path outside coordq's root, as the store's own tools show it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> coordq::Result<()> {
/// let client = coordq::Client::connect("memory://").await?;
/// let (orders, emails) = (client.raw_queue("orders")?, client.raw_queue("emails")?);
/// orders.publish("a book").await?;
///
/// let order = orders.poll().await?.unwrap();
/// let mut transaction = client.transaction();
/// let is_first = transaction.get("/shop/last-order").await?.is_none();
/// transaction.set("/shop/last-order", order.payload());
/// transaction.publish(emails.publish(if is_first { "welcome" } else { "thanks" }));
/// transaction.ack(&order);
/// transaction.commit().await?;
/// # assert_eq!((orders.stats().await?.completed, emails.stats().await?.ready), (1, 1));
/// # client.close().await }
/// ```
#[must_use = "nothing happens until this is committed"]
pub struct Transaction {
    client: Client,
    keys: OwnKeys,
    publishes: Vec<(Name, Draft)>,
    /// The claim to ack, and the message's result.
    ack: Option<(Arc<Claim>, Option<Bytes>)>,
    /// The first error in building the transaction, which `commit` returns.
    first_error: Option<Error>,
}

impl Client {
    /// Begins a transaction.
    pub fn transaction(&self) -> Transaction {
        let (keys, publishes, ack, first_error) = Default::default();
        Transaction { client: self.clone(), keys, publishes, ack, first_error }
    }
}

impl Transaction {
    /// Reads the latest value of a key. If this transaction has already read or set the key, returns that value instead. The
    /// commit fails if anyone changes the key after the read, or deletes it and creates it again. Dropping the future has no
    /// effect.
    ///
    /// On ZooKeeper, one case can be missed: while `commit` is under way, a program that does not use this root's
    /// transactions deletes the key, creates it again, and brings it up to the same version.
    pub async fn get(&mut self, key: &str) -> Result<Option<Raw>> {
        let ctx = self.client.context()?;
        let path = outside(ctx, key)?;
        if let Some(written) = self.keys.writes.get(&path) {
            return Ok(written.clone().map(Raw));
        }
        if !self.keys.reads.contains_key(&path) {
            let node = ctx.retry_transient(|| ctx.store.read(&path, Freshness::Latest)).await?;
            self.keys.reads.insert(path.clone(), node);
        }
        Ok(self.keys.reads[&path].as_ref().map(|node| Raw(node.data.clone())))
    }

    /// Sets a key to a value of at most 512 KiB. On ZooKeeper, the key's missing ancestors are created too.
    pub fn set(&mut self, key: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.write(key, Encode::<Raw>::encode(value).map(Some))
    }

    /// Deletes a key, if it exists. On ZooKeeper, the transaction must also delete everything under the key.
    pub fn delete(&mut self, key: &str) -> &mut Self {
        self.write(key, Ok(None))
    }

    /// Adds a publish, with any options, to a queue of the same client. The publish does not wait for room.
    pub fn publish(&mut self, publish: Publish) -> &mut Self {
        let parts = publish.into_parts().and_then(|(client, queue, draft)| {
            match Arc::ptr_eq(&client.engine, &self.client.engine) {
                true => Ok((queue, draft)),
                false => Err(Error::invalid(format_args!(
                    "the queue {queue:?} belongs to another client than the transaction"
                ))),
            }
        });
        self.apply_or_record_error(parts, |this, parts| this.publishes.push(parts))
    }

    /// Completes the message of a job or a delivery. The commit succeeds only if the claim is still held. After the commit,
    /// settling the message in any other way does nothing. If the commit fails, the message is still claimed.
    pub fn ack<T>(&mut self, job: &Job<T>) -> &mut Self {
        self.ack_with(job, ())
    }

    /// Like [`ack`](Self::ack), with a result.
    pub fn ack_with<T>(&mut self, job: &Job<T>, result: impl IntoResult) -> &mut Self {
        let is_own = job
            .claim
            .validity
            .control_cache
            .as_ref()
            .is_some_and(|cache| Arc::ptr_eq(&cache.ctx, &self.client.engine.ctx));
        let result = match self.ack {
            _ if !is_own => Err(Error::invalid("the message was not claimed by the transaction's client")),
            Some(_) => Err(Error::invalid("a transaction acks at most one message")),
            None => EncodeResult::encode_result(result),
        };
        self.apply_or_record_error(result, |this, result| this.ack = Some((job.claim.clone(), result)))
    }

    fn write(&mut self, key: &str, value: Result<Option<Bytes>>) -> &mut Self {
        let write = outside(&self.client.engine.ctx, key).and_then(|path| Ok((path, value?)));
        self.apply_or_record_error(write, |this, (path, value)| drop(this.keys.writes.insert(path, value)))
    }

    /// Passes the value to `apply`, or records the error for `commit` to return.
    fn apply_or_record_error<T>(&mut self, checked: Result<T>, apply: impl FnOnce(&mut Self, T)) -> &mut Self {
        match checked {
            Ok(value) => apply(self, value),
            Err(error) => drop(self.first_error.get_or_insert(error)),
        }
        self
    }

    /// Applies all the operations atomically, and returns a receipt for each publish. After `OutcomeUnknown`, or if the
    /// future is dropped, either all were applied or none was. Every other error means that none was applied.
    ///
    /// # Errors
    /// - `Conflict` if a key that was read has changed. Build the transaction again.
    /// - `ClaimLost` or `Cancelled` if it is too late to ack the message.
    /// - `TooLarge` for more than 64 keys or 1,000 publishes, or for more than the store takes at once.
    /// - The first error in a key, a value or a publish that was added.
    pub async fn commit(self) -> Result<Vec<Receipt>> {
        self.try_until_timeout().await.map_err(|error| error.during("cannot commit the transaction"))
    }

    async fn try_until_timeout(self) -> Result<Vec<Receipt>> {
        let (ctx, start) = (self.client.context()?, Instant::now());
        self.check()?;
        if self.keys.writes.values().any(Option::is_some) {
            let bytes = self.keys.writes.values().flatten().map(Bytes::len).sum();
            ctx.retry_transient(|| ctx.take_space_to_move(self.keys.writes.len(), bytes)).await?;
        }
        let mut is_retry = false;
        while start.elapsed() < ctx.config.request_timeout {
            if let Some(receipts) = self.try_once(ctx, is_retry).await? {
                return Ok(receipts);
            }
            is_retry = true;
        }
        Err(Error::unavailable("the keys or queues that it uses kept changing until the request timeout; try again"))
    }

    /// Fails if building the transaction failed, or if the transaction is over a limit.
    fn check(&self) -> Result<()> {
        self.first_error.clone().map_or(Ok(()), Err)?;
        let sizes = [("keys", self.keys.len(), MAX_KEYS), ("publishes", self.publishes.len(), MAX_PUBLISHES)];
        match sizes.into_iter().find(|(_, count, most)| count > most) {
            Some((what, count, most)) => {
                Err(Error::new(ErrorKind::TooLarge, format_args!("it has {count} {what}, over the limit of {most}")))
            }
            None => Ok(()),
        }
    }

    /// Returns `None` if the transaction should be attempted again.
    async fn try_once(&self, ctx: &Context, is_retry: bool) -> Result<Option<Vec<Receipt>>> {
        let has_read_keys = self.keys.reads.values().any(Option::is_some);
        let deletes_keys = self.keys.writes.values().any(Option::is_none);
        let _gate = ctx.in_time(self.client.deletions.enter(ctx, has_read_keys, deletes_keys, is_retry)).await?;
        let ops = ctx.retry_transient(|| self.keys.ops(ctx)).await?;
        let freed_digest = self.ack.as_ref().and_then(|(claim, _)| claim.message.digest());
        let mut bundle = self.client.bundler.plan(&self.client.engine, &self.publishes, freed_digest.as_ref()).await?;
        let mut ack = self.ack.as_ref().map(|(claim, result)| claim.ack_in_transaction(result.clone())).transpose()?;
        let added = ack.as_mut().map(TransactionalAck::plan).transpose()?.map_or(Ok(()), |ack| bundle.add_ack(ack));
        let (request, pending) = bundle.into_request(ops);
        let outcome = match added {
            Ok(()) => self.send(request, ack).await?,
            Err(rejection) => Err(rejection),
        };
        self.conclude(pending, outcome).await
    }

    /// Sends the request. A request with an ack goes through a lane of the owner that holds the claim. A separate task
    /// awaits that request, so the claim learns the outcome even if the caller stops waiting.
    async fn send(&self, request: WriteRequest, ack: Option<TransactionalAck>) -> Result<WriteOutcome> {
        let engine = &self.client.engine;
        let Some(ack) = ack else { return Ok(engine.owner().await?.amend(request).answer(&engine.ctx).await) };
        let mut ticket = ack.owner().amend(request);
        let sent = tokio::spawn(async move {
            let outcome = ticket.outcome().await;
            if outcome.is_ok() {
                ack.committed();
            }
            outcome
        });
        let answered = engine.ctx.in_time(sent).await.and_then(|sent| sent.map_err(|_| Error::closed()));
        Ok(answered.unwrap_or_else(|cause| Err(Rejection::unknown(cause))))
    }

    /// Turns the lane's answer into receipts. Returns `None` if the transaction should be attempted again.
    async fn conclude(&self, pending: PendingReceipts, outcome: WriteOutcome) -> Result<Option<Vec<Receipt>>> {
        let (engine, control_cache) =
            (&self.client.engine, self.ack.as_ref().and_then(|(claim, _)| claim.validity.control_cache.as_ref()));
        match (&outcome, control_cache) {
            (Err(Rejection::Conflict { path, .. }), _) if self.keys.reads.contains_key(path) => {
                return Err(conflict(path));
            }
            (Err(Rejection::Fenced), Some(_)) => {
                engine.ensure_open()?;
                return Err(Error::claim_lost());
            }
            (Err(Rejection::Outdated | Rejection::QueueGone), Some(control_cache)) => {
                engine.ctx.retry_transient(|| control_cache.refresh()).await?;
            }
            _ => {}
        }
        self.client.bundler.conclude(engine, pending, outcome)
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut transaction = f.debug_struct("Transaction");
        transaction.field("reads", &self.keys.reads.keys()).field("writes", &self.keys.writes.keys());
        transaction.field("publishes", &self.publishes.len()).finish_non_exhaustive()
    }
}
