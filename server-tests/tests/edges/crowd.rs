//! Many owners that meddle, fail and pause, so that resets meet statements in every way.

use crate::client::{Client, Told};
use crate::{builder, on_each};
use futures::future::join_all;
use scopepool::{Error, Pool, scope};
use server_tests::postgres::PostgresServer;
use server_tests::proxy::Proxy;
use std::time::Duration;

on_each!(every_owner_finds_a_clean_session_and_no_connection_is_lost);

const SIZE: usize = 6;
/// Fails unless the session is clean, and leaves a mark that the pool cannot see.
const CLAIM: &str = "SELECT claim() AS it";

async fn visit<D: Client>(pool: &Pool<D>, way: u8) -> Result<(), Told> {
    let claim = || async { D::it(pool, CLAIM).await.map(drop) };
    let fail = || async {
        let error = D::batch(pool, "SELECT 1 / 0").await.unwrap_err();
        assert_eq!(error.sqlstate.as_deref(), Some("22012"), "{error:?}");
        Err::<(), _>(error)
    };
    match way {
        0 => claim().await,
        1 => fail().await.or(Ok(())),
        2 => fail().await.or(claim().await),
        3 => pool.transaction(claim).await,
        4 => pool.transaction(fail).await.or(claim().await),
        5 => pool.transaction(|| async { pool.transaction(fail).await.or(claim().await) }).await,
        6 => Ok(pool.transaction(|| pool.run(async |raw| D::run_sql(raw, CLAIM).await)).await?),
        _ => Ok(pool.transaction(|| async { Ok::<_, Error>(()) }).await?),
    }
}

async fn every_owner_finds_a_clean_session_and_no_connection_is_lost<D: Client>() {
    let server = PostgresServer::start();
    server.psql(
        "CREATE FUNCTION claim() RETURNS text LANGUAGE plpgsql AS $$ BEGIN
             ASSERT coalesce(current_setting('app.mark', true), '') = '', 'the session is not clean';
             RETURN set_config('app.mark', 'taken', false);
         END $$",
    );
    server.set("log_connections", "on");
    let proxy = Proxy::start(server.port());
    proxy.set_delay(Duration::from_millis(3));
    let pool = builder::<D>(&server.url_via(proxy.port())).max_size(SIZE).build().unwrap();
    let visitor = async |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..60 {
            let (way, pause) = (random.u8(..8), [0, 0, 2, random.u64(35..70)][random.usize(..4)]);
            let result = scope(async {
                pool.conn().await?;
                if pause > 0 {
                    // The first statement then comes as the reset is being sent alone.
                    tokio::time::sleep(Duration::from_millis(pause)).await;
                }
                visit(&pool, way).await
            });
            assert_eq!(result.await, Ok(()), "seed {seed}, way {way}");
        }
    };
    join_all((0..12).map(visitor)).await;
    // The proxy also counts the cancel that follows a slow reset.
    let logins = server.log().matches("method=scram-sha-256").count();
    assert_eq!((logins, pool.status().retries), (SIZE, 0));
}
