//! A client as a writer: its record and ephemeral node, and the lanes through which all its changes go.

mod batch;
pub(crate) mod budget;
mod census;
mod conflict;
mod grace;
mod lane;
mod lanes;
mod large_settles;
pub(crate) mod ledger;
mod post;
mod presence;
mod record;
mod registration;
mod term;
mod ticket;
mod witness;
mod writer;

pub(crate) use self::census::Census;
pub(crate) use self::grace::GraceTimer;
pub(crate) use self::lanes::{CLAIM_LANES, Owner};
pub(crate) use self::post::Post;
pub(crate) use self::presence::{Presence, SeatGuard, Stake, Standing};
pub(crate) use self::record::{OwnerRecord, read_records};
pub(crate) use self::registration::create_top_dirs;
pub(crate) use self::term::Term;
pub(crate) use self::ticket::{Applied, Convoy, Errand, Outcome, Rejection, Ticket};
