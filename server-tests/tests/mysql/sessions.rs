use crate::{
    Database, add, builder, builder_for, fresh, in_transaction, items, pick, session_id, text,
    until,
};
use scopepool::mysql::MySql;
use scopepool::mysql::mysql_async::prelude::Queryable;
use scopepool::mysql::mysql_async::{Opts, OptsBuilder};
use scopepool::{Error, scope};
use server_tests::mysql::DATABASE;
use tokio::sync::oneshot;

#[tokio::test]
async fn the_next_owner_sees_nothing_of_the_last() {
    let (pool, database) = fresh();
    let name = &database.name;
    database.server.sql(&format!("CREATE ROLE {name}; GRANT {name} TO CURRENT_USER"));
    let limit = pick("max_statement_time", "max_execution_time");
    let isolation = pick("tx_isolation", "transaction_isolation");
    let state = &format!(
        "CONCAT_WS('/', CONNECTION_ID(), DATABASE(), CURRENT_ROLE(), @mine, @@autocommit, \
                 @@{limit}, @@character_set_client, @@collation_connection, @@{isolation})"
    );
    let before = scope(text(&pool, state)).await;
    let meddle = format!(
        "CREATE TEMPORARY TABLE scratch (n INT); DO GET_LOCK('{name}', 0); PREPARE mine FROM 'DO 0'; \
         SET @mine = 1, {limit} = 99, autocommit = 0; SET NAMES latin1; SET ROLE {name}; \
         SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE; LOCK TABLES items WRITE; USE {DATABASE}"
    );
    scope(pool.batch_execute(&meddle)).await.unwrap();

    until(&database.url(), &format!("IS_FREE_LOCK('{name}') AND NOT EXISTS (SELECT 1 FROM items)"))
        .await;
    assert_eq!(scope(text(&pool, state)).await, before);
    for (leftover, complaint) in
        [("SELECT n FROM scratch", "doesn't exist"), ("EXECUTE mine", "Unknown prepared")]
    {
        let error = pool.batch_execute(leftover).await.unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}

#[tokio::test]
async fn a_plain_owner_leaves_the_character_set_and_no_insert_id() {
    let (pool, _database) = fresh();
    let state = "CONCAT_WS('/', CONNECTION_ID(), @@collation_connection, LAST_INSERT_ID())";
    let before = scope(text(&pool, state)).await;
    assert!(before.contains("utf8mb4"), "{before}");
    assert_eq!(pool.insert("INSERT INTO items () VALUES ()", ()).await.unwrap(), Some(1));
    assert_eq!(scope(text(&pool, state)).await, before);
}

#[tokio::test]
async fn a_default_role_comes_back() {
    let database = Database::new();
    let (name, url) = (&database.name, database.add_user("secret"));
    let to = pick("FOR", "TO");
    database.server.sql(&format!(
        "CREATE ROLE `{name}``s`; GRANT `{name}``s` TO {name}@'127.0.0.1'; \
         SET DEFAULT ROLE `{name}``s` {to} {name}@'127.0.0.1'"
    ));
    let pool = builder(&url).build().unwrap();
    let id = session_id(&pool).await;
    scope(pool.batch_execute("SET ROLE NONE")).await.unwrap();
    assert_eq!(
        text(&pool, "CURRENT_ROLE()").await,
        pick(format!("{name}`s"), format!("`{name}``s`@`%`"))
    );
    assert_eq!(session_id(&pool).await, id);
}

#[tokio::test]
async fn a_database_chosen_where_the_url_names_none_does_not_linger() {
    let database = Database::new();
    let pool = builder(database.url().trim_end_matches(&database.name)).build().unwrap();
    scope(pool.batch_execute(&format!("USE {}", database.name))).await.unwrap();
    assert_eq!(text(&pool, "DATABASE()").await, "NULL");
}

#[tokio::test]
async fn every_owner_gets_the_same_set_up_in_the_same_order() {
    let database = Database::new();
    let opts = OptsBuilder::from_opts(Opts::from_url(&database.url()).unwrap())
        .after_connect(|raw| raw.query_drop("SET @steps = CONCAT(IFNULL(@steps, ''), 'a')"))
        .init(vec!["SET @steps = CONCAT(@steps, 'b')", "SET @steps = CONCAT(@steps, 'c')"])
        .setup(vec!["SET @steps = CONCAT(@steps, 'd')"]);
    let pool = builder_for(MySql::from_config(opts).unwrap())
        .on_connect(|raw| {
            Box::pin(async { Ok(raw.query_drop("SET @steps = CONCAT(@steps, 'e')").await?) })
        })
        .build()
        .unwrap();
    let id = session_id(&pool).await;
    for _ in 0..50 {
        assert_eq!(text(&pool, "@steps").await, "abcde");
        scope(pool.batch_execute("SET @steps = 'spoiled'")).await.unwrap();
    }
    assert_eq!(session_id(&pool).await, id);
}

#[tokio::test]
async fn an_aborted_owners_raw_transaction_is_rolled_back() {
    let (pool, _database) = fresh();
    let ((inserted, has_inserted), owners) = (oneshot::channel(), pool.clone());
    let owner = tokio::spawn(scope(async move {
        owners.batch_execute("BEGIN").await?;
        add(&owners, 1).await?;
        inserted.send(()).unwrap();
        std::future::pending::<Result<(), Error>>().await
    }));
    has_inserted.await.unwrap();
    owner.abort();
    assert_eq!(text(&pool, in_transaction()).await, "0");
    assert_eq!(items(&pool).await, "");
}
