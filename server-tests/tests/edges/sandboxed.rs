//! A sandboxed pool behaves as a real one does, and commits nothing.

use crate::client::{Client, Told};
use crate::sessions::{NOTES, WHO, builder, kill_backends, notes_of, tenant, with_notes};
use crate::{HASTY, on_each};
use futures::future::join_all;
use scopepool::{ErrorKind, Pool, elastic, isolated, scope};
use server_tests::postgres::Database;
use tokio::sync::Barrier;

on_each!(
    it_keeps_the_tests_data_and_commits_none,
    settings_do_not_pass_from_one_scope_to_the_next,
    requests_that_overlap_each_have_their_session,
    a_scope_with_state_is_not_robbed_of_it,
    a_sandbox_that_is_lost_stays_lost,
    each_scope_is_set_up_and_a_set_up_that_commits_is_refused,
);

fn sandboxed<D: Client>() -> (Pool<D>, Database) {
    let database = with_notes();
    (builder::<D>(&database.url()).max_size(8).sandboxed().build().unwrap(), database)
}

async fn add<D: Client>(pool: &Pool<D>, body: &str) -> Result<(), Told> {
    D::batch(pool, &format!("INSERT INTO notes VALUES ('a', '{body}')")).await
}

async fn it_keeps_the_tests_data_and_commits_none<D: Client>() {
    let (pool, database) = sandboxed::<D>();
    let fails = || D::batch(&pool, "SELECT 1 / 0");
    let work = async |n: u8| {
        add(&pool, &format!("lone{n}")).await.unwrap();
        fails().await.unwrap_err();
        let commits = pool.transaction_with().exactly_once();
        commits.run(async || add(&pool, &format!("kept{n}")).await).await.unwrap();
        pool.transaction(|| async { add(&pool, "undone").await.and(fails().await) })
            .await
            .unwrap_err();
        let read_only = pool.transaction_with().read_only();
        read_only.run(|| add(&pool, "refused")).await.unwrap_err();
        pool.run(async |raw| D::run_sql(raw, "SELECT 1 / 0").await).await.unwrap_err();
        assert_eq!(D::batch(&pool, "COMMIT").await.unwrap_err().kind, Some(ErrorKind::Misuse));
        assert!(!pool.in_transaction());
    };
    work(1).await;
    scope(work(2)).await;
    assert_eq!(D::it(&pool, NOTES).await.unwrap(), "a1,b1,kept1,kept2,lone1,lone2");
    assert_eq!(database.psql(NOTES), "a1,b1");
    pool.close().await;
    assert_eq!(database.psql(NOTES), "a1,b1");
}

async fn settings_do_not_pass_from_one_scope_to_the_next<D: Client>() {
    let (pool, _database) = sandboxed::<D>();
    let set =
        || D::batch(&pool, "SET app.tenant = 'a'; SET ROLE pg_monitor; CREATE TEMP TABLE t ()");
    for _ in 0..2 {
        let inside = scope(async { set().await.map(|()| D::it(&pool, WHO))?.await });
        assert_eq!(inside.await.unwrap(), "pg_monitor/a");
        assert_eq!(D::it(&pool, WHO).await.unwrap(), "postgres/");
        scope(set()).await.unwrap();
        assert_eq!(D::it(&pool, WHO).await.unwrap(), "postgres/");
    }
    scope(async {
        pool.transaction(|| D::batch(&pool, "SET LOCAL app.tenant = 'a'")).await.unwrap();
        assert_eq!(D::it(&pool, WHO).await.unwrap(), "postgres/");
    })
    .await;
}

async fn requests_that_overlap_each_have_their_session<D: Client>() {
    let (pool, _database) = sandboxed::<D>();
    add(&pool, "a2").await.unwrap();
    let everyone = Barrier::new(6);
    let request = async |own: &str| {
        assert_eq!(D::it(&pool, NOTES).await.unwrap(), own);
        everyone.wait().await;
        assert_eq!(isolated(D::it(&pool, NOTES)).await.unwrap(), own);
        assert_eq!(pool.transaction(|| D::it(&pool, NOTES)).await.unwrap(), own);
        pool.with_session(tenant("a").role("no_such_role"), D::it(&pool, NOTES)).await.unwrap_err();
    };
    let tenants = [("a", "a1,a2"), ("b", "b1"), ("c", "")];
    let declared = |(name, own)| pool.with_session(tenant(name), request(own));
    let (ordinary, stretchy) =
        (tenants.map(declared).map(scope), tenants.map(declared).map(elastic));
    join_all(ordinary.into_iter().chain(stretchy)).await;
    assert_eq!(notes_of(&pool, "a").await.unwrap(), "a1,a2");
}

async fn a_scope_with_state_is_not_robbed_of_it<D: Client>() {
    let database = with_notes();
    let pool = builder::<D>(&database.url()).sandboxed().checkout_timeout(HASTY).build().unwrap();
    while pool.ready().await.is_err() {}
    scope(async {
        D::batch(&pool, "SET app.tenant = 'a'").await.unwrap();
        let other = isolated(D::it(&pool, WHO)).await.unwrap_err();
        assert_eq!(other.kind, Some(ErrorKind::Busy));
        assert_eq!(D::it(&pool, WHO).await.unwrap(), "postgres/a");
    })
    .await;
}

async fn a_sandbox_that_is_lost_stays_lost<D: Client>() {
    for is_committed in [false, true] {
        let (pool, database) = sandboxed::<D>();
        add(&pool, "a2").await.unwrap();
        if is_committed {
            pool.run(async |raw| D::run_sql(raw, "ROLLBACK").await).await.unwrap();
        } else {
            kill_backends(&database);
            drop(add(&pool, "a3").await);
        }
        let told = add(&pool, "a4").await.unwrap_err();
        assert!(told.words.contains("sandbox has lost"), "{told:?}");
        assert_eq!(database.psql(NOTES), "a1,b1");
    }
}

async fn each_scope_is_set_up_and_a_set_up_that_commits_is_refused<D: Client>() {
    let database = with_notes();
    let set_up_by = |sql: &'static str| {
        let builder = builder::<D>(&database.url()).sandboxed();
        builder.on_connect(move |raw| Box::pin(D::run_sql(raw, sql))).build().unwrap()
    };
    let pool = set_up_by("SET app.tenant = 'hook'");
    scope(D::batch(&pool, "SET app.tenant = 'own'")).await.unwrap();
    assert_eq!(D::it(&pool, WHO).await.unwrap(), "postgres/hook");
    let told = add(&set_up_by("BEGIN; SET app.tenant = 'hook'; COMMIT"), "a2").await.unwrap_err();
    assert_eq!(told.kind, Some(ErrorKind::Rejected), "{told:?}");
    assert_eq!(database.psql(NOTES), "a1,b1");
}
