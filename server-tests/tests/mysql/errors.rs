//! Which errors are retried, which cost a connection, and how much the pool may use.

use crate::{Database, LONG_QUERY, SLEEPERS, add, builder, fresh, pick, session_id, text, until};
use futures::future::join_all;
use scopepool::{Error, ErrorKind};
use server_tests::mysql::{MySqlServer, USER};
use server_tests::proxy::Proxy;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// Has a table `items`, and a user who is not an administrator.
fn ordinary(options: &[&str]) -> (MySqlServer, String) {
    let server = MySqlServer::start_with(options);
    server.sql(
        "CREATE TABLE items (id INT); CREATE USER app@'127.0.0.1' IDENTIFIED BY 'scopepool'; \
         GRANT ALL ON items TO app@'127.0.0.1'",
    );
    let url = server.url().replace(USER, "app");
    (server, url)
}

#[tokio::test]
async fn a_transaction_that_breaks_a_limit_runs_once_and_names_it() {
    let (server, url) = ordinary(&["--max-allowed-packet=1M"]);
    let pool = builder(&url).build().unwrap();
    let large = pool.transaction(|| pool.query("SELECT LENGTH(?)", (vec![b'x'; 2 << 20],))).await;
    let error = large.unwrap_err();
    assert!(error.to_string().contains("max_allowed_packet"), "{error}");
    assert_eq!(pool.status().retries, 0);

    server.sql(pick("SET GLOBAL idle_transaction_timeout = 1", "SET GLOBAL wait_timeout = 1"));
    let proxy = Proxy::start(server.port());
    let via = url.replace(&server.port().to_string(), &proxy.port().to_string());
    let (pool, runs) = (builder(&via).build().unwrap(), AtomicU32::new(0));
    let dawdles = pool.transaction(|| async {
        assert_eq!(runs.fetch_add(1, Relaxed), 0, "it ran again");
        let id = session_id(&pool).await;
        // The server's clock then starts well before the client has its answer.
        proxy.set_delay(Duration::from_millis(250));
        add(&pool, 1).await?;
        proxy.set_delay(Duration::ZERO);
        let is_gone =
            format!("NOT EXISTS (SELECT 1 FROM information_schema.processlist WHERE id = {id})");
        until(&server.url(), &is_gone).await;
        add(&pool, 2).await
    });
    let error = dawdles.await.unwrap_err().to_string();
    assert!(error.contains("idle") || error.contains("inactivity"), "{error}");
}

#[tokio::test]
async fn a_server_that_is_not_ready_is_waited_for() {
    let (server, url) = ordinary(&[]);
    let statements = ("max_prepared_stmt_count = 0", "max_prepared_stmt_count = 1000");
    let offline = ("offline_mode = ON", "offline_mode = OFF");
    for (closes, opens) in pick(vec![statements], vec![statements, offline]) {
        server.sql(&format!("SET GLOBAL {closes}"));
        let proxy = Proxy::start(server.port());
        let via = url.replace(&server.port().to_string(), &proxy.port().to_string());
        let pool = builder(&via).build().unwrap();
        let reopens = async {
            while proxy.accepted() < 2 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            server.sql(&format!("SET GLOBAL {opens}"));
            Ok(())
        };
        tokio::try_join!(add(&pool, 1), reopens).unwrap();
    }
}

#[tokio::test]
async fn a_pool_that_began_on_a_replica_follows_the_address_to_a_primary() {
    let ((replica, url), (primary, _)) = (ordinary(&[]), ordinary(&[]));
    replica.sql("SET GLOBAL read_only = 1");
    let proxy = Proxy::start(replica.port());
    let via = url.replace(&replica.port().to_string(), &proxy.port().to_string());
    let pool = builder(&via).max_size(3).min_idle(3).build().unwrap();
    pool.ready().await.unwrap();
    proxy.set_upstream(primary.port());
    assert_eq!(add(&pool, 0).await.unwrap_err().kind(), ErrorKind::ReadOnly);
    join_all((1..7).map(|id| add(&pool, id)))
        .await
        .into_iter()
        .collect::<Result<(), Error>>()
        .unwrap();
    assert_eq!(primary.sql("SELECT count(*) FROM items"), "6");
}

#[tokio::test]
async fn many_abandoned_statements_need_one_connection_more() {
    let database = Database::new();
    let url = database.add_user("secret");
    database
        .server
        .sql(&format!("ALTER USER {}@'127.0.0.1' WITH MAX_USER_CONNECTIONS 22", database.name));
    let pool = builder(&url).max_size(20).build().unwrap();
    let (admin, all_sleep) = (database.url(), format!("{SLEEPERS} = 20"));
    tokio::select! {
        _ = join_all((0..20).map(|_| pool.query(LONG_QUERY, ()))) => panic!("they ended by themselves"),
        () = until(&admin, &all_sleep) => {}
    }
    let sessions = format!(
        "SELECT id FROM information_schema.processlist WHERE db = '{}' AND user = db ORDER BY id",
        database.name
    );
    let before = database.server.sql(&sessions);
    until(&database.url(), &format!("{SLEEPERS} = 0")).await;
    // A KILL that found no room would have cost its session.
    assert_eq!((before.lines().count(), database.server.sql(&sessions)), (20, before.clone()));
}

#[tokio::test]
async fn the_ledger_is_pruned_in_batches_that_commit_one_by_one() {
    let (pool, database) = fresh();
    // The last token is locked. One DELETE would keep its locks on all the others meanwhile.
    let ledger = "CREATE TABLE scopepool_ledger_v1 (token CHAR(32) NOT NULL PRIMARY KEY, \
                      committed BIGINT NOT NULL, written_at BIGINT NOT NULL); \
                  INSERT INTO scopepool_ledger_v1 \
                      WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200) \
                      SELECT MD5(CONCAT(a.i, ' ', b.i)), 1, 0 FROM n a, n b; \
                  INSERT INTO scopepool_ledger_v1 VALUES (REPEAT('f', 32), 1, 0)";
    pool.batch_execute(ledger).await.unwrap();
    let blocker = pool.conn().await.unwrap();
    let lock = "BEGIN; SELECT 1 FROM scopepool_ledger_v1 WHERE token = REPEAT('f', 32) FOR UPDATE";
    blocker.batch_execute(lock).await.unwrap();

    let (url, old) =
        (database.url(), "(SELECT count(*) FROM scopepool_ledger_v1 WHERE written_at = 0)");
    let writers = builder(&url).max_size(2).build().unwrap();
    let write = writers.transaction_with().exactly_once().run(|| add(&writers, 1));
    let (url, pool) = (&url, &writers);
    let prune = async {
        until(url, &format!("{old} <= 1000")).await;
        blocker.batch_execute("COMMIT").await
    };
    tokio::try_join!(write, prune).unwrap();
    until(url, &format!("{old} = 0")).await;
    assert_eq!(text(pool, "SELECT count(*) FROM scopepool_ledger_v1").await, "1");
}
