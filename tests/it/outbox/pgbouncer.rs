//! Behind a pooler that gives each transaction another session.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    process::Command,
};

use futures::future::join_all;
use harness::{Child, Postgres, eventually};
use rabbit_listener::outbox::{Outbox, sqlx};
use sqlx::postgres::PgConnectOptions;

use super::rig::*;
use crate::support::ms;

#[tokio::test]
#[ignore = "needs `pgbouncer` on the path; `.ci/run` runs it"]
async fn writers_and_relays_work_behind_pgbouncer_in_transaction_mode() {
    let (server, folder) = (Postgres::shared().await, tempfile::tempdir().unwrap());
    let direct: PgConnectOptions = server.url().parse().unwrap();
    // `DISCARD ALL` after each transaction ends whatever would depend on a session.
    let settings = format!(
        "[databases]\n* = host=127.0.0.1 port={} user=postgres password=postgres\n\
         [pgbouncer]\nunix_socket_dir = {}\nlisten_port = {0}\nauth_type = any\n\
         pool_mode = transaction\ndefault_pool_size = 3\nserver_reset_query_always = 1\n\
         ignore_startup_parameters = extra_float_digits\n",
        direct.get_port(),
        folder.path().display(),
    );
    let file = folder.path().join("pgbouncer.ini");
    fs::write(&file, settings).unwrap();
    let mut command = Command::new("pgbouncer");
    // It refuses to run as root.
    if fs::metadata(&file).unwrap().uid() == 0 {
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o1777)).unwrap();
        command.args(["--user", "nobody"]);
    }
    let _pooler = Child::spawn(command.arg("--quiet").arg(file));
    let pool =
        sqlx::PgPool::connect_lazy_with(direct.socket(folder.path()).statement_cache_capacity(0));
    eventually("it listens", || async { pool.acquire().await.is_ok() }).await;

    let rig = Rig::on(pool.clone(), Box::new(server)).await;
    let relays = [rig.relay().await, Outbox::new(pool).relay(&rig.broker).start().await.unwrap()];
    let write = async |key: usize| {
        for number in 0..20 {
            rig.commit(q(), [keyed(key, number)]).await;
        }
        let mut tx = rig.pool.begin().await.unwrap();
        let never = rig.outbox.send_after(&mut tx, ms(0), q(), keyed(key, 99)).await.unwrap();
        assert!(rig.outbox.cancel(&mut tx, &never).await.unwrap());
        rig.outbox.send_after(&mut tx, ms(50), q(), keyed(key, 20)).await.unwrap();
        tx.commit().await.unwrap();
    };
    join_all((0..8).map(write)).await;

    assert_eq!(rig.assert_in_order(8 * 21).await, 0);
    assert!(relays.iter().all(|relay| relay.health().last_error.is_none()), "{relays:?}");
}
