//! What a session had is never lost, or left for the next owner, without a word.

use crate::{Database, add, builder, fresh, items, session_id, text};
use scopepool::mysql::MySql;
use scopepool::mysql::mysql_async::prelude::Queryable;
use scopepool::{Error, ErrorKind, Pool, Session, scope};
use server_tests::mysql::MySqlServer;
use server_tests::proxy::Proxy;

fn behind_proxy(database: &Database) -> (Pool<MySql>, Proxy) {
    let proxy = Proxy::start(database.server.port());
    (builder(&database.url_via(proxy.port())).build().unwrap(), proxy)
}

#[tokio::test]
async fn the_last_id_of_a_lost_connection_is_not_taken_for_zero() {
    let database = Database::new();
    let (pool, proxy) = behind_proxy(&database);
    for (first, id) in [
        ("DO 0", "LAST_INSERT_ID()"),
        ("UPDATE items SET n = 0", "@@session.last_insert_id"),
        ("INSERT INTO items (id) VALUES (-1)", "@@identity"),
    ] {
        let sql = format!("INSERT INTO items (n) VALUES ({id})");
        let stored = scope(async {
            add(&pool, 0).await?;
            proxy.cut_all();
            pool.transaction(|| async {
                pool.execute(first, ()).await.and(pool.execute(&sql, ()).await)
            })
            .await
        });
        assert_eq!(stored.await.expect_err(id).kind(), ErrorKind::SessionLost, "{id}");
    }
    let its_own = scope(async {
        add(&pool, 0).await?;
        proxy.cut_all();
        let copy = "INSERT INTO items (n) VALUES (LAST_INSERT_ID())";
        pool.transaction(|| async { add(&pool, 0).await.and(pool.execute(copy, ()).await) }).await
    });
    its_own.await.unwrap();
    assert_eq!(
        text(&pool, "SELECT CONCAT(count(*), ' ', MAX(id) - MAX(n)) FROM items").await,
        "6 1"
    );
}

#[tokio::test]
async fn a_retry_does_not_store_the_id_of_the_attempt_before() {
    let (pool, _database) = fresh();
    let has_failed = std::cell::Cell::new(false);
    let body = || async {
        pool.batch_execute("INSERT INTO items (n) VALUES (LAST_INSERT_ID())").await?;
        let deadlock = "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213";
        pool.batch_execute(if has_failed.replace(true) { "DO 0" } else { deadlock }).await
    };
    let both = scope(async { add(&pool, 0).await.and(pool.transaction(body).await) });
    assert_eq!(both.await.unwrap_err().kind(), ErrorKind::SessionLost);
    let after_update = "UPDATE items SET n = 0; INSERT INTO items (n) VALUES (LAST_INSERT_ID())";
    assert_eq!(pool.batch_execute(after_update).await.unwrap_err().kind(), ErrorKind::Misuse);
    assert_eq!(items(&pool).await, "1");
}

#[tokio::test]
async fn a_mode_that_a_retry_would_lack_is_refused() {
    let (pool, _database) = fresh();
    let by_name = format!("SET @@{}_isolation = 'SERIALIZABLE'", crate::pick("tx", "transaction"));
    for (sql, is_refused) in [
        ("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", true),
        ("set transaction read only", true),
        (&by_name, true),
        ("SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE", false),
        ("SET TRANSACTION READ ONLY; BEGIN; COMMIT", false),
    ] {
        let read = || pool.query("SELECT 1", ());
        let both = scope(async { pool.batch_execute(sql).await.and(pool.transaction(read).await) });
        let kind = both.await.err().map(|error| error.kind());
        assert_eq!(kind, is_refused.then_some(ErrorKind::Misuse), "{sql}");
    }
}

#[tokio::test]
async fn a_retry_does_not_go_on_without_what_a_stored_program_has_set() {
    let trigger = "CREATE TRIGGER marks BEFORE INSERT ON items FOR EACH ROW";
    let function = "CREATE FUNCTION enter() RETURNS INT DETERMINISTIC";
    let (insert, call) = ("INSERT INTO items () VALUES ()", "SELECT enter()");
    for (program, sql, is_lost) in [
        (format!("{trigger} SET @tenant = 'acme'"), insert, true),
        (format!("{trigger} SET NEW.n = 1, time_zone = '+05:00'"), insert, true),
        (format!("{function} BEGIN SELECT 'acme' INTO @tenant; RETURN 1; END"), call, true),
        (format!("{function} RETURN GET_LOCK(DATABASE(), 0)"), call, true),
        (format!("{trigger} SET NEW.n = IFNULL(@tenant, 7)"), insert, false),
    ] {
        let database = Database::new();
        let (pool, proxy) = behind_proxy(&database);
        pool.batch_execute(&program).await.unwrap();
        let retried = scope(async {
            pool.query(sql, ()).await?;
            proxy.cut_all();
            pool.transaction(|| pool.query("SELECT @tenant", ())).await
        });
        let kind = retried.await.err().map(|error| error.kind());
        assert_eq!(kind, is_lost.then_some(ErrorKind::SessionLost), "{program}");
    }
}

#[tokio::test]
async fn triggers_that_the_account_may_not_see_count_as_setting_state() {
    let database = Database::new();
    let (name, proxy) = (&database.name, Proxy::start(database.server.port()));
    database.server.sql(&format!(
        "CREATE USER {name}@'127.0.0.1' IDENTIFIED BY 'a'; \
         GRANT SELECT, INSERT ON {name}.* TO {name}@'127.0.0.1'; \
         CREATE TRIGGER {name}.marks BEFORE INSERT ON {name}.items FOR EACH ROW SET @tenant = 'acme'"
    ));
    let pool =
        builder(&format!("mysql://{name}:a@127.0.0.1:{}/{name}", proxy.port())).build().unwrap();
    for (sql, kind) in
        [("SELECT 1", None), ("INSERT INTO items () VALUES ()", Some(ErrorKind::SessionLost))]
    {
        let retried = scope(async {
            pool.query(sql, ()).await?;
            proxy.cut_all();
            pool.transaction(|| pool.query("SELECT @tenant", ())).await
        });
        assert_eq!(retried.await.err().map(|error| error.kind()), kind, "{sql}");
    }
}

#[tokio::test]
async fn every_owner_has_what_init_connect_gives_a_new_login() {
    let server = MySqlServer::start();
    server.sql(
        "CREATE TABLE logins (n INT); CREATE USER app@'127.0.0.1' IDENTIFIED BY 'scopepool'; \
         GRANT ALL ON scopepool.* TO app@'127.0.0.1'; GRANT SELECT ON *.* TO app@'127.0.0.1'",
    );
    let url = server.url().replace("tester", "app");
    for (init, url, read, expected) in [
        (
            "SET @region = 'north', NAMES latin1",
            &url,
            "CONCAT(@region, @@character_set_client)",
            "northutf8mb4",
        ),
        ("SELECT 7 INTO @n", &url, "@n", "7"),
        ("CREATE TEMPORARY TABLE mine AS SELECT 8 AS n", &url, "SELECT n FROM mine", "8"),
        // The server does not run it for an administrator.
        ("SET @region = 'north'", &server.url(), "@region", "NULL"),
        ("INSERT INTO logins VALUES (1)", &url, "SELECT count(*) FROM logins", "1"),
    ] {
        server.sql(&format!("SET GLOBAL init_connect = \"{init}\""));
        let pool = builder(url).build().unwrap();
        let id = session_id(&pool).await;
        for _ in 0..2 {
            assert_eq!(text(&pool, read).await, expected, "{init}");
        }
        assert_eq!(session_id(&pool).await, id);
        if !init.starts_with("INSERT") {
            let sandboxed = builder(url).sandboxed().build().unwrap();
            scope(sandboxed.batch_execute("SET @other = 1")).await.unwrap();
            assert_eq!(text(&sandboxed, read).await, expected, "{init}, in a sandbox");
            sandboxed.close().await;
        }
    }
}

#[tokio::test]
async fn a_change_to_a_declared_setting_is_not_undone_silently() {
    let (pool, _database) = fresh();
    pool.batch_execute("CREATE PROCEDURE enter() SET @tenant = 'zeta'").await.unwrap();
    let session = Session::new().set("@tenant", "acme").set("sql_mode", "ansi_quotes,no_zero_date");
    let then_read = |sql: &'static str| {
        let both =
            async { pool.batch_execute(sql).await.and(pool.query("SELECT @tenant", ()).await) };
        pool.with_session(session.clone(), scope(both))
    };
    for sql in ["SET @tenant = 'zeta'", "DO @TENANT := NULL", "CALL enter()", "SET sql_mode = ''"] {
        let error = then_read(sql).await.expect_err(sql);
        assert_eq!(error.kind(), ErrorKind::Misuse, "{sql}: {error}");
        assert!(error.to_string().contains("with_session"), "{error}");
    }
    for sql in ["SET @other = 1", "SET @tenant = 'acme'"] {
        assert_eq!(then_read(sql).await.unwrap()[0].get(0), Some("acme".to_owned()));
    }
}

#[tokio::test]
async fn a_cached_statement_means_what_a_new_one_would() {
    let (pool, _database) = fresh();
    for (before, change, read, expected) in [
        ("DO 0", "SET div_precision_increment = 2", "1 / 3", "0.33"),
        ("SET @a = 1", "SET @a = 'one'", "@a", "one"),
        ("DO 0", "PREPARE a FROM 'SET sql_mode = PIPES_AS_CONCAT'; EXECUTE a", "1 || 1", "11"),
        ("DO 0", "SET lc_time_names = 'de_DE'", "MONTHNAME('2020-03-01')", "März"),
    ] {
        scope(async {
            pool.batch_execute(before).await.unwrap();
            text(&pool, read).await;
            pool.batch_execute(change).await.unwrap();
            assert_eq!(text(&pool, read).await, expected, "{change}");
        })
        .await;
    }
}

#[tokio::test]
async fn a_cached_statement_follows_a_declared_setting() {
    let (pool, _database) = fresh();
    scope(async {
        for (name, value, read, expected) in [
            ("div_precision_increment", "2", "1 / 3", "0.33"),
            ("lc_time_names", "de_DE", "MONTHNAME('2020-03-01')", "März"),
        ] {
            pool.with_session(Session::new(), text(&pool, read)).await;
            let session = Session::new().set(name, value);
            assert_eq!(pool.with_session(session, text(&pool, read)).await, expected);
        }
    })
    .await;
}

#[tokio::test]
async fn the_row_count_is_never_that_of_the_drivers_own_query() {
    let (pool, _database) = fresh();
    let count = scope(async {
        let insert = "INSERT INTO items (id) VALUES (1), (2)";
        pool.run(async |raw| Ok(raw.query_drop(insert).await?)).await?;
        Ok::<_, Error>(pool.query_one("SELECT ROW_COUNT()", ()).await?.get::<i64, _>(0))
    });
    assert_eq!(count.await.unwrap_err().kind(), ErrorKind::Misuse);
    pool.batch_execute("CREATE PROCEDURE bump() UPDATE items SET n = n + 1").await.unwrap();
    let after_call = pool.transaction(|| async {
        pool.batch_execute("CALL bump()").await?;
        Ok::<_, Error>(text(&pool, "ROW_COUNT()").await)
    });
    assert_eq!((after_call.await.unwrap(), items(&pool).await), ("2".into(), "1,2".into()));
}
