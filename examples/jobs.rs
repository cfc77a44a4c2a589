//! A job queue: workers that a listener wakes, and an outbox that one leader relays. It runs a fixed
//! number of jobs, checks that each ran exactly once, and ends. Restart the server meanwhile.
//!
//! `DATABASE_URL=postgres://.. cargo run --example jobs`
//!
//! With `--expect-restart` it holds its last job back until the server has restarted, and fails
//! unless jobs ran both before and after. The login must be allowed to create a schema, which is
//! dropped at the end.

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use scopepool::ErrorKind::{Disconnected, OutcomeUnknown, Unreachable};
use scopepool::postgres::Postgres;
use scopepool::{Error, Pool};
use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const JOBS: i32 = 400;
const WORKERS: usize = 4;
const CANDIDATES: usize = 2;
const CHANNEL: &str = "jobs_example";
const RELAY_LOCK: i64 = 0x6a6f_6273;
/// A new leader waits this long, by when the last has stopped.
const HANDOVER: Duration = Duration::from_secs(2);
/// Nothing announces a job that comes free because another process died with it in hand.
const SWEEP: Duration = Duration::from_secs(30);
const BRIEFLY: Duration = Duration::from_millis(5);
const PATIENCE: Duration = Duration::from_secs(120);

/// `runs` has no key, so that a job which ran twice would show.
const SCHEMA: &str = "
    CREATE SCHEMA jobs_example;
    CREATE TABLE jobs_example.jobs (id int PRIMARY KEY, done bool NOT NULL DEFAULT false);
    CREATE TABLE jobs_example.runs (job int NOT NULL, server_started timestamptz NOT NULL);
    CREATE TABLE jobs_example.outbox (job int NOT NULL)";

type Db = Pool<Postgres>;

/// Stands for another system. It may get a message twice, and knows it by its id.
#[derive(Default)]
struct Broker {
    messages: Mutex<HashSet<i32>>,
    /// A relay holds this for its whole term, so that a second one would be found out.
    relay: tokio::sync::Mutex<()>,
}

/// The notification is sent only if the job is committed, and running this twice adds one job.
async fn enqueue(db: &Db, id: i32) -> Result<(), Error> {
    let sql = "WITH added AS (INSERT INTO jobs_example.jobs VALUES ($1) ON CONFLICT DO NOTHING) \
               SELECT pg_notify($2, '')";
    db.idempotent(|| async { db.execute(sql, &[&id, &CHANNEL]).await }).await.map(drop)
}

/// Taking the job, its effect and its message commit together or not at all.
async fn run_a_job(db: &Db) -> Result<bool, Error> {
    db.transaction(|| async {
        let take = "UPDATE jobs_example.jobs SET done = true WHERE id = (SELECT id \
                    FROM jobs_example.jobs WHERE NOT done ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED) \
                    RETURNING id";
        let Some(job) = db.query_opt(take, &[]).await? else { return Ok(false) };
        let id: i32 = job.get(0);
        let effect = "INSERT INTO jobs_example.runs VALUES ($1, pg_postmaster_start_time())";
        db.execute(effect, &[&id]).await?;
        sleep(BRIEFLY).await;
        db.execute("INSERT INTO jobs_example.outbox VALUES ($1)", &[&id]).await?;
        db.execute("SELECT pg_notify($1, '')", &[&CHANNEL]).await?;
        Ok(true)
    })
    .await
}

/// A message is deleted only after the broker has it, so a failure in between sends it again.
async fn relay_a_batch(db: &Db, broker: &Broker) -> Result<bool, Error> {
    let rows = db.query("SELECT job FROM jobs_example.outbox ORDER BY job LIMIT 50", &[]).await?;
    let jobs: Vec<i32> = rows.iter().map(|row| row.get(0)).collect();
    broker.messages.lock().unwrap().extend(&jobs);
    Ok(db.execute("DELETE FROM jobs_example.outbox WHERE job = ANY ($1)", &[&jobs]).await? > 0)
}

/// Repeats `step` while it finds work, and then sleeps until the bell rings.
async fn serve(
    mut bell: watch::Receiver<()>,
    step: impl AsyncFn() -> Result<bool, Error>,
) -> anyhow::Result<Infallible> {
    loop {
        match step().await {
            Ok(true) => {}
            Ok(false) => _ = timeout(SWEEP, bell.changed()).await,
            // Even if the outcome is unknown, the tables say what is left to do.
            Err(error) if matches!(error.kind(), Disconnected | OutcomeUnknown | Unreachable) => {
                println!("Trying again: {error}");
            }
            Err(error) => return Err(error.into()),
        }
    }
}

async fn stand_for_leader(
    db: &Db,
    broker: &Broker,
    bell: watch::Receiver<()>,
    number: usize,
) -> anyhow::Result<Infallible> {
    loop {
        let lock = db.advisory_lock(RELAY_LOCK).timeout(HANDOVER).acquire().await?;
        println!("Candidate {number} leads");
        let _term = broker.relay.try_lock().context("two candidates lead at once")?;
        tokio::select! {
            biased;
            reason = lock.lost() => println!("Candidate {number} stops: {reason}"),
            failure = serve(bell.clone(), async || relay_a_batch(db, broker).await) => return failure,
        }
    }
}

/// A notification and a report of missed ones mean the same here: look at the tables.
async fn service(db: &Db, broker: &Broker) -> anyhow::Result<Infallible> {
    let mut listener = db.listener().listen([CHANNEL]).await?;
    let (ring, bell) = watch::channel(());
    let listen = async {
        while listener.recv().await.is_some() {
            ring.send_replace(());
        }
        anyhow::Result::<Infallible>::Err(anyhow::anyhow!("the pool has closed"))
    };
    let workers = (0..WORKERS).map(|_| serve(bell.clone(), async || run_a_job(db).await));
    let candidates = (0..CANDIDATES).map(|n| stand_for_leader(db, broker, bell.clone(), n));
    Ok(tokio::try_join!(listen, try_join_all(workers), try_join_all(candidates))?.0)
}

async fn until(db: &Db, condition: &str) -> Result<(), Error> {
    let sql = format!("SELECT {condition}");
    while !db.idempotent(|| db.query_one(&sql, &[])).await?.get::<_, bool>(0) {
        sleep(BRIEFLY * 10).await;
    }
    Ok(())
}

async fn load(db: &Db, expects_restart: bool) -> Result<(), Error> {
    for id in 1..=JOBS {
        if id == JOBS / 4 {
            until(db, "EXISTS (SELECT FROM jobs_example.runs)").await?;
            println!("The jobs are under way");
        } else if id == JOBS && expects_restart {
            let restarted =
                "min(server_started) < pg_postmaster_start_time() FROM jobs_example.runs";
            until(db, restarted).await?;
        }
        enqueue(db, id).await?;
        sleep(BRIEFLY).await;
    }
    let drained = "NOT EXISTS (SELECT FROM jobs_example.jobs WHERE NOT done) \
                   AND NOT EXISTS (SELECT FROM jobs_example.outbox)";
    until(db, drained).await
}

async fn audit(db: &Db, broker: &Broker, expects_restart: bool) -> anyhow::Result<()> {
    let rows = db.query("SELECT job FROM jobs_example.runs ORDER BY job", &[]).await?;
    let runs = rows.iter().map(|row| row.get::<_, i32>(0));
    ensure!(runs.eq(1..=JOBS), "not every job ran exactly once: {} runs of {JOBS}", rows.len());
    let is_relayed = *broker.messages.lock().unwrap() == (1..=JOBS).collect();
    ensure!(is_relayed, "the broker did not get a message for each job");

    let sql =
        "SELECT count(*) FROM jobs_example.runs GROUP BY server_started ORDER BY server_started";
    let by_start: Vec<i64> = db.query(sql, &[]).await?.iter().map(|row| row.get(0)).collect();
    ensure!(by_start.len() > 1 || !expects_restart, "the server did not restart between jobs");
    println!("Each of {JOBS} jobs ran once and was relayed. By start of the server: {by_start:?}");
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let expects_restart = std::env::args().any(|argument| argument == "--expect-restart");
    let db = Pool::builder(Postgres::from_env()?).checkout_timeout(PATIENCE / 4).build()?;
    let broker = Broker::default();
    db.batch_execute(SCHEMA).await?;

    let run = async {
        tokio::select! {
            failure = service(&db, &broker) => match failure? {},
            loaded = timeout(PATIENCE, load(&db, expects_restart)) => loaded.context("the jobs did not end")??,
        }
        audit(&db, &broker, expects_restart).await
    };
    let result = run.await;
    let dropped = db.batch_execute("DROP SCHEMA jobs_example CASCADE").await;
    db.close().await;
    result.and(dropped.map_err(Into::into))
}
