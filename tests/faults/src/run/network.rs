//! Faults between the fleet and the broker.

use std::time::Duration;

use fastrand::Rng;
use harness::Proxy;
use serde_json::Value;
use tokio::time::sleep;

use super::{HOLD, Run};
use crate::{
    journal::{Series, micros, now},
    programs::CONTAINER,
    quiet::QuietSender,
    record::Outage,
    traffic,
    wait::until,
};

/// The library's default, which the audit holds it to.
const HEARTBEAT: Duration = Duration::from_secs(15);

impl Run<'_> {
    pub(super) async fn cut_one(&mut self, rng: &mut Rng) -> Result<(), String> {
        let index =
            if rng.u8(..4) == 0 { self.fleet.publisher() } else { self.choose_replica(rng) };
        self.fleet.members[index].proxies.iter().for_each(Proxy::cut);
        self.until_reconnected(Some(index)).await
    }

    pub(super) async fn cut_all(&mut self, quiet: &QuietSender) -> Result<(), String> {
        self.proxies().for_each(Proxy::cut);
        quiet.send_now();
        self.until_reconnected(None).await
    }

    pub(super) async fn stall_briefly(&mut self, quiet: &QuietSender) -> Result<(), String> {
        let began = now();
        self.proxies().for_each(Proxy::stall);
        quiet.send_now();
        sleep(HOLD).await;
        self.proxies().for_each(Proxy::resume);
        self.record.outages.push(Outage { flow: None, span: began..now() });
        Ok(())
    }

    /// Leaves every connection half-open, so that only heartbeats can end it.
    pub(super) async fn stall_for_good(&mut self, quiet: &QuietSender) -> Result<(), String> {
        let stalled = self.consuming_connections().await;
        self.proxies().for_each(Proxy::stall);
        quiet.send_now();
        let began = now();
        self.record.outages.push(Outage { flow: None, span: began..began + micros(2 * HEARTBEAT) });
        sleep(2 * HEARTBEAT).await;
        // The broker needs up to three heartbeats. Until then, the stalled consumers keep their
        // messages and their places.
        until("the broker keeps the stalled connections", async || {
            !self.consuming_connections().await.iter().any(|id| stalled.contains(id))
        })
        .await?;
        let held = |queue| Outage { flow: Some(Series::calls(queue)), span: began..now() };
        self.record.outages.extend(traffic::held_by_one().map(held));
        self.until_reconnected(None).await
    }

    /// The broker's own ids for the connections on which the replicas consume.
    async fn consuming_connections(&self) -> Vec<Value> {
        let query = format!(
            r#"[list_to_binary(pid_to_list(Reader))
                || Reader <- rabbit_networking:connections(),
                   [{{_, Table}}] <- [catch rabbit_reader:info(Reader, [client_properties])],
                   is_list(Table),
                   {{<<"connection_name">>, _, Name}} <- Table,
                   binary:match(Name, <<"{CONTAINER}">>) =/= nomatch]"#
        );
        serde_json::from_value(self.cluster.node(0).eval(&query).await).expect("a list")
    }

    fn proxies(&self) -> impl Iterator<Item = &Proxy> {
        self.fleet.members.iter().flat_map(|member| &member.proxies)
    }
}
