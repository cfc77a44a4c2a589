use crate::{add, builder, fresh, items, session_id};
use futures::{StreamExt, stream};
use scopepool::mysql::mysql_async::{ServerError, params};
use scopepool::{Error, ErrorKind, scope};

#[tokio::test]
async fn each_method_returns_what_it_names() {
    let (pool, _database) = fresh();
    let insert = |n| pool.insert("INSERT INTO items (n) VALUES (:n)", params! { "n" => n });
    assert_eq!((insert(7).await.unwrap(), insert(8).await.unwrap()), (Some(1), Some(2)));
    assert_eq!(pool.execute("UPDATE items SET n = n + ?", (10,)).await.unwrap(), 2);

    let conn = pool.conn().await.unwrap();
    let rows = conn.query("SELECT n FROM items ORDER BY id", ()).await.unwrap();
    assert_eq!(rows.iter().map(|row| row.get(0)).collect::<Vec<_>>(), [Some(17), Some(18)]);
    let from = "SELECT n FROM items WHERE id >= ?";
    assert_eq!(conn.query_one(from, (2,)).await.unwrap().get("n"), Some(18));
    assert!(conn.query_opt(from, (3,)).await.unwrap().is_none());
    assert!(conn.query_one(from, (3,)).await.unwrap_err().to_string().contains("0 rows"));
    assert!(conn.query_opt(from, (1,)).await.unwrap_err().to_string().contains("2 rows"));
}

#[tokio::test]
async fn a_late_error_in_a_batch_is_reported_with_its_codes() {
    let (pool, _database) = fresh();
    let twice = "INSERT INTO items (id) VALUES (1); SELECT 1; INSERT INTO items (id) VALUES (1)";
    let error = pool.batch_execute(twice).await.unwrap_err();
    assert_eq!((error.kind(), error.sqlstate()), (ErrorKind::Statement, Some("23000")));
    assert_eq!(error.driver_error::<ServerError>().unwrap().code, 1062);
    assert_eq!(items(&pool).await, "1");
}

#[tokio::test]
async fn wrong_parameters_cost_neither_the_connection_nor_the_transaction() {
    let (pool, _database) = fresh();
    let work = pool.transaction(|| async {
        add(&pool, 1).await?;
        for result in [
            pool.query("SELECT ?", (1, 2)).await,
            pool.query("SELECT :a", params! { "b" => 1 }).await,
            pool.query("SELECT :a", (1,)).await,
            pool.query("SELECT :a, ?", (1,)).await,
        ] {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Statement);
        }
        add(&pool, 2).await
    });
    work.await.unwrap();
    assert_eq!(items(&pool).await, "1,2");
}

#[tokio::test]
async fn a_cached_statement_follows_a_change_of_database() {
    let ((pool, _first), (_, second)) = (fresh(), fresh());
    scope(async {
        add(&pool, 1).await.unwrap();
        assert_eq!(items(&pool).await, "1");
        pool.batch_execute(&format!("USE {}", second.name)).await.unwrap();
        assert_eq!(items(&pool).await, "");
    })
    .await;
    assert_eq!(items(&pool).await, "1");
}

#[tokio::test]
async fn without_a_cache_each_statement_is_closed() {
    let (_, database) = fresh();
    let pool = builder(&format!("{}?stmt_cache_size=0", database.url())).build().unwrap();
    scope(async {
        for count in ["0", "1", "2"] {
            let closed = pool.query_one("SHOW SESSION STATUS LIKE 'com_stmt_close'", ()).await;
            assert_eq!(closed.unwrap().get::<String, _>(1).unwrap(), count);
        }
    })
    .await;
}

#[tokio::test]
async fn buffered_queries_leave_room_for_another_in_the_loop() {
    let (pool, _database) = fresh();
    let work = scope(async move {
        let first = session_id(&pool).await;
        let rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100) \
                    SELECT a.i, REPEAT('x', 500) FROM n a, n b WHERE b.i <= 20";
        let large = |_| pool.query(rows, ());
        let mut results = stream::iter(0..3).map(large).buffered(2);
        while let Some(rows) = results.next().await {
            assert_eq!(rows?.len(), 2000);
            assert_eq!(session_id(&pool).await, first);
        }
        Ok::<_, Error>(())
    });
    tokio::spawn(work).await.unwrap().unwrap();
}
