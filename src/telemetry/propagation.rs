//! All that names OpenTelemetry: W3C trace context in the `traceparent` and `tracestate` headers,
//! and attributes that are not `tracing` fields.

#[cfg(not(feature = "opentelemetry"))]
pub(crate) use self::off::{adopt, inject, set_attribute};
#[cfg(feature = "opentelemetry")]
pub(crate) use self::on::{adopt, inject, set_attribute};

#[cfg(not(feature = "opentelemetry"))]
mod off {
    use tracing::Span;

    use crate::message::Headers;

    pub(crate) fn inject(_: &Span, _: &mut Headers) {}

    pub(crate) fn adopt(_: &Span, _: &Headers) -> bool {
        false
    }

    pub(crate) fn set_attribute<T>(_: &Span, _: &'static str, _: T) {}
}

#[cfg(feature = "opentelemetry")]
mod on {
    use opentelemetry::{
        Context, Value,
        propagation::{Extractor, Injector, TextMapPropagator},
    };
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::message::Headers;

    struct Carrier<H>(H);

    impl Injector for Carrier<&mut Headers> {
        fn set(&mut self, name: &str, value: String) {
            if value.is_empty() {
                self.0.remove(name);
            } else {
                self.0.insert(name, value);
            }
        }
    }

    impl Extractor for Carrier<&Headers> {
        fn get(&self, name: &str) -> Option<&str> {
            self.0.get_str(name)
        }

        fn keys(&self) -> Vec<&str> {
            self.0.iter().map(|(name, _)| name).collect()
        }
    }

    /// Writes the context of `span` into the headers, or the current one if `span` is filtered out.
    pub(crate) fn inject(span: &Span, headers: &mut Headers) {
        let context = if span.is_disabled() { Span::current().context() } else { span.context() };
        TraceContextPropagator::new().inject_context(&context, &mut Carrier(headers));
    }

    /// Makes `span` a child of the context in the headers. Returns whether the application has an
    /// OpenTelemetry layer of our version.
    pub(crate) fn adopt(span: &Span, headers: &Headers) -> bool {
        let parent =
            TraceContextPropagator::new().extract_with_context(&Context::new(), &Carrier(headers));
        span.set_parent(parent).is_ok()
    }

    pub(crate) fn set_attribute(span: &Span, name: &'static str, value: impl Into<Value>) {
        span.set_attribute(name, value);
    }
}
