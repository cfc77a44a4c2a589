//! Asking twice: a call beside a guard, a stream or a transaction by hand.

use crate::support::*;
use futures::future::{join_all, try_join_all};
use futures::stream::{self, FuturesUnordered, StreamExt, TryStreamExt};
use scopepool::driver::Effect;
use scopepool::{Error, PoolGroup, elastic, isolated};

/// The ways to hold a connection, and then to ask for another.
#[derive(Clone, Copy, Debug)]
enum Twice {
    Transaction,
    Guard,
    TwoGuards,
    Stream,
    ElasticStream,
    Isolated,
    Elastic,
}

const ALL: [Twice; 7] = [
    Twice::Transaction,
    Twice::Guard,
    Twice::TwoGuards,
    Twice::Stream,
    Twice::ElasticStream,
    Twice::Isolated,
    Twice::Elastic,
];

impl Twice {
    /// Returns the numbers of the two connections. It pauses, so that others get their first too.
    async fn ask(self, db: &Db) -> Result<(usize, usize), Error> {
        let then = async |first| {
            sleep(millis(10)).await;
            Ok((first, db.slow_query(millis(5)).await?))
        };
        let by_hand = async {
            let transaction = db.transaction_with().begin().await?;
            let both = then(transaction.conn().query().await?).await?;
            transaction.commit().await.map(|()| both)
        };
        let streaming = async {
            let mut stream = db.operation(Effect::Plain);
            let first = stream.run(async |session| Ok(session.id)).await?;
            stream.keep_streaming()?;
            let both = then(first).await;
            stream.finish(Ok(())).and(both)
        };
        match self {
            Self::Transaction => scope(by_hand).await,
            Self::Elastic => elastic(by_hand).await,
            Self::Guard => {
                scope(async {
                    let guard = db.lock_owned().await?;
                    then(guard.id).await
                })
                .await
            }
            Self::TwoGuards => {
                scope(async {
                    let first = db.lock_owned().await?;
                    sleep(millis(10)).await;
                    let conn = db.conn().await?;
                    Ok((first.id, conn.lock().await?.id))
                })
                .await
            }
            Self::Stream => scope(streaming).await,
            Self::ElasticStream => elastic(streaming).await,
            Self::Isolated => {
                db.transaction(|| async { isolated(then(db.query().await?)).await }).await
            }
        }
    }

    /// The failures of so many requests at once.
    async fn failures(self, db: &Db, requests: usize) -> Vec<Error> {
        let request = |db: Db| tokio::spawn(async move { self.ask(&db).await });
        let ended = join_all((0..requests).map(|_| request(db.clone()))).await;
        ended.into_iter().filter_map(|it| it.unwrap().err()).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_beside_a_holder_takes_a_second_checkout() {
    for twice in ALL {
        let ((db, reports), began) = (reporting(builder(2)), Instant::now());
        assert_eq!(twice.ask(&db).await.unwrap(), (0, 1), "{twice:?}");
        assert!(began.elapsed() < millis(20), "{twice:?}");
        settle().await;
        assert_eq!((db.status().in_use, reports.take().len()), (0, 0), "{twice:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn forty_requests_on_four_connections_see_one_failure_in_the_pools_life() {
    for twice in ALL {
        let (db, began) = (pool_of(4), Instant::now());
        let failures = twice.failures(&db, 40).await;
        assert_eq!(failures.len(), 1, "{twice:?}: {failures:?}");
        assert_eq!(failures[0].kind(), ErrorKind::Busy);
        assert_says(&failures[0], &[file!(), "All 4 holders", "reserve(1)"]);
        assert!(began.elapsed() < secs(1), "{twice:?}: {:?}", began.elapsed());
        assert_eq!(twice.failures(&db, 40).await.len(), 0, "{twice:?}");
        assert_eq!(db.driver().count(Call::Connect), 4, "{twice:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn with_a_reserve_none_fails() {
    for twice in ALL {
        let db = builder(4).reserve(1).build().unwrap();
        assert_eq!(twice.failures(&db, 40).await.len(), 0, "{twice:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn callers_that_ask_three_times_teach_the_pool_to_keep_two() {
    let db = pool_of(6);
    let thrice = |db: Db| {
        tokio::spawn(scope(async move {
            let mut guards = Vec::new();
            for _ in 0..3 {
                guards.push(db.lock_owned().await?);
                sleep(millis(10)).await;
            }
            Ok::<_, Error>(())
        }))
    };
    for most_failures in [2, 0] {
        let ended = join_all((0..40).map(|_| thrice(db.clone()))).await;
        let failures = ended.into_iter().filter(|it| it.as_ref().unwrap().is_err()).count();
        assert!(failures <= most_failures, "{failures}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_group_fails_one_at_a_time_and_the_rest_go_on() {
    let group = PoolGroup::new(4, |_: &u32| Ok(builder(4))).unwrap();
    let request = |key| {
        let db = group.pool(&key).unwrap();
        tokio::spawn(async move { Twice::Transaction.ask(&db).await })
    };
    let (began, ended) = (Instant::now(), join_all((0..4).map(request)).await);
    assert_eq!(ended.into_iter().filter(|it| it.as_ref().unwrap().is_err()).count(), 1);
    assert!(began.elapsed() < secs(2), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn holders_that_are_working_are_no_deadlock() {
    let db = pool_of(2);
    let request = |db: Db| {
        tokio::spawn(scope(async move {
            let transaction = db.transaction_with().begin().await?;
            sleep(millis(10)).await;
            let work = async {
                transaction.conn().slow_query(secs(3)).await?;
                transaction.commit().await
            };
            tokio::try_join!(work, db.query())
        }))
    };
    for ended in join_all([request(db.clone()), request(db.clone())]).await {
        ended.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_connection_is_taken_if_it_is_free_sooner() {
    let db = pool_of(2);
    let _other = db.conn().await.unwrap();
    scope(async {
        let guard = db.lock_owned().await.unwrap();
        let release = async move {
            sleep(millis(100)).await;
            drop(guard);
        };
        assert_eq!(tokio::join!(db.query(), release).0.unwrap(), 1);
        assert_eq!(db.status().waiting, 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_second_checkout_goes_ahead_of_first_ones() {
    let (db, order) = (pool_of(2), Log::default());
    let other = db.conn().await.unwrap();
    let ask_twice = scope(async {
        let _guard = db.lock_owned().await.unwrap();
        sleep(millis(10)).await;
        db.query().await.unwrap();
        order.push("second");
    });
    let ask_once = async {
        sleep(millis(5)).await;
        db.query().await.unwrap();
        order.push("first");
    };
    let release = async move {
        sleep(millis(20)).await;
        drop(other);
    };
    tokio::join!(ask_twice, ask_once, release);
    assert_eq!(order.take(), ["second", "first"]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_needs_the_scopes_state_waits_for_it() {
    let db = pool_of(2);
    scope(async {
        db.set("tenant").await.unwrap();
        let (guard, line) = (db.lock_owned().await.unwrap(), here());
        assert_says(&assert_fails(db.query().await, ErrorKind::LockTimeout), &[&line]);
        drop(guard);
        assert_eq!(db.status().size, 1);
    })
    .await;
    // The driver cannot say what an earlier guard has left.
    scope(async {
        db.lock_owned().await.unwrap().settings.push("tenant");
        let _guard = db.lock_owned().await.unwrap();
        assert_fails(db.query().await, ErrorKind::LockTimeout);
    })
    .await;
    let inside = db.transaction(|| async {
        let _guard = db.lock_owned().await?;
        db.query().await
    });
    assert_fails(inside.await, ErrorKind::LockTimeout);
}

#[tokio::test(start_paused = true)]
async fn state_that_is_left_on_a_second_checkout_stays_with_the_scope() {
    let (db, reports) = reporting(builder(3));
    let body = async || {
        let transaction = db.transaction_with().begin().await.unwrap();
        let second = db.set("tenant").await.unwrap();
        assert_ne!(transaction.conn().query().await.unwrap(), second);
        transaction.commit().await.unwrap();
        assert_eq!(db.query().await.unwrap(), second);
        assert_eq!(db.lock_owned().await.unwrap().settings, ["tenant"]);
        settle().await;
        assert_eq!(db.status().in_use, 1);
    };
    scope(body()).await;
    elastic(body()).await;
    assert_eq!(reports.take().len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_handle_that_was_taken_earlier_goes_past_anothers_guard_and_not_its_own() {
    let db = pool_of(2);
    scope(async {
        let (one, other) = (db.conn().await.unwrap(), db.conn().await.unwrap());
        let guard = other.lock().await.unwrap();
        assert_ne!(one.query().await.unwrap(), guard.id);
        assert_fails(other.clone().query().await, ErrorKind::LockTimeout);
        // Its later statements would miss this.
        assert_fails(one.set("tenant").await, ErrorKind::LockTimeout);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn guards_that_are_asked_for_together_both_come() {
    let db = pool_of(2);
    scope(async {
        let (_, one, other) =
            tokio::try_join!(db.slow_query(millis(10)), db.lock_owned(), db.lock_owned()).unwrap();
        assert_ne!(one.id, other.id);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_second_handle_ends_with_its_scope() {
    let (db, reports) = reporting(builder(2));
    let leaked = scope(async {
        let _guard = db.lock_owned().await.unwrap();
        db.conn().await.unwrap()
    });
    assert_fails(leaked.await.query().await, ErrorKind::Revoked);
    settle().await;
    assert_eq!((db.status().in_use, reports.take().len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_pool_of_one_keeps_no_room_and_names_the_holder() {
    let db = pool_of(1);
    assert_fails(Twice::Transaction.ask(&db).await, ErrorKind::LockTimeout);
    assert_fails(Twice::Stream.ask(&db).await, ErrorKind::Misuse);
    db.query().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_second_checkout_that_times_out_leaves_the_wait_for_the_first() {
    let db = builder(2).checkout_timeout(millis(100)).build().unwrap();
    let _other = db.conn().await.unwrap();
    scope(async {
        let guard = db.lock_owned().await.unwrap();
        let release = async move {
            sleep(secs(1)).await;
            drop(guard);
        };
        tokio::join!(db.query(), release).0.unwrap();
    })
    .await;
    assert_fails(Twice::Guard.ask(&db).await, ErrorKind::Busy);
}

/// A scope that keeps so many transactions by hand going at once, each of which waits for something else.
async fn fan_out(db: &Db, width: usize, count: usize, wait: Duration) -> Result<(), Error> {
    let one = |_| async {
        let transaction = db.transaction_with().begin().await?;
        sleep(wait).await;
        transaction.commit().await
    };
    scope(stream::iter(0..count).map(one).buffer_unordered(width).try_collect()).await
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_fans_out_does_not_starve_the_rest() {
    let db = pool_of(6);
    let request = async {
        sleep(secs(1)).await;
        scope(db.query()).await
    };
    let (job, request) = tokio::join!(fan_out(&db, 12, 1000, millis(50)), request);
    job.and(request).unwrap();
}

#[tokio::test(start_paused = true)]
async fn scopes_that_fan_out_and_wait_for_something_else_are_no_deadlock() {
    let db = pool_of(10);
    let job = || fan_out(&db, 12, 12, millis(700));
    tokio::try_join!(job(), job()).unwrap();
}

#[tokio::test(start_paused = true)]
async fn many_calls_beside_each_holder_all_get_their_turn_in_the_room() {
    let db = builder(4).reserve(1).build().unwrap();
    let request = || async {
        let _guard = db.lock_owned().await?;
        sleep(millis(10)).await;
        let calls = FuturesUnordered::from_iter((0..5).map(|_| db.slow_query(millis(2))));
        calls.try_collect::<Vec<_>>().await
    };
    try_join_all((0..20).map(|_| scope(request()))).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_room_is_lent_while_long_holders_have_all_the_rest() {
    let db = pool_of(2);
    Twice::Guard.ask(&db).await.unwrap();
    let _for_good = db.lock_owned().await.unwrap();
    scope(db.query()).await.unwrap();
    let started = tokio::time::Instant::now();
    scope(db.query()).await.unwrap();
    assert_eq!(started.elapsed(), Duration::ZERO);
}
