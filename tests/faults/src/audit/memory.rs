//! Whether any replica ever held too much.

use super::Check;

const LIMIT_KIB: u64 = 100 << 10;

/// Takes each replica's peak in KiB, over all its processes.
pub(super) fn check(peaks: &[(String, Option<u64>)]) -> Check {
    let mebibytes = |kib: u64| format!("{:.1} MiB", kib as f64 / 1024.0);
    let failure = |(name, peak): &(String, Option<u64>)| match *peak {
        None => Some(format!("{name} journalled no peak")),
        Some(peak) => (peak >= LIMIT_KIB).then(|| format!("{name} held {}", mebibytes(peak))),
    };
    let known = peaks.iter().filter_map(|&(_, peak)| peak);
    let [least, most, limit] = [known.clone().min(), known.max(), Some(LIMIT_KIB)]
        .map(|kib| mebibytes(kib.unwrap_or_default()));
    let figures = format!("the replicas' peaks run from {least} to {most} (limit {limit})");
    Check::new("memory", vec![figures], peaks.iter().filter_map(failure).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_replica_at_the_limit_or_unmeasured_fails() {
        let passes = |peak| check(&[("a".into(), Some(20_000)), ("b".into(), peak)]).passed;
        assert!(passes(Some(102_399)));
        assert!(!passes(Some(102_400)));
        assert!(!passes(None));
    }
}
