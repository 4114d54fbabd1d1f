//! The services' processes.

use std::{collections::HashMap, env, path::Path, process::Command};

use harness::{Child, Postgres, Rabbit};

use crate::{clients::Clients, plan::Replica, service::READY};

pub struct Replicas<'a> {
    pub rabbit: &'a Rabbit,
    pub postgres: &'a Postgres,
    pub clients: &'a Clients,
    pub logs: &'a Path,
    pub direct: bool,
    pub running: HashMap<Replica, Child>,
}

impl Replicas<'_> {
    pub async fn start(&mut self, replica: Replica) {
        let mut command = Command::new(env::current_exe().expect("this program's path"));
        command.args(self.direct.then_some("--direct")).args(["serve", replica.service.name()]);
        command.args([self.rabbit.url(), self.postgres.url_of(replica.service.name())]);
        let mut child = Child::spawn(command.arg(self.logs.join(format!("{replica}.log"))));
        if let Some((_, url)) = child.line_containing(READY).await.split_once(' ') {
            self.clients.add(replica, url.to_owned());
        }
        self.running.insert(replica, child);
    }

    pub fn kill(&mut self, replica: Replica) {
        self.take(replica).kill();
    }

    /// Stops each as a deploy would.
    pub async fn stop(mut self) {
        for replica in Replica::all() {
            let mut child = self.take(replica);
            child.terminate();
            let status = child.wait().await;
            assert!(status.success(), "{replica} stopped with {status}");
        }
    }

    /// A replica must outlive any outage of the servers.
    fn take(&mut self, replica: Replica) -> Child {
        self.clients.remove(replica);
        let mut child = self.running.remove(&replica).expect("a started replica");
        assert_eq!(child.status(), None, "{replica} ended by itself");
        child
    }
}
