//! sqlx's COPY, finished and not. sqlx itself does not count the answer to one.

use crate::support::{ids, shop};
use crate::{insert, one};
use futures::{FutureExt, StreamExt, TryStreamExt};
use scopepool::sqlx::{Sqlx, pool_error};
use scopepool::{Pool, Session, scope};
use server_tests::pgbouncer::PgBouncer;
use server_tests::postgres::PostgresServer;
use sqlx::{Acquire, PgConnection, PgExecutor, query_scalar};

const LOAD: &str = "copy items (id) from stdin";

#[derive(Clone, Copy, Debug)]
enum Unfinished {
    /// How many rows it has, and how many of them are read.
    Out(u32, usize),
    InLeaked,
    InDropped,
    /// Dropped before the server has answered.
    Cancelled(&'static str),
}

const WAYS: [Unfinished; 8] = [
    Unfinished::Out(3, 1),
    Unfinished::Out(3, 0),
    Unfinished::Out(3, 3),
    Unfinished::Out(200_000, 1),
    Unfinished::InLeaked,
    Unfinished::InDropped,
    Unfinished::Cancelled(LOAD),
    Unfinished::Cancelled("copy items to stdout"),
];

async fn leave(raw: &mut PgConnection, way: Unfinished) -> sqlx::Result<()> {
    if let Unfinished::Cancelled(sql) = way {
        assert!(raw.copy_out_raw(sql).now_or_never().is_none());
        return Ok(());
    } else if let Unfinished::Out(rows, read) = way {
        let sql = format!("copy (select generate_series(1, {rows})) to stdout");
        return raw.copy_out_raw(&sql).await?.take(read).try_for_each(async |_| Ok(())).await;
    }
    let mut copy = raw.copy_in_raw(LOAD).await?;
    copy.send(&b"77\n"[..]).await?;
    if matches!(way, Unfinished::InLeaked) {
        std::mem::forget(copy);
    }
    Ok(())
}

async fn echo(on: impl PgExecutor<'_>, n: i32) -> sqlx::Result<()> {
    let found: i32 = query_scalar("select $1").bind(n).fetch_one(on).await?;
    assert_eq!(found, n, "another statement's row");
    Ok(())
}

#[tokio::test]
async fn after_an_unfinished_one_each_statement_has_its_own_result_or_fails() {
    for way in WAYS {
        let db = shop();
        let pool = one(&db);
        echo(&pool, 0).await.unwrap();
        let stored = scope(async {
            drop(pool.run(async |raw| Ok(leave(raw, way).await?)).await);
            let inserted = insert(&pool, 1).await;
            for n in 1..=5 {
                drop(echo(&pool, n).await);
            }
            inserted.is_ok()
        });
        let expected = if stored.await { "1" } else { "" };
        echo(&pool, 6).await.unwrap();
        assert_eq!(ids(&db), expected, "{way:?}");
    }
}

#[tokio::test]
async fn so_it_is_under_the_same_guard() {
    for way in WAYS {
        let db = shop();
        let pool = one(&db);
        let mut guard = pool.acquire().await.unwrap();
        echo(&mut *guard, 0).await.unwrap();
        leave(&mut guard, way).await.unwrap();
        let expected = if insert(&mut *guard, 1).await.is_ok() { "1" } else { "" };
        for n in 1..=5 {
            drop(echo(&mut *guard, n).await);
        }
        drop(guard);
        echo(&pool, 6).await.unwrap();
        assert_eq!(ids(&db), expected, "{way:?}");
    }
}

#[tokio::test]
async fn and_for_the_next_owner() {
    for way in WAYS {
        let db = shop();
        let pool = one(&db);
        echo(&pool, 0).await.unwrap();
        leave(&mut pool.acquire().await.unwrap(), way).await.unwrap();
        for n in 1..=5 {
            echo(&pool, n).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_transaction_with_one_fails_and_names_the_cause() {
    let db = shop();
    let pool = one(&db);
    let body = async {
        insert(&pool, 1).await?;
        pool.run(async |raw| Ok(leave(raw, WAYS[0]).await?)).await?;
        insert(&pool, 2).await
    };
    let error = pool.transaction_with().run_once(body).await.unwrap_err();
    assert!(pool_error(&error).unwrap().to_string().contains("COPY"), "{error}");
    assert_eq!(ids(&db), "");
}

async fn load_and_dump(pool: &Pool<Sqlx>, data: &'static str) -> Result<Vec<u8>, scopepool::Error> {
    pool.run(async |raw| {
        let mut aborted = raw.copy_in_raw(LOAD).await?;
        aborted.send(&b"99\n"[..]).await?;
        aborted.abort("never mind").await.map_err(Into::into)
    })
    .await?;
    let copies = || {
        pool.run(async |raw| {
            let mut copy = raw.copy_in_raw(LOAD).await?;
            copy.send(data.as_bytes()).await?;
            copy.finish().await?;
            let dump = raw.copy_out_raw("copy (select id, current_user from items) to stdout");
            let dump = dump.await?.try_collect::<Vec<_>>().await?.concat();
            echo(&mut **raw, 1).await?;
            Ok(dump)
        })
    };
    pool.with_session(Session::new().role("pg_monitor"), pool.transaction(copies)).await
}

#[tokio::test]
async fn finished_aborted_and_failed_ones_work_also_behind_a_pooler() {
    let server = PostgresServer::start();
    server.psql("create table items (id bigint primary key); grant all on items to pg_monitor");
    let bouncer = PgBouncer::start(&server, 2);
    for url in [server.url(), bouncer.url()] {
        let pool = crate::support::builder(Sqlx::from_url(&url).unwrap(), 1);
        let pool = pool.require_session(false).build().unwrap();
        for (data, code) in [("1\n1\n", "23505"), ("x\n", "22P02")].repeat(5) {
            let error = load_and_dump(&pool, data).await.unwrap_err();
            assert_eq!(error.sqlstate(), Some(code), "{error}");
        }
        let dump = load_and_dump(&pool, "1\n2\n").await.unwrap();
        assert_eq!(String::from_utf8(dump).unwrap(), "1\tpg_monitor\n2\tpg_monitor\n");
        server.psql("truncate items");
    }
}
