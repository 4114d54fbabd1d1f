//! Who really handles each partition, by the journals of calls.

use std::{ops::Range, time::Duration};

use crate::{
    journal::{Attempt, ProcessId, Time, micros},
    partitions,
};

/// Shares count once they have held this long, which is longer than replicas take to notice a gap.
pub const STEADY: Time = micros(Duration::from_millis(1500));

/// A partition's latest calls, all in one process.
#[derive(Clone, Copy)]
struct Tenure {
    process: Option<ProcessId>,
    first: Time,
    last: Time,
}

/// Since when each partition has been handled by only one of the `live` replicas, in shares that
/// differ by at most one. Only calls within `span` count, and the shares must hold to its end.
pub fn even_since(
    calls: &[Attempt],
    span: &Range<Time>,
    live: &[ProcessId],
) -> Result<Time, String> {
    let mut calls: Vec<_> =
        calls.iter().filter(|call| span.start <= call.began && call.ended < span.end).collect();
    calls.sort_by_key(|call| call.began);
    let mut tenures = [None::<Tenure>; partitions::COUNT];
    for &Attempt { label, began, ended, process, .. } in calls {
        let tenure = &mut tenures[partitions::of(label.number)];
        let first = tenure.filter(|it| it.process == process).map_or(began, |it| it.first);
        *tenure = Some(Tenure { process, first, last: ended });
    }

    let (mut shares, mut since) = (vec![0_usize; live.len()], span.start);
    for (partition, tenure) in tenures.into_iter().enumerate() {
        let Some(tenure) = tenure.filter(|it| it.last + STEADY >= span.end) else {
            return Err(format!("partition {partition} is silent"));
        };
        let Some(owner) = live.iter().position(|&id| Some(id) == tenure.process) else {
            return Err(format!("partition {partition} is with a replica that should have ended"));
        };
        shares[owner] += 1;
        since = since.max(tenure.first);
    }
    if since + STEADY > span.end {
        return Err("partitions keep moving".to_owned());
    }
    if shares.iter().any(|most| shares.iter().any(|least| *most > least + 1)) {
        return Err(format!("processes {live:?} have {shares:?} partitions"));
    }
    Ok(since)
}
