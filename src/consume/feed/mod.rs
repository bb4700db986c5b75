//! A feed: the task that keeps a consumer's inbox supplied from one queue.
//!
//! `state` decides when to claim and when to read the queue again, and `run` does both. A `cursor` lists the candidates in
//! one log, `roster` finds the queue's other consumers, and `share` says which candidates to leave to those consumers.

mod cursor;
mod roster;
mod run;
mod share;
mod state;

pub(crate) use self::run::Feed;
pub(crate) use self::state::ConsumerMode;
