//! A shop for several tenants, under PostgreSQL's row-level security. Each order asks the stock actor
//! inside its transaction, and tells the mail actor after it. The shop takes orders while it kills its
//! own backends, audits its books, and ends.
//!
//! `DATABASE_URL=postgres://.. cargo run --features kameo,postgres --example kameo`
//!
//! The login must be allowed to create a schema and a role. Both are dropped at the end. No query of a
//! handler names a tenant, and no message has a field for the pool's sake.

use anyhow::{Context as _, Result, anyhow, ensure};
use futures::{StreamExt, stream};
use kameo::error::{Infallible, SendError};
use kameo::prelude::*;
use scopepool::kameo::{SendScoped, accept_scoped, scope_messages};
use scopepool::postgres::Postgres;
use scopepool::{Error, Pool, Session};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

const TENANTS: [&str; 3] = ["acme", "globex", "o'reilly"];
const ITEMS: i32 = 5;
/// Of each item, for each tenant. There are more orders than that.
const STOCK: i32 = 30;
const ORDERS: i32 = 600;

/// That of the schema, of the role and of the application.
static NAME: LazyLock<String> = LazyLock::new(|| format!("scopepool_shop_{}", std::process::id()));

type Db = Pool<Postgres>;

macro_rules! actor {
    ($name:ident) => {
        struct $name(Db);

        impl Actor for $name {
            type Args = Db;
            type Error = Infallible;

            scope_messages!();

            async fn on_start(db: Db, _: ActorRef<Self>) -> Result<Self, Infallible> {
                Ok(Self(db))
            }
        }

        accept_scoped!($name);
    };
}

actor!(Stock);
actor!(Mail);

struct Take(i32);

impl Message<Take> for Stock {
    type Reply = Result<bool, Error>;

    async fn handle(
        &mut self,
        Take(item): Take,
        _: &mut Context<Self, Self::Reply>,
    ) -> Self::Reply {
        let take = "UPDATE stock SET count = count - 1 WHERE item = $1 AND count > 0";
        Ok(self.0.execute(take, &[&item]).await? == 1)
    }
}

struct Confirm(i32);

impl Message<Confirm> for Mail {
    type Reply = Result<u64, Error>;

    async fn handle(
        &mut self,
        Confirm(order): Confirm,
        _: &mut Context<Self, Self::Reply>,
    ) -> Self::Reply {
        let send = "INSERT INTO mails (id) VALUES ($1) ON CONFLICT DO NOTHING";
        self.0.idempotent(|| async { self.0.execute(send, &[&order]).await }).await
    }
}

struct Shop {
    db: Db,
    stock: ActorRef<Stock>,
    mail: ActorRef<Mail>,
}

enum Refusal {
    SoldOut,
    Failed(anyhow::Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error.into())
    }
}

impl Shop {
    /// Says whether the item was there. If its backend is killed, it runs again and asks again.
    async fn order(&self, id: i32) -> Result<bool> {
        let item = id / TENANTS.len() as i32 % ITEMS;
        let place = || async {
            self.db.execute("INSERT INTO orders (id, item) VALUES ($1, $2)", &[&id, &item]).await?;
            match self.stock.ask_scoped(Take(item)).await {
                Ok(true) => Ok(()),
                Ok(false) => Err(Refusal::SoldOut),
                Err(SendError::HandlerError(error)) => Err(error.into()),
                Err(error) => Err(Refusal::Failed(anyhow!("{error}"))),
            }
        };
        match self.db.transaction_with().exactly_once().run(place).await {
            Ok(()) => self
                .mail
                .tell_scoped(Confirm(id))
                .await
                .map(|()| true)
                .map_err(|it| anyhow!("{it}")),
            Err(Refusal::SoldOut) => Ok(false),
            Err(Refusal::Failed(error)) => Err(error),
        }
    }
}

/// Kills the shop's backends, five times over. Returns how many it hit.
async fn kill_backends(admin: &Db) -> Result<usize, Error> {
    let kill = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1";
    let mut killed = 0;
    for _ in 0..5 {
        tokio::time::sleep(Duration::from_millis(120)).await;
        killed += admin.query(kill, &[&*NAME]).await?.len();
    }
    Ok(killed)
}

async fn audit(admin: &Db, sold: i64) -> Result<()> {
    let name = &*NAME;
    let count = async |rows: String| {
        Ok::<i64, Error>(
            admin.query_one(&format!("SELECT count(*) FROM {rows}"), &[]).await?.get(0),
        )
    };
    ensure!(
        count(format!("{name}.orders")).await? == sold,
        "the orders are not those that were confirmed"
    );
    let unbalanced = format!(
        "{name}.stock WHERE count + (SELECT count(*) FROM {name}.orders \
         WHERE (tenant, item) = (stock.tenant, stock.item)) <> {STOCK}"
    );
    ensure!(count(unbalanced).await? == 0, "some stock has gone without an order");
    let unmatched = format!(
        "{name}.orders FULL JOIN {name}.mails USING (id, tenant) WHERE orders.id IS NULL OR mails.id IS NULL"
    );
    ensure!(count(unmatched).await? == 0, "a mail is missing, or has gone to another tenant");
    ensure!(sold == i64::from(TENANTS.len() as i32 * ITEMS * STOCK), "only {sold} were sold");
    Ok(())
}

async fn trade(url: &str, admin: &Db) -> Result<()> {
    let db = Pool::builder(Postgres::from_url(url)?).max_size(8).build()?;
    let shop = Shop { stock: Stock::spawn(db.clone()), mail: Mail::spawn(db.clone()), db };
    let order = |id: i32| {
        let session = Session::new().set("app.tenant", TENANTS[id as usize % TENANTS.len()]);
        let session =
            session.role(&*NAME).set("search_path", &*NAME).set("application_name", &*NAME);
        shop.db.with_session(session, shop.order(id))
    };
    let started = Instant::now();
    let orders = stream::iter(0..ORDERS).map(order).buffer_unordered(32).collect::<Vec<_>>();
    let (orders, killed) = tokio::join!(orders, kill_backends(admin));
    let sold = orders.into_iter().map(|it| it.map(i64::from)).sum::<Result<i64>>()?;
    shop.mail.stop_gracefully().await?;
    shop.mail.wait_for_shutdown().await;
    let (took, killed, retries) = (started.elapsed(), killed?, shop.db.status().retries);
    shop.db.close().await;
    audit(admin, sold).await?;
    println!("{ORDERS} orders in {took:.1?}, with {killed} backends killed and {retries} retries");
    println!("{sold} were sold, each with its stock and its mail, and all as their own tenants");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let url = std::env::var("DATABASE_URL").context("set DATABASE_URL to a PostgreSQL server")?;
    let admin = Pool::builder(Postgres::from_url(&url)?).max_size(1).build()?;
    let name = &*NAME;
    let tables = [
        ("stock", "item int, count int"),
        ("orders", "id int PRIMARY KEY, item int"),
        ("mails", "id int PRIMARY KEY"),
    ];
    let tables = tables.map(|(table, columns)| {
        format!(
            "CREATE TABLE {name}.{table} ({columns}, tenant text DEFAULT current_setting('app.tenant'));
             ALTER TABLE {name}.{table} ENABLE ROW LEVEL SECURITY;
             CREATE POLICY own ON {name}.{table} USING (tenant = current_setting('app.tenant'));
             GRANT SELECT, INSERT, UPDATE ON {name}.{table} TO {name};"
        )
    });
    let schema = format!(
        "CREATE ROLE {name}; GRANT {name} TO CURRENT_USER; CREATE SCHEMA {name}; GRANT USAGE ON SCHEMA {name} TO {name}; {}",
        tables.concat()
    );
    let fill = format!(
        "INSERT INTO {name}.stock SELECT item, $2, unnest($1::text[]) FROM generate_series(0, $3 - 1) item"
    );
    let set_up = || async {
        admin.batch_execute(&schema).await?;
        admin.execute(&fill, &[&&TENANTS[..], &STOCK, &ITEMS]).await
    };
    admin.transaction(set_up).await?;
    let outcome = trade(&url, &admin).await;
    admin.batch_execute(&format!("DROP SCHEMA {name} CASCADE; DROP ROLE {name}")).await?;
    outcome
}
