//! More work than the pool can serve, from callers that give up.

use crate::support::*;
use futures::StreamExt;
use futures::future::{BoxFuture, join_all, try_join_all};
use scopepool::{Error, PoolGroup, elastic, isolated, urgent};
use std::collections::HashSet;
use tokio::time::{sleep_until, timeout};

const WORK: Duration = millis(20);
const PATIENCE: Duration = secs(1);
/// Of ten connections, for each second.
const CAPACITY: f64 = 500.0;

type Request = BoxFuture<'static, Result<(), Error>>;
type Way = fn(&Db) -> Request;

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Served,
    Refused,
    GaveUp,
}

/// When each request came, for which tenant, and how it ended.
struct Run(Vec<(Duration, usize, End)>);

impl Run {
    /// Requests come at random, `load` times as often as ten connections can serve them.
    async fn of(
        load: f64,
        lasts: Duration,
        tenants: usize,
        request: impl Fn(usize) -> Request,
    ) -> Self {
        let (mut random, began) = (fastrand::Rng::with_seed(7), Instant::now());
        let (mut at, mut tasks) = (Duration::ZERO, Vec::new());
        while at < lasts {
            at += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / (load * CAPACITY));
            sleep_until(began + at).await;
            let tenant = random.usize(..tenants);
            let answer = timeout(PATIENCE, request(tenant));
            tasks.push(tokio::spawn(async move {
                let end = match answer.await {
                    Ok(Ok(())) => End::Served,
                    Ok(Err(error)) if error.kind() == ErrorKind::Overloaded => End::Refused,
                    Ok(Err(error)) => panic!("{error}"),
                    Err(_) => End::GaveUp,
                };
                (at, tenant, end)
            }));
        }
        Self(join_all(tasks).await.into_iter().map(Result::unwrap).collect())
    }

    fn count(&self, end: End, from: Duration) -> usize {
        self.0.iter().filter(|it| it.0 >= from && it.2 == end).count()
    }

    /// The share of the capacity that has served those who came from then on.
    fn goodput(&self, from: Duration) -> f64 {
        let lasts = self.0.last().unwrap().0 - from;
        self.count(End::Served, from) as f64 / lasts.as_secs_f64() / CAPACITY
    }
}

fn statement(db: &Db) -> Request {
    let query = db.slow_query(WORK);
    Box::pin(async { query.await.map(drop) })
}

/// It waits for something else while it holds its connection.
fn holding(db: &Db, work: Duration) -> Request {
    let db = db.clone();
    Box::pin(async move {
        let _conn = db.conn().await?;
        sleep(work).await;
        Ok(())
    })
}

fn varied() -> Duration {
    millis(fastrand::u64(1..40))
}

/// Overloads a pool from another task, and returns when it refuses, a second before that ends.
async fn overwhelm(db: &Db) {
    let load = db.clone();
    tokio::spawn(async move { Run::of(2.0, secs(4), 1, |_| statement(&load)).await });
    sleep(secs(3)).await;
    assert!(db.status().refusals > 0);
}

/// So many patient callers at once, of whom none may be refused.
async fn burst(db: &Db, count: usize) {
    for answer in join_all((0..count).map(|_| tokio::spawn(statement(db)))).await {
        answer.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn goodput_holds_however_callers_use_their_connections() {
    fastrand::seed(1);
    let ways: [(&str, Way); 5] = [
        ("statement", statement),
        ("handle", |db| holding(db, WORK)),
        ("handle, for varied times", |db| holding(db, varied())),
        ("scope", |db| Box::pin(scope(holding(db, varied())))),
        ("elastic", |db| {
            let db = db.clone();
            Box::pin(elastic(async move {
                for _ in 0..4 {
                    db.slow_query(WORK / 4).await?;
                }
                Ok(())
            }))
        }),
    ];
    for (way, request) in ways {
        for load in [1.5, 3.0] {
            let db = pool_of(10);
            let run = Run::of(load, secs(7), 1, |_| request(&db)).await;
            // The second in which the pool finds out is lost.
            let goodput = [run.goodput(Duration::ZERO), run.goodput(secs(4))];
            assert!(goodput[0] > 0.75 && goodput[1] > 0.95, "{way} at {load}: {goodput:?}");
            assert_eq!(run.count(End::GaveUp, secs(4)), 0, "{way} at {load}");
            assert_eq!(db.status().refusals as usize, run.count(End::Refused, Duration::ZERO));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_shedding_next_to_nobody_is_served() {
    let db = builder(10).shed_load(false).build().unwrap();
    let run = Run::of(1.5, secs(6), 1, |_| statement(&db)).await;
    assert!(run.goodput(secs(3)) < 0.2, "{}", run.goodput(secs(3)));
    assert_eq!(db.status().refusals, 0);
}

#[tokio::test(start_paused = true)]
async fn a_full_group_serves_most_of_its_capacity_and_starves_no_tenant() {
    for (tenants, least) in [(5, 0.85), (50, 0.65)] {
        let server = Fake::default();
        server.script().connect_takes = millis(25);
        let group = PoolGroup::new(10, move |_: &usize| Ok(Pool::builder(server.clone()))).unwrap();
        let run = Run::of(1.5, secs(10), tenants, |it| statement(&group.pool(&it).unwrap())).await;
        let goodput = run.goodput(Duration::ZERO);
        assert!(goodput > least, "{tenants} tenants: {goodput}");
        let served =
            |tenant| run.0.iter().filter(|it| it.1 == tenant && it.2 == End::Served).count();
        let mean = run.count(End::Served, Duration::ZERO) / tenants;
        assert!((0..tenants).all(|tenant| served(tenant) > mean * 2 / 3), "{tenants} tenants");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_is_served_beside_one_that_overloads_the_group() {
    let server = Fake::default();
    server.script().connect_takes = millis(25);
    let group = PoolGroup::new(10, move |_: &u8| Ok(Pool::builder(server.clone()))).unwrap();
    let [busy, quiet] = [0, 1].map(|key| group.pool(&key).unwrap());
    tokio::spawn(async move { Run::of(2.0, secs(8), 1, |_| statement(&busy)).await });
    sleep(secs(3)).await;
    for _ in 0..5 {
        timeout(PATIENCE, statement(&quiet)).await.unwrap().unwrap();
    }
    let began = Instant::now();
    urgent(statement(&group.pool(&2).unwrap())).await.unwrap();
    assert!(began.elapsed() <= 2 * WORK + millis(25), "a tenure holds no urgent work up");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_comes_at_once_and_says_what_the_pool_saw() {
    let db = pool_of(10);
    overwhelm(&db).await;
    let began = Instant::now();
    let error =
        assert_fails(try_join_all((0..500).map(|_| db.query())).await, ErrorKind::Overloaded);
    assert!(error.is_unavailable() && began.elapsed().is_zero());
    assert_says(
        &error,
        &["giving up after about 1.0s", "would wait for about", "connections in use", "waiting"],
    );
}

#[tokio::test(start_paused = true)]
async fn urgent_work_and_second_checkouts_are_not_refused() {
    let db = pool_of(10);
    overwhelm(&db).await;
    let second = || isolated(db.query());
    let nested = scope(async {
        urgent(db.query()).await?;
        try_join_all((0..5).map(|_| second())).await
    });
    let (nested, urgent) = tokio::join!(nested, urgent(try_join_all((0..300).map(|_| db.query()))));
    nested.and(urgent).unwrap();
}

#[tokio::test(start_paused = true)]
async fn patient_callers_are_never_refused() {
    let db = pool_of(10);
    burst(&db, 2400).await;
    // Workers with a standing queue, whose statements get slower and then much faster.
    let began = Instant::now();
    let worker = |db: Db| async move {
        while began.elapsed() < secs(6) {
            let slowness = [2, 4, 4, 1, 1, 1][began.elapsed().as_secs() as usize];
            holding(&db, millis(10) * slowness).await.unwrap();
        }
    };
    // Beside them, a health check that does give up.
    let checks = async {
        while began.elapsed() < secs(6) {
            _ = timeout(millis(100), db.query()).await;
        }
    };
    let workers = try_join_all((0..300).map(|_| tokio::spawn(worker(db.clone()))));
    tokio::join!(workers, checks).0.unwrap();
    assert_eq!(db.status().refusals, 0);
}

#[tokio::test(start_paused = true)]
async fn nor_are_more_of_them_whose_work_has_become_short_and_even() {
    let db = pool_of(1);
    for (workers, work) in [(3, millis(20)), (100, millis(2))] {
        let end = Instant::now() + secs(1);
        let worker = |db: Db| async move {
            while Instant::now() < end {
                holding(&db, work).await.unwrap();
            }
        };
        try_join_all((0..workers).map(|_| tokio::spawn(worker(db.clone())))).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn nor_are_those_who_want_only_the_start_of_a_stream() {
    let db = pool_of(10);
    let first_item = |db: Db| async move {
        let items = scope(futures::stream::repeat(()).then(|()| db.slow_query(WORK)));
        std::pin::pin!(items).next().await.unwrap().map(drop)
    };
    let run = Run::of(1.2, secs(3), 1, |_| Box::pin(first_item(db.clone()))).await;
    assert_eq!(run.count(End::Served, Duration::ZERO), run.0.len());
}

/// Its pools could each take the whole of it.
fn group_with_login(login: Duration) -> PoolGroup<usize, Fake> {
    let server = Fake::default();
    server.script().connect_takes = login;
    PoolGroup::new(10, move |_: &usize| Ok(Pool::builder(server.clone()).max_size(20))).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_groups_refusals_end_with_its_overload() {
    for (login, calm) in [(2, 0.1), (2, 0.6), (25, 0.3)] {
        let group = group_with_login(millis(login));
        let request = |tenant| statement(&group.pool(&tenant).unwrap());
        assert!(Run::of(2.0, secs(4), 50, request).await.count(End::Refused, secs(3)) > 0);
        let run = Run::of(calm, secs(4), 50, request).await;
        assert_eq!(run.count(End::Refused, secs(2)), 0, "{login} ms, at {calm}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_whose_tenures_overlap_keeps_no_other_out() {
    let group = group_with_login(millis(25));
    let busy = group.pool(&0).unwrap();
    tokio::spawn(async move { Run::of(2.0, secs(9), 1, |_| statement(&busy)).await });
    sleep(secs(3)).await;
    // Each takes a place for a moment, which the busy one then opens again.
    let run = Run::of(0.02, secs(5), 1000, |it| statement(&group.pool(&(it + 1)).unwrap())).await;
    assert_eq!(run.count(End::Served, Duration::ZERO), run.0.len(), "{:?}", run.0);
}

#[tokio::test(start_paused = true)]
async fn one_batch_that_is_dropped_whole_shows_no_overload() {
    let db = pool_of(10);
    let batch = try_join_all((0..2000).map(|_| statement(&db)));
    assert!(timeout(PATIENCE, batch).await.is_err());
    burst(&db, 2000).await;
}

#[tokio::test(start_paused = true)]
async fn refusals_end_with_the_overload() {
    for calm in [0.0, 0.9] {
        let db = pool_of(10);
        overwhelm(&db).await;
        sleep(secs(1)).await;
        let rest = db.clone();
        tokio::spawn(async move { Run::of(calm + 0.001, secs(2), 1, |_| statement(&rest)).await });
        sleep(secs(2)).await;
        burst(&db, 2000).await;
    }
}

#[tokio::test(start_paused = true)]
async fn timeouts_count_as_giving_up_unless_the_server_is_away() {
    let kinds = async |db: Db| {
        let mut tasks = Vec::new();
        for _ in 0..1000 {
            tasks.push(tokio::spawn(statement(&db)));
            sleep(millis(4)).await;
        }
        let late = try_join_all(tasks).await.unwrap().split_off(700);
        HashSet::from_iter(late.into_iter().map(|it| it.err().map(|error| error.kind())))
    };
    let pool = || builder(2).checkout_timeout(PATIENCE).build().unwrap();
    assert_eq!(kinds(pool()).await, HashSet::from([None, Some(ErrorKind::Overloaded)]));
    let away = pool();
    away.driver().script().connect_fails = Some(Failure::Refused);
    assert_eq!(kinds(away).await, HashSet::from([Some(ErrorKind::Unreachable)]));
}

/// Slow logins hold a burst up, which is then served at about the pace at which it came. So its callers all end
/// at the same age, as if one timer had ended them.
#[tokio::test(start_paused = true)]
async fn a_burst_that_waits_for_the_first_logins_is_not_taken_for_giving_up() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let db = pool_of(2);
        db.driver().script().connect_takes = millis(300);
        // Statements go on coming after the logins, and keep the queue as long as it was.
        let (gap, has_handles) = (random.u64(1..5), seed % 3 == 0);
        let spread = random.u64(if has_handles { 10..300 } else { 500..700 });
        let requests = (0..spread / gap).map(|n| {
            let holds = [(); 2].map(|()| if n < 2 { 10 * gap } else { random.u64(0..=4 * gap) });
            let db = &db;
            async move {
                sleep(millis(n * gap)).await;
                for hold in holds.map(millis) {
                    if has_handles {
                        holding(db, hold).await?
                    } else {
                        _ = db.slow_query(hold).await?
                    }
                }
                Ok::<_, Error>(())
            }
        });
        let served = try_join_all(requests).await;
        assert!(served.is_ok(), "seed {seed}: {served:?}");
    }
}

/// It does what it can until it is as old as `PATIENCE`, so all such end at the same age. None gives up.
fn within_budget(db: &Db) -> Request {
    let (db, end) = (db.clone(), Instant::now() + PATIENCE);
    Box::pin(async move {
        let _conn = db.conn().await?;
        sleep_until(end.min(Instant::now() + WORK)).await;
        Ok(())
    })
}

#[tokio::test(start_paused = true)]
async fn nor_are_callers_who_finish_at_the_same_age() {
    let ways: [Way; 3] = [
        within_budget,
        |db| Box::pin(scope(within_budget(db))),
        |db| {
            let branches = try_join_all([within_budget(db), within_budget(db)]);
            Box::pin(scope(async { branches.await.map(drop) }))
        },
    ];
    for request in ways {
        for has_own_task in [true, false] {
            let db = pool_of(10);
            let mut random = fastrand::Rng::with_seed(1);
            let requests = (0..4000).map(|_| {
                let (db, comes_after) = (db.clone(), millis(random.u64(..4000)));
                async move {
                    sleep(comes_after).await;
                    let request = request(&db);
                    if has_own_task { tokio::spawn(request).await.unwrap() } else { request.await }
                }
            });
            try_join_all(requests).await.unwrap();
            // One caller was kept waiting past that age, to find out.
            let longest = db.status().peak_wait_time;
            assert!(
                PATIENCE + millis(10) < longest && longest < PATIENCE + millis(50),
                "{longest:?}"
            );
        }
    }
}

/// Callers of a pool of 100 wait for about 900 ms and end at 1 s, unless they are still waiting at `leave_after`.
async fn end_at_one_age(db: &Db, leave_after: Duration) -> Result<Vec<()>, Error> {
    let mut random = fastrand::Rng::with_seed(1);
    let caller = |db: Db, comes_after| async move {
        sleep(comes_after).await;
        let end = Instant::now() + PATIENCE;
        if let Ok(conn) = timeout(leave_after, db.conn()).await {
            let _conn = conn?;
            sleep_until(end.min(Instant::now() + 10 * WORK)).await;
        }
        Ok(())
    };
    let tasks = (0..4000).map(|_| tokio::spawn(caller(db.clone(), millis(random.u64(..4000)))));
    try_join_all(tasks).await.unwrap().into_iter().collect()
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_leaves_at_another_age_says_nothing_of_them() {
    end_at_one_age(&pool_of(100), millis(960)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn finding_out_keeps_nobody_waiting_long_past_checkout_timeout() {
    let db = builder(100).checkout_timeout(millis(950)).build().unwrap();
    end_at_one_age(&db, secs(60)).await.unwrap();
    let longest = db.status().peak_wait_time;
    assert!(millis(950) < longest && longest < millis(980), "{longest:?}");
}

#[tokio::test(start_paused = true)]
async fn finding_out_costs_patient_workers_little() {
    let (db, began) = (pool_of(1), Instant::now());
    let worker = |db: Db, work| async move {
        for _ in 0..200 {
            holding(&db, millis(work)).await.unwrap();
        }
    };
    try_join_all([10, 20, 30].map(|work| tokio::spawn(worker(db.clone(), work)))).await.unwrap();
    assert!(began.elapsed() < millis(200 * 60).mul_f32(1.03), "{:?}", began.elapsed());
}
