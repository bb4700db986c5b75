//! What publishing to a queue and to a topic have in common.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::api::client::Client;
use crate::api::payload::IntoPayload;
use crate::base::{Error, Result};
use crate::message::{Draft, Options};
use crate::schema::Name;

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub client: Client,
    /// A queue or a topic.
    pub target: Name,
    pub payloads: Vec<Result<Bytes>>,
    /// Or the first error in setting one.
    pub options: Result<Options>,
    /// Headers with the trace context.
    pub trace: BTreeMap<String, String>,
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

    /// Calls `publish` again for as long as it is to wait for room. `what` goes before the target's name in errors.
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
            // Whatever follows a message that finds the queue full fails with it, so the order is kept.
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

            /// Routes the message: a consumer that names kinds takes only those. Any text of 1 to 200 bytes.
            pub fn kind(self, kind: &str) -> Self {
                Self(
                    self.0.set(|options| $crate::schema::Name::new("kind", kind).map(|kind| options.kind = Some(kind))),
                )
            }

            /// Orders it: messages with one key run one at a time, in the order of publishing, through retries and
            /// crashes and whatever their priorities. Any text of 1 to 200 bytes.
            pub fn key(self, key: &str) -> Self {
                Self(self.0.set(|options| $crate::schema::Name::new("key", key).map(|key| options.key = Some(key))))
            }

            /// From 0 to 9, and 4 unless set. Higher goes first.
            pub fn priority(self, priority: u8) -> Self {
                Self(
                    self.0.set(|options| {
                        $crate::schema::Priority::new(priority).map(|priority| options.priority = priority)
                    }),
                )
            }

            /// Adds a header, whose name is 1 to 200 bytes long. There may be 64, of 8 KiB in all.
            pub fn header(self, name: &str, value: &str) -> Self {
                let insert =
                    |options: &mut $crate::message::Options| options.headers.insert(name.to_owned(), value.to_owned());
                Self(
                    self.0.set(|options| $crate::schema::Name::new("header name", name).map(|_| drop(insert(options)))),
                )
            }

            /// Schedules it: it becomes ready this long after it is published, and never sooner.
            pub fn delay(self, delay: std::time::Duration) -> Self {
                self.with(|options| options.due = Some($crate::message::When::After(delay)))
            }

            /// Schedules it for this time, by the clock of the consumer that makes it ready.
            pub fn at(self, time: std::time::SystemTime) -> Self {
                self.with(|options| options.due = Some($crate::message::When::At(time)))
            }

            /// No attempt starts later than this after it is published: it becomes dead instead, and holds up neither its
            /// title nor its key. An expiry that has passed, or that comes before it is due, is refused.
            pub fn expires_in(self, lifetime: std::time::Duration) -> Self {
                self.with(|options| options.expires = Some($crate::message::When::After(lifetime)))
            }

            /// Like [`expires_in`](Self::expires_in), at this time.
            pub fn expires_at(self, time: std::time::SystemTime) -> Self {
                self.with(|options| options.expires = Some($crate::message::When::At(time)))
            }

            /// How often it may fail before it is dead, in place of the queue's setting.
            pub fn max_attempts(self, attempts: u32) -> Self {
                self.with(|options| options.max_attempts = Some(attempts))
            }

            /// Stores it as held: it waits until someone [lets it go](crate::Queue::unhold).
            pub fn hold(self) -> Self {
                self.with(|options| options.is_held = true)
            }

            /// Keeps it once it is completed, so that its [outcome](crate::Queue::outcome) can be had even with no result.
            pub fn keep(self) -> Self {
                self.with(|options| options.is_kept = true)
            }

            /// Makes it unique by its title or, if it has none, by its kind, payload, key and parents. While an equal is there,
            /// publishing stores nothing and gives a [duplicate](crate::Receipt::is_duplicate) receipt.
            pub fn unique(self, unique: $crate::Unique) -> Self {
                self.with(|options| options.unique = Some(unique))
            }

            /// If it is unique and an equal is there that is not running, deletes the equal and stores this, even in a full queue.
            pub fn replace(self) -> Self {
                self.with(|options| options.replaces = true)
            }

            /// If the queue or the store is full, waits for room, and fails only after `patience` without any.
            /// Later publishes may go ahead of it meanwhile.
            pub fn wait_for_room(self, patience: std::time::Duration) -> Self {
                Self(Request { patience, ..self.0 })
            }
        }
    };
}

macro_rules! title_option {
    ($builder:ty) => {
        impl $builder {
            /// Names the message, and makes it [unique](Self::unique) in its queue: unless told otherwise, until it is
            /// completed, dead or deleted. Any text of 1 to 200 bytes.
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
