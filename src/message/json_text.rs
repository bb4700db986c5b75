//! JSON as text, for values that are nested too deep to be walked by recursion.
//!
//! serde_json's `RawValue` does the same job, but enabling that feature reserves a key in every payload that a program
//! decodes.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;

/// The name and JSON text of each member of an object. `None` if the JSON is not an object.
pub(crate) fn members(json: &str) -> serde_json::Result<Option<BTreeMap<String, &str>>> {
    serde_json::from_str::<IgnoredAny>(json)?;
    let Some(inside) = json.trim_ascii().strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
        return Ok(None);
    };
    let ends = unquoted(inside).filter(|mark| mark.depth == 0 && matches!(mark.byte, b':' | b',')).map(|mark| mark.at);
    let (mut members, mut start, mut name) = (BTreeMap::new(), 0, None);
    for end in ends.chain([inside.len()]) {
        let part = inside[start..end].trim_ascii();
        match name.take() {
            Some(name) => drop(members.insert(serde_json::from_str(name)?, part)),
            None => name = Some(part),
        }
        start = end + 1;
    }
    Ok(Some(members))
}

pub(super) fn object(members: &BTreeMap<String, &str>) -> String {
    let member = |(name, json): (&String, &&str)| format!("{}:{json}", serde_json::Value::from(name.as_str()));
    format!("{{{}}}", Vec::from_iter(members.iter().map(member)).join(","))
}

/// How many arrays and objects enclose the most deeply nested value.
pub(super) fn depth(json: &str) -> usize {
    unquoted(json).map(|mark| mark.depth).max().unwrap_or(0)
}

/// Rewrites valid JSON without whitespace between its tokens, and without needless escapes.
pub(super) fn compact(json: &str) -> serde_json::Result<String> {
    let (mut text, mut start) = (String::new(), 0);
    for Mark { at, byte, .. } in unquoted(json) {
        match byte {
            b'"' => text += &serde_json::to_string(&serde_json::from_str::<String>(&json[start..=at])?)?,
            _ if byte.is_ascii_whitespace() => {}
            _ => text.push(byte.into()),
        }
        start = at + 1;
    }
    Ok(text)
}

/// A byte of JSON that is outside every string, or is the quote that ends a string.
struct Mark {
    at: usize,
    byte: u8,
    /// How many arrays and objects are open after this byte.
    depth: usize,
}

fn unquoted(json: &str) -> impl Iterator<Item = Mark> {
    let (mut is_quoted, mut is_escaped, mut depth) = (false, false, 0_usize);
    json.bytes().enumerate().filter_map(move |(at, byte)| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        match byte {
            _ if is_quoted => return None,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        Some(Mark { at, byte, depth })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_in_strings_is_only_text() {
        let json = r#" { "a:\\" : [1, {"b": ", ]\" "}] , "é":"\u007b" } "#;
        let found = members(json).unwrap().unwrap();
        assert_eq!(found["a:\\"], r#"[1, {"b": ", ]\" "}]"#);
        assert_eq!(compact(&object(&found)).unwrap(), r#"{"a:\\":[1,{"b":", ]\" "}],"é":"{"}"#);
        assert_eq!(depth(json), 3);
        assert_eq!(members("{ }").unwrap(), Some(BTreeMap::new()));
    }
}
