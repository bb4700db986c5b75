//! The format of every node that holds a record: one byte for the format, then a Protocol Buffers message.
//!
//! A field may be added within a format only if an older reader can safely ignore the field, and can safely drop it when
//! rewriting the record.

use std::sync::Mutex;

use bytes::Bytes;

use crate::base::{BoundedCache, Error, ErrorKind, MutexExt, Result};
use crate::store::{Child, Node, Path};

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

/// Turns an error into `None` and a warning that the node is being left alone. This is for a node that other work can do
/// without.
pub(crate) fn or_report<T>(decoded: Result<T>) -> Option<T> {
    decoded.inspect_err(|error| warn_once("leaving a node alone", error)).ok()
}

/// Logs a warning unless the same warning has been logged before. This is for an error that recurs at every read.
pub(crate) fn warn_once(what: &str, error: &Error) {
    /// How many warnings are remembered. A warning that has been forgotten may be logged again.
    const REMEMBERED: usize = 1000;
    static REPORTED: Mutex<BoundedCache<String, ()>> = Mutex::new(BoundedCache::new(REMEMBERED));
    let is_new = REPORTED.locked().insert(format!("{what}: {error}"), ()).is_none();
    if is_new {
        tracing::warn!(%error, "{what}");
    }
}

/// Returns `parsed`, which is the result of parsing the `name` of a node in `dir`. Reports the node if `parsed` is
/// `None`.
pub(crate) fn recognised<T>(dir: &Path, name: &str, parsed: Option<T>) -> Option<T> {
    parsed.or_else(|| or_report(Err(unreadable(&dir.join(name), "coordq makes no node of that name"))))
}

/// Parses the names in a listing of `dir`, and reports each name that `parse` does not recognise.
pub(crate) fn parse_names<T>(dir: &Path, listing: &[Child], parse: impl Fn(&str) -> Option<T>) -> Vec<T> {
    listing.iter().filter_map(|child| recognised(dir, &child.name, parse(&child.name))).collect()
}

/// Turns an `Unreadable` error into `None` and a warning, so that one damaged item does not keep the others from being
/// read. Other errors are returned.
pub(crate) fn unless_unreadable<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::Unreadable => Err(error),
        outcome => Ok(or_report(outcome)),
    }
}
