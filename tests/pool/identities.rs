//! A pool that has had a tenant refuses work that no session covers.

use crate::declared::{Echo, echo, seen};
use crate::support::*;
use futures::FutureExt;
use scopepool::{Error, PoolGroup, Session, elastic, isolated, lend, urgent};

fn tenant(name: &str) -> Session {
    Session::new().set("app.tenant", name)
}

fn timeout() -> Session {
    Session::new().set("lock_timeout", "1s")
}

fn group() -> PoolGroup<u8, Echo> {
    PoolGroup::new(4, |_: &u8| Ok(echo())).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>) {
    let error = assert_fails(result, ErrorKind::Misuse);
    assert_says(&error, &["with_session", "Session::new()", "require_session(false)"]);
}

#[tokio::test(start_paused = true)]
async fn only_a_role_a_place_or_a_custom_setting_is_an_identity() {
    let identities = ["role", "ROLE", "search_path", "database", "App.Tenant", "@tenant"];
    for name in identities.into_iter().chain(["statement_timeout", "TimeZone"]) {
        let db = echo().build().unwrap();
        db.with_session(Session::new().set(name, "a"), seen(&db)).await.unwrap();
        match identities.contains(&name) {
            true => assert_refused(seen(&db).await),
            false => assert_eq!(seen(&db).await.unwrap(), ""),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_route_is_refused_from_the_moment_that_a_session_is_made() {
    let db = echo().build().unwrap();
    let (conn, lent) = (db.conn().await.unwrap(), lend());
    let transaction = db.transaction_with().begin().await.unwrap();
    drop(db.with_session(tenant("a"), ()));
    assert_refused(transaction.conn().run(async |_| Ok(())).await);
    assert_refused(transaction.run(seen(&db)).await);
    transaction.commit().await.unwrap();
    assert_refused(conn.lock().await);
    assert_refused(conn.run(async |_| Ok(())).await);
    assert_refused(conn.detach().await);
    assert_refused(db.conn().await);
    assert_refused(db.lock_owned().await);
    assert_refused(scope(seen(&db)).await);
    assert_refused(isolated(seen(&db)).await);
    assert_refused(elastic(seen(&db)).await);
    assert_refused(urgent(seen(&db)).await);
    assert_refused(lent.run(seen(&db)).await);
    assert_refused(db.on_replica(seen(&db)).await);
    assert_refused(db.idempotent(|| seen(&db)).await);
    assert_refused(db.transaction_with().begin().await);
    db.ready().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_handle_does_not_take_the_session_to_another_task() {
    let db = echo().build().unwrap();
    let conn = db.with_session(tenant("a"), db.conn()).await.unwrap();
    let task = tokio::spawn(async move { conn.lock().await.map(drop) });
    assert_refused(task.await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_timeout_alone_does_not_stand_in_for_a_tenant() {
    let db = echo().build().unwrap();
    let hasty = || db.with_session(timeout(), async { (seen(&db).await, db.session().unwrap()) });
    let (result, _) = db.with_session(tenant("a"), hasty()).await;
    assert_eq!(result.unwrap(), "app.tenant=a;lock_timeout=1s;");
    assert_refused(hasty().await.0);
    let (result, whole) = db.with_session(Session::new(), hasty()).await;
    assert_eq!(result.unwrap(), "lock_timeout=1s;");
    assert_eq!(db.with_session(whole, seen(&db)).await.unwrap(), "lock_timeout=1s;");
}

#[tokio::test(start_paused = true)]
async fn an_empty_session_or_the_setting_opts_out() {
    let (db, lax) = (echo().build().unwrap(), echo().require_session(false).build().unwrap());
    for db in [&db, &lax] {
        db.with_session(tenant("a"), seen(db)).await.unwrap();
        assert_eq!(db.with_session(Session::new(), seen(db)).await.unwrap(), "");
    }
    assert_eq!(seen(&lax).await.unwrap(), "");
}

#[tokio::test(start_paused = true)]
async fn a_tenant_in_one_pool_counts_for_its_whole_group() {
    let group = group();
    let (first, earlier) = (group.pool(&0).unwrap(), group.pool(&1).unwrap());
    let conn = earlier.conn().await.unwrap();
    first
        .with_session(tenant("a"), async {
            assert_refused(conn.lock().await);
            assert_refused(seen(&earlier).await);
            assert_refused(seen(&group.pool(&2).unwrap()).await);
        })
        .await;
    first.close().await;
    drop(first);
    assert_refused(seen(&group.pool(&0).unwrap()).await);
}

#[tokio::test(start_paused = true)]
async fn spawn_takes_every_pools_session_along_and_nothing_else() {
    let (db, other) = (echo().build().unwrap(), echo().build().unwrap());
    let spawn = || {
        let (db, other) = (db.clone(), other.clone());
        scopepool::spawn(async move {
            sleep(secs(1)).await;
            assert!(!db.in_transaction());
            // A write, which `on_replica` would refuse.
            let mut write = db.operation(scopepool::driver::Effect::Plain);
            write.mark_writes(scopepool::driver::Writes::Yes);
            let own = write.send(|raw| async { Ok(raw.clone()) }.boxed()).await.unwrap();
            [own, scopepool::spawn(scope(seen(&other))).await.unwrap().unwrap()]
        })
    };
    let body = || async { Ok::<_, Error>(Some(db.on_replica(async { [spawn()] }).await)) };
    let inner = other.with_session(tenant("b"), db.transaction(body));
    let [task] = db.with_session(tenant("a"), inner).await.unwrap().unwrap();
    assert_eq!(task.await.unwrap(), ["app.tenant=a;", "app.tenant=b;"]);
}

#[tokio::test(start_paused = true)]
async fn the_successor_of_a_closed_pool_has_its_sessions() {
    let group = group();
    let first = group.pool(&0).unwrap();
    first
        .with_session(timeout(), async {
            for _ in 0..3 {
                group.pool(&0).unwrap().close().await;
                assert_eq!(seen(&group.pool(&0).unwrap()).await.unwrap(), "lock_timeout=1s;");
            }
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn the_successor_of_a_closed_pool_joins_its_transactions() {
    let group = group();
    let first = group.pool(&0).unwrap();
    let transaction = first.transaction_with().begin().await.unwrap();
    drop(first.close());
    let second = group.pool(&0).unwrap();
    assert!(transaction.run(async { second.in_transaction() }).await);
    transaction.run(seen(&second)).await.unwrap();
    assert_eq!(second.status().size, 0);
}

#[tokio::test(start_paused = true)]
async fn a_scope_keeps_its_connection_of_a_closed_pool() {
    let group = PoolGroup::new(4, |_: &u8| Ok(builder(2))).unwrap();
    let settings = async || group.pool(&0)?.run(async |raw| Ok(raw.settings.clone())).await;
    scope(async {
        group.pool(&0).unwrap().set("role").await.unwrap();
        let others = group.clone();
        let replace = async move {
            drop(others.pool(&0).unwrap().close());
            others.pool(&0).unwrap().query().await
        };
        tokio::spawn(replace).await.unwrap().unwrap();
        assert_eq!(settings().await.unwrap(), ["role"]);
        group.pool(&0).unwrap().release().unwrap();
        assert!(settings().await.unwrap().is_empty());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_borrower_keeps_nothing_of_its_own_tenant() {
    let db = echo().build().unwrap();
    let admin = tenant("a").set("app.is_admin", "on").role("boss");
    for lender in [tenant("b"), Session::new()] {
        let lent = db.with_session(lender.clone(), async { lend() }).await;
        let inside = db.with_session(admin.clone(), lent.run(async { db.session() }));
        assert_eq!(inside.await, Some(lender));
    }
}
