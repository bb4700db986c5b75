//! The JSON fields that handlers and operators merge into a message.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::error::{Error, ErrorKind, Result};

/// They are part of the record, which every move copies and etcd loads for every listing.
const MAX_BYTES: usize = 16 * 1024;

pub(crate) fn parse(stored: &str) -> Map<String, Value> {
    serde_json::from_str(stored).unwrap_or_default()
}

pub(crate) fn to_object(fields: &impl Serialize) -> Result<Map<String, Value>> {
    match serde_json::to_value(fields) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err(Error::invalid("the fields to merge must be a JSON object")),
        Err(cause) => Err(Error::new(ErrorKind::Encode, format_args!("cannot write the fields as JSON: {cause}"))),
    }
}

/// Each of `fields` takes the place of a stored one of the same name.
pub(crate) fn merge(stored: &str, fields: Map<String, Value>) -> Result<String> {
    let mut merged = parse(stored);
    merged.extend(fields);
    let text = if merged.is_empty() { String::new() } else { Value::Object(merged).to_string() };
    if text.len() > MAX_BYTES {
        let cause = format!("the message's fields would have {} bytes, over the limit of 16 KiB", text.len());
        return Err(Error::new(ErrorKind::TooLarge, cause));
    }
    Ok(text)
}
