//! The format of every node that holds a record: one byte for the format, then a Protocol Buffers message.
//!
//! A field may be added within a format only if an older reader can safely ignore it, and drop it on rewriting.

use bytes::Bytes;

use crate::error::{Error, ErrorKind, Result};
use crate::store::{Node, Path};

const FORMAT: u8 = 1;

pub(crate) fn encode(record: &impl prost::Message) -> Bytes {
    let mut data = Vec::with_capacity(1 + record.encoded_len());
    data.push(FORMAT);
    record.encode_raw(&mut data);
    data.into()
}

pub(crate) fn decode<M: prost::Message + Default>(path: &Path, node: &Node) -> Result<M> {
    match node.data.first() {
        Some(&FORMAT) => M::decode(node.data.slice(1..)).map_err(|cause| unreadable(path, cause)),
        Some(format) => Err(unreadable(path, format_args!("it has format {format}, and this coordq reads {FORMAT}"))),
        None => Err(unreadable(path, "it is empty")),
    }
}

pub(crate) fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unreadable, format_args!("cannot read the node {path:?}: {cause}"))
}

/// For a node that others can do without: says that it is being left alone, and goes on.
pub(crate) fn or_report<T>(decoded: Result<T>) -> Option<T> {
    decoded.inspect_err(|error| tracing::warn!(%error, "leaving a node alone")).ok()
}
