//! The JSON fields that handlers and operators merge into a message.
//!
//! Stored fields may be nested thousands deep, and any code that walks a [`Value`] recurses. So fields are merged,
//! exported and imported as text.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::json_text;
use crate::base::{Error, ErrorKind, Result};

/// Fields are limited because they are part of the record, which every move copies and etcd loads for every listing.
const MAX_BYTES: usize = 16 * 1024;
/// serde_json reads 127 levels by default, and a line of `--json` output puts two levels around a field.
const MAX_DEPTH: usize = 125;
/// A value this deep can still be read, printed and dropped on a thread's stack of 2 MiB.
const MAX_READABLE_DEPTH: usize = 500;

/// Each field's name and JSON text.
pub(super) fn texts(stored: &str) -> BTreeMap<String, &str> {
    json_text::members(stored).ok().flatten().unwrap_or_default()
}

/// Parses stored fields. A field that no [`Value`] can hold is returned as a string that contains its JSON text.
pub(crate) fn parse(stored: &str) -> Map<String, Value> {
    let value_of = |json: &str| read(json).unwrap_or_else(|| json.into());
    texts(stored).into_iter().map(|(name, json)| (name, value_of(json))).collect()
}

fn read(json: &str) -> Option<Value> {
    let mut reader = serde_json::Deserializer::from_str(json);
    reader.disable_recursion_limit();
    (json_text::depth(json) <= MAX_READABLE_DEPTH).then(|| Value::deserialize(&mut reader).ok())?
}

pub(crate) fn to_object(fields: &impl Serialize) -> Result<Map<String, Value>> {
    match serde_json::to_value(fields) {
        Ok(Value::Object(fields)) => Ok(fields),
        Ok(_) => Err(Error::invalid("the fields to merge must be a JSON object")),
        Err(cause) => Err(Error::new(ErrorKind::Encode, format_args!("cannot write the fields as JSON: {cause}"))),
    }
}

/// Merges `fields` into the `stored` fields. Each new field replaces any stored field of the same name.
pub(crate) fn merge(stored: &str, fields: Map<String, Value>) -> Result<String> {
    let (mut merged, new) = (texts(stored), Vec::from_iter(fields.values().map(Value::to_string)));
    for (name, json) in fields.keys().zip(&new) {
        let depth = json_text::depth(json);
        if depth > MAX_DEPTH {
            let cause = format!("the field {name:?} is nested {depth} deep, over the limit of {MAX_DEPTH}");
            return Err(Error::new(ErrorKind::TooLarge, cause));
        }
        merged.insert(name.clone(), json);
    }
    to_stored(&merged)
}

/// The fields of an imported message, as they are to be stored.
pub(super) fn restore(json: &str) -> Result<String> {
    let invalid = |cause| Error::invalid(cause).during("fields");
    let compact = json_text::compact(json).map_err(invalid)?;
    let fields = json_text::members(&compact).map_err(invalid)?;
    to_stored(&fields.ok_or_else(|| Error::invalid("fields must be a JSON object"))?)
}

fn to_stored(fields: &BTreeMap<String, &str>) -> Result<String> {
    let text = if fields.is_empty() { String::new() } else { json_text::object(fields) };
    if text.len() > MAX_BYTES {
        let cause = format!("the message's fields would have {} bytes, over the limit of 16 KiB", text.len());
        return Err(Error::new(ErrorKind::TooLarge, cause));
    }
    Ok(text)
}
