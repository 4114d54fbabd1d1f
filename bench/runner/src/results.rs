//! What was measured, and the statistics of it.

use std::time::Duration;

use contest::Report;
use serde::Serialize;

use crate::scenario::{Entry, Scenario};

/// One scenario's results.
#[derive(Debug, Serialize)]
pub struct Outcome {
    pub scenario: &'static str,
    pub title: String,
    pub ideal_rate: Option<f64>,
    pub rows: Vec<Row>,
}

/// One contestant's results.
#[derive(Debug, Serialize)]
pub struct Row {
    pub contestant: String,
    pub messages: u64,
    pub samples: Vec<Sample>,
    pub failure: Option<String>,
}

/// One run's results.
#[derive(Debug, Serialize)]
pub struct Sample {
    pub per_second: f64,
    cpu_us: f64,
    p50_us: Option<f64>,
    p99_us: Option<f64>,
    peak_mb: f64,
    written_per_second: Option<f64>,
    behind_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Metric {
    pub heading: &'static str,
    read: fn(&Sample) -> Option<f64>,
}

pub const RATE: Metric = Metric { heading: "messages/s", read: |sample| Some(sample.per_second) };
const CPU: Metric = Metric { heading: "CPU µs/message", read: |sample| Some(sample.cpu_us) };
const P50: Metric = Metric { heading: "p50 µs", read: |sample| sample.p50_us };
const P99: Metric = Metric { heading: "p99 µs", read: |sample| sample.p99_us };
const WRITTEN: Metric = Metric { heading: "written/s", read: |sample| sample.written_per_second };
const BEHIND: Metric = Metric { heading: "ms behind at the end", read: |sample| sample.behind_ms };
const MEMORY: Metric = Metric { heading: "peak MB", read: |sample| Some(sample.peak_mb) };

/// A metric over the rounds.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Outcome {
    pub fn new(scenario: &Scenario, rows: Vec<Row>) -> Self {
        Self {
            scenario: scenario.name,
            title: format!("{} ({})", scenario.title, scenario.server.describe()),
            ideal_rate: scenario.ideal_rate(),
            rows,
        }
    }

    /// The metrics worth showing, the most telling first.
    pub fn metrics(&self) -> &'static [Metric] {
        let has = |metric| self.rows.iter().any(|row| row.summary(metric).is_some());
        if has(P50) {
            &[P50, P99, CPU, MEMORY]
        } else if has(WRITTEN) {
            &[RATE, WRITTEN, BEHIND, CPU, MEMORY]
        } else {
            &[RATE, CPU, MEMORY]
        }
    }
}

impl Row {
    pub fn new(entry: &Entry) -> Self {
        Self { contestant: entry.name(), messages: entry.count, samples: Vec::new(), failure: None }
    }

    /// A contestant that failed once has no figures.
    pub fn summary(&self, metric: Metric) -> Option<Summary> {
        Summary::of(self.values(metric))
    }

    /// Its figure in each round, divided by that of `other` in the same round.
    pub fn ratio_to(&self, other: &Self, metric: Metric) -> Option<Summary> {
        Summary::of(self.values(metric).zip(other.values(metric)).map(|(own, other)| own / other))
    }

    fn values(&self, metric: Metric) -> impl Iterator<Item = f64> {
        self.samples.iter().filter(|_| self.failure.is_none()).filter_map(metric.read)
    }
}

impl Sample {
    pub fn new(report: Report, peak_kb: u64) -> Self {
        // The clocks start at the first message.
        Self::over(report.handled - 1, &report, peak_kb)
    }

    /// For clocks that started before the first message. `writing` is how much of that time the
    /// writers took.
    pub fn of_outbox(report: Report, writing: Option<Duration>, peak_kb: u64) -> Self {
        let wall = Duration::from_nanos(report.wall_ns);
        Self {
            written_per_second: writing.map(|took| report.handled as f64 / took.as_secs_f64()),
            behind_ms: writing.map(|took| wall.saturating_sub(took).as_secs_f64() * 1e3),
            ..Self::over(report.handled, &report, peak_kb)
        }
    }

    fn over(timed: u64, report: &Report, peak_kb: u64) -> Self {
        let timed = timed as f64;
        // The first tenth also waited for the contestant to finish starting.
        let steady = &report.latencies_us[report.latencies_us.len() / 10..];
        let latencies = sorted(steady.iter().map(|&latency| latency as f64));
        Self {
            per_second: timed * 1e9 / report.wall_ns as f64,
            cpu_us: report.cpu_ns as f64 / 1e3 / timed,
            p50_us: quantile(&latencies, 0.5),
            p99_us: quantile(&latencies, 0.99),
            peak_mb: peak_kb as f64 * 1024.0 / 1e6,
            written_per_second: None,
            behind_ms: None,
        }
    }
}

impl Summary {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let values = sorted(values);
        let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(&values, share));
        Some(Self { least: least?, median: median?, most: most? })
    }

    /// Half the range, as a share of the median.
    pub fn spread(self) -> f64 {
        (self.most - self.least) / 2.0 / self.median
    }
}

/// A figure with no more digits than it deserves.
pub fn figure(value: f64) -> String {
    match value {
        10_000.0.. => format!("{:.1}k", value / 1e3),
        100.0.. => format!("{value:.0}"),
        _ => format!("{value:.1}"),
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn quantile(sorted: &[f64], share: f64) -> Option<f64> {
    let place = sorted.len().checked_sub(1)? as f64 * share;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    Some(below + (above - below) * place.fract())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_median_lies_between_the_middle_values() {
        assert_eq!(quantile(&[], 0.5), None);
        assert_eq!(quantile(&[1.0, 2.0, 9.0], 0.5), Some(2.0));
        assert_eq!(quantile(&[1.0, 2.0, 4.0, 9.0], 0.5), Some(3.0));
    }
}
