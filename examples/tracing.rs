//! One OpenTelemetry trace that covers a request, the message that it publishes, and that message's handler.
//!
//!     cargo run --example tracing [URL]

use std::collections::{BTreeMap, HashMap};

use coordq::{Client, Job, Propagator, Raw};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::prelude::*;

/// The `traceparent` and `tracestate` headers.
struct W3c;

impl Propagator for W3c {
    fn inject(&self, headers: &mut BTreeMap<String, String>) {
        let mut carrier = HashMap::new();
        TraceContextPropagator::new().inject_context(&Span::current().context(), &mut carrier);
        headers.extend(carrier);
    }

    fn extract(&self, headers: &BTreeMap<String, String>, span: &Span) {
        let carrier: HashMap<String, String> = headers.clone().into_iter().collect();
        // It fails only if the span is not being recorded.
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
}

fn trace_id() -> String {
    Span::current().context().span().span_context().trace_id().to_string()
}

#[tokio::main]
async fn main() -> coordq::Result<()> {
    // Give the provider an exporter to send the spans somewhere.
    let tracer = SdkTracerProvider::builder().build().tracer("example");
    tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer)).init();

    let client = Client::connect(std::env::args().nth(1).unwrap_or("memory://".into())).propagate(W3c).await?;
    let emails = client.raw_queue("tracing-example")?;
    let request = async {
        println!("published in trace {}", trace_id());
        emails.publish(trace_id()).await
    };
    request.instrument(tracing::info_span!("request")).await?;

    let handler = |job: Job<Raw>| async move {
        println!("handled in trace   {}", trace_id());
        assert_eq!(String::from_utf8_lossy(job.payload()), trace_id());
        Ok(())
    };
    assert_eq!(client.worker().handle(&emails, handler).run_one().await?.failed, 0);
    emails.destroy().await?;
    client.close().await
}
