//! Which queues and topics exist.

pub(crate) mod bindings;
pub(crate) mod queues;
