//! Carrying a trace from a publish to its handler.

use std::collections::BTreeMap;

/// Puts trace context in messages' headers and takes it out again, so that one trace covers publishing and handling. Give
/// one to [`Connect::propagate`](crate::Connect::propagate). `examples/tracing.rs` has one for OpenTelemetry.
pub trait Propagator: Send + Sync + 'static {
    /// Adds the present context. It is called where a publish is made, whose own headers take precedence.
    fn inject(&self, headers: &mut BTreeMap<String, String>);

    /// Makes a handler's span, which has not yet been entered, a child of the context in its message's headers.
    fn extract(&self, headers: &BTreeMap<String, String>, span: &tracing::Span);
}

impl std::fmt::Debug for dyn Propagator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Propagator")
    }
}
