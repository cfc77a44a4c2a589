//! What a timeout and a snapshot say.

use crate::support::*;
use futures::future::join_all;
use scopepool::isolated;

/// Checks out in a task of its own, which is not the waiter's. Returns the line too.
async fn hold_elsewhere(db: &Db) -> (scopepool::Conn<Fake>, String, tokio::task::Id) {
    let db = db.clone();
    tokio::spawn(async move { (db.conn().await.unwrap(), here(), tokio::task::id()) })
        .await
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_busy_timeout_names_the_holder_and_its_task_and_age() {
    let db = builder(1).name("orders").build().unwrap();
    let (_held, site, task) = hold_elsewhere(&db).await;
    sleep(secs(2)).await;
    let started = Instant::now();
    let (result, _) = tokio::join!(db.conn(), db.conn());
    assert_eq!((started.elapsed(), db.status().timeouts), (secs(5), 2));
    assert_eq!(
        assert_fails(result, ErrorKind::Busy).to_string(),
        format!(
            "timed out after 5s waiting for a connection of pool \"orders\": all connections are \
             busy (1 of 1 connections in use, 2 waiting)\n  \
             held by {site} (task {task}, held for 7.0s, unscoped)"
        )
    );
}

#[tokio::test(start_paused = true)]
async fn a_timeout_lists_only_the_oldest_of_many_holders() {
    let (db, mut held) = (pool_of(20), Vec::new());
    for _ in 0..20 {
        held.push(hold_elsewhere(&db).await);
        sleep(millis(200)).await;
    }
    let message = assert_fails(db.conn().await, ErrorKind::Busy).to_string();
    assert_says(&message.lines().nth(1).unwrap(), &[&format!("task {},", held[0].2)]);
    assert_eq!(message.lines().last(), Some("  and 12 younger holders"));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_carries_the_cause_of_refused_connects_until_one_succeeds() {
    let db = pool_of(2);
    let _first = hold_elsewhere(&db).await;
    db.driver().script().connect_fails = Some(Failure::Refused);
    let error = assert_fails(db.conn().await, ErrorKind::Unreachable);
    assert_says(&error, &["the server is unreachable", "Refused"]);
    assert_eq!(error.driver_error(), Some(&Failure::Refused));

    db.driver().script().connect_fails = None;
    let _second = hold_elsewhere(&db).await;
    assert!(!assert_fails(db.conn().await, ErrorKind::Busy).to_string().contains("Refused"));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_says_when_the_server_has_not_answered() {
    let db = pool_of(2);
    db.driver().script().never_answers = Some(Call::Connect);
    assert_says(&assert_fails(db.conn().await, ErrorKind::Unreachable), &["not answered"]);
}

#[tokio::test(start_paused = true)]
async fn a_task_that_exhausts_the_pool_itself_is_told_so() {
    let db = pool_of(2);
    let _held = (db.conn().await.unwrap(), db.conn().await.unwrap());
    assert_says(&assert_fails(db.conn().await, ErrorKind::Busy), &["cycle", "itself"]);

    let db = pool_of(1);
    let nested = scope(async { db.query().await.and(isolated(db.query()).await) });
    assert_says(&assert_fails(nested.await, ErrorKind::Busy), &["cycle", "itself"]);
}

#[tokio::test(start_paused = true)]
async fn two_scopes_that_each_wait_for_the_others_pool_are_told_so() {
    let [left, right] = ["left", "right"].map(|name| builder(1).name(name).build().unwrap());
    let cross = |first: Db, second: Db| {
        tokio::spawn(scope(async move {
            let (_, holds) = (first.slow_query(millis(10)).await, here());
            (second.query().await, here(), holds)
        }))
    };
    let results = join_all([cross(left.clone(), right.clone()), cross(right, left)]).await;
    let (result, waits, holds) =
        results.into_iter().map(Result::unwrap).find(|(result, ..)| result.is_err()).unwrap();
    let step = |held, wanted| {
        format!("{holds} holds pool {held:?} and waits at {waits} for pool {wanted:?}")
    };
    let error = assert_fails(result, ErrorKind::Busy);
    assert_says(&error, &["cycle", &step("left", "right"), &step("right", "left")]);
}

#[tokio::test(start_paused = true)]
async fn a_cycle_of_unscoped_tasks_is_named_however_fast_the_queues_were_moving() {
    for rounds in [0, 1000] {
        let pools = ["left", "right"].map(|name| builder(1).name(name).build().unwrap());
        let take_turns = async |db: &Db| {
            for _ in 0..rounds {
                let _held = db.conn().await.unwrap();
                tokio::task::yield_now().await;
            }
        };
        join_all(pools.iter().flat_map(|db| [take_turns(db), take_turns(db)])).await;
        let [left, right] = pools;
        let cross = |first: Db, second: Db| {
            tokio::spawn(async move {
                let _held = first.conn().await?;
                sleep(millis(10)).await;
                second.conn().await.map(drop)
            })
        };
        let results = join_all([cross(left.clone(), right.clone()), cross(right, left)]).await;
        let failed = results.into_iter().map(Result::unwrap).find(Result::is_err).unwrap();
        assert_says(&assert_fails(failed, ErrorKind::Busy), &["cycle", "left", "right"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_chain_of_waits_that_can_end_is_not_called_a_cycle() {
    let (outer, inner) = (pool_of(1), pool_of(1));
    let _slow = tokio::spawn(inner.slow_query(secs(60)));
    let (first, second) = (outer.query(), inner.query());
    let _middle = tokio::spawn(scope(async {
        first.await.unwrap();
        sleep(secs(1)).await;
        second.await
    }));
    settle().await;
    assert!(!assert_fails(outer.conn().await, ErrorKind::Busy).to_string().contains("cycle"));
}

#[tokio::test(start_paused = true)]
async fn independent_scopes_in_one_task_are_not_called_a_cycle() {
    let db = pool_of(2);
    let results = join_all((0..100).map(|_| scope(db.slow_query(secs(60))))).await;
    let (served, timed_out): (Vec<_>, Vec<_>) = results.into_iter().partition(Result::is_ok);
    assert_eq!(served.len(), 2);
    for result in timed_out {
        let message = assert_fails(result, ErrorKind::Busy).to_string();
        assert!(!message.contains("cycle"), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_prints_holders_and_waiters_as_a_table() {
    let db = builder(1).name("orders").build().unwrap();
    let (_held, holds) = (db.conn().await.unwrap(), here());
    sleep(secs(2)).await;
    let (_waiters, waits) = ([(); 3].map(|()| tokio::spawn(db.query())), here());
    sleep(millis(1500)).await;
    let table = [
        "pool \"orders\": 1 of 1 connections in use, 3 waiting",
        "STATE        COUNT      AGE     TASK  CALL SITE",
        &format!("holds            1     3.5s        -  {holds}, idle"),
        &format!("waits            3     1.5s        -  {waits}\n"),
    ];
    assert_eq!(db.snapshot().to_string(), table.join("\n"));
}

#[tokio::test(start_paused = true)]
async fn a_place_that_comes_free_just_before_the_deadline_does_not_blame_the_server() {
    let late = async |holder: &Db, waiter: &Db, before_return: fn(&Db)| {
        let held = holder.conn().await.unwrap();
        waiter.driver().script().connect_takes = millis(300);
        let give_back = async {
            sleep(millis(4900)).await;
            before_return(holder);
            drop(held);
        };
        assert_fails(tokio::join!(waiter.query(), give_back).0, ErrorKind::Busy)
    };
    let group = scopepool::PoolGroup::new(1, |_: &u8| Ok(builder(4))).unwrap();
    let [holder, waiter] = [0, 1].map(|key| group.pool(&key).unwrap());
    assert_says(&late(&holder, &waiter, |_| {}).await, &["max_total of 1"]);
    // The same in one pool, whose connection is retired or proves dead as it comes back.
    for before_return in [Db::retire_all, |db: &Db| db.driver().hang_up()] {
        let db = pool_of(1);
        assert_says(&late(&db, &db, before_return).await, &["busy"]);
    }
}
