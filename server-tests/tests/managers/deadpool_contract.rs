//! What deadpool promises its managers.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use deadpool_postgres::tokio_postgres::Error;
use deadpool_postgres::{ClientWrapper, RecyclingMethod};
use scopepool::deadpool::Deadpool;
use scopepool::deadpool::deadpool::managed::{Manager, Metrics, RecycleError, RecycleResult};
use scopepool::{ErrorKind, Pool, Reset, scope};
use server_tests::postgres::{Database, database};

use crate::events::Events;
use crate::support::*;

#[derive(Default)]
struct Calls {
    recycled: Mutex<Vec<Metrics>>,
    detached: AtomicUsize,
    refuses: AtomicBool,
}

/// deadpool-postgres's manager, with a record of what it is asked.
struct Watched(deadpool_postgres::Manager, Arc<Calls>);

impl Manager for Watched {
    type Type = ClientWrapper;
    type Error = Error;

    async fn create(&self) -> Result<ClientWrapper, Error> {
        self.0.create().await
    }

    async fn recycle(&self, client: &mut ClientWrapper, metrics: &Metrics) -> RecycleResult<Error> {
        self.1.recycled.lock().unwrap().push(*metrics);
        if self.1.refuses.swap(false, Relaxed) {
            return Err(RecycleError::message("too old"));
        }
        self.0.recycle(client, metrics).await
    }

    fn detach(&self, client: &mut ClientWrapper) {
        self.1.detached.fetch_add(1, Relaxed);
        self.0.detach(client);
    }
}

/// Its `recycle` does no I/O.
fn watched(db: &Database) -> (Deadpool<Watched>, Arc<Calls>) {
    let (manager, calls) = (deadpool_manager(&db.url(), RecyclingMethod::Fast), Arc::default());
    (Deadpool::new(Watched(manager, Arc::clone(&calls))), calls)
}

async fn work_mem(pool: &Pool<Deadpool<deadpool_postgres::Manager>>) -> String {
    let show = pool.run(async |client| Ok(client.query_one("show work_mem", &[]).await?.get(0)));
    show.await.unwrap()
}

#[tokio::test]
async fn recycle_gets_the_connection_s_own_history() {
    let db = database();
    let (driver, calls) = watched(&db);
    let (pool, start) = (wary(driver, 1).build().unwrap(), Instant::now());
    pid!(pool).await.unwrap();
    until_idle(&pool, 1).await;
    let first_return = Instant::now();
    pid!(pool).await.unwrap();
    until_idle(&pool, 1).await;
    let seen = calls.recycled.lock().unwrap().clone();
    let [after_first, before_second, after_second] = seen[..] else { panic!("{seen:?}") };
    assert!(seen.iter().all(|it| it.created == after_first.created && it.created >= start));
    assert_eq!((after_first.recycle_count, after_first.recycled), (0, None));
    assert!(before_second.recycled.is_some_and(|at| at <= first_return));
    assert_eq!((before_second.recycle_count, after_second.recycle_count), (1, 1));
    assert_eq!(after_second.recycled, before_second.recycled);
}

#[tokio::test]
async fn a_recycle_that_cleans_gives_each_owner_a_clean_session() {
    for reset in [Reset::Always, Reset::UnlessPlain] {
        let db = database();
        let driver = Deadpool::new(deadpool_manager(&db.url(), RecyclingMethod::Clean));
        let pool = builder(driver, 1).ping_after(None).reset(reset).build().unwrap();
        let (before, usual) = (pid!(pool).await.unwrap(), work_mem(&pool).await);
        let set =
            pool.run(async |client| Ok(client.batch_execute("set work_mem = '77MB'").await?));
        set.await.unwrap();
        assert_eq!((pid!(pool).await.unwrap(), work_mem(&pool).await), (before, usual));
    }
}

#[tokio::test]
async fn an_idle_check_does_not_undo_on_connect() {
    let db = database();
    let driver = Deadpool::new(deadpool_manager(&db.url(), RecyclingMethod::Clean));
    let pool = wary(driver, 1).on_connect(|client| {
        Box::pin(async { Ok(client.batch_execute("set work_mem = '77MB'").await?) })
    });
    let pool = pool.build().unwrap();
    let before = pid!(pool).await.unwrap();
    until_idle(&pool, 1).await;
    assert_eq!(work_mem(&pool).await, "77MB");
    assert_eq!(pid!(pool).await.unwrap(), before);
}

#[tokio::test]
async fn a_recycle_without_io_does_not_vouch_for_a_cancelled_call() {
    let db = database();
    let (driver, calls) = watched(&db);
    let pool = one(driver);
    let (started, has_started) = tokio::sync::oneshot::channel();
    let call = pool.run(async |client| {
        client.batch_execute("begin").await?;
        started.send(()).unwrap();
        Ok(client.batch_execute("select pg_sleep(600)").await?)
    });
    drop_at(async { has_started.await.unwrap() }, call).await;
    until(|| calls.detached.load(Relaxed) == 1).await;
    assert!(calls.recycled.lock().unwrap().is_empty());
}

#[tokio::test]
async fn each_way_out_of_the_pool_detaches_once() {
    let (db, (events, _capture)) = (database(), Events::capture());
    let (driver, calls) = watched(&db);
    let (pool, detached) = (one(driver), || calls.detached.load(Relaxed));

    calls.refuses.store(true, Relaxed);
    let refused = pid!(pool).await.unwrap();
    assert_ne!(pid!(pool).await.unwrap(), refused);
    assert_eq!(detached(), 1);
    assert!(events.text().contains("too old"), "{}", events.text());

    pool.retire_all();
    until(|| detached() == 2).await;

    let client = pool.conn().await.unwrap().detach().await.unwrap().into_inner();
    assert_eq!(detached(), 3);
    client.batch_execute("select 1").await.unwrap();
    drop(client);

    scope(async { pid!(pool).await }).await.unwrap();
    pool.close().await;
    assert_eq!(detached(), 4);
    assert_eq!(pid!(pool).await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn dropping_the_pool_detaches_its_connections() {
    let db = database();
    let (driver, calls) = watched(&db);
    let pool = one(driver);
    pool.ready().await.unwrap();
    drop(pool);
    until(|| calls.detached.load(Relaxed) == 1).await;
}

#[tokio::test]
async fn the_manager_reaches_its_statement_caches() {
    let db = database();
    let pool = one(Deadpool::new(deadpool_manager(&db.url(), RecyclingMethod::Fast)));
    let conn = pool.conn().await.unwrap();
    let client = conn.lock().await.unwrap();
    client.prepare_cached("select 1").await.unwrap();
    assert_eq!(client.statement_cache.size(), 1);
    pool.driver().manager().statement_caches.clear();
    assert_eq!(client.statement_cache.size(), 0);
}
