//! What a task from `spawn` must see on a replica.

use crate::replicas::{Server, cluster, read, run};
use crate::support::*;
use futures::FutureExt;
use scopepool::driver::{BoxFuture, Writes};
use scopepool::{Position, Session};

/// Who serves a read outside a scope and one inside, so many spawns further on.
fn readers(db: &Pool<Server>, spawns: u32) -> BoxFuture<'static, [&'static str; 2]> {
    let db = db.clone();
    let task = scopepool::spawn(async move {
        match spawns {
            1 => [read(&db).await, scope(read(&db)).await],
            _ => readers(&db, spawns - 1).await,
        }
    });
    task.map(Result::unwrap).boxed()
}

#[tokio::test(start_paused = true)]
async fn it_sees_its_callers_writes() {
    for is_scoped in [true, false] {
        let (builder, primary, replica) = cluster();
        let db = &builder.build().unwrap();
        db.ready().await.unwrap();
        assert_eq!(readers(db, 1).await, ["replica"; 2]);
        primary.reach(1, 200);
        let write = run(db, Writes::Yes);
        if is_scoped { scope(write).await } else { write.await }.unwrap();
        for spawns in [1, 3, 40] {
            assert_eq!(readers(db, spawns).await, ["primary"; 2]);
        }
        replica.reach(1, 200);
        sleep(secs(1)).await;
        assert_eq!(readers(db, 3).await, ["replica"; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn it_has_its_callers_position() {
    let (builder, primary, _replica) = cluster();
    let db = &builder.build().unwrap();
    primary.reach(1, 200);
    db.ready().await.unwrap();
    let inside = db.with_position(Position::new(1, 200), async { readers(db, 2).await });
    assert_eq!(inside.await, ["primary"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_refuses_work_outside_a_session_too() {
    let db = cluster().0.build().unwrap();
    db.ready().await.unwrap();
    let conn = db.on_replica(db.conn()).await.unwrap();
    drop(db.with_session(Session::new().role("tenant"), ()));
    assert_fails(conn.run(async |_| Ok(())).await, ErrorKind::Misuse);
    assert_fails(db.on_replica(run(&db, Writes::No)).await, ErrorKind::Misuse);
    sleep(secs(60)).await;
    assert_eq!(db.with_session(Session::new(), read(&db)).await, "replica", "the probes go on");
}

#[tokio::test(start_paused = true)]
async fn a_borrower_sees_what_its_lender_wrote_outside_a_scope() {
    let (builder, primary, _replica) = cluster();
    let db = builder.build().unwrap();
    db.ready().await.unwrap();
    primary.reach(1, 200);
    run(&db, Writes::Yes).await.unwrap();
    let borrower = scope(scopepool::lend().run(async move { read(&db).await }));
    assert_eq!(tokio::spawn(borrower).await.unwrap(), "primary");
}
