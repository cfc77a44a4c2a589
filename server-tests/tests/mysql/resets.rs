//! Every owner gets the session that the login had.

use crate::{Database, builder, fresh, pick, session_id, text};
use scopepool::scope;
use server_tests::mysql::{Flavor, MySqlServer};

fn server_with_user() -> (MySqlServer, String) {
    let server = MySqlServer::start();
    server.sql(
        "CREATE TABLE items (id INT); CREATE USER app@'127.0.0.1' IDENTIFIED BY 'scopepool'; \
         CREATE TABLE other (id INT); GRANT SELECT ON other TO app@'127.0.0.1'",
    );
    let url = server.url().replace("tester", "app");
    (server, url)
}

#[tokio::test]
async fn the_roles_and_settings_of_the_login_come_back() {
    let (server, url) = server_with_user();
    server.sql(
        "CREATE ROLE reader; GRANT SELECT ON items TO reader; GRANT reader TO app@'127.0.0.1'",
    );
    server.sql(pick(
        "SET DEFAULT ROLE reader FOR app@'127.0.0.1'; ALTER USER app@'127.0.0.1' WITH MAX_STATEMENT_TIME 77",
        "SET GLOBAL activate_all_roles_on_login = ON",
    ));
    server.sql(
        "SET GLOBAL init_connect = \"SET time_zone = '+03:00', sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES', \
         group_concat_max_len = 77, sql_safe_updates = ON, collation_connection = utf8mb4_bin\"",
    );
    let limit = pick("@@max_statement_time", "77");
    let state = format!(
        "SELECT CONCAT_WS(' ', count(*), @@time_zone, @@group_concat_max_len, @@sql_safe_updates + 0, \
         @@collation_connection, FLOOR({limit}), @@sql_mode LIKE '%NO_BACKSLASH%') FROM items"
    );
    let pool = builder(&url).build().unwrap();
    let id = session_id(&pool).await;
    for meddling in ["SELECT 1", "SET ROLE NONE; SET time_zone = '+00:00'", "SELECT 1"] {
        scope(pool.batch_execute(meddling)).await.unwrap();
        assert_eq!(text(&pool, &state).await, "0 +03:00 77 1 utf8mb4_bin 77 1", "{meddling}");
    }
    assert_eq!(session_id(&pool).await, id);
}

#[tokio::test]
async fn a_variable_compares_with_a_column_of_the_default_collation() {
    let (pool, _database) = fresh();
    let words =
        "CREATE TABLE words (s VARCHAR(9)) CHARACTER SET utf8mb4; INSERT INTO words VALUES ('a')";
    pool.batch_execute(words).await.unwrap();
    pool.retire_all();
    for _ in 0..2 {
        scope(async {
            pool.batch_execute("SET @w = 'a'").await.unwrap();
            assert_eq!(text(&pool, "SELECT count(*) FROM words WHERE s = @w").await, "1");
        })
        .await;
    }
}

#[tokio::test]
async fn a_resource_group_does_not_reach_the_next_owner() {
    let database = Database::new();
    let (pool, name) = (builder(&database.url()).build().unwrap(), &database.name);
    let id = session_id(&pool).await;
    if Flavor::under_test() == Flavor::MariaDb {
        let error = scope(pool.batch_execute("SET RESOURCE GROUP USR_default")).await.unwrap_err();
        return assert_eq!(error.sqlstate(), Some("42000"), "MariaDB has them now");
    }
    database.server.sql(&format!("CREATE RESOURCE GROUP {name} TYPE = USER"));
    let group = "SELECT resource_group FROM performance_schema.threads WHERE processlist_id = CONNECTION_ID()";
    scope(async {
        pool.batch_execute(&format!("SET RESOURCE GROUP {name}")).await.unwrap();
        assert_eq!(&text(&pool, group).await, name);
    })
    .await;
    assert_eq!((text(&pool, group).await.as_str(), session_id(&pool).await), ("USR_default", id));
}
