//! Declared sessions, elastic scopes and a sandboxed pool.

use crate::{Database, add, items, pick, text};
use scopepool::mysql::MySql;
use scopepool::{Builder, Error, ErrorKind, Pool, Reset, Session, elastic, isolated, scope};
use server_tests::proxy::Proxy;

const SHOWN: &str = "CONCAT_WS('/', IFNULL(@tenant, '-'), IFNULL(@app.user, '-'), @@time_zone, @@div_precision_increment)";
const NONE: &str = "-/-/SYSTEM/4";

/// These pools allow a use outside any session, which shows what a session has left behind.
fn builder(url: &str) -> Builder<MySql> {
    crate::builder(url).require_session(false)
}

fn fresh() -> (Pool<MySql>, Database) {
    let database = Database::new();
    (builder(&database.url()).build().unwrap(), database)
}

fn tenant(name: &str) -> Session {
    let session = Session::new().set("@tenant", name).set("app.user", "7");
    session.set("time_zone", "+02:00").set("div_precision_increment", "9")
}

async fn shown(pool: &Pool<MySql>) -> String {
    text(pool, SHOWN).await
}

#[tokio::test]
async fn every_use_inside_has_it_and_none_outside() {
    let database = Database::new();
    for reset in [Reset::Always, Reset::Never] {
        let pool = builder(&database.url()).reset(reset).build().unwrap();
        let both = async || {
            for name in ["a", "", "'; DROP TABLE items; -- \\", "é\0", "007"] {
                let own = format!("{name}/7/+02:00/9");
                let request = async {
                    assert_eq!(shown(&pool).await, own);
                    assert_eq!(pool.with_session(tenant("b"), shown(&pool)).await, "b/7/+02:00/9");
                    scope(pool.batch_execute("SET @other = 1")).await.unwrap();
                    assert_eq!(shown(&pool).await, own);
                };
                pool.with_session(tenant(name), request).await;
                assert_eq!(shown(&pool).await, NONE);
            }
            Ok::<_, Error>(())
        };
        both().await.and(scope(both()).await).and(pool.transaction(both).await).unwrap();
    }
}

#[tokio::test]
async fn a_role_holds_only_inside() {
    let database = Database::new();
    let (url, name) = (database.add_user("secret"), &database.name);
    let [usual, extra] = ["usual", "ex`tra"].map(|role| format!("{role}_{name}"));
    let [first, second] = [&usual, &extra].map(|role| format!("`{}`", role.replace('`', "``")));
    database.server.sql(&format!(
        "CREATE ROLE {first}, {second}; GRANT {first} TO {name}@'127.0.0.1'; GRANT {second} TO {name}@'127.0.0.1'; \
         SET DEFAULT ROLE {first} {} {name}@'127.0.0.1'",
        pick("FOR", "TO"),
    ));
    for reset in [Reset::Always, Reset::Never] {
        let pool = builder(&url).reset(reset).build().unwrap();
        let role = || text(&pool, "CURRENT_ROLE()");
        let both = async || {
            add(&pool, 0).await?;
            assert!(pool.with_session(Session::new().role(&extra), role()).await.contains("tra_"));
            assert!(role().await.contains(&usual));
            Ok::<_, Error>(())
        };
        both().await.unwrap();
        let undone = pool.transaction_with().begin().await.unwrap();
        undone.run(both()).await.unwrap();
        undone.rollback().await.unwrap();
        assert_eq!(text(&pool, "SELECT count(*) FROM items").await, "1", "SET ROLE has committed");
        pool.execute("DELETE FROM items", ()).await.unwrap();
    }
}

#[tokio::test]
async fn a_setting_that_fails_is_named_and_nothing_runs() {
    let (pool, _database) = fresh();
    scope(async {
        for (name, value) in [
            ("time_zone", "hunter2"),
            ("div_precision_increment", "hunter2"),
            ("a_setting", "hunter2"),
            ("x` = 1; --", "hunter2"),
            ("autocommit", "0"),
            ("role", "no_such_role"),
            ("role", "NONE"),
        ] {
            let error =
                pool.with_session(tenant("a").set(name, value), add(&pool, 1)).await.unwrap_err();
            let words = format!("{error:?}");
            assert!(words.contains(&format!("{name:?}")) && !words.contains("hunter2"), "{words}");
            assert_eq!([shown(&pool).await, items(&pool).await], [NONE, ""]);
        }
    })
    .await;
}

#[tokio::test]
async fn each_change_is_one_round_trip() {
    let database = Database::new();
    let proxy = Proxy::start(database.server.port());
    let pool = builder(&database.url_via(proxy.port())).build().unwrap();
    scope(async {
        shown(&pool).await;
        let before = proxy.round_trips();
        for name in ["a", "a", "a", "b"] {
            pool.with_session(tenant(name), shown(&pool)).await;
        }
        shown(&pool).await;
        shown(&pool).await;
        // Under its system variables, the statement is prepared once more.
        assert_eq!(proxy.round_trips() - before, 6 + 3 + 1);
    })
    .await;
}

#[tokio::test]
async fn the_last_id_needs_a_pinned_connection() {
    let (pool, _database) = fresh();
    elastic(async {
        for sql in [
            "SELECT LAST_INSERT_ID()",
            "SELECT @@identity",
            "INSERT INTO items (n) VALUES (ROW_COUNT())",
        ] {
            assert_eq!(pool.query(sql, ()).await.unwrap_err().kind(), ErrorKind::Misuse, "{sql}");
        }
        assert_eq!(pool.insert("INSERT INTO items (n) VALUES (0)", ()).await.unwrap(), Some(1));
        let both =
            async { add(&pool, 0).await.map(|()| text(&pool, "LAST_INSERT_ID()")).unwrap().await };
        assert_eq!((scope(both).await, pool.status().in_use), ("2".into(), 0));
    })
    .await;
}

#[tokio::test]
async fn a_sandboxed_pool_commits_nothing_and_passes_no_setting_on() {
    let (real, database) = fresh();
    let pool = builder(&database.url()).sandboxed().build().unwrap();
    scope(async {
        add(&pool, 1).await.unwrap();
        add(&pool, 1).await.unwrap_err();
        assert_eq!(isolated(pool.with_session(tenant("a"), shown(&pool))).await, "a/7/+02:00/9");
        pool.transaction(|| add(&pool, 2)).await.unwrap();
        pool.batch_execute("SET @tenant = 'a', time_zone = '+05:00'").await.unwrap();
        assert_eq!(shown(&pool).await, "a/-/+05:00/4");
    })
    .await;
    let ddl = pool.batch_execute("DROP TABLE items").await.unwrap_err();
    assert_eq!(ddl.kind(), ErrorKind::Misuse);
    assert_eq!([shown(&pool).await, items(&pool).await, items(&real).await], [NONE, "1,2", ""]);
    pool.close().await;
    assert_eq!(items(&real).await, "");
}
