//! The variants that switch telemetry on. Nothing is exported, so only the recording is timed.

use anyhow::Result;
use metrics_exporter_prometheus::PrometheusBuilder;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing_subscriber::{layer::SubscriberExt, util::SubscriberInitExt};

/// Returns whether the variant is one of these.
pub fn install(variant: &str) -> Result<bool> {
    match variant {
        "metrics" => drop(PrometheusBuilder::new().install_recorder()?),
        "tracing" => tracing_subscriber::fmt().with_writer(std::io::stderr).finish().try_init()?,
        "opentelemetry" => {
            let tracer = SdkTracerProvider::builder().build().tracer("bench");
            let layer = tracing_opentelemetry::layer().with_tracer(tracer);
            tracing_subscriber::registry().with(layer).try_init()?;
        }
        "no-telemetry" => {}
        _ => return Ok(false),
    }
    Ok(true)
}
