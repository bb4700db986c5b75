//! Passing trace context to and from commands through environment variables.

use std::collections::BTreeMap;

use coordq::Propagator;

/// Each trace header, with the environment variable that carries it.
pub const TRACE_CONTEXT: [(&str, &str); 2] = [("traceparent", "TRACEPARENT"), ("tracestate", "TRACESTATE")];

/// A propagator that adds the trace context from this process's environment to each published message.
pub struct FromEnvironment(Vec<(String, String)>);

impl FromEnvironment {
    pub fn read() -> Self {
        let read = |(header, variable): (&str, _)| {
            Some((header.to_owned(), std::env::var(variable).ok().filter(|text| !text.is_empty())?))
        };
        Self(TRACE_CONTEXT.into_iter().filter_map(read).collect())
    }
}

impl Propagator for FromEnvironment {
    fn inject(&self, headers: &mut BTreeMap<String, String>) {
        headers.extend(self.0.iter().cloned());
    }

    /// Does nothing, because a command gets its message's trace context in its own environment.
    fn extract(&self, _: &BTreeMap<String, String>, _: &tracing::Span) {}
}
