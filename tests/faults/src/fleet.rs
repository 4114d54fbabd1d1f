//! The publisher and the workers, each of which reaches every node through a proxy of its own.

use std::{path::Path, process::Command};

use futures::future::select_all;
use harness::{Child, Cluster, Proxy};

use crate::{
    Options,
    journal::Series,
    programs::{READY, SLOW_CALL},
    traffic::{ORDERED, SHARED},
};

pub const PUBLISHER: &str = "publisher";
pub const WORKERS: [&str; 3] = ["worker-0", "worker-1", "worker-2"];
/// These are never killed, so that a leak has the whole run to show.
pub const SURVIVORS: [&str; 2] = [PUBLISHER, WORKERS[2]];

/// The journals that never fall silent while all is well, each with the queue that it depends on.
pub fn flows() -> Vec<(Series, &'static str)> {
    let mut flows = vec![
        (Series::sends(ORDERED), ORDERED),
        (Series::sends(SHARED), SHARED),
        (Series::calls(ORDERED), ORDERED),
    ];
    flows.extend(WORKERS.map(|worker| (Series::calls(SHARED).by(worker), SHARED)));
    flows
}

pub struct Member {
    pub name: &'static str,
    pub child: Child,
    pub proxies: Vec<Proxy>,
    command: Command,
}

impl Member {
    pub async fn start(
        name: &'static str,
        cluster: &Cluster,
        folder: &Path,
        options: Options,
    ) -> Self {
        let proxies: Vec<_> = cluster.urls().iter().map(|url| Proxy::start(url)).collect();
        proxies.iter().for_each(|proxy| proxy.record(false));
        let urls: Vec<_> = proxies.iter().map(Proxy::url).collect();
        let mut command = Command::new(std::env::current_exe().expect("this program's path"));
        command
            .arg(format!("--seed={}", options.seed))
            .arg(format!("--messages={}", options.messages))
            .arg(format!("--faults={}", options.faults))
            .args(options.ack_on_receipt.then_some("--ack-on-receipt"))
            .args([if name == PUBLISHER { "publisher" } else { "worker" }, name, &urls.join(",")])
            .arg(folder);
        let mut child = Child::spawn(&mut command);
        child.line_containing(READY).await;
        Self { name, child, proxies, command }
    }

    pub fn kill_and_replace(&mut self) {
        self.child.kill();
        self.child = Child::spawn(&mut self.command);
    }
}

/// Waits until a worker that may be killed begins a slow call, and returns it.
pub async fn next_busy(members: &mut [Member]) -> &mut Member {
    let mortal = members.iter_mut().filter(|member| !SURVIVORS.contains(&member.name));
    let calls = mortal.map(|member| {
        Box::pin(async move {
            member.child.lines_so_far();
            member.child.line_containing(SLOW_CALL).await;
            member
        })
    });
    select_all(calls).await.0
}
