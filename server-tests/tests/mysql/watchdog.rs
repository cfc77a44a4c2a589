//! Waits that would never end, and handles that are used side by side.

use crate::{Database, PATIENCE, SLEEPERS, add, builder, text, until, until_stopped};
use futures::future::{join_all, try_join_all};
use scopepool::mysql::MySql;
use scopepool::{Error, ErrorKind, HolderState, Pool, isolated, scope};
use server_tests::proxy::Proxy;
use std::time::Duration;
use tokio::time::{sleep, timeout};

const UPDATE: &str = "UPDATE items SET n = n + 1 WHERE id = 1";

async fn shop(size: usize) -> (Pool<MySql>, Database) {
    let database = Database::new();
    let pool = builder(&database.url()).max_size(size).build().unwrap();
    add(&pool, 1).await.unwrap();
    (pool, database)
}

#[tokio::test]
async fn statements_that_the_network_has_lost_end() {
    let database = Database::new();
    let proxy = Proxy::start(database.server.port());
    let pool = builder(&database.url_via(proxy.port())).max_size(3).build().unwrap();
    drop(try_join_all((0..3).map(|_| pool.conn())).await.unwrap());
    let lone = join_all((0..3).map(|_| pool.batch_execute("DO SLEEP(1)")));
    let outage = async {
        until(&database.url(), &format!("{SLEEPERS} = 3")).await;
        proxy.go_silent();
        until_stopped(&database.url()).await;
        sleep(Duration::from_millis(200)).await;
        proxy.come_back();
    };
    let (lone, ()) = timeout(PATIENCE, async { tokio::join!(lone, outage) }).await.unwrap();
    for error in lone.into_iter().map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
        assert!(error.to_string().contains("idle or gone"), "{error}");
    }
    // The pool's deadline for a close is as long, so it must not have needed that.
    timeout(PATIENCE / 2, async { (text(&pool, "1").await, pool.close().await) }).await.unwrap();
}

#[tokio::test]
async fn honest_waits_go_on_and_are_shown() {
    let ((pool, database), states) =
        (shop(2).await, [HolderState::Running, HolderState::WaitingForLock]);
    let other = builder(&database.url()).build().unwrap();
    let lock = other.transaction_with().begin().await.unwrap();
    lock.conn().batch_execute(UPDATE).await.unwrap();
    let watch = async {
        let find = |state| pool.snapshot().holders.into_iter().find(|it| it.state == Some(state));
        while find(HolderState::WaitingForLock).is_none() {
            sleep(Duration::from_millis(50)).await;
        }
        let shown = states
            .map(|state| find(state).filter(|it| it.backend.is_some()).unwrap().statement.unwrap());
        assert_eq!(shown, ["DO SLEEP(?)", "UPDATE items SET n = n + ? WHERE id = ?"]);
    };
    let release = async {
        tokio::join!(pool.batch_execute("DO SLEEP(7)"), watch).0.unwrap();
        lock.commit().await.unwrap();
    };
    timeout(PATIENCE, async { tokio::join!(pool.execute(UPDATE, ()), release) })
        .await
        .unwrap()
        .0
        .unwrap();
}

#[tokio::test]
async fn a_wait_for_the_callers_own_lock_fails_with_both_lines() {
    let (pool, _database) = shop(2).await;
    let (update, inner) = (async || pool.execute(UPDATE, ()).await, line!());
    let (ended, outer) =
        (pool.transaction(|| async { update().await.and(isolated(update()).await) }), line!());
    let error = ended.await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Misuse, "{error}");
    for line in [inner, outer] {
        assert!(error.to_string().contains(&format!("{}:{line}", file!())), "{error}");
    }
}

#[tokio::test]
async fn branches_that_would_change_each_others_results_are_refused() {
    let (pool, database) = shop(2).await;
    let lock = format!("DO GET_LOCK('{}', 0)", database.name);
    let insert = "INSERT INTO items () VALUES ()";
    let programs: [&[&str]; 5] = [
        &["SET @tenant = 1", "DO @tenant"],
        &[&lock, "DO RELEASE_ALL_LOCKS()"],
        &["BEGIN", insert, "COMMIT"],
        &[insert, "SELECT LAST_INSERT_ID()"],
        &[UPDATE, "SELECT ROW_COUNT()"],
    ];
    let branch = async |program: &[&str]| {
        let conn = pool.conn().await?;
        for sql in program {
            conn.batch_execute(sql).await?;
            // On loopback an answer may be there at once, and one branch would end before the other began.
            tokio::task::yield_now().await;
        }
        Ok::<_, Error>(())
    };
    for program in programs {
        let error = scope(async { tokio::try_join!(branch(program), branch(program)) })
            .await
            .expect_err(program[0]);
        assert_eq!(error.kind(), ErrorKind::Misuse, "{program:?}: {error}");
        scope(async { branch(program).await.and(branch(program).await) }).await.unwrap();
    }
}
