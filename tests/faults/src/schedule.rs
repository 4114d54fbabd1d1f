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
    KillReplica,
    RollingDeploy,
    Pauses,
    Scaling,
    SlowCalls,
    LargeBodies,
    Killers,
}

/// Each kind, how often it comes in a hundred faults, and the seconds that are planned for it.
const MIX: [(Kind, usize, u64); 16] = [
    (Kind::KillLeader, 8, 8),
    (Kind::KillFollower, 4, 7),
    (Kind::RestartNode, 5, 9),
    (Kind::KillCluster, 2, 12),
    (Kind::MemoryAlarm, 6, 4),
    (Kind::CutOne, 12, 2),
    (Kind::CutAll, 10, 2),
    (Kind::ShortStall, 6, 3),
    (Kind::SilentStall, 2, 38),
    (Kind::KillReplica, 15, 2),
    (Kind::RollingDeploy, 8, 10),
    (Kind::Pauses, 7, 6),
    (Kind::Scaling, 5, 5),
    (Kind::SlowCalls, 4, 7),
    (Kind::LargeBodies, 2, 16),
    (Kind::Killers, 4, 10),
];
pub const KINDS: usize = MIX.len();

/// Undisturbed traffic before the first fault.
pub const WARM_UP: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault {
    pub kind: Kind,
    seed: u64,
    /// The next fault waits at least this long, so that the faults spread over all the traffic.
    pub slot: Duration,
}

impl Fault {
    /// Chooses its targets and intervals, whatever the faults before it have drawn.
    pub fn rng(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.seed)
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
                seed: rng.u64(..),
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
