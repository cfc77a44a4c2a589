//! On a Galera node the server's own reset would turn causal reads off, so the driver does without it.

use crate::{builder, builder_for, session_id, text};
use scopepool::mysql::MySql;
use scopepool::mysql::mysql_async::prelude::Queryable;
use scopepool::mysql::mysql_async::{Opts, OptsBuilder};
use scopepool::{Pool, scope};
use server_tests::galera::GaleraCluster;

const WAIT: &str = "SET wsrep_sync_wait = 1";

#[tokio::test]
async fn every_owner_gets_causal_reads_and_a_clean_session() {
    let cluster = GaleraCluster::start();
    let url = cluster.node(0).url();
    causal_reads_survive(&cluster, &url).await;
    what_a_function_left_is_undone(&url).await;
    what_an_owner_left_is_undone(&url).await;
    what_cannot_be_undone_closes_the_connection(&url).await;
    an_unseen_commit_is_not_taken_for_an_earlier_rollback(&url).await;
}

async fn causal_reads_survive(cluster: &GaleraCluster, url: &str) {
    let observer = builder(url).build().unwrap();
    let count = "SELECT variable_value FROM information_schema.global_status \
                 WHERE variable_name = 'wsrep_causal_reads'";
    assert_eq!(text(&observer, count).await, "0");
    let check = async |pool: Pool<MySql>, first: &str, way: &str| {
        let id = session_id(&pool).await;
        for owner in 0..3 {
            let read = async {
                pool.batch_execute(first).await.unwrap();
                let before = text(&observer, count).await;
                assert_eq!(session_id(&pool).await, id, "{way}");
                assert_ne!(
                    text(&observer, count).await,
                    before,
                    "{way}: owner {owner} did not wait"
                );
            };
            scope(read).await;
        }
        pool.close().await;
    };
    check(builder(url).build().unwrap(), WAIT, "by the owner").await;

    let opts = OptsBuilder::from_opts(Opts::from_url(url).unwrap()).setup(vec![WAIT]);
    check(builder_for(MySql::from_config(opts).unwrap()).build().unwrap(), "DO 0", "setup").await;

    let hooked = builder(url).on_connect(|raw| Box::pin(async { Ok(raw.query_drop(WAIT).await?) }));
    check(hooked.build().unwrap(), "DO 0", "on_connect").await;

    cluster.node(0).sql("SET GLOBAL wsrep_sync_wait = 1");
    check(builder(url).build().unwrap(), "DO 0", "global").await;
    cluster.node(0).sql("SET GLOBAL wsrep_sync_wait = 0");
}

const STATE: &str = "CONCAT_WS(' ', IFNULL(@`a``b`, 'unset'), @@time_zone, @@sql_mode, LAST_INSERT_ID(), \
                     IS_FREE_LOCK('held'), @@in_transaction, YEAR(NOW()) > 2000, @@collation_connection, \
                     DATABASE(), @@autocommit)";

async fn what_a_function_left_is_undone(url: &str) {
    let pool = builder(url).build().unwrap();
    for (name, body) in [
        ("quiet", "RETURN (@`a``b` := 1) + GET_LOCK('held', 0) + LAST_INSERT_ID(7)"),
        ("sets", "BEGIN SET SESSION time_zone = '+03:00', @`a``b` = 2; RETURN 1; END"),
    ] {
        pool.batch_execute(&format!("CREATE FUNCTION {name}() RETURNS INT {body}")).await.unwrap();
        let clean = (scope(text(&pool, STATE)).await, session_id(&pool).await);
        let call = async {
            text(&pool, &format!("{name}()")).await;
            assert_ne!(scope(text(&pool, STATE)).await, clean.0, "{name}");
        };
        scope(call).await;
        assert_eq!((scope(text(&pool, STATE)).await, session_id(&pool).await), clean, "{name}");
    }
}

async fn what_an_owner_left_is_undone(url: &str) {
    let pool = builder(url).build().unwrap();
    let clean = (scope(text(&pool, STATE)).await, session_id(&pool).await);
    for meddling in [
        "SET sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES', timestamp = 1",
        "SET NAMES latin1 COLLATE latin1_bin",
        "SET sql_select_limit = 0, @`a``b` = 1",
        "SET autocommit = 0; START TRANSACTION",
        "USE information_schema",
    ] {
        scope(pool.batch_execute(meddling)).await.unwrap();
        assert_eq!((scope(text(&pool, STATE)).await, session_id(&pool).await), clean, "{meddling}");
    }
    pool.run(async |raw| Ok(raw.exec_drop("SELECT 1", ()).await?)).await.unwrap();
    pool.run(async |raw| Ok(raw.exec_drop("SELECT 1", ()).await?)).await.unwrap();
    assert_eq!(session_id(&pool).await, clean.1);

    // The text is the same, and its meaning is not.
    let ansi = async {
        pool.batch_execute("SET sql_mode = 'PIPES_AS_CONCAT'").await.unwrap();
        text(&pool, "1 || 2").await
    };
    assert_eq!(scope(ansi).await, "12");
    assert_eq!(text(&pool, "1 || 2").await, "1");
}

async fn what_cannot_be_undone_closes_the_connection(url: &str) {
    let pool = builder(url).build().unwrap();
    let function =
        "CREATE FUNCTION makes() RETURNS INT BEGIN CREATE TEMPORARY TABLE t (n INT); RETURN 1; END";
    pool.batch_execute(function).await.unwrap();
    for meddling in ["SELECT makes()", "PREPARE s FROM 'DO 0'", "SET character_set_results = utf16"]
    {
        let id = session_id(&pool).await;
        scope(pool.batch_execute(meddling)).await.unwrap();
        assert_ne!(session_id(&pool).await, id, "{meddling}");
    }
    let either = async |mode: &str| {
        let sql = format!("SET sql_mode = '{mode}'");
        let ask = pool.run(async |raw| {
            raw.query_drop(sql).await?;
            Ok(raw.exec_first::<i64, _, _>("SELECT CAST(1 || 2 AS SIGNED)", ()).await?)
        });
        ask.await.unwrap()
    };
    assert_eq!((either("PIPES_AS_CONCAT").await, either("").await), (Some(12), Some(1)));
}

async fn an_unseen_commit_is_not_taken_for_an_earlier_rollback(url: &str) {
    let pool = builder(url).build().unwrap();
    pool.batch_execute("CREATE TABLE items (id INT PRIMARY KEY)").await.unwrap();
    session_id(&pool).await;
    let commit = "INSERT INTO items VALUES (1); SET autocommit = 0; SET autocommit = 1";
    let result = pool.transaction(|| pool.run(async |raw| Ok(raw.query_drop(commit).await?))).await;
    assert_eq!(result.unwrap_err().kind(), scopepool::ErrorKind::OutcomeUnknown);
    assert_eq!(crate::items(&pool).await, "1");
}
