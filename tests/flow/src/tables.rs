//! The services' tables, and plain SQL to read them.

use std::collections::HashMap;

use harness::Postgres;
use sqlx::{AssertSqlSafe, PgPool};

use crate::service::Service;

/// A table with a row for each time that a step took effect.
#[derive(Clone, Copy)]
pub struct Step {
    pub service: Service,
    pub table: &'static str,
}

pub const ORDERS: Step = Step { service: Service::Orders, table: "orders" };
pub const PAYMENTS: Step = Step { service: Service::Payments, table: "payments" };
pub const SHIPMENTS: Step = Step { service: Service::Shipping, table: "shipments" };
pub const COMPLETIONS: Step = Step { service: Service::Orders, table: "completions" };
pub const STEPS: [Step; 4] = [ORDERS, PAYMENTS, SHIPMENTS, COMPLETIONS];

/// No constraint, since one would hide a duplicate.
const COLUMNS: &str =
    "position BIGINT GENERATED ALWAYS AS IDENTITY, order_id BIGINT, customer BIGINT";
/// How the order service knows a request that it has already committed.
const REQUESTS: &str = "CREATE TABLE requests (id BIGINT PRIMARY KEY)";
/// An order draws its position as the last step of its commit.
const COMMIT_ORDER: &str = "
    CREATE FUNCTION committing() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off AS $$
    BEGIN UPDATE orders SET position = DEFAULT WHERE ctid = NEW.ctid; RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER committing AFTER INSERT ON orders INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION committing()";

#[derive(Clone, Copy)]
pub struct Row {
    pub order: i64,
    pub customer: i64,
}

/// A database for each service, so that only messages pass between them.
pub struct Tables(HashMap<Service, PgPool>);

impl Tables {
    pub async fn create(postgres: &Postgres) -> Self {
        let mut pools = HashMap::new();
        for service in Service::ALL {
            postgres.sql(&format!("CREATE DATABASE {}", service.name())).await;
            let pool = PgPool::connect(&postgres.url_of(service.name())).await;
            pools.insert(service, pool.expect("connect to PostgreSQL"));
        }
        let steps =
            STEPS.map(|step| (step.service, format!("CREATE TABLE {} ({COLUMNS})", step.table)));
        let more = [REQUESTS, COMMIT_ORDER].map(|sql| (Service::Orders, sql.to_owned()));
        for (service, sql) in steps.into_iter().chain(more) {
            sqlx::raw_sql(AssertSqlSafe(sql))
                .execute(&pools[&service])
                .await
                .expect("create a table");
        }
        Self(pools)
    }

    /// In the order in which they were written.
    pub async fn rows(&self, Step { service, table }: Step) -> Vec<Row> {
        let sql = format!("SELECT order_id, customer FROM {table} ORDER BY position");
        let rows = sqlx::query_as(AssertSqlSafe(sql)).fetch_all(&self.0[&service]).await;
        let rows = rows.expect("read a table").into_iter();
        rows.map(|(order, customer)| Row { order, customer }).collect()
    }

    pub async fn count(&self, service: Service, table: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {table}")));
        count.fetch_one(&self.0[&service]).await.expect("count a table")
    }

    /// The orders that are placed and not yet complete.
    pub async fn under_way(&self) -> i64 {
        let complete = self.count(COMPLETIONS.service, COMPLETIONS.table).await;
        self.count(ORDERS.service, ORDERS.table).await - complete
    }

    /// The rows of all steps.
    pub async fn recorded(&self) -> i64 {
        let mut rows = 0;
        for Step { service, table } in STEPS {
            rows += self.count(service, table).await;
        }
        rows
    }
}
