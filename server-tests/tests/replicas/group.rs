//! Many databases under one cap.

use crate::client::Client;
use crate::cluster::{Cluster, INSERT, PORT, ROWS, builder, read, url};
use crate::{PATIENCE, on_each, until};
use futures::{StreamExt, stream};
use scopepool::sqlite::Sqlite;
use scopepool::{Pool, PoolGroup, scope};
use server_tests::postgres::PostgresServer;
use server_tests::proxy::Proxy;
use std::time::{Duration, Instant};

on_each!(fifty_databases_stay_within_the_roles_limit, a_close_lasts_until_the_server_has_hung_up,);

on_each!(replicas_and_their_probes_count_toward_the_cap: postgres Postgres);
async fn a_close_lasts_until_the_server_has_hung_up<D: Client>() {
    let server = PostgresServer::start();
    let (proxy, delay) = (Proxy::start(server.port()), Duration::from_millis(200));
    proxy.delay_closes(delay);
    let db = builder::<D>(&server.url_via(proxy.port())).build().unwrap();
    db.ready().await.unwrap();
    let started = Instant::now();
    db.close().await;
    assert!(started.elapsed() >= delay);
}

async fn fifty_databases_stay_within_the_roles_limit<D: Client>() {
    const CAP: usize = 6;
    let server = PostgresServer::start();
    // With no password to check, a login follows a close as fast as it can.
    server.write("pg_hba.conf", "local all all trust\nhost all all 127.0.0.1/32 trust\n");
    server.psql("SELECT pg_reload_conf()");
    server.psql(&format!("CREATE ROLE app LOGIN CONNECTION LIMIT {CAP}"));
    for tenant in 0..50 {
        server.psql(&format!("CREATE DATABASE tenant_{tenant} STRATEGY file_copy"));
    }
    let base = url(server.port());
    let group = PoolGroup::new(CAP, move |tenant: &usize| {
        Ok(builder::<D>(&base.replace("/postgres?", &format!("/tenant_{tenant}?"))))
    });
    let (group, mut random) = (group.unwrap(), fastrand::Rng::with_seed(1));
    let tenants = Vec::from_iter((0..300).map(|at| if at < 50 { at } else { random.usize(..50) }));
    let requests = stream::iter(tenants).map(|tenant| {
        let db = group.pool(&tenant).unwrap();
        tokio::spawn(async move {
            let name = "SELECT substr(current_database(), 8)::bigint AS it";
            assert_eq!(D::it(&db, name).await.unwrap(), tenant as i64);
        })
    });
    requests.buffer_unordered(32).for_each(async |task| task.unwrap()).await;
    assert_eq!(group.status().size, CAP);
    // The server logs each login that would have gone past the limit.
    assert!(!server.log().contains("too many connections"), "{}", server.log());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_thousand_sqlite_files_share_sixteen_connections() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_owned();
    let group = PoolGroup::new(16, move |tenant: &i64| {
        let driver = Sqlite::file(path.join(format!("{tenant}.db"))).wal(false);
        let builder = Pool::builder(driver).max_size(2).checkout_timeout(PATIENCE);
        Ok(builder.on_connect(|raw| {
            Box::pin(<Sqlite as scopepool::driver::SqlDriver>::run_sql(
                raw,
                "PRAGMA synchronous = OFF",
            ))
        }))
    });
    let group = group.unwrap();
    let open_files = || {
        let links = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
        let files = links.filter_map(|link| std::fs::read_link(link.path()).ok());
        let is_ours = |it: &std::path::PathBuf| {
            it.starts_with(&folder) && it.extension().is_some_and(|it| it == "db")
        };
        files.filter(is_ours).count()
    };
    for round in 1..=2 {
        let requests = stream::iter(0..1000).map(|tenant| {
            let db = group.pool(&tenant).unwrap();
            tokio::spawn(scope(async move {
                db.batch_execute("CREATE TABLE IF NOT EXISTS notes (tenant)").await.unwrap();
                db.execute("INSERT INTO notes VALUES (?)", &[&tenant]).await.unwrap();
                let sum = db.query_one("SELECT sum(tenant) FROM notes", &[]).await.unwrap();
                assert_eq!(sum.get::<i64>(0).unwrap(), round * tenant);
            }))
        });
        let mut served = requests.buffer_unordered(100);
        while let Some(task) = served.next().await {
            task.unwrap();
            assert!(group.status().size <= 16);
        }
    }
    // Resets outlast their requests, and each has its file open twice for a moment.
    let is_at_rest = |tenant| {
        let status = group.pool(&tenant).unwrap().status();
        status.idle == status.size
    };
    until(async || (0..1000).all(is_at_rest)).await;
    assert_eq!(open_files(), group.status().size);
    assert!((1..=16).contains(&open_files()));
    until(async || group.status().pools <= 16).await;
}

async fn replicas_and_their_probes_count_toward_the_cap<D: Client>() {
    let cluster = Cluster::start();
    let servers = [&cluster.primary, &cluster.standbys[0]];
    let [primary, replica] = servers.map(|it| url(it.port()));
    let factory = move |_: &u8| Ok(builder::<D>(&primary).replica(D::at(&replica)));
    let group = PoolGroup::new(5, factory).unwrap();
    for tenant in [0, 1, 2, 0] {
        scope(async {
            let db = || group.pool(&tenant).unwrap();
            D::batch(&db(), INSERT).await.unwrap();
            db().release().unwrap();
            assert_eq!(read(&db(), ROWS).await.to_string(), cluster.primary.psql(ROWS));
            until(async || {
                // In a full group, a scope that has the primary's connection does not wait for another.
                db().release().unwrap();
                cluster.is_standby(read(&db(), PORT).await)
            })
            .await;
        })
        .await;
    }
    let count = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'app'";
    let sessions =
        || servers.map(|it| it.psql(count).parse::<usize>().unwrap()).iter().sum::<usize>();
    until(async || sessions() == group.status().size).await;
    assert!(group.status().size <= 5);
    group.close().await;
    assert_eq!(sessions(), 0);
    until(async || group.status().pools == 0).await;
}
