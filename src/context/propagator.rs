//! Carrying a trace from a publish to its handler.

use std::collections::BTreeMap;

/// A hook that writes trace context into a message's headers and reads it back, so that one trace covers publishing and
/// handling. Pass your implementation to [`Connect::propagate`](crate::Connect::propagate). `examples/tracing.rs` has one
/// for OpenTelemetry.
pub trait Propagator: Send + Sync + 'static {
    /// Adds the current trace context to `headers`. This is called where the publish is made. Headers that are set on the
    /// publish itself take precedence.
    fn inject(&self, headers: &mut BTreeMap<String, String>);

    /// Makes a handler's `span` a child of the trace context in its message's `headers`. The span has not been entered
    /// yet.
    fn extract(&self, headers: &BTreeMap<String, String>, span: &tracing::Span);
}

impl std::fmt::Debug for dyn Propagator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Propagator")
    }
}
