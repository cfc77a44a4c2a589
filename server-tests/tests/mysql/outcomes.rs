//! What a call reports is what happened.

use crate::{Database, abandon, add, builder, fresh, items, pick, session_id, text, until_stopped};
use scopepool::mysql::mysql_async::prelude::Queryable;
use scopepool::{Error, ErrorKind, scope};
use server_tests::mysql::MySqlServer;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

const HASTY: Duration = Duration::from_millis(300);

#[tokio::test]
async fn lone_writes_commit_whatever_turns_autocommit_off() {
    let server = MySqlServer::start_with(&["--autocommit=0"]);
    server.sql(
        "CREATE TABLE items (id INT); CREATE USER app@'127.0.0.1' IDENTIFIED BY 'scopepool'; \
         GRANT ALL ON items TO app@'127.0.0.1'",
    );
    let url = server.url().replace("tester", "app");
    for (round, setting) in
        [(1, "autocommit = 0"), (2, "autocommit = 1, GLOBAL init_connect = 'SET autocommit = 0'")]
    {
        server.sql(&format!("SET GLOBAL {setting}"));
        let pool = builder(&url).build().unwrap();
        for id in 0..4 {
            add(&pool, id).await.unwrap();
            // A reset takes the global value of that moment.
            server.sql("SET GLOBAL autocommit = 0");
        }
        assert_eq!(server.sql("SELECT count(*) FROM items"), (4 * round).to_string(), "{setting}");
    }
}

#[tokio::test]
async fn a_statement_that_takes_a_kill_for_success_has_timed_out() {
    let (holder, database) = fresh();
    let pool = builder(&database.url()).statement_timeout(HASTY).build().unwrap();
    let (holder, name) = (holder.conn().await.unwrap(), &database.name);
    holder.query("SELECT GET_LOCK(?, 0)", (name,)).await.unwrap();
    let locks = format!("SELECT GET_LOCK('{name}', 600)");
    for sql in ["SELECT SLEEP(600)", "DO SLEEP(600)", "SELECT BENCHMARK(1e12, MD5('a'))", &locks] {
        let in_transaction = pool.transaction(|| pool.query(sql, ())).await.map(drop);
        let results = [
            scope(pool.query(sql, ())).await.map(drop),
            scope(pool.batch_execute(sql)).await,
            in_transaction,
        ];
        let kinds = results.map(|result| result.map_err(|error| error.kind()));
        assert_eq!(kinds, [Err(ErrorKind::StatementTimeout); 3], "{sql}");
    }
}

#[tokio::test]
async fn the_rest_of_a_stopped_batch_does_not_run() {
    let (pool, database) = fresh();
    let (url, batch) = (database.url(), "DO SLEEP(600); INSERT INTO items (id) VALUES (1)");
    abandon(&url, pool.batch_execute(batch)).await;
    assert_eq!(items(&pool).await, "");

    let hasty = builder(&url).statement_timeout(HASTY).build().unwrap();
    let error = hasty.batch_execute(&format!("INSERT INTO items (id) VALUES (2); {batch}")).await;
    assert_eq!(error.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    until_stopped(&url).await;
    assert_eq!(items(&pool).await, "2");
}

#[tokio::test]
async fn a_timeout_whose_kill_cannot_be_sent_is_an_unknown_outcome() {
    let database = Database::new();
    let url = database.add_user("secret");
    database
        .server
        .sql(&format!("ALTER USER {}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 1", database.name));
    let pool = builder(&url).statement_timeout(HASTY).build().unwrap();
    let slow = pool.execute("INSERT INTO items (id) SELECT 1 + SLEEP(2)", ()).await;
    assert_eq!(slow.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn nothing_that_has_been_committed_is_reported_as_rolled_back() {
    let (pool, database) = fresh();
    pool.batch_execute("CREATE PROCEDURE commits() BEGIN COMMIT; END").await.unwrap();
    pool.batch_execute("CREATE PROCEDURE rolls_back() BEGIN ROLLBACK; END").await.unwrap();
    let url = database.add_user("secret");
    let pool = builder(&url).build().unwrap();
    let (refused, unknown) = ((ErrorKind::Misuse, ""), (ErrorKind::OutcomeUnknown, "1"));
    for (sql, expected) in [
        (pick("SET DEFAULT ROLE NONE", "SET DEFAULT ROLE NONE TO CURRENT_USER"), refused),
        ("SET STATEMENT max_statement_time = 9 FOR ALTER TABLE items COMMENT 'a'", refused),
        ("PREPARE ddl FROM 'CREATE TABLE a (n INT)'; EXECUTE ddl", unknown),
        // It commits before it fails.
        ("PREPARE ddl FROM 'CREATE TABLE items (n INT)'; EXECUTE ddl", unknown),
        ("/*!999999 SELECT */ CREATE TABLE b (n INT)", unknown),
        ("CREATE /*!999999 TEMPORARY */ TABLE c (n INT)", unknown),
        ("CALL commits()", unknown),
        ("CALL rolls_back()", (ErrorKind::RolledBack, "")),
    ] {
        let undone = Arc::new(AtomicU32::new(0));
        let result = pool.transaction(|| async {
            let undone = undone.clone();
            pool.after_undo(async move { _ = undone.fetch_add(1, Relaxed) })?;
            add(&pool, 1).await?;
            pool.transaction(|| pool.batch_execute(sql)).await
        });
        let kind = result.await.unwrap_err().kind();
        assert_eq!((kind, items(&pool).await.as_str()), expected, "{sql}");
        assert_eq!(undone.load(Relaxed), u32::from(expected != unknown), "{sql}");
        pool.batch_execute("DELETE FROM items").await.unwrap();
    }
}

#[tokio::test]
async fn a_commit_under_a_lock_is_an_unknown_outcome_however_the_body_ends() {
    let (pool, _database) = fresh();
    for sql in ["COMMIT", "ALTER TABLE items COMMENT 'a'; ROLLBACK"] {
        for end in [Ok(()), Err(Error::new(ErrorKind::Config, "the body gives up"))] {
            let result = pool.transaction(|| async {
                add(&pool, 1).await?;
                pool.conn().await?.lock().await?.query_drop(sql).await.unwrap();
                end.clone()
            });
            assert_eq!(result.await.unwrap_err().kind(), ErrorKind::OutcomeUnknown, "{sql}");
            assert_eq!(pool.execute("DELETE FROM items", ()).await.unwrap(), 1);
        }
    }
}

#[tokio::test]
async fn cached_statements_follow_a_migration_and_the_sql_mode() {
    let (pool, database) = fresh();
    scope(async {
        let (id, read) = (session_id(&pool).await, || pool.query_one("SELECT * FROM items", ()));
        pool.batch_execute("INSERT INTO items VALUES (1, 500)").await.unwrap();
        read().await.unwrap();
        database.server.sql(&format!("ALTER TABLE {}.items MODIFY n BIGINT FIRST", database.name));
        assert_eq!(read().await.unwrap().get::<i64, _>("n"), Some(500));

        assert_eq!(text(&pool, "1 || 1").await, "1");
        pool.batch_execute("SET sql_mode = 'PIPES_AS_CONCAT'").await.unwrap();
        assert_eq!((text(&pool, "1 || 1").await.as_str(), session_id(&pool).await), ("11", id));
    })
    .await;
}

#[tokio::test]
async fn ddl_that_commits_and_then_fails_to_get_its_lock_is_not_retried() {
    let (pool, database) = fresh();
    pool.batch_execute("CREATE TABLE busy (n INT)").await.unwrap();
    let reader = builder(&database.url()).build().unwrap().conn().await.unwrap();
    reader.batch_execute("BEGIN; SELECT * FROM busy").await.unwrap();
    let alter = "ALTER TABLE busy COMMENT 'a'";
    let times_out = pool.transaction(|| async {
        pool.batch_execute("INSERT INTO items () VALUES (); SET lock_wait_timeout = 1").await?;
        pool.run(async |raw| Ok(raw.query_drop(alter).await?)).await
    });
    assert_eq!(times_out.await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);

    let id = session_id(&pool).await;
    let is_killed = pool.transaction(|| async {
        pool.batch_execute(&format!(
            "INSERT INTO items () VALUES (); PREPARE ddl FROM \"{alter}\"; EXECUTE ddl"
        ))
        .await
    });
    let kill = async {
        let waits = format!(
            "EXISTS (SELECT 1 FROM information_schema.processlist WHERE id = {id} AND state LIKE '%metadata lock')"
        );
        crate::until(&database.url(), &waits).await;
        database.server.sql(&format!("KILL CONNECTION {id}"));
    };
    assert_eq!(tokio::join!(is_killed, kill).0.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(items(&pool).await, "1,2");
}

#[tokio::test]
async fn a_deadlock_under_run_is_retried_even_after_ddl_in_the_same_scope() {
    let (_, database) = fresh();
    let pool = builder(&database.url()).max_size(2).build().unwrap();
    pool.batch_execute("INSERT INTO items (id) VALUES (1), (2)").await.unwrap();
    let (both_hold_a_row, runs) = (tokio::sync::Barrier::new(2), AtomicU32::new(0));
    let bump = |id: i32| {
        pool.run(async move |raw| {
            Ok(raw.exec_drop("UPDATE items SET n = n + 1 WHERE id = ?", (id,)).await?)
        })
    };
    let cross = async |first, second| {
        pool.batch_execute(&format!("CREATE TABLE t{first} (n INT)")).await?;
        let work = pool.transaction(|| async {
            bump(first).await?;
            if runs.fetch_add(1, Relaxed) < 2 {
                both_hold_a_row.wait().await;
            }
            bump(second).await
        });
        work.await
    };
    tokio::try_join!(scope(cross(1, 2)), scope(cross(2, 1))).unwrap();
    assert_eq!(text(&pool, "SELECT GROUP_CONCAT(n) FROM items").await, "2,2");
}
