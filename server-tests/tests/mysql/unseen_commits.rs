//! A transaction runs again, or counts as rolled back, only if nothing of it has been kept.

use crate::{Database, add, builder, fresh, items, text};
use scopepool::mysql::MySql;
use scopepool::mysql::mysql_async::prelude::Queryable;
use scopepool::{Error, ErrorKind, Pool, Retry};
use server_tests::proxy::{Fault, Moment, Proxy};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use tokio::sync::Barrier;

const LOCK_TIMEOUT: &str = "SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1205";
const DEADLOCK: &str = "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213";

async fn raw(pool: &Pool<MySql>, sql: &str) -> Result<(), Error> {
    pool.run(async |raw| Ok(raw.query_drop(sql).await?)).await
}

#[tokio::test]
async fn a_commit_with_a_new_transaction_behind_it_is_an_unknown_outcome() {
    let (pool, _database) = fresh();
    pool.batch_execute(&format!(
        "CREATE PROCEDURE restart() BEGIN COMMIT; START TRANSACTION; END; \
         CREATE PROCEDURE begins() START TRANSACTION; \
         CREATE PROCEDURE chains() COMMIT AND CHAIN; \
         CREATE PROCEDURE fails() BEGIN COMMIT; START TRANSACTION; {DEADLOCK}; END"
    ))
    .await
    .unwrap();
    for call in ["CALL restart()", "CALL begins()", "CALL chains()", "CALL fails()"] {
        for (is_raw, end) in [(false, DEADLOCK), (false, "DO 0"), (false, ""), (true, DEADLOCK)] {
            let result = pool.transaction_with().retry(Retry::attempts(2)).run(|| async {
                add(&pool, 0).await?;
                if is_raw {
                    raw(&pool, call).await?
                } else {
                    pool.batch_execute(call).await?
                }
                match end {
                    "" => Err(Error::new(ErrorKind::Config, "the body gives up")),
                    sql => pool.batch_execute(sql).await,
                }
            });
            let kind = result.await.err().map(|error| error.kind());
            let rows = pool.execute("DELETE FROM items", ()).await.unwrap();
            assert_eq!((kind, rows), (Some(ErrorKind::OutcomeUnknown), 1), "{call}, then {end}");
        }
    }
}

#[tokio::test]
async fn a_procedure_that_leaves_the_transaction_alone_is_retried() {
    let (pool, _database) = fresh();
    pool.batch_execute("CREATE PROCEDURE adds() INSERT INTO items () VALUES ()").await.unwrap();
    scopepool::scope(async {
        pool.batch_execute("BEGIN; COMMIT; BEGIN; ROLLBACK").await.unwrap();
        let runs = AtomicU32::new(0);
        let result = pool.transaction(|| async {
            pool.transaction(|| pool.batch_execute("CALL adds()")).await?;
            raw(&pool, "CALL adds()").await?;
            pool.batch_execute(if runs.fetch_add(1, Relaxed) < 2 { DEADLOCK } else { "DO 0" }).await
        });
        result.await.unwrap();
    })
    .await;
    assert_eq!(items(&pool).await, "5,6");
}

#[tokio::test]
async fn a_connection_that_is_lost_after_a_possible_commit_is_not_retried() {
    let database = Database::new();
    let proxy = Proxy::start(database.server.port());
    let pool = builder(&database.url_via(proxy.port())).build().unwrap();
    pool.batch_execute("CREATE PROCEDURE begins() START TRANSACTION").await.unwrap();
    for is_raw in [false, true] {
        let (runs, call) = (AtomicU32::new(0), "CALL begins()");
        let result = pool.transaction(|| async {
            add(&pool, 0).await?;
            if runs.fetch_add(1, Relaxed) == 0 {
                if is_raw {
                    raw(&pool, call).await?
                } else {
                    pool.batch_execute(call).await?
                }
                proxy.cut_all();
            }
            pool.batch_execute("DO 0").await
        });
        let kind = result.await.err().map(|error| error.kind());
        let rows = pool.execute("DELETE FROM items", ()).await.unwrap();
        assert_eq!((kind, rows), (Some(ErrorKind::OutcomeUnknown), 1), "{is_raw}");
    }
}

#[tokio::test]
async fn a_rollback_with_a_new_transaction_behind_it_commits_no_half() {
    let (pool, _database) = fresh();
    for sql in [
        "ROLLBACK; BEGIN",
        "ROLLBACK AND CHAIN",
        "ROLLBACK; SET autocommit = 0; SELECT * FROM items",
    ] {
        let result = pool.transaction(|| async {
            add(&pool, 1).await?;
            raw(&pool, sql).await?;
            add(&pool, 2).await
        });
        assert_eq!((result.await.is_err(), items(&pool).await.as_str()), (true, ""), "{sql}");
    }
}

#[tokio::test]
async fn a_write_that_cannot_be_rolled_back_is_not_made_twice() {
    let database = Database::new();
    let proxy = Proxy::start(database.server.port());
    let pool = builder(&database.url_via(proxy.port())).build().unwrap();
    pool.batch_execute("CREATE TABLE log (n INT) ENGINE = MyISAM").await.unwrap();
    for end in [LOCK_TIMEOUT, DEADLOCK, "SELECT nothing", "cut"] {
        let runs = AtomicU32::new(0);
        let log = || async {
            add(&pool, 0).await?;
            pool.execute("INSERT INTO log VALUES (1)", ()).await?;
            match end {
                _ if runs.fetch_add(1, Relaxed) > 0 => Ok(()),
                "cut" => {
                    proxy.cut_all();
                    add(&pool, 0).await
                }
                sql => pool.batch_execute(sql).await,
            }
        };
        let result = pool.transaction(log);
        let kind = result.await.err().map(|error| error.kind());
        let rows = pool.execute("DELETE FROM log", ()).await.unwrap();
        assert_eq!((kind, rows), (Some(ErrorKind::OutcomeUnknown), 1), "{end}");
    }
}

#[tokio::test]
async fn no_lost_connection_repeats_such_a_write_in_any_database() {
    let other = Database::new();
    let there = format!("{}.log", other.name);
    other.server.sql(&format!("CREATE TABLE {there} (n INT) ENGINE = MyISAM"));
    let write_there = format!("INSERT INTO {there} VALUES (1)");
    let trigger = format!("CREATE TRIGGER logs BEFORE INSERT ON items FOR EACH ROW {write_there}");
    for (schema, sql, log) in [
        ("CREATE TABLE log (n INT) ENGINE = MyISAM", "INSERT INTO log VALUES (1)", "log"),
        ("DO 0", &write_there, &there),
        (&trigger, "INSERT INTO items () VALUES ()", &there),
    ] {
        let database = Database::new();
        let proxy = Proxy::start(database.server.port());
        let pool = builder(&database.url_via(proxy.port())).build().unwrap();
        pool.batch_execute(schema).await.unwrap();
        for lost_at in ["DO 'lost'", "COMMIT AND"] {
            proxy.trap(lost_at, Moment::BeforeRequest, Fault::Cut);
            let result = pool.transaction_with().exactly_once().run(|| async {
                pool.execute(sql, ()).await?;
                pool.batch_execute("DO 'lost'").await
            });
            let kind = result.await.err().map(|error| error.kind());
            let rows = pool.execute(&format!("DELETE FROM {log}"), ()).await.unwrap();
            assert_eq!((kind, rows), (Some(ErrorKind::OutcomeUnknown), 1), "{sql}, {lost_at}");
        }
        proxy.trap("DO 'lost'", Moment::BeforeRequest, Fault::Cut);
        let result = pool.transaction(|| async {
            raw(&pool, sql).await?;
            pool.batch_execute("DO 'lost'").await
        });
        let kind = result.await.err().map(|error| error.kind());
        let rows = pool.execute(&format!("DELETE FROM {log}"), ()).await.unwrap();
        assert_eq!((kind, rows), (Some(ErrorKind::OutcomeUnknown), 1), "{sql} under run");
    }
}

#[tokio::test]
async fn a_cancelled_transaction_whose_write_stays_runs_no_undo_hook() {
    let (pool, _database) = fresh();
    pool.batch_execute("CREATE TABLE log (n INT) ENGINE = MyISAM").await.unwrap();
    for (table, is_undone) in [("log", false), ("items", true)] {
        let (undone, heard) = futures::channel::oneshot::channel();
        let transaction = pool.transaction_with().begin().await.unwrap();
        let write = async {
            pool.after_undo(async move { undone.send(()).unwrap() })?;
            pool.execute(&format!("INSERT INTO {table} (n) VALUES (1)"), ()).await
        };
        transaction.run(write).await.unwrap();
        drop(transaction);
        assert_eq!(heard.await.is_ok(), is_undone, "{table}");
    }
}

#[tokio::test]
async fn a_deadlock_does_not_repeat_a_write_that_cannot_be_rolled_back() {
    let database = Database::new();
    let pool = builder(&database.url()).max_size(2).build().unwrap();
    pool.batch_execute(
        "CREATE TABLE log (n INT) ENGINE = MyISAM; INSERT INTO items (id) VALUES (1), (2)",
    )
    .await
    .unwrap();
    let (both_hold_a_row, runs) = (Barrier::new(2), AtomicU32::new(0));
    let bump = |id: i32| pool.execute("UPDATE items SET n = n + 1 WHERE id = ?", (id,));
    let cross = async |first, second| {
        let work = pool.transaction(|| async {
            bump(first).await?;
            pool.execute("INSERT INTO log VALUES (1)", ()).await?;
            if runs.fetch_add(1, Relaxed) < 2 {
                both_hold_a_row.wait().await;
            }
            bump(second).await
        });
        work.await.err().map(|error| error.kind())
    };
    let (one, other) = tokio::join!(cross(1, 2), cross(2, 1));
    assert_eq!(one.xor(other), Some(ErrorKind::OutcomeUnknown));
    assert_eq!(text(&pool, "SELECT count(*) FROM log").await, "2");
}

#[tokio::test]
async fn a_write_in_a_nested_read_only_transaction_is_refused() {
    let (pool, _database) = fresh();
    pool.batch_execute(
        "CREATE PROCEDURE adds() INSERT INTO items () VALUES (); \
         CREATE FUNCTION bumps() RETURNS INT DETERMINISTIC BEGIN UPDATE items SET n = 9; RETURN 1; END",
    )
    .await
    .unwrap();
    let insert = "INSERT INTO items () VALUES ()";
    for (sql, is_raw) in
        [(insert, false), ("CALL adds()", false), ("SELECT bumps()", false), (insert, true)]
    {
        let outer = pool.transaction(|| async {
            add(&pool, -1).await?;
            let read_only = || pool.transaction_with().read_only();
            let write = || async {
                if is_raw { raw(&pool, sql).await } else { pool.batch_execute(sql).await }
            };
            let error = read_only().run(|| pool.transaction(write)).await.expect_err(sql);
            assert_eq!(error.sqlstate(), Some("25006"), "{sql}: {error}");
            read_only().run(|| pool.query("SELECT n FROM items GROUP BY n", ())).await?;
            add(&pool, -2).await
        });
        outer.await.unwrap();
        assert_eq!(
            text(&pool, "SELECT GROUP_CONCAT(id + n ORDER BY id) FROM items").await,
            "-2,-1"
        );
        pool.execute("DELETE FROM items", ()).await.unwrap();
    }
}

#[tokio::test]
async fn a_statement_that_declines_to_wait_for_a_lock_runs_once() {
    let (pool, database) = fresh();
    let nowait = "SELECT n FROM items WHERE id = 1 FOR UPDATE NOWAIT";
    pool.batch_execute(&format!(
        "INSERT INTO items (id) VALUES (1); CREATE PROCEDURE tries() BEGIN PREPARE a FROM '{nowait}'; EXECUTE a; END"
    ))
    .await
    .unwrap();
    let rival = builder(&database.url()).build().unwrap().conn().await.unwrap();
    rival.batch_execute("BEGIN; UPDATE items SET n = 1 WHERE id = 1").await.unwrap();
    for (sql, is_raw) in [(nowait, false), ("CALL tries()", false), (nowait, true)] {
        let runs = AtomicU32::new(0);
        let result = pool.transaction_with().retry(Retry::attempts(3)).run(|| async {
            runs.fetch_add(1, Relaxed);
            let lock = || async {
                if is_raw { raw(&pool, sql).await } else { pool.batch_execute(sql).await }
            };
            Ok::<_, Error>(pool.transaction(lock).await.unwrap_err().kind())
        });
        assert_eq!(
            (result.await.ok(), runs.load(Relaxed)),
            (Some(ErrorKind::Statement), 1),
            "{sql}"
        );
    }
}
