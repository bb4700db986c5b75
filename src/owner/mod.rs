//! A client as a writer: its record and ephemeral node, and the lanes through which all its changes go.

mod ephemeral;
mod lanes;
mod presence;
mod registration;
mod safe_period;

pub(crate) use self::ephemeral::EphemeralNode;
pub(crate) use self::lanes::{CLAIM_LANES, Owner};
pub(crate) use self::presence::{ActiveOwner, ConsumerRegistration, Presence, QueueRef};
pub(crate) use self::safe_period::SafePeriod;
