//! The request and the options that publishing to a queue and to a topic share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::api::client::Client;
use crate::api::payload::IntoPayload;
use crate::base::{Error, Result};
use crate::message::{Draft, Options};
use crate::schema::Name;

/// The payloads and options that a publish builder has collected.
#[derive(Clone, Debug)]
pub(super) struct Request {
    pub client: Client,
    /// A queue or a topic.
    pub target: Name,
    pub payloads: Vec<Result<Bytes>>,
    /// The options, or the first error in setting one of them.
    pub options: Result<Options>,
    /// Headers with the trace context.
    pub trace: BTreeMap<String, String>,
    /// How long to wait for room without any message being stored. Zero means not to wait.
    pub patience: Duration,
    pub allows_unbound: bool,
}

impl Request {
    pub(super) fn new<T>(client: &Client, target: &Name, payloads: impl IntoIterator<Item: IntoPayload<T>>) -> Self {
        let mut trace = BTreeMap::new();
        client.engine.ctx.propagator.iter().for_each(|propagator| propagator.inject(&mut trace));
        Self {
            trace,
            client: client.clone(),
            target: target.clone(),
            payloads: payloads.into_iter().map(crate::api::payload::sealed::Encode::encode).collect(),
            options: Ok(Options::default()),
            patience: Duration::ZERO,
            allows_unbound: false,
        }
    }

    pub(super) fn set(mut self, apply: impl FnOnce(&mut Options) -> Result<()>) -> Self {
        self.options = self.options.and_then(|mut options| apply(&mut options).map(|()| options));
        self
    }

    pub(super) fn take_drafts(&mut self) -> VecDeque<Result<Draft>> {
        if let Ok(Options { headers, .. }) = &mut self.options {
            std::mem::take(&mut self.trace)
                .into_iter()
                .for_each(|(name, value)| _ = headers.entry(name).or_insert(value));
        }
        let options = std::mem::replace(&mut self.options, Ok(Options::default())).and_then(Options::checked);
        let options = options
            .and_then(|options| options.check_times(self.client.engine.ctx.env.now_ms()).map(|()| Arc::new(options)));
        self.payloads.drain(..).map(|payload| Ok(Draft { payload: payload?, options: options.clone()? })).collect()
    }

    /// Calls `publish`, and calls it again with the remaining drafts for as long as the request is to wait for room. In
    /// errors, `what` goes before the target's name.
    pub(super) async fn send<R, F>(
        mut self,
        what: &str,
        publish: impl Fn(VecDeque<Result<Draft>>) -> F,
    ) -> Vec<Result<R>>
    where
        F: Future<Output = Vec<Result<R>>>,
    {
        let mut drafts = self.take_drafts();
        let mut outcomes = Vec::new();
        let (mut patience, mut backoff) = (Box::pin(tokio::time::sleep(self.patience)), None);
        while !self.patience.is_zero() {
            // When a message finds the queue full, all later messages fail with it, so the order is kept.
            let mut tried = publish(drafts.clone()).await;
            let is_full = |outcome: &Result<_>| outcome.as_ref().is_err_and(Error::is_for_want_of_room);
            let done = tried.iter().position(is_full).unwrap_or(tried.len());
            let is_rest_unsent =
                tried[done..].iter().zip(drafts.range(done..)).all(|(o, draft)| is_full(o) || draft.is_err());
            let done = if is_rest_unsent { done } else { tried.len() };
            outcomes.extend(tried.drain(..done));
            drafts.drain(..done);
            if done > 0 {
                (patience, backoff) = (Box::pin(tokio::time::sleep(self.patience)), None);
            }
            if drafts.is_empty() {
                break;
            }
            tokio::select! {
                biased;
                () = &mut patience => break,
                () = backoff.get_or_insert_with(|| self.client.engine.ctx.env.backoff()).wait() => {}
            }
        }
        outcomes.extend(publish(drafts).await);
        for error in outcomes.iter_mut().filter_map(|outcome| outcome.as_mut().err()) {
            *error = error.clone().during(format_args!("cannot publish to {what}{:?}", self.target));
        }
        outcomes
    }
}

macro_rules! common_options {
    ($builder:ty) => {
        impl $builder {
            fn with(self, apply: impl FnOnce(&mut $crate::message::Options)) -> Self {
                Self(self.0.set(|options| {
                    apply(options);
                    Ok(())
                }))
            }

            /// Sets the message's kind, which routes it: a consumer that names kinds takes only messages of those kinds. Any
            /// text of 1 to 200 bytes.
            pub fn kind(self, kind: &str) -> Self {
                Self(
                    self.0.set(|options| $crate::schema::Name::new("kind", kind).map(|kind| options.kind = Some(kind))),
                )
            }

            /// Sets the message's ordering key. Messages with the same key run one at a time, in the order of publishing,
            /// through retries and crashes and whatever their priorities. Any text of 1 to 200 bytes.
            pub fn key(self, key: &str) -> Self {
                Self(self.0.set(|options| $crate::schema::Name::new("key", key).map(|key| options.key = Some(key))))
            }

            /// Sets the priority, from 0 to 9, and 4 unless set. Higher priorities are delivered first.
            pub fn priority(self, priority: u8) -> Self {
                Self(
                    self.0.set(|options| {
                        $crate::schema::Priority::new(priority).map(|priority| options.priority = priority)
                    }),
                )
            }

            /// Adds a header, whose name is 1 to 200 bytes long. A message can have up to 64 headers, of 8 KiB in all.
            pub fn header(self, name: &str, value: &str) -> Self {
                let insert =
                    |options: &mut $crate::message::Options| options.headers.insert(name.to_owned(), value.to_owned());
                Self(
                    self.0.set(|options| $crate::schema::Name::new("header name", name).map(|_| drop(insert(options)))),
                )
            }

            /// Schedules the message to become ready this long after it is published, and never sooner.
            pub fn delay(self, delay: std::time::Duration) -> Self {
                self.with(|options| options.due = Some($crate::message::When::After(delay)))
            }

            /// Schedules the message for this time, by the clock of the consumer that makes it ready.
            pub fn at(self, time: std::time::SystemTime) -> Self {
                self.with(|options| options.due = Some($crate::message::When::At(time)))
            }

            /// Makes the message expire this long after it is published. No attempt starts after the expiry: the message
            /// becomes dead instead, and frees its title and its key. An expiry that has passed, or that comes before the
            /// message is due, is refused.
            pub fn expires_in(self, lifetime: std::time::Duration) -> Self {
                self.with(|options| options.expires = Some($crate::message::When::After(lifetime)))
            }

            /// Like [`expires_in`](Self::expires_in), at this time.
            pub fn expires_at(self, time: std::time::SystemTime) -> Self {
                self.with(|options| options.expires = Some($crate::message::When::At(time)))
            }

            /// How many times the message may fail before it is dead. Overrides the queue's setting.
            pub fn max_attempts(self, attempts: u32) -> Self {
                self.with(|options| options.max_attempts = Some(attempts))
            }

            /// Stores the message as held, so that it does not run until someone calls [`unhold`](crate::Queue::unhold).
            pub fn hold(self) -> Self {
                self.with(|options| options.is_held = true)
            }

            /// Keeps the message after it completes, so that its [outcome](crate::Queue::outcome) can be read even if it has
            /// no result.
            pub fn keep(self) -> Self {
                self.with(|options| options.is_kept = true)
            }

            /// Makes the message unique by its title or, if it has none, by its kind, payload, key and parents. While the
            /// queue has an equal message, publishing stores nothing and gives a [duplicate](crate::Receipt::is_duplicate)
            /// receipt.
            pub fn unique(self, unique: $crate::Unique) -> Self {
                self.with(|options| options.unique = Some(unique))
            }

            /// If the message is unique and the queue has an equal message that is not running, deletes the equal message
            /// and stores this one, even in a full queue.
            pub fn replace(self) -> Self {
                self.with(|options| options.replaces = true)
            }

            /// If the queue or the store is full, waits for room, and fails only when `patience` has passed without any.
            /// Later publishes may overtake this one while it waits.
            pub fn wait_for_room(self, patience: std::time::Duration) -> Self {
                Self(Request { patience, ..self.0 })
            }
        }
    };
}

macro_rules! title_option {
    ($builder:ty) => {
        impl $builder {
            /// Names the message, and makes it [unique](Self::unique) in its queue. By default the title stays taken until
            /// the message is completed, dead or deleted. Any text of 1 to 200 bytes.
            pub fn title(self, title: &str) -> Self {
                Self(
                    self.0.set(|options| {
                        $crate::schema::Name::new("title", title).map(|title| options.title = Some(title))
                    }),
                )
            }
        }
    };
}

pub(super) use {common_options, title_option};
