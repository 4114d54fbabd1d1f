//! A formatting layer whose lines a test can read.

use std::io::Write;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{Layer, Registry, fmt::format::FmtSpan};

use crate::support::Seen;

#[derive(Clone)]
pub(super) struct Lines(Seen<String>);

impl Lines {
    pub(super) fn new() -> Self {
        Self(Seen::new())
    }

    pub(super) fn layer(&self, spans: FmtSpan) -> impl Layer<Registry> + use<> {
        let lines = self.clone();
        let layer = tracing_subscriber::fmt::layer().with_ansi(false).with_span_events(spans);
        layer.with_writer(move || lines.clone()).with_filter(LevelFilter::INFO)
    }

    /// The lines that hold `text`.
    pub(super) fn with(&self, text: &str) -> Vec<String> {
        self.0.all().into_iter().filter(|line| line.contains(text)).collect()
    }
}

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        self.0.push(String::from_utf8_lossy(line).into_owned());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
