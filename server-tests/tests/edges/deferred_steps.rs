//! A BEGIN, a SAVEPOINT or a RELEASE that waits for the next statement.

use crate::client::{Client, Told};
use crate::{on_each, pool};
use futures::FutureExt;
use futures::future::join;
use scopepool::driver::{Step, Transactional};
use scopepool::postgres::{Postgres, PostgresConnection, PostgresError};
use scopepool::{Driver, Error, ErrorKind, Isolation, Pool, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, database};

on_each!(
    an_error_of_begin_reaches_the_caller,
    random_savepoints_keep_what_they_should,
    a_raw_transaction_under_a_lock_is_seen,
);

/// A standby refuses a serializable BEGIN with it.
const NOT_SUPPORTED: &str = "0A000";
/// Its effect outlasts a rollback, so it shows that the statement ran.
const LOCK: &str = "SELECT pg_advisory_lock(1)::text AS it";
const LOCKS: &str = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'";

async fn an_error_of_begin_reaches_the_caller<D: Client>() {
    let primary = PostgresServer::start();
    let standby = primary.start_standby();
    let pool = pool::<D>(&standby.url());
    let serializable = || pool.transaction_with().isolation(Isolation::Serializable);
    let swallow = async |result: Result<(), Told>| result.or(Ok::<_, Told>(()));
    let lock = || async {
        let conn = pool.conn().await?;
        D::run_sql(&mut *conn.lock().await?, LOCK).await.unwrap_err();
        Ok::<_, Told>(())
    };
    let batch = || D::batch(&pool, LOCK);
    scope(async {
        D::batch(&pool, "SET work_mem = 77").await.unwrap();
        for (way, result) in [
            serializable().run(batch).await,
            serializable().run(|| D::it(&pool, LOCK)).await.map(drop),
            serializable().run(|| batch().then(swallow)).await,
            serializable().run(|| pool.transaction(batch).then(swallow)).await,
            serializable().run(lock).await,
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(result.unwrap_err().sqlstate.as_deref(), Some(NOT_SUPPORTED), "{way}");
        }
        assert_eq!(standby.psql(LOCKS), "0");
        let kept = pool.transaction(|| D::it(&pool, "SELECT current_setting('work_mem') AS it"));
        assert_eq!(kept.await.unwrap(), "77kB");
    })
    .await;
}

#[tokio::test]
async fn no_pipelined_request_gets_past_a_failed_begin() {
    let primary = PostgresServer::start();
    let standby = primary.start_standby();
    let bouncer = PgBouncer::start(&standby, 1);
    for url in [standby.url(), format!("{}?pgbouncer=true", bouncer.url())] {
        let pool = pool::<Postgres>(&url);
        let body = pool.run(async |raw| {
            let both = join(raw.batch_execute(LOCK), raw.query_typed(LOCK, &[])).await;
            Ok([both.0.is_err(), both.1.is_err()]).inspect(|it| assert_eq!(*it, [true; 2]))
        });
        let serializable = pool.transaction_with().isolation(Isolation::Serializable);
        scope(async {
            assert_eq!(
                serializable.run_once(body).await.unwrap_err().sqlstate(),
                Some(NOT_SUPPORTED)
            );
            assert_eq!(standby.psql(LOCKS), "0");
        })
        .await;
        // The pooler's only backend is free again.
        crate::pool::<Postgres>(&url).batch_execute("SELECT 1").await.unwrap();
    }
}

#[tokio::test]
async fn begin_does_not_ride_with_a_request_that_a_guard_left_behind() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let pool = pool::<Postgres>(&database.url());
    scope(async {
        // Dropping the client's own transaction queues a ROLLBACK, and does not wait for it.
        drop(pool.conn().await.unwrap().lock().await.unwrap().transaction().await.unwrap());
        let body = || async {
            pool.batch_execute("INSERT INTO items VALUES (1)").await?;
            Err::<(), _>(Error::new(ErrorKind::Config, "the body gives up"))
        };
        assert_eq!(pool.transaction(body).await.unwrap_err().kind(), ErrorKind::Config);
    })
    .await;
    assert_eq!(database.psql("SELECT count(*) FROM items"), "0");
}

async fn a_raw_transaction_under_a_lock_is_seen<D: Client>() {
    let database = database();
    let pool = pool::<D>(&database.url());
    scope(async {
        pool.run(async |raw| D::run_sql(raw, "BEGIN").await).await.unwrap();
        let error = pool.transaction(|| D::batch(&pool, "SELECT 1")).await.unwrap_err();
        assert!(error.words.contains("a raw one is open"), "{error:?}");
    })
    .await;
}

/// Runs statements and savepoints, some empty, read-only or failing. Returns the rows that it keeps.
async fn grow<D: Client>(
    pool: &Pool<D>,
    seed: u64,
    depth: u8,
    read_only: bool,
) -> Result<Vec<u32>, Told> {
    let (mut random, mut kept) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..random.u8(..5) {
        if depth > 0 && random.bool() {
            let (seed, asks) = (random.u64(..), random.u8(..5) == 0);
            let options = pool.transaction_with();
            let options = if asks { options.read_only() } else { options };
            let inner = options.run_once(Box::pin(grow(pool, seed, depth - 1, read_only || asks)));
            kept.extend(inner.await.unwrap_or_default());
        } else {
            let id = random.u32(..);
            let inserted = D::batch(pool, &format!("INSERT INTO items VALUES ({id})")).await;
            assert_eq!(inserted.is_err(), read_only, "{inserted:?}");
            kept.push(inserted.map(|()| id)?);
        }
    }
    if random.u8(..4) == 0 {
        Err(Error::new(ErrorKind::Config, "it gives up").into())
    } else {
        Ok(kept)
    }
}

async fn random_savepoints_keep_what_they_should<D: Client>() {
    let database = database();
    database.psql("CREATE TABLE items (id bigint)");
    let (pool, mut kept) = (pool::<D>(&database.url()), Vec::new());
    for seed in 0..150 {
        kept.extend(pool.transaction(|| grow(&pool, seed, 4, false)).await.unwrap_or_default());
    }
    kept.sort();
    assert!(kept.len() > 100);
    let expected: Vec<_> = kept.iter().map(u32::to_string).collect();
    assert_eq!(database.psql("SELECT id FROM items ORDER BY id"), expected.join("\n"));
}

#[tokio::test]
async fn a_savepoint_that_was_never_made_does_not_undo_its_namesake() {
    let database = database();
    database.psql("CREATE TABLE items (id int)");
    let pool = pool::<Postgres>(&database.url());
    let insert = || pool.batch_execute("INSERT INTO items VALUES (1)");
    // The savepoint gets another name, so that its RELEASE fails as it would after a cancel.
    let spoil = "RELEASE scopepool_2; SAVEPOINT other";
    let result = pool.transaction_with().run_once(async {
        pool.transaction(|| async { insert().await.and(pool.batch_execute(spoil).await) }).await?;
        pool.transaction(insert).await.unwrap_err();
        let refusal = pool.transaction(insert).await.unwrap_err();
        assert_eq!(refusal.sqlstate(), Some("3B001"));
        Ok::<_, Error>(())
    });
    assert!(result.await.unwrap_err().to_string().contains("could not be made"));
    assert_eq!(database.psql("SELECT count(*) FROM items"), "0");
}

/// A driver around ours, which has a BEGIN of its own and defers nothing.
struct Wrapper(Postgres);

impl Driver for Wrapper {
    type Connection = PostgresConnection;
    type Error = PostgresError;

    async fn connect(&self) -> Result<PostgresConnection, PostgresError> {
        self.0.connect().await
    }
}

impl Transactional for Wrapper {
    async fn step(&self, raw: &mut PostgresConnection, step: Step) -> Result<(), PostgresError> {
        match step {
            Step::Begin { .. } => Ok(raw.batch_execute("BEGIN; SET LOCAL work_mem = 77").await?),
            step => self.0.step(raw, step).await,
        }
    }
}

#[tokio::test]
async fn a_wrapper_may_begin_transactions_by_itself() {
    let database = database();
    database.psql("CREATE TABLE seen (work_mem text)");
    let driver = Wrapper(Postgres::from_url(&database.url()).unwrap());
    let pool = Pool::builder(driver).max_size(1).build().unwrap();
    let sql = "INSERT INTO seen VALUES (current_setting('work_mem'))";
    let insert = || pool.run(async |raw| Ok(raw.batch_execute(sql).await?));
    for _ in 0..2 {
        pool.transaction(|| pool.transaction(insert)).await.unwrap();
    }
    assert_eq!(database.psql("SELECT string_agg(work_mem, ' ') FROM seen"), "77kB 77kB");
}
