//! Visitors post notes and read them back from replicas. Each sees its own note at once, and again
//! in a later request that carries a cookie. A health check gets past them all.
//!
//! `DATABASE_URL=postgres://.. REPLICA_URLS="postgres://.. postgres://.." cargo run --example replicas`
//!
//! It creates the table `example_notes`, and drops it at the end.

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use scopepool::postgres::Postgres;
use scopepool::{Error, Pool, Position, ReplicaState, elastic, urgent};
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const VISITORS: i32 = 32;
const NOTES_EACH: i32 = 5;

type Db = Pool<Postgres>;

struct Page {
    has_note: bool,
    is_from_replica: bool,
}

/// It takes the pool, and knows nothing of replicas.
async fn page(db: &Db, note: i32) -> Result<Page, Error> {
    let sql = "SELECT EXISTS (SELECT FROM example_notes WHERE id = $1), pg_is_in_recovery()";
    let row = db.query_one(sql, &[&note]).await?;
    Ok(Page { has_note: row.get(0), is_from_replica: row.get(1) })
}

/// Returns the page, and a cookie for the visitor's next request.
async fn post(db: &Db, note: i32) -> Result<(Page, Option<String>), Error> {
    db.execute("INSERT INTO example_notes VALUES ($1)", &[&note]).await?;
    let page = db.on_replica(page(db, note)).await?;
    Ok((page, db.position().await?.map(|position| position.to_string())))
}

async fn get(db: &Db, note: i32, cookie: Option<&str>) -> Result<Page, Error> {
    let position = cookie.map(str::parse::<Position>).transpose()?;
    db.with_position(position, db.on_replica(page(db, note))).await
}

/// Returns how many of its pages came from a replica.
async fn visit(db: Db, visitor: i32) -> anyhow::Result<usize> {
    let mut from_replicas = 0;
    for note in visitor * NOTES_EACH..(visitor + 1) * NOTES_EACH {
        let (first, cookie) = elastic(post(&db, note)).await?;
        sleep(Duration::from_millis(300)).await;
        let second = elastic(get(&db, note, cookie.as_deref())).await?;
        ensure!(first.has_note && second.has_note, "visitor {visitor} missed its own note");
        from_replicas += usize::from(first.is_from_replica) + usize::from(second.is_from_replica);
    }
    Ok(from_replicas)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let variable = |name| std::env::var(name).with_context(|| format!("{name} is not set"));
    let mut builder = Pool::builder(Postgres::from_url(&variable("DATABASE_URL")?)?);
    for url in variable("REPLICA_URLS")?.split_whitespace() {
        builder = builder.replica(Postgres::from_url(url)?);
    }
    let db = builder.name("notes").max_size(4).reserve(1).checkout_timeout(Duration::from_secs(30));
    let db = db.build()?;
    db.ready().await?;
    db.batch_execute("CREATE TABLE example_notes (id int PRIMARY KEY)").await?;
    let result = serve(&db).await;
    db.batch_execute("DROP TABLE example_notes").await?;
    db.close().await;
    result
}

async fn serve(db: &Db) -> anyhow::Result<()> {
    let visitors = (0..VISITORS).map(|visitor| tokio::spawn(visit(db.clone(), visitor)));
    let counts = try_join_all(visitors).await?.into_iter().sum::<anyhow::Result<usize>>()?;
    println!(
        "{} pages had their notes, and {counts} came from a replica",
        2 * VISITORS * NOTES_EACH
    );
    ensure!(counts > 0, "no replica has served a page");

    let crowd = try_join_all((0..3).map(|_| db.conn())).await?;
    let started = Instant::now();
    urgent(db.batch_execute("SELECT 1")).await?;
    println!("With the pool full, the health check took {:.1?}", started.elapsed());
    let ordinary = timeout(Duration::from_millis(100), db.conn()).await;
    ensure!(ordinary.is_err(), "ordinary work got the reserve");
    drop(crowd);

    print!("{}", db.snapshot());
    let is_down = |it: &scopepool::Status| it.replica == Some(ReplicaState::Down);
    ensure!(!db.replica_status().iter().any(is_down), "a replica is down");
    Ok(())
}
