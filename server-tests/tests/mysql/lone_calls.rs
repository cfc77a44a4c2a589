//! A call never goes on without the state that another has left on another connection.

use crate::{add, fresh, items, pick, text};
use scopepool::{ErrorKind, elastic, scope};

const READS: &[&str] = &[
    "SELECT LAST_INSERT_ID()",
    "SELECT @@session.last_insert_id",
    "SELECT @@LOCAL.`identity`",
    "SELECT @@session.warning_count",
    "EXECUTE IMMEDIATE 'SELECT LAST_INSERT_ID()'",
    "SELECT ROW_COUNT()",
    "SELECT FOUND_ROWS()",
    "SHOW WARNINGS",
    "SHOW COUNT(*) ERRORS",
    "SHOW SESSION VARIABLES LIKE 'last_insert_id'",
    "GET DIAGNOSTICS @n = ROW_COUNT; SELECT @n",
    "SELECT 1; SELECT LAST_INSERT_ID()",
    "SET @a = 1; INSERT INTO items (n) VALUES (LAST_INSERT_ID())",
];

#[tokio::test]
async fn a_call_that_needs_another_is_refused() {
    let (pool, database) = fresh();
    let use_database = format!("USE {}", database.name);
    let leaves = [
        "SET ROLE NONE",
        "SET @tenant = 'a'",
        "/*!40101 SET NAMES latin1 */",
        "SET @@global.max_error_count = @@global.max_error_count, @tenant = 'a'",
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "SELECT 1 INTO @tenant",
        "SELECT @tenant := 'a'",
        "CALL anything(@answer)",
        "BEGIN",
        "START TRANSACTION; INSERT INTO items () VALUES ()",
        "SET autocommit = 0; INSERT INTO items () VALUES ()",
        "XA START 'a'",
        "ROLLBACK",
        "CREATE TEMPORARY TABLE items (n INT)",
        "SELECT GET_LOCK('a', 0)",
        "DO RELEASE_LOCK('a')",
        "LOCK TABLES items WRITE",
        "FLUSH TABLES items WITH READ LOCK",
        "PREPARE mine FROM 'DO 0'",
        &use_database,
    ];
    for sql in leaves.iter().chain(READS) {
        let error = pool.batch_execute(sql).await.expect_err(sql);
        assert_eq!(error.kind(), ErrorKind::Misuse, "{sql}: {error}");
        assert!(error.to_string().contains("scope()"), "{sql}: {error}");
    }
    assert_eq!(items(&pool).await, "");
}

#[tokio::test]
async fn a_call_that_is_whole_or_lasts_runs() {
    let (pool, _database) = fresh();
    for sql in [
        "BEGIN; INSERT INTO items (id) VALUES (1); COMMIT",
        "SET autocommit = 0; INSERT INTO items (id) VALUES (2); COMMIT; SET autocommit = 1",
        "SET @old = @@foreign_key_checks, foreign_key_checks = 0; INSERT INTO items (id) VALUES (3); \
         SET foreign_key_checks = @old",
        "LOCK TABLES items WRITE; INSERT INTO items (id) VALUES (4); UNLOCK TABLES",
        "INSERT INTO items () VALUES (); UPDATE items SET n = LAST_INSERT_ID()",
        "SELECT @n := @n + 1 FROM items, (SELECT @n := 0) AS start",
        "SET GLOBAL max_error_count = @@global.max_error_count, max_sort_length = @@global.max_sort_length",
        "SET @@global.max_error_count = @@global.max_error_count",
        "CREATE PROCEDURE restart(OUT n INT) BEGIN COMMIT; START TRANSACTION; SET n = ROW_COUNT(); END",
        "CREATE TRIGGER marks BEFORE DELETE ON items FOR EACH ROW SET @deleted = LAST_INSERT_ID()",
        "CALL restart(@n); SELECT @n",
        pick("SET STATEMENT max_statement_time = 9 FOR SELECT 1", "DO 0"),
    ] {
        pool.batch_execute(sql).await.expect(sql);
    }
    assert_eq!(
        (items(&pool).await, text(&pool, "SELECT MIN(n) FROM items").await),
        ("1,2,3,4,5".into(), "5".into())
    );
}

#[tokio::test]
async fn an_elastic_scope_reads_no_state_of_another_connection() {
    let (pool, _database) = fresh();
    for sql in READS {
        let read = elastic(async { add(&pool, 0).await.and(pool.batch_execute(sql).await) });
        assert_eq!(read.await.expect_err(sql).kind(), ErrorKind::Misuse, "{sql}");
    }
    elastic(async {
        let store = || pool.execute("INSERT INTO items (n) VALUES (LAST_INSERT_ID())", ());
        add(&pool, 0).await.unwrap();
        assert_eq!(pool.transaction(store).await.unwrap_err().kind(), ErrorKind::Misuse);
        let count = scope(async { pool.query("SELECT ROW_COUNT()", ()).await }).await;
        assert_eq!(count.unwrap_err().kind(), ErrorKind::Misuse);
        let both = || async { add(&pool, 0).await.and(store().await) };
        pool.transaction(both).await.unwrap();
    })
    .await;
    assert_eq!(text(&pool, "SELECT MAX(id) - MAX(n) FROM items").await, "1");
}
