//! Which faults a seed chooses, and when each is due.

use std::{iter::repeat_n, time::Duration};

use crate::Options;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    KillLeader,
    KillFollower,
    RestartNode,
    KillCluster,
    MemoryAlarm,
    CutOne,
    CutAll,
    ShortStall,
    SilentStall,
    KillWorker,
}

/// Each kind, how often it comes in a hundred faults, and the seconds that are planned for it.
const MIX: [(Kind, usize, u64); 10] = [
    (Kind::KillLeader, 10, 8),
    (Kind::KillFollower, 5, 7),
    (Kind::RestartNode, 7, 9),
    (Kind::KillCluster, 2, 12),
    (Kind::MemoryAlarm, 10, 4),
    (Kind::CutOne, 18, 2),
    (Kind::CutAll, 14, 2),
    (Kind::ShortStall, 10, 3),
    (Kind::SilentStall, 2, 38),
    (Kind::KillWorker, 22, 2),
];
pub const KINDS: usize = MIX.len();

/// Undisturbed traffic before the first fault.
pub const WARM_UP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub kind: Kind,
    /// Picks the node, queue or process.
    choice: u32,
    /// The next fault waits at least this long, so that the faults spread over all the traffic.
    pub slot: Duration,
}

impl Fault {
    pub fn pick(&self, among: usize) -> usize {
        self.choice as usize % among
    }
}

/// Every kind once, and then the rest of the mix, which is dealt like a deck of cards so that the
/// length of a run depends little on its seed.
pub fn plan(options: Options) -> Vec<Fault> {
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let mut faults = Vec::new();
    for round in 0.. {
        let copies = |count: usize| if round % 2 == 0 { 1 } else { count - 1 };
        let mut deck: Vec<_> = MIX
            .into_iter()
            .flat_map(|(kind, count, seconds)| repeat_n((kind, seconds), copies(count)))
            .map(|(kind, seconds)| Fault {
                kind,
                choice: rng.u32(..),
                slot: Duration::from_secs(seconds),
            })
            .collect();
        rng.shuffle(&mut deck);
        faults.extend(deck);
        if faults.len() >= options.faults.into() {
            break;
        }
    }
    faults.truncate(options.faults.into());
    faults
}

pub fn length(faults: &[Fault]) -> Duration {
    WARM_UP + faults.iter().map(|fault| fault.slot).sum::<Duration>()
}
