//! Passwords that rotate.

use crate::support::{builder, drop_at, until};
use diesel_async::SimpleAsyncConnection;
use scopepool::BoxError;
use scopepool::diesel::Diesel;
use scopepool::sqlx::{Credentials, Sqlx};
use server_tests::postgres::PostgresServer;
use sqlx::Executor;
use std::future::{Ready, ready};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Clone, Default)]
struct Vault(Arc<Mutex<&'static str>>);

impl Vault {
    fn rotate(&self, server: &PostgresServer, token: &'static str) {
        server.psql(&format!("alter role app password '{token}'"));
        *self.0.lock().unwrap() = token;
    }

    fn fetch(&self) -> impl Fn() -> Ready<Result<Credentials, BoxError>> + use<> {
        let token = self.0.clone();
        move || ready(Ok(Credentials::password(*token.lock().unwrap()).user("app")))
    }
}

const AS_APP: &str = "select 1 / (current_user = 'app')::int";

#[tokio::test]
async fn each_new_connection_logs_in_with_the_current_token() {
    let (server, vault) = (PostgresServer::start(), Vault::default());
    server.psql("create role app login");
    let sqlx = Sqlx::from_url(&server.url()).unwrap().credentials(vault.fetch());
    let diesel = Diesel::from_url(&server.url()).unwrap().credentials(vault.fetch());
    let (sqlx, diesel) = (builder(sqlx, 1).build().unwrap(), builder(diesel, 1).build().unwrap());
    for token in ["first", "se@cond/ "] {
        vault.rotate(&server, token);
        sqlx.retire_all();
        diesel.retire_all();
        sqlx.execute(AS_APP).await.unwrap();
        diesel.handle().batch_execute(AS_APP).await.unwrap();
    }

    // Stopping a statement takes no login.
    vault.rotate(&server, "third");
    let sleepers =
        || server.psql("select count(*) from pg_stat_activity where wait_event = 'PgSleep'");
    drop_at(until(|| sleepers() == "1"), sqlx.execute("select pg_sleep(300)")).await;
    until(|| sleepers() == "0").await;
}

#[tokio::test]
async fn a_hook_that_fails_is_named_and_asked_again() {
    let server = PostgresServer::start();
    let is_sealed = Arc::new(Mutex::new(true));
    let seal = is_sealed.clone();
    let driver = Sqlx::from_url(&server.url()).unwrap().credentials(move || {
        let password = Credentials::password(server_tests::postgres::PASSWORD);
        ready(if *seal.lock().unwrap() { Err("the vault is sealed".into()) } else { Ok(password) })
    });
    let pool = builder(driver, 1).checkout_timeout(Duration::from_secs(3)).build().unwrap();
    let error = pool.conn().await.unwrap_err();
    assert!(error.is_unavailable() && error.to_string().contains("the vault is sealed"), "{error}");
    *is_sealed.lock().unwrap() = false;
    pool.execute("select 1").await.unwrap();
}
