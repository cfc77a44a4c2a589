//! The same uses of deadpool-postgres and of bb8-postgres.

use std::time::Duration;

use deadpool_postgres::RecyclingMethod;
use deadpool_postgres::tokio_postgres::{self, error::SqlState};
use scopepool::bb8::Bb8;
use scopepool::deadpool::Deadpool;
use scopepool::{ErrorKind, Reset, isolated, scope};
use server_tests::postgres::{PASSWORD, PostgresServer, Shutdown, database};

use crate::events::Events;
use crate::support::*;

const SLEEPERS: &str = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'";

macro_rules! tests {
    () => {
        use super::*;

        #[tokio::test(flavor = "multi_thread")]
        async fn nested_scopes_share_one_connection_under_spawn() {
            let db = database();
            let pool = builder(driver(&db.url()), 2).build().unwrap();
            let task = tokio::spawn(scope(async move {
                let outer = pid!(pool).await.unwrap();
                assert_eq!(scope(async { pid!(pool).await }).await.unwrap(), outer);
                assert_ne!(isolated(async { pid!(pool).await }).await.unwrap(), outer);
            }));
            task.await.unwrap();
        }

        #[tokio::test]
        async fn a_failed_call_shows_the_manager_s_error_and_keeps_its_connection() {
            let db = database();
            let pool = one(driver(&db.url()));
            let before = pid!(pool).await.unwrap();
            let failed = pool.run(async |client| Ok(client.batch_execute("select 1/0").await?));
            let error = failed.await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Statement);
            assert!(error.to_string().contains("division by zero"), "{error}");
            let own = error.driver_error::<tokio_postgres::Error>().unwrap();
            assert_eq!(own.code(), Some(&SqlState::DIVISION_BY_ZERO));
            assert_eq!(pid!(pool).await.unwrap(), before);
        }

        #[tokio::test]
        async fn idle_connections_that_died_in_a_restart_are_not_lent() {
            let mut server = PostgresServer::start();
            let pool = wary(driver(&server.url()), 2).build().unwrap();
            drop((pool.conn().await.unwrap(), pool.conn().await.unwrap()));
            until_idle(&pool, 2).await;
            server.restart(Shutdown::Fast);
            for conn in [pool.conn().await.unwrap(), pool.conn().await.unwrap()] {
                pid!(conn).await.unwrap();
            }
        }

        #[tokio::test]
        async fn a_dead_connection_fails_one_owner_even_if_nothing_is_reset() {
            for reset in [Reset::Always, Reset::Never] {
                let db = database();
                let pool = builder(driver(&db.url()), 1).ping_after(None).reset(reset);
                let pool = pool.build().unwrap();
                let before = pid!(pool).await.unwrap();
                until_idle(&pool, 1).await;
                db.psql(&format!("select pg_terminate_backend({before}, 30000)"));
                assert_eq!(pid!(pool).await.unwrap_err().kind(), ErrorKind::Statement);
                assert_ne!(pid!(pool).await.unwrap(), before);
            }
        }

        #[tokio::test]
        async fn a_connection_whose_call_was_cancelled_is_not_used_again() {
            let db = database();
            let pool = builder(driver(&db.url()), 1).cleanup_timeout(Duration::from_secs(600));
            let pool = pool.build().unwrap();
            let before = pid!(pool).await.unwrap();
            scope(async {
                let slow = "select pg_sleep(600)";
                let call = pool.run(async |client| Ok(client.batch_execute(slow).await?));
                drop_at(until(|| db.psql(SLEEPERS) == "1"), call).await;
                let next = tokio::time::timeout(Duration::from_secs(30), pid!(pool));
                assert_eq!(next.await.unwrap().unwrap_err().kind(), ErrorKind::SessionLost);
            })
            .await;
            assert_ne!(pid!(pool).await.unwrap(), before);
            assert_eq!(db.psql(SLEEPERS), "1");
        }

        #[tokio::test]
        async fn a_call_past_statement_timeout_has_an_unknown_outcome() {
            let db = database();
            let pool = builder(driver(&db.url()), 1).statement_timeout(Duration::from_millis(50));
            let pool = pool.build().unwrap();
            let call =
                pool.run(async |client| Ok(client.batch_execute("select pg_sleep(600)").await?));
            assert_eq!(call.await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
            until(|| pool.status().size == 0).await;
        }

        #[tokio::test]
        async fn a_leaked_handle_is_revoked_and_its_connection_reused() {
            let db = database();
            let pool = one(driver(&db.url()));
            let leak = async { (pid!(pool).await.unwrap(), pool.conn().await.unwrap()) };
            let (before, leaked) = scope(leak).await;
            assert_eq!(pid!(pool).await.unwrap(), before);
            assert_eq!(pid!(leaked).await.unwrap_err().kind(), ErrorKind::Revoked);
            assert_eq!(pool.status().leaks, 1);
        }

        #[tokio::test]
        async fn a_leaked_guard_is_written_off() {
            let db = database();
            let pool = one(driver(&db.url()));
            let leak = async {
                let conn = pool.conn().await.unwrap();
                let before = pid!(conn).await.unwrap();
                std::mem::forget(conn.lock().await.unwrap());
                before
            };
            let before = scope(leak).await;
            assert_ne!(pid!(pool).await.unwrap(), before);
            assert_eq!(pool.status().written_off, 1);
        }

        #[tokio::test]
        async fn a_wrong_password_times_out_with_the_server_s_words() {
            let (db, (events, _capture)) = (database(), Events::capture());
            let driver = driver(&db.url().replacen(&format!(":{PASSWORD}@"), ":hunter2@", 1));
            let pool = builder(driver, 1).checkout_timeout(Duration::from_millis(100));
            let pool = pool.build().unwrap();
            // A busy server may not have answered the first login within the first timeout.
            while !events.text().contains("password authentication failed") {
                pool.conn().await.unwrap_err();
            }
            let error = pool.conn().await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unreachable);
            assert!(error.to_string().contains("password authentication failed"), "{error}");
            let shown = format!("{error:?} {pool:?} {:?} {}", pool.driver(), events.text());
            assert!(!shown.contains("hunter2"), "{shown}");
        }
    };
}

mod deadpool {
    fn driver(url: &str) -> Deadpool<deadpool_postgres::Manager> {
        Deadpool::new(deadpool_manager(url, RecyclingMethod::Verified))
    }

    tests!();
}

mod bb8 {
    fn driver(url: &str) -> Bb8<bb8_postgres::PostgresConnectionManager<tokio_postgres::NoTls>> {
        Bb8::new(bb8_manager(url))
    }

    tests!();
}
