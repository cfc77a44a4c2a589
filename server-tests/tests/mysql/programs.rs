//! What triggers, stored routines and views do to a session, in whichever database they are.

use crate::{Database, add, builder, fresh, text};
use scopepool::mysql::MySql;
use scopepool::{Pool, Reset, elastic, isolated, scope};

const INSERT: &str = "INSERT INTO items () VALUES ()";
const TRIGGER: &str = "CREATE TRIGGER marks BEFORE INSERT ON items FOR EACH ROW";
const FUNCTION: &str = "CREATE FUNCTION enter() RETURNS INT DETERMINISTIC";

/// Whether an elastic scope keeps its connection after `sql`, and the variable that it then reads.
async fn after(pool: &Pool<MySql>, sql: &str) -> (bool, String) {
    elastic(async {
        pool.query(sql, ()).await.unwrap();
        (pool.status().in_use == 1, text(pool, "@tenant").await)
    })
    .await
}

#[tokio::test]
async fn state_that_a_program_sets_pins_an_elastic_scope_and_is_reset() {
    let (sets, other) = (format!("{FUNCTION} RETURN @tenant := 7"), Database::new());
    let there = &other.name;
    other.server.sql(&format!("USE {there}; {TRIGGER} SET @tenant = 7; {sets}"));
    let writes_there = format!("BEGIN INSERT INTO {there}.items () VALUES (); RETURN 1; END");
    for (program, sql) in [
        (format!("{TRIGGER} SET @tenant = 7"), INSERT),
        (sets.clone(), "SELECT `Enter`()"),
        (format!("{sets}; CREATE VIEW entered AS SELECT enter()"), "SELECT * FROM entered"),
        (format!("{sets}; {TRIGGER} SET NEW.n = enter()"), INSERT),
        (format!("CREATE VIEW entered AS SELECT {there}.enter()"), "SELECT * FROM entered"),
        (format!("{FUNCTION} {writes_there}"), "SELECT enter()"),
        ("DO 0".to_owned(), &format!("INSERT INTO `{there}` . items () VALUES ()")),
        (format!("{TRIGGER} INSERT INTO {there}.items () VALUES ()"), INSERT),
    ] {
        let database = Database::new();
        let pool = builder(&database.url()).reset(Reset::UnlessPlain).build().unwrap();
        pool.batch_execute(&program).await.unwrap();
        // The second time, the pool has read the catalog.
        for _ in 0..2 {
            assert_eq!(after(&pool, sql).await, (true, "7".into()), "{program}; {sql}");
            assert_eq!(after(&pool, "SELECT * FROM items").await, (false, "NULL".into()));
        }
    }
}

#[tokio::test]
async fn programs_that_set_nothing_leave_an_elastic_scope_free() {
    let (database, other) = (Database::new(), Database::new());
    let pool = builder(&database.url()).build().unwrap();
    let programs = format!(
        "{TRIGGER} SET NEW.n = IFNULL(@tenant, 7); {FUNCTION} RETURN 1; CREATE TABLE totals (version INT); \
         CREATE TRIGGER counts AFTER INSERT ON items FOR EACH ROW UPDATE totals SET version = version + 1; \
         CREATE PROCEDURE adds() BEGIN {INSERT}; SELECT LAST_INSERT_ID(); END"
    );
    pool.batch_execute(&programs).await.unwrap();
    let elsewhere = format!("INSERT INTO {}.items () VALUES ()", other.name);
    pool.execute(&elsewhere, ()).await.unwrap();
    for sql in [INSERT, "SELECT enter()", &elsewhere] {
        assert_eq!(after(&pool, sql).await, (false, "NULL".into()), "{sql}");
    }
}

#[tokio::test]
async fn a_program_reads_the_id_of_its_callers_insert() {
    for (program, sql) in [
        (&*format!("{FUNCTION} RETURN LAST_INSERT_ID()"), "SELECT enter()"),
        ("CREATE PROCEDURE latest() SELECT @@identity", "CALL latest()"),
        ("CREATE VIEW latest AS SELECT LAST_INSERT_ID()", "SELECT * FROM latest"),
    ] {
        let (pool, _database) = fresh();
        pool.batch_execute(program).await.unwrap();
        let id = elastic(async { add(&pool, 0).await.and(pool.query_one(sql, ()).await) });
        assert_eq!(id.await.unwrap().get(0), Some(1), "{program}");
    }
}

#[tokio::test]
async fn a_sandbox_gives_no_scope_the_id_of_another() {
    let database = Database::new();
    let pool = builder(&database.url()).sandboxed().build().unwrap();
    let id = scope(async {
        add(&pool, 0).await.and(isolated(add(&pool, 0)).await)?;
        pool.query_one("SELECT LAST_INSERT_ID()", ()).await
    });
    assert_eq!(id.await.unwrap_err().kind(), scopepool::ErrorKind::SessionLost);
    assert_eq!(scope(text(&pool, "LAST_INSERT_ID()")).await, "0");
}

#[tokio::test]
async fn the_catalog_is_read_with_a_reset_hook_and_in_a_sandbox() {
    let (database, other) = (Database::new(), Database::new());
    let pool = builder(&database.url()).reset_sql("DO 0").build().unwrap();
    pool.batch_execute("CREATE TABLE more (n INT)").await.unwrap();
    assert_eq!(after(&pool, INSERT).await, (false, "NULL".into()));
    let sandboxed = builder(&database.url()).sandboxed().build().unwrap();
    let elsewhere = format!("SELECT * FROM {}.items", other.name);
    scope(async {
        sandboxed.query(&elsewhere, ()).await.unwrap();
        isolated(add(&sandboxed, 0)).await.unwrap();
    })
    .await;
}
