//! How a message is shown, to people and as JSON.

use anstyle::Style;
use coordq::{MessageId, MessageInfo, State};
use serde_json::{Value, json};

use crate::output::stdout::Output;
use crate::output::text::{BAD, BOLD, DOUBTFUL, GOOD, PLAIN, moment, painted, printable};

pub fn show(message: MessageInfo, awaited: Vec<(MessageId, State)>, output: &mut Output) {
    let count = |count: u32| (count > 0).then(|| count.to_string());
    let facts = [
        ("cancelled", message.is_cancelled.then(|| "yes".to_owned())),
        ("progress", message.progress.as_ref().map(plain)),
        ("waits for", describe_wait(awaited)),
        ("parents", count(message.parents.len() as u32)),
        ("key", key_of(&message)),
        ("title", message.title),
        ("kind", message.kind),
        ("priority", Some(message.priority.to_string())),
        ("attempts", Some(message.attempts.to_string())),
        ("crashes", count(message.crashes)),
        ("published", Some(moment(message.published_at))),
        ("due", message.due_at.map(moment)),
        ("expires", message.expires_at.map(moment)),
        ("started", message.started_at.map(moment)),
        ("ended", message.ended_at.map(moment)),
        ("host", message.host),
        ("worker", message.worker),
        ("fields", (!message.fields.is_empty()).then(|| Value::from(message.fields).to_string())),
    ];
    let headers = message.headers.iter().map(|(name, value)| ("header", Some(format!("{name}={value}"))));
    output.line(format_args!("{:10} {}", "id", message.id));
    output.line(format_args!("{:10} {}", "state", painted(message.state, style(message.state))));
    for (name, value) in facts.into_iter().chain(headers).filter_map(|(name, value)| Some((name, value?))) {
        output.line(format_args!("{name:10} {}", printable(value.as_bytes(), "")));
    }
    let mut section = |heading: String, bytes: &[u8]| {
        output.line(format_args!("\n{}", painted(printable(heading.as_bytes(), ""), BOLD)));
        output.bytes(bytes, b"\n");
    };
    for error in &message.errors {
        section(format!("error at {} on {}:", moment(error.at), error.host), error.text.as_bytes());
    }
    for (name, bytes) in message.result.iter().map(|result| ("result", result)).chain([("payload", &message.payload)]) {
        section(format!("{name}, {} bytes:", bytes.len()), bytes);
    }
}

pub fn object(message: &MessageInfo) -> Value {
    json!(message)
}

/// Lists the first few awaited messages, with any dead messages first.
pub fn describe_wait(mut awaited: Vec<(MessageId, State)>) -> Option<String> {
    const SHOWN: usize = 3;
    awaited.sort_by_key(|&(_, state)| state != State::Dead);
    let more = awaited.len().checked_sub(SHOWN + 1).map(|more| format!("and {} more", more + 1));
    let shown = Vec::from_iter(awaited.iter().take(SHOWN).map(|(id, state)| format!("{id} ({state})")).chain(more));
    (!shown.is_empty()).then(|| shown.join(", "))
}

pub fn last_error(message: &MessageInfo) -> Option<&str> {
    message.errors.last().map(|error| error.text.as_str())
}

/// The message's key, marked "(blocked)" if this message blocks it.
pub fn key_of(message: &MessageInfo) -> Option<String> {
    message.key.as_ref().map(|key| format!("{key}{}", if message.blocks_key { " (blocked)" } else { "" }))
}

/// Formats a string without its quotes, and any other value as JSON.
pub fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub fn style(state: State) -> Style {
    match state {
        State::Running => GOOD,
        State::Retrying | State::Held => DOUBTFUL,
        State::Dead => BAD,
        _ => PLAIN,
    }
}
