//! What bb8 promises its managers.

use bb8_postgres::PostgresConnectionManager;
use bb8_postgres::tokio_postgres::{Client, Error, NoTls};
use scopepool::bb8::Bb8;
use scopepool::bb8::bb8::ManageConnection;
use scopepool::{Pool, scope};
use server_tests::postgres::database;

use crate::support::*;

/// Like Diesel's manager, it calls a connection broken while it has a transaction open.
struct Strict(PostgresConnectionManager<NoTls>);

struct Tracked {
    client: Client,
    in_transaction: bool,
}

impl ManageConnection for Strict {
    type Connection = Tracked;
    type Error = Error;

    async fn connect(&self) -> Result<Tracked, Error> {
        Ok(Tracked { client: self.0.connect().await?, in_transaction: false })
    }

    async fn is_valid(&self, tracked: &mut Tracked) -> Result<(), Error> {
        self.0.is_valid(&mut tracked.client).await
    }

    fn has_broken(&self, tracked: &mut Tracked) -> bool {
        tracked.in_transaction
    }
}

/// Runs `sql`, and gives the server's process.
async fn send(pool: &Pool<Bb8<Strict>>, sql: &str) -> i32 {
    let call = pool.run(async |tracked| {
        tracked.client.batch_execute(sql).await?;
        tracked.in_transaction = sql == "begin";
        Ok(tracked.client.query_one("select pg_backend_pid()", &[]).await?.get(0))
    });
    call.await.unwrap()
}

#[tokio::test]
async fn has_broken_is_asked_as_a_connection_comes_back_and_not_before() {
    let db = database();
    let pool = one(Bb8::new(Strict(bb8_manager(&db.url()))));
    let both = async { (send(&pool, "begin").await, send(&pool, "commit").await) };
    let (first, second) = scope(both).await;
    assert_eq!(first, second);
    assert_eq!(send(&pool, "begin").await, first);
    assert_ne!(send(&pool, "").await, first);
}

#[tokio::test]
async fn what_on_connect_sets_up_passes_an_idle_check_and_can_be_detached() {
    let db = database();
    let pool = wary(Bb8::new(bb8_manager(&db.url())), 1).on_connect(|client| {
        Box::pin(async { Ok(client.batch_execute("set work_mem = '77MB'").await?) })
    });
    let pool = pool.build().unwrap();
    let before = pid!(pool).await.unwrap();
    until_idle(&pool, 1).await;
    let client: Client = pool.conn().await.unwrap().detach().await.unwrap().into_inner();
    let row = client.query_one("select pg_backend_pid(), current_setting('work_mem')", &[]);
    let row = row.await.unwrap();
    assert_eq!((row.get(0), row.get(1)), (before, "77MB"));
}
