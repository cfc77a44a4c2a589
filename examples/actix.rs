//! Thirty actix clerks share four connections, and sell twenty items. Each has the auditor record
//! its sale inside its own transaction, so a refused sale leaves no record.
//!
//! `cargo run --features actix --example actix`

use actix::prelude::*;
use anyhow::{Result, ensure};
use futures::future::try_join_all;
use scopepool::actix::{SendScoped, accept_scoped};
use scopepool::sqlite::Sqlite;
use scopepool::{Pool, scoped};

const CLERKS: i64 = 30;
const STOCK: i64 = 20;

type Db = Pool<Sqlite>;

struct Clerk {
    id: i64,
    db: Db,
    auditor: Addr<Auditor>,
}

impl Actor for Clerk {
    type Context = Context<Self>;
}

struct Sell;

impl Message for Sell {
    type Result = Result<()>;
}

impl Handler<Sell> for Clerk {
    type Result = ResponseFuture<Result<()>>;

    #[scoped]
    fn handle(&mut self, _: Sell, _: &mut Context<Self>) -> Self::Result {
        let (clerk, db, auditor) = (self.id, self.db.clone(), self.auditor.clone());
        Box::pin(async move {
            db.transaction(|| async {
                auditor.send_scoped(Record { clerk }).await??;
                take_item(&db).await
            })
            .await
        })
    }
}

struct Auditor {
    db: Db,
}

impl Actor for Auditor {
    type Context = Context<Self>;
}

accept_scoped!(Auditor);

struct Record {
    clerk: i64,
}

impl Message for Record {
    type Result = Result<()>;
}

impl Handler<Record> for Auditor {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, Record { clerk }: Record, _: &mut Context<Self>) -> Self::Result {
        let db = self.db.clone();
        Box::pin(async move { record(&db, clerk).await })
    }
}

fn main() -> Result<()> {
    System::new().block_on(run())
}

async fn run() -> Result<()> {
    let db = Pool::builder(Sqlite::memory()).max_size(4).build()?;
    db.batch_execute("create table stock (items); create table audit (clerk)").await?;
    db.execute("insert into stock values (?1)", &[&STOCK]).await?;

    let auditor = Auditor { db: db.clone() }.start();
    let arbiters = [Arbiter::new(), Arbiter::new()];
    let sales = (0..CLERKS).zip(arbiters.iter().cycle()).map(|(id, arbiter)| {
        let clerk = Clerk { id, db: db.clone(), auditor: auditor.clone() };
        let clerk = Clerk::start_in_arbiter(&arbiter.handle(), |_| clerk);
        async move { clerk.send(Sell).await }
    });
    let sales = try_join_all(sales).await?;
    for arbiter in arbiters {
        arbiter.stop();
    }
    check(&db, &sales).await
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
