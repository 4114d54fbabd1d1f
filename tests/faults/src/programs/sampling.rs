//! Journals what this process holds.

use std::{fs, time::Duration};

use crate::journal::{Journal, Sample};

pub async fn keep_sampling(samples: Journal, peaks: Journal) {
    loop {
        samples.write(&sample());
        note_peak(&peaks);
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// The kernel keeps the peak, so a short one between two samples counts too.
pub fn note_peak(peaks: &Journal) {
    let [peak] = status(["VmHWM:"]);
    peaks.write(&peak);
}

fn sample() -> Sample {
    let [resident, threads] = status(["VmRSS:", "Threads:"]);
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let descriptors = fs::read_dir("/proc/self/fd").expect("list the descriptors").count();
    [resident, tasks as u64, threads, descriptors as u64]
}

fn status<const N: usize>(names: [&str; N]) -> [u64; N] {
    let status = fs::read_to_string("/proc/self/status").expect("read the status");
    let field = |name| status.split_once(name)?.1.split_whitespace().next()?.parse().ok();
    names.map(|name| field(name).expect("a number in the status"))
}
