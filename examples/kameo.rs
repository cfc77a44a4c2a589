//! Thirty kameo clerks share four connections, and sell twenty items. Each has the auditor record
//! its sale inside its own transaction, so a refused sale leaves no record.
//!
//! `cargo run --features kameo --example kameo`

use anyhow::{Result, anyhow, ensure};
use futures::future::join_all;
use kameo::error::Infallible;
use kameo::prelude::*;
use scopepool::kameo::scope_messages;
use scopepool::sqlite::Sqlite;
use scopepool::{Lent, Pool, lend};

const CLERKS: i64 = 30;
const STOCK: i64 = 20;

type Db = Pool<Sqlite>;

struct Clerk {
    id: i64,
    db: Db,
    auditor: ActorRef<Auditor>,
}

impl Actor for Clerk {
    type Args = Self;
    type Error = Infallible;

    scope_messages!();

    async fn on_start(clerk: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
        Ok(clerk)
    }
}

struct Sell;

impl Message<Sell> for Clerk {
    type Reply = Result<()>;

    async fn handle(&mut self, _: Sell, _: &mut Context<Self, Self::Reply>) -> Result<()> {
        let sale = self.db.transaction(|| async {
            self.auditor.ask(Record { clerk: self.id, lent: lend() }).await.map_err(flatten)?;
            take_item(&self.db).await
        });
        sale.await
    }
}

struct Auditor {
    db: Db,
}

impl Actor for Auditor {
    type Args = Self;
    type Error = Infallible;

    scope_messages!();

    async fn on_start(auditor: Self, _: ActorRef<Self>) -> Result<Self, Infallible> {
        Ok(auditor)
    }
}

struct Record {
    clerk: i64,
    lent: Lent,
}

impl Message<Record> for Auditor {
    type Reply = Result<()>;

    async fn handle(&mut self, message: Record, _: &mut Context<Self, Self::Reply>) -> Result<()> {
        message.lent.run(record(&self.db, message.clerk)).await
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let db = Pool::builder(Sqlite::memory()).max_size(4).build()?;
    db.batch_execute("create table stock (items); create table audit (clerk)").await?;
    db.execute("insert into stock values (?1)", &[&STOCK]).await?;

    let auditor = Auditor::spawn(Auditor { db: db.clone() });
    let sales = (0..CLERKS).map(|id| {
        let clerk = Clerk::spawn(Clerk { id, db: db.clone(), auditor: auditor.clone() });
        async move { clerk.ask(Sell).await.map_err(flatten) }
    });
    check(&db, &join_all(sales).await).await
}

fn flatten<M>(error: SendError<M, anyhow::Error>) -> anyhow::Error {
    match error {
        SendError::HandlerError(error) => error,
        undelivered => anyhow!("{undelivered}"),
    }
}

async fn take_item(db: &Db) -> Result<()> {
    let taken = db.execute("update stock set items = items - 1 where items > 0", &[]).await?;
    ensure!(taken == 1, "sold out");
    Ok(())
}

async fn record(db: &Db, clerk: i64) -> Result<()> {
    db.execute("insert into audit values (?1)", &[&clerk]).await?;
    Ok(())
}

async fn check(db: &Db, sales: &[Result<()>]) -> Result<()> {
    for refusal in sales.iter().filter_map(|sale| sale.as_ref().err()) {
        ensure!(refusal.to_string() == "sold out", "a sale failed: {refusal}");
    }
    let sold = sales.iter().filter(|sale| sale.is_ok()).count() as i64;
    let recorded: i64 = db.query_one("select count(*) from audit", &[]).await?.get(0)?;
    println!("{CLERKS} clerks sold {sold} items, and the auditor recorded {recorded}");
    ensure!(sold == STOCK && recorded == STOCK, "expected {STOCK} of each");
    Ok(())
}
