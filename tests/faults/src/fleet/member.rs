//! A place in the fleet, which one process after another fills.

use std::{path::Path, process::Command};

use harness::{Cluster, Proxy};

use crate::{Options, journal::ProcessId};

pub struct Member {
    pub name: String,
    /// One for each node.
    pub proxies: Vec<Proxy>,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Publisher,
    /// The replica that no fault ends.
    Survivor,
    Replica,
}

impl Member {
    pub fn new(name: String, role: Role, cluster: &Cluster) -> Self {
        let proxies: Vec<_> = cluster.urls().iter().map(|url| Proxy::start(url)).collect();
        proxies.iter().for_each(|proxy| proxy.record(false));
        Self { name, proxies, role }
    }

    pub fn command(&self, id: ProcessId, folder: &Path, options: Options) -> Command {
        let urls: Vec<_> = self.proxies.iter().map(Proxy::url).collect();
        let mut command = Command::new(std::env::current_exe().expect("this program's path"));
        command
            .arg(format!("--seed={}", options.seed))
            .arg(format!("--messages={}", options.messages))
            .arg(format!("--faults={}", options.faults))
            .arg(format!("--replicas={}", options.replicas))
            .args(options.ack_on_receipt.then_some("--ack-on-receipt"))
            .args(options.partitions.then_some("--partitions"))
            .args(options.competing.then_some("--competing"))
            .arg(if self.role == Role::Publisher { "publisher" } else { "replica" })
            .args([&self.name, &id.to_string(), &urls.join(",")])
            .arg(folder)
            // A killer may dump core.
            .current_dir(folder);
        if self.role != Role::Replica {
            // These two are watched for leaks. Unless its threshold is fixed, glibc keeps the memory
            // of large bodies after they are freed, which would look like one.
            command.env("MALLOC_MMAP_THRESHOLD_", "131072");
        }
        command
    }
}
