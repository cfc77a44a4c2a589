//! The statement methods, streams, COPY and errors.

use crate::{backend, fresh, text};
use futures::{StreamExt, TryStreamExt};
use scopepool::postgres::{Postgres, tokio_postgres};
use scopepool::{Error, ErrorKind, Pool, scope};

#[tokio::test]
async fn errors_carry_the_servers_words_code_and_the_drivers_error() {
    let (pool, _database) = fresh();
    let error = pool.query("SELECT 1 / $1", &[&0i32]).await.unwrap_err();
    assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Statement, Some("22012")));
    assert_eq!(error.to_string(), "db error: ERROR: division by zero");
    assert!(error.driver_error::<tokio_postgres::Error>().unwrap().as_db_error().is_some());
}

#[tokio::test]
async fn a_mistake_on_the_client_does_not_fail_the_transaction() {
    let (pool, _database) = fresh();
    let transaction = pool.transaction(|| async {
        let words = |result: Result<_, Error>| result.map(drop).unwrap_err().to_string();
        assert!(
            words(pool.query_one("SELECT 1 WHERE false", &[]).await).contains("expected one row")
        );
        assert!(words(pool.query_one("SELECT $1::int", &[&"text"]).await).contains("parameter $1"));
        assert!(words(pool.query_one("SELECT $1::int", &[]).await).contains("takes 1 parameters"));
        pool.query_opt("VALUES (1), (2)", &[]).await.unwrap_err();
        pool.query_opt("SELECT 'nul \0'", &[]).await.unwrap_err();
        pool.query_one("SELECT $1::text, $2::text", &[&None::<&str>, &""]).await
    });
    let row = transaction.await.unwrap();
    assert_eq!((row.get::<_, Option<&str>>(0), row.get::<_, Option<&str>>(1)), (None, Some("")));
}

#[tokio::test]
async fn a_commit_that_the_server_refuses_is_an_error() {
    let (pool, database) = fresh();
    database.psql("CREATE TABLE items (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
    let pid = backend(&pool).await;
    let deferred = pool.transaction(|| pool.execute("INSERT INTO items VALUES (1), (1)", &[]));
    assert_eq!(deferred.await.unwrap_err().sqlstate(), Some("23505"));
    let unseen = pool.transaction(|| async {
        pool.conn()
            .await?
            .lock()
            .await?
            .batch_execute("INSERT INTO items VALUES (1); SELECT 1/0")
            .await
            .unwrap_err();
        Ok::<_, Error>(())
    });
    assert_eq!(unseen.await.unwrap_err().kind(), ErrorKind::RolledBack);
    assert_eq!(backend(&pool).await, pid);
}

#[tokio::test]
async fn the_cache_is_bounded() {
    let (_, database) = fresh();
    for capacity in [0, 4] {
        let driver = Postgres::from_url(&database.url()).unwrap().statement_cache(capacity);
        let pool = Pool::builder(driver).max_size(1).build().unwrap();
        for n in 0..20 {
            assert_eq!(text(&pool, &n.to_string()).await, n.to_string());
        }
        let kept = text(
            &pool,
            "SELECT count(*) FROM pg_prepared_statements WHERE statement LIKE 'SELECT (%'",
        )
        .await;
        assert_eq!(kept, capacity.max(1).to_string());
    }
}

#[tokio::test]
async fn cached_statements_follow_a_change_of_schema() {
    let (pool, database) = fresh();
    database.psql("CREATE TABLE items AS SELECT 1 AS id");
    let columns =
        || async { Ok::<_, Error>(pool.query_one("SELECT * FROM items", &[]).await?.len()) };
    assert_eq!(columns().await.unwrap(), 1);
    database.psql("ALTER TABLE items ADD a int");
    assert_eq!(columns().await.unwrap(), 2);
    database.psql("ALTER TABLE items ADD b int");
    assert_eq!(pool.transaction(columns).await.unwrap(), 3);

    let shadowed = pool.transaction_with().run_once(async {
        pool.batch_execute("CREATE TEMP TABLE items AS SELECT 'text'").await?;
        columns().await
    });
    assert_eq!(shadowed.await.unwrap(), 1);
    assert_eq!(pool.transaction_with().run_once(columns()).await.unwrap(), 3);

    pool.execute("UPDATE items SET a = $1", &[&1i32]).await.unwrap();
    database.psql("ALTER TABLE items ALTER a TYPE text");
    assert_eq!(pool.execute("UPDATE items SET a = $1", &[&"text"]).await.unwrap(), 1);
}

#[tokio::test]
async fn a_stream_keeps_its_connection_and_names_its_line() {
    let (pool, _database) = fresh();
    let (pid, many) = (backend(&pool).await, "SELECT generate_series(1, $1::int)");
    let rows = pool.query_stream(many, &[&5000]).await.unwrap();
    assert_eq!(pool.status().in_use, 1);
    assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap().len(), 5000);
    scope(async {
        let (mut rows, line) = (pool.query_stream(many, &[&i32::MAX]).await.unwrap(), line!());
        rows.next().await.unwrap().unwrap();
        let error = pool.execute("SELECT 1", &[]).await.unwrap_err();
        assert!(
            error.to_string().contains(&format!("stream opened at {}:{line}", file!())),
            "{error}"
        );
        drop(rows);
        assert_eq!(backend(&pool).await, pid);
    })
    .await;
}

#[tokio::test]
async fn copy_goes_both_ways_and_an_unfinished_one_stores_nothing() {
    let (pool, database) = fresh();
    database.psql("CREATE TABLE items (id int)");
    let pid = backend(&pool).await;
    let copy = async |data: &'static str| {
        let mut sink = pool.copy_in("COPY items FROM STDIN").await?;
        sink.write(data).await.map(|()| sink)
    };
    assert_eq!(
        pool.transaction(|| async { copy("1\n2\n").await?.finish().await }).await.unwrap(),
        2
    );
    drop(copy("3\n").await.unwrap());
    assert_eq!(copy("four\n").await.unwrap().finish().await.unwrap_err().sqlstate(), Some("22P02"));
    let pieces: Vec<_> =
        pool.copy_out("COPY items TO STDOUT").await.unwrap().try_collect().await.unwrap();
    assert_eq!(pieces.concat(), b"1\n2\n");
    assert_eq!(backend(&pool).await, pid);
}
