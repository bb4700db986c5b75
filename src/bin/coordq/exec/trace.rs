//! Trace context for commands, in their environment.

use std::collections::BTreeMap;

use coordq::Propagator;

/// Each header with the variable in which commands pass it on.
pub const TRACE_CONTEXT: [(&str, &str); 2] = [("traceparent", "TRACEPARENT"), ("tracestate", "TRACESTATE")];

/// Gives each publish the trace context that this process was started in.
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

    /// A command gets its message's context in its own environment.
    fn extract(&self, _: &BTreeMap<String, String>, _: &tracing::Span) {}
}
