//! Thirty ractor clerks share four connections, and sell twenty items. Each has the auditor record
//! its sale inside its own transaction, so a refused sale leaves no record.
//!
//! `cargo run --features ractor --example ractor`

use anyhow::{Result, anyhow, ensure};
use futures::future::try_join_all;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort, call};
use scopepool::Pool;
use scopepool::ractor::{ScopedActor, SendScoped};
use scopepool::sqlite::Sqlite;

const CLERKS: i64 = 30;
const STOCK: i64 = 20;

type Db = Pool<Sqlite>;

struct Clerk {
    id: i64,
    db: Db,
    auditor: ActorRef<Record>,
}

struct Sell(RpcReplyPort<Result<()>>);

#[ractor::actor(message = Sell)]
impl Clerk {
    async fn handle(
        &self,
        _: ActorRef<Sell>,
        Sell(reply): Sell,
        _: &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let sale = self.db.transaction(|| async {
            let recorded = self.auditor.call_scoped(|reply| Record { clerk: self.id, reply }, None);
            recorded.await?.success_or_else(|| anyhow!("the auditor gave no answer"))??;
            take_item(&self.db).await
        });
        Ok(reply.send(sale.await)?)
    }
}

struct Auditor {
    db: Db,
}

struct Record {
    clerk: i64,
    reply: RpcReplyPort<Result<()>>,
}

#[ractor::actor(message = Record)]
impl Auditor {
    async fn handle(
        &self,
        _: ActorRef<Record>,
        Record { clerk, reply }: Record,
        _: &mut (),
    ) -> Result<(), ActorProcessingErr> {
        Ok(reply.send(record(&self.db, clerk).await)?)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let db = Pool::builder(Sqlite::memory()).max_size(4).build()?;
    db.batch_execute("create table stock (items); create table audit (clerk)").await?;
    db.execute("insert into stock values (?1)", &[&STOCK]).await?;

    let (auditor, _) = Actor::spawn(None, ScopedActor::new(Auditor { db: db.clone() }), ()).await?;
    let sales = (0..CLERKS).map(|id| {
        let clerk = Clerk { id, db: db.clone(), auditor: auditor.clone() };
        async move {
            let (clerk, _) = Actor::spawn(None, ScopedActor::new(clerk), ()).await?;
            anyhow::Ok(call!(clerk, Sell)?)
        }
    });
    check(&db, &try_join_all(sales).await?).await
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
