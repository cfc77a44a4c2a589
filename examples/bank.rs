//! Hundreds of tasks move money over four connections, and pass down nothing but the pool.
//!
//! It runs on a temporary SQLite file, or on PostgreSQL if `DATABASE_URL` is set. There it makes
//! the tables `scopepool_bank_accounts` and `scopepool_bank_transfers`, and drops them at the end.

use anyhow::{Result, bail, ensure};
use scopepool::driver::Transactional;
use scopepool::postgres::Postgres;
use scopepool::sqlite::Sqlite;
use scopepool::{Conn, Isolation, Pool, Retry, scoped};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

const TASKS: u64 = 200;
const TRANSFERS_EACH: usize = 5;
const CONNECTIONS: usize = 4;
const ACCOUNTS: i64 = 20;
const OPENING_BALANCE: i64 = 1000;

/// The little that differs between the two databases.
trait Bank: Transactional + Clone {
    /// Runs a statement, and returns the number in its first row, or 0.
    fn run(
        db: &Pool<Self>,
        sql: &str,
        params: [i64; 2],
    ) -> impl Future<Output = Result<i64>> + Send;
    fn batch(db: &Pool<Self>, sql: &str) -> impl Future<Output = Result<()>> + Send;
    /// Tells the pool's connections apart.
    fn connection_id(db: &Pool<Self>) -> impl Future<Output = Result<i64>> + Send;
}

impl Bank for Sqlite {
    async fn run(db: &Pool<Self>, sql: &str, [a, b]: [i64; 2]) -> Result<i64> {
        Ok(db.query_opt(sql, &[&a, &b]).await?.map_or(Ok(0), |row| row.get(0))?)
    }

    async fn batch(db: &Pool<Self>, sql: &str) -> Result<()> {
        Ok(db.batch_execute(sql).await?)
    }

    async fn connection_id(db: &Pool<Self>) -> Result<i64> {
        Ok(db.call(|raw| Ok(std::ptr::from_mut(raw).addr() as i64)).await?)
    }
}

impl Bank for Postgres {
    async fn run(db: &Pool<Self>, sql: &str, [a, b]: [i64; 2]) -> Result<i64> {
        Ok(db.query_opt(sql, &[&a, &b]).await?.map_or(0, |row| row.get(0)))
    }

    async fn batch(db: &Pool<Self>, sql: &str) -> Result<()> {
        Ok(db.batch_execute(sql).await?)
    }

    async fn connection_id(db: &Pool<Self>) -> Result<i64> {
        Ok(db.query_one("SELECT pg_backend_pid()::bigint", &[]).await?.get(0))
    }
}

#[scoped]
async fn adjust<D: Bank>(db: &Pool<D>, id: i64, cents: i64) -> Result<()> {
    D::run(db, "UPDATE scopepool_bank_accounts SET cents = cents + $1 WHERE id = $2", [cents, id])
        .await?;
    Ok(())
}

#[scoped]
async fn transfer<D: Bank>(
    db: &Pool<D>,
    from: i64,
    to: i64,
    cents: i64,
    halfway: impl Fn(),
) -> Result<()> {
    let serializable =
        db.transaction_with().isolation(Isolation::Serializable).retry(Retry::attempts(100));
    let body = || async {
        // In the order of the accounts, since PostgreSQL takes a second to notice a deadlock.
        let mut legs = [(from, -cents), (to, cents)];
        legs.sort();
        adjust(db, legs[0].0, legs[0].1).await?;
        halfway();
        adjust(db, legs[1].0, legs[1].1).await?;
        D::run(db, "INSERT INTO scopepool_bank_transfers VALUES ($1, $2)", [from, cents]).await?;
        Ok(())
    };
    serializable.run(body).await
}

struct Visit {
    waited: Duration,
    changed_threads: bool,
}

/// One task's work. Its scope owns one connection throughout, whichever thread polls it.
#[scoped]
async fn customer<D: Bank>(db: Pool<D>, seed: u64, halfway: impl Fn()) -> Result<Visit> {
    let asked = Instant::now();
    db.conn().await?;
    let (waited, first_thread) = (asked.elapsed(), thread::current().id());
    let connection = D::connection_id(&db).await?;
    let (mut random, mut changed_threads) = (fastrand::Rng::with_seed(seed), false);
    for _ in 0..TRANSFERS_EACH {
        transfer(
            &db,
            random.i64(0..ACCOUNTS),
            random.i64(0..ACCOUNTS),
            random.i64(1..50),
            &halfway,
        )
        .await?;
        changed_threads |= thread::current().id() != first_thread;
    }
    ensure!(D::connection_id(&db).await? == connection, "a task lost its connection");
    Ok(Visit { waited, changed_threads })
}

/// A mistake, on purpose: the handle outlives the task.
async fn careless<D: Bank>(db: Pool<D>, drawer: Arc<Mutex<Option<Conn<D>>>>) -> Result<()> {
    let conn = db.conn().await?;
    *drawer.lock().unwrap() = Some(conn);
    Ok(())
}

async fn serve_customers<D: Bank>(db: &Pool<D>) -> Result<()> {
    let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(7));
    let tasks = (0..TASKS).map(|seed| {
        // One in ten is aborted between a debit and its credit.
        let (is_doomed, halfway) = (random.u8(..10) == 0, Arc::new(tokio::sync::Notify::new()));
        let signal = halfway.clone();
        let task = scopepool::spawn(customer(db.clone(), seed, move || signal.notify_one()));
        let abort = task.abort_handle();
        if is_doomed {
            tokio::spawn(async move {
                halfway.notified().await;
                abort.abort();
            });
        }
        task
    });
    let (mut visits, mut aborted) = (Vec::new(), 0);
    for outcome in futures::future::join_all(tasks).await {
        match outcome {
            Ok(visit) => visits.push(visit?),
            Err(error) if error.is_cancelled() => aborted += 1,
            Err(error) => bail!(error),
        }
    }
    visits.sort_by_key(|visit| visit.waited);
    let moved = visits.iter().filter(|visit| visit.changed_threads).count();
    let (median, longest) = (visits[visits.len() / 2].waited, visits[visits.len() - 1].waited);
    println!("{TASKS} tasks on {CONNECTIONS} connections took {:.1?}", start.elapsed());
    println!("  {} finished, and {aborted} were aborted in mid-transfer", visits.len());
    println!("  {moved} changed threads, and each kept its connection");
    println!("  waits for a connection: median {median:.1?}, longest {longest:.1?}");
    println!("  {} serializable transactions were retried", db.status().retries);
    Ok(())
}

async fn run<D: Bank>(driver: D) -> Result<()> {
    // With the default timeout, so that a wrong address is reported soon.
    Pool::builder(driver.clone()).build()?.ready().await?;

    let (reporter, mut reports) = tokio::sync::mpsc::unbounded_channel();
    let db = Pool::builder(driver)
        .max_size(CONNECTIONS)
        .checkout_timeout(Duration::from_secs(120))
        .on_report(move |report| drop(reporter.send(report.clone())))
        .build()?;
    let drop_tables = "DROP TABLE IF EXISTS scopepool_bank_accounts; DROP TABLE IF EXISTS scopepool_bank_transfers";
    D::batch(&db, drop_tables).await?;
    D::batch(
        &db,
        "CREATE TABLE scopepool_bank_accounts (id BIGINT PRIMARY KEY, cents BIGINT NOT NULL)",
    )
    .await?;
    D::batch(
        &db,
        "CREATE TABLE scopepool_bank_transfers (payer BIGINT NOT NULL, cents BIGINT NOT NULL)",
    )
    .await?;
    for id in 0..ACCOUNTS {
        D::run(&db, "INSERT INTO scopepool_bank_accounts VALUES ($1, $2)", [id, OPENING_BALANCE])
            .await?;
    }

    serve_customers(&db).await?;

    let drawer = Arc::new(Mutex::new(None));
    scopepool::spawn(careless(db.clone(), drawer.clone())).await??;
    while let Some(report) = reports.recv().await {
        if report.kind == scopepool::ReportKind::TaskFinished {
            println!("the reaper says: {report}");
            break;
        }
    }

    let sum =
        "SELECT CAST(sum(cents) AS BIGINT) FROM scopepool_bank_accounts WHERE id BETWEEN $1 AND $2";
    let total = D::run(&db, sum, [0, ACCOUNTS]).await?;
    let count = "SELECT count(*) FROM scopepool_bank_transfers WHERE payer BETWEEN $1 AND $2";
    let transfers = D::run(&db, count, [0, ACCOUNTS]).await?;
    ensure!(total == ACCOUNTS * OPENING_BALANCE, "the books do not balance: the total is {total}");
    println!("the books balance: {total} cents before, and after {transfers} transfers");
    D::batch(&db, drop_tables).await?;
    db.close().await;
    Ok(())
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    match std::env::var("DATABASE_URL") {
        Ok(url) if !url.trim().is_empty() => run(Postgres::from_url(&url)?).await,
        _ => {
            let folder = tempfile::tempdir()?;
            run(Sqlite::file(folder.path().join("bank.db"))).await
        }
    }
}
