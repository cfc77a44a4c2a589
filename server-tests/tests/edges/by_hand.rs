//! Notices and cancels, on the drivers that are built on tokio-postgres.

use crate::client::Client;
use crate::{pool, until};
use scopepool::diesel::Diesel;
use scopepool::postgres::tokio_postgres::error::DbError;
use scopepool::postgres::{Canceller, Postgres};
use scopepool::sqlx::Sqlx;
use scopepool::{ErrorKind, Pool};
use server_tests::postgres::database;
use std::sync::mpsc;

async fn assert_hook_hears<D: Client>(
    driver: impl FnOnce(D, Box<dyn Fn(&DbError) + Send + Sync>) -> D,
) {
    let (database, (sender, heard)) = (database(), mpsc::channel());
    let hook = move |notice: &DbError| {
        sender.send(format!("{}: {}", notice.severity(), notice.message())).unwrap();
        std::panic::resume_unwind(Box::new("a hook that panics"));
    };
    let pool =
        Pool::builder(driver(D::at(&database.url()).unwrap(), Box::new(hook))).build().unwrap();
    D::batch(&pool, "DO $$ BEGIN RAISE NOTICE 'one'; RAISE WARNING 'two'; END $$").await.unwrap();
    assert_eq!(Vec::from_iter(heard.try_iter()), ["NOTICE: one", "WARNING: two"]);
}

#[tokio::test]
async fn a_hook_gets_each_notice_before_the_statement_ends() {
    assert_hook_hears::<Postgres>(Postgres::on_notice).await;
    assert_hook_hears::<Sqlx>(Sqlx::on_notice).await;
    assert_hook_hears::<Diesel>(Diesel::on_notice).await;
}

async fn assert_cancels<D: Client>(canceller: fn(&D::Connection) -> Canceller) {
    let database = database();
    let pool = pool::<D>(&database.url());
    let kept = scopepool::scope(async {
        let canceller = canceller(&pool.conn().await.unwrap().lock().await.unwrap());
        let cancel = async {
            let sleeps = "EXISTS (SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep')";
            until(&database.url(), sleeps).await;
            canceller.cancel().await.unwrap();
        };
        let (slow, ()) = tokio::join!(D::batch(&pool, "SELECT pg_sleep(300)"), cancel);
        assert_eq!(slow.unwrap_err().sqlstate.as_deref(), Some("57014"));
        canceller
    });
    assert_eq!(kept.await.cancel().await.unwrap_err().kind(), ErrorKind::Revoked);
}

#[tokio::test]
async fn a_canceller_stops_its_owners_statement_and_no_other() {
    assert_cancels::<Postgres>(|raw| raw.canceller()).await;
    assert_cancels::<Sqlx>(|raw| raw.canceller()).await;
    assert_cancels::<Diesel>(|raw| raw.canceller()).await;
}
