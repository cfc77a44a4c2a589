//! The advisory lock, on each driver.

use crate::{OTHERS, Service, blocking, builder, on_each, pool, soon, sql, until};
use futures::FutureExt;
use scopepool::leader::{AdvisoryLock, LockBuilder};
use scopepool::postgres::Postgres;
use scopepool::{ErrorKind, Pool};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::{PostgresServer, Shutdown, database};
use server_tests::proxy::{Fault, Moment, Proxy};
use std::time::Duration;
use tokio::task::JoinHandle;

/// Long enough that a busy machine does not lose the lock by itself.
const TIMEOUT: Duration = Duration::from_secs(3);
const LOCKS: &str = "SELECT count(*) FROM pg_locks l JOIN pg_database d ON d.oid = l.database \
                     WHERE locktype = 'advisory' AND datname = current_database()";

/// What the wait for the last holder adds is tested apart.
fn hasty<D: Service>(pool: &Pool<D>, key: i64) -> LockBuilder {
    D::lock(pool, key).risk_two_leaders()
}

async fn lead<D: Service>(pool: &Pool<D>) -> AdvisoryLock {
    soon(hasty(pool, 1).timeout(TIMEOUT).acquire()).await.unwrap()
}

/// A second candidate, which has been told at least once that the lock is taken.
async fn rival<D: Service>(
    pool: &Pool<D>,
    psql: impl Fn(&str) -> String,
) -> JoinHandle<AdvisoryLock> {
    let now = psql("SELECT now()");
    let acquiring = hasty(pool, 1).timeout(TIMEOUT).acquire();
    let rival = tokio::spawn(acquiring.map(Result::unwrap));
    let asking =
        format!("SELECT count(*) {OTHERS} AND query ~ 'try_advisory' AND backend_start > '{now}'");
    until(async || psql(&asking) == "1").await;
    assert!(!rival.is_finished());
    rival
}

async fn one_holds_it_until_it_is_dropped_or_released<D: Service>() {
    let db = database();
    let pool = pool::<D>(&db.url());
    let first = lead(&pool).await;
    assert!(hasty(&pool, 1).try_acquire().await.unwrap().is_none());
    assert_eq!(db.psql("SELECT pg_try_advisory_lock(1)"), "f");
    for key in [i64::MIN, -1, i64::MAX] {
        let _other = hasty(&pool, key).try_acquire().await.unwrap().unwrap();
        assert_eq!(db.psql(&format!("SELECT pg_try_advisory_lock('{key}'::bigint)")), "f");
    }
    let second = rival(&pool, |sql| db.psql(sql)).await;
    assert!(first.is_held() && first.lost().now_or_never().is_none());
    drop(first);
    soon(second).await.unwrap().release().await;
    assert_eq!(db.psql("SELECT pg_try_advisory_lock(1)"), "t");
}

async fn a_cancelled_wait_leaves_no_lock<D: Service>() {
    let server = PostgresServer::start();
    let pool = pool::<D>(&server.url());
    let holder = lead(&pool).await;
    rival(&pool, |sql| server.psql(sql)).await.abort();
    until(async || server.psql(&format!("SELECT count(*) {OTHERS}")) == "1").await;
    holder.release().await;
    assert_eq!(server.psql(LOCKS), "0");

    // Now the server grants it, and the wait is cancelled while the answer is on its way.
    let proxy = Proxy::start(server.port());
    proxy.set_delay(Duration::from_millis(200));
    let slow = crate::pool::<D>(&server.url_via(proxy.port()));
    let waiting = tokio::spawn(hasty(&slow, 1).timeout(TIMEOUT * 100).acquire());
    until(async || server.psql(LOCKS) == "1").await;
    waiting.abort();
    until(async || server.psql(LOCKS) == "0").await;
}

async fn on_a_silent_network_the_holder_learns_first<D: Service>() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let (cut_off, direct) = (pool::<D>(&server.url_via(proxy.port())), pool::<D>(&server.url()));
    let first = lead(&cut_off).await;
    let second = rival(&direct, |sql| server.psql(sql)).await;
    proxy.go_silent();
    assert_eq!(soon(first.lost()).await.kind(), ErrorKind::Disconnected);
    assert!(!second.is_finished(), "two led at once");
    assert!(soon(second).await.unwrap().is_held());
    assert!(!first.is_held());
}

async fn a_restart_ends_one_term_before_the_next<D: Service>() {
    let mut server = PostgresServer::start();
    let pool = pool::<D>(&server.url());
    // Its heartbeats are far apart, so only the end of the connection can tell it.
    let mut holder = hasty(&pool, 1).timeout(TIMEOUT * 1000).acquire().await.unwrap();
    for shutdown in [Shutdown::Fast, Shutdown::Immediate] {
        let next = rival(&pool, |sql| server.psql(sql)).await;
        let handover = tokio::spawn(async move {
            let next = next.await.unwrap();
            assert!(!holder.is_held(), "two led at once");
            assert_eq!(holder.lost().await.kind(), ErrorKind::Disconnected);
            next
        });
        blocking(|| server.restart(shutdown));
        holder = soon(handover).await.unwrap();
        assert_eq!(server.psql(LOCKS), "1");
    }
}

async fn no_limit_of_the_pool_or_the_server_disturbs_it<D: Service>() {
    let db = database();
    let brief = Duration::from_millis(200);
    let url = format!(
        "{}?options=-c%20statement_timeout%3D200%20-c%20idle_session_timeout%3D200",
        db.url()
    );
    let pool = builder::<D>(&url).max_lifetime(brief).idle_timeout(brief).max_hold(brief);
    let pool = pool.unused_timeout(brief).revoke_unused_sessions(true).statement_timeout(brief);
    let pool = pool.build().unwrap();
    let lock = lead(&pool).await;
    let waiting = rival(&pool, |sql| db.psql(sql)).await;
    pool.retire_all();
    let outlived =
        format!("SELECT count(*) {OTHERS} AND query_start > backend_start + interval '4s'");
    until(async || db.psql(&outlived) == "2").await;
    assert!(lock.is_held() && !waiting.is_finished());
    waiting.abort();
}

async fn a_closed_pool_tells_the_holder_before_it_lets_go<D: Service>() {
    let db = database();
    let pool = pool::<D>(&db.url());
    let lock = hasty(&pool, 1).timeout(TIMEOUT * 100).acquire().await.unwrap();
    let waiting = tokio::spawn(hasty(&pool, 1).acquire());
    assert_eq!(sql::integer(&pool, LOCKS).await.unwrap(), 1);
    drop(pool);
    assert_eq!(soon(lock.lost()).await.kind(), ErrorKind::Closed);
    assert_eq!(soon(waiting).await.unwrap().unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(db.psql(LOCKS), "1");
    drop(lock);
    until(async || db.psql(LOCKS) == "0").await;
}

async fn a_standby_and_a_bad_timeout_are_refused<D: Service>() {
    let server = PostgresServer::start();
    let standby = server.start_standby();
    let pool = pool::<D>(&standby.url());
    let waited = soon(hasty(&pool, 1).acquire()).await.unwrap_err();
    for error in [waited, hasty(&pool, 1).try_acquire().await.unwrap_err()] {
        assert!(
            error.kind() == ErrorKind::Misuse && error.to_string().contains("standby"),
            "{error}"
        );
    }
    for timeout in [Duration::ZERO, Duration::MAX] {
        let error = hasty(&pool, 1).timeout(timeout).acquire().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
    }
}

async fn a_grant_whose_answer_is_lost_does_not_block_for_ever<D: Service>() {
    let server = PostgresServer::start();
    let proxy = Proxy::start(server.port());
    let trap = proxy.trap("pg_try_advisory_lock", Moment::BeforeReply, Fault::Silence);
    let pool = pool::<D>(&server.url_via(proxy.port()));
    assert!(lead(&pool).await.is_held());
    assert!(trap.has_sprung());
}

on_each!(
    one_holds_it_until_it_is_dropped_or_released,
    a_cancelled_wait_leaves_no_lock,
    on_a_silent_network_the_holder_learns_first,
    a_restart_ends_one_term_before_the_next,
    no_limit_of_the_pool_or_the_server_disturbs_it,
    a_closed_pool_tells_the_holder_before_it_lets_go,
    a_standby_and_a_bad_timeout_are_refused,
    a_grant_whose_answer_is_lost_does_not_block_for_ever,
);

#[tokio::test]
async fn a_holder_whose_thread_was_blocked_knows_at_its_first_look() {
    let db = database();
    let pool = pool::<Postgres>(&db.url());
    let lock = lead(&pool).await;
    let mut lost = Box::pin(lock.lost());
    assert!((&mut lost).now_or_never().is_none());
    // This blocks the runtime's one thread until the server has given the lock to another.
    db.psql("SET statement_timeout = '60s'; SELECT pg_advisory_lock(1)");
    assert!(!lock.is_held());
    assert!(lost.now_or_never().is_some());
}

#[tokio::test]
async fn a_transaction_pooler_that_was_declared_to_be_none_loses_the_lock() {
    let server = PostgresServer::start();
    let bouncer = PgBouncer::start(&server, 2);
    let pool =
        builder::<Postgres>(&(bouncer.url() + "?pgbouncer=false")).max_size(2).build().unwrap();
    let busy = || pool.batch_execute("SELECT pg_sleep(0.5)");
    tokio::try_join!(busy(), busy()).unwrap();
    let reason = match soon(hasty(&pool, 1).timeout(TIMEOUT).acquire()).await {
        Ok(lock) => soon(lock.lost()).await,
        Err(refusal) => refusal,
    };
    assert!(reason.to_string().contains("transaction pooler"), "{reason}");
}
