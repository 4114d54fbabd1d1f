//! Whether memory, tasks, threads and descriptors level off.

use super::Check;
use crate::journal::{RESOURCES, Sample};

/// How far each may rise. Connections are opened at need, so one more can be open at any time.
const SLACK: Sample = [4096, 4, 1, 2];

/// Compares the last quarter of the run with its first half. A burst of calls in that half would
/// hide a leak of tasks, so its highest tenth is left out.
pub(super) fn check(processes: &[(&str, Vec<Sample>)]) -> Check {
    let mut lines =
        vec!["90th percentile of the first half -> median of the last quarter".to_owned()];
    let mut passed = true;
    for (name, samples) in processes {
        let (early, late) = (&samples[..samples.len() / 2], &samples[samples.len() * 3 / 4..]);
        let mut figures = Vec::new();
        for (index, unit) in RESOURCES.into_iter().enumerate() {
            let (high, usual) = (percentile(early, index, 90), percentile(late, index, 50));
            passed &= high > 0 && usual <= high + SLACK[index];
            figures.push(format!("{high} -> {usual} {unit}"));
        }
        lines.push(format!("{name}: {}", figures.join(", ")));
    }
    Check { name: "resources", passed, lines }
}

fn percentile(samples: &[Sample], resource: usize, percent: usize) -> u64 {
    let mut amounts: Vec<_> = samples.iter().map(|sample| sample[resource]).collect();
    amounts.sort_unstable();
    amounts.get(amounts.len() * percent / 100).copied().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rise_fails_and_an_early_one_passes() {
        let passes = |threads: fn(u64) -> u64| {
            check(&[("worker", (0..100).map(|time| [1, 1, threads(time), 1]).collect())]).passed
        };
        assert!(passes(|time| 5 + time.min(30)));
        assert!(!passes(|time| 5 + time / 10));
    }
}
