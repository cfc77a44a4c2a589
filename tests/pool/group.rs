//! Many pools under one cap.

use crate::support::*;
use futures::future::{join_all, try_join_all};
use futures::{StreamExt, stream};
use scopepool::{Error, PoolGroup, Session, urgent};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::runtime::Handle;

type Group = PoolGroup<usize, Fake>;

/// Each pool has a server of its own.
fn group_of(max_total: usize) -> Group {
    PoolGroup::new(max_total, |_: &usize| Ok(builder(4))).unwrap()
}

/// All pools share one server, so that it sees their sum.
fn group_on(server: &Fake, max_total: usize) -> Group {
    let server = server.clone();
    PoolGroup::new(max_total, move |_: &usize| Ok(Pool::builder(server.clone()).max_size(4)))
        .unwrap()
}

fn pools<const N: usize>(group: &Group) -> [Db; N] {
    std::array::from_fn(|key| group.pool(&key).unwrap())
}

#[tokio::test(start_paused = true)]
async fn random_work_is_all_served_within_the_cap() {
    for seed in 0..40 {
        let (mut random, server) = (fastrand::Rng::with_seed(seed), Fake::default());
        server.script().connect_takes = millis(random.u64(..4));
        let cap = random.usize(1..8);
        let group = group_on(&server, cap);
        let requests = (0..200).map(|_| {
            let (group, server, key) = (group.clone(), server.clone(), random.usize(..12));
            let [starts, takes, gives_up] = [400, 5, 4000].map(|most| millis(random.u64(..most)));
            tokio::spawn(async move {
                sleep(starts).await;
                let query = group.pool(&key).unwrap().slow_query(takes);
                if let Ok(answer) = tokio::time::timeout(gives_up, query).await {
                    answer.unwrap();
                }
                assert!(server.open_connections().max(group.status().size) <= cap);
            })
        });
        try_join_all(Vec::from_iter(requests)).await.unwrap_or_else(|_| panic!("seed {seed}"));
        sleep(secs(1)).await;
        assert_eq!(group.status().size, server.open_connections(), "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_longest_idle_connection_makes_room() {
    let group = group_of(3);
    let [a, b, c, d] = pools(&group);
    for pool in [&a, &b, &c, &a, &d] {
        pool.query().await.unwrap();
        settle().await;
    }
    assert_eq!([a, b, c, d].map(|pool| pool.status().idle), [1, 0, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_across_pools_and_urgent_ones_first() {
    let (group, order) = (group_of(1), Log::default());
    let held = group.pool(&0).unwrap().conn().await.unwrap();
    let mut tasks = Vec::new();
    for (number, key) in [0, 0, 1, 0, 2, 1, 1, 0, 2, 3].into_iter().enumerate() {
        let (db, order) = (group.pool(&key).unwrap(), order.clone());
        let work = async move { db.query().await.map(|_| order.push(number)).unwrap() };
        tasks.push(if number == 8 { tokio::spawn(urgent(work)) } else { tokio::spawn(work) });
        settle().await;
    }
    drop(held);
    try_join_all(tasks).await.unwrap();
    assert_eq!(order.take(), [8, 0, 1, 2, 3, 4, 5, 6, 7, 9]);
}

fn keep_busy(db: &Db, tasks: usize) {
    for db in vec![db.clone(); tasks] {
        tokio::spawn(async move {
            for _ in 0..2000 {
                _ = db.slow_query(millis(10)).await;
                settle().await;
            }
        });
    }
}

async fn longest_wait(db: &Db) -> Duration {
    let mut longest = Duration::ZERO;
    for _ in 0..30 {
        sleep(millis(330)).await;
        let started = Instant::now();
        db.query().await.unwrap();
        longest = longest.max(started.elapsed());
    }
    longest
}

#[tokio::test(start_paused = true)]
async fn a_busy_tenant_starves_no_other() {
    let [busy, quiet] = pools(&group_of(4));
    keep_busy(&busy, 40);
    assert!(longest_wait(&quiet).await <= millis(100));
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_tenant_ties_up_one_place() {
    for is_silent in [false, true] {
        let [lost, healthy] = pools(&group_of(2));
        lost.driver().script().connect_fails = Some(Failure::Refused);
        lost.driver().script().never_answers = is_silent.then_some(Call::Connect);
        keep_busy(&lost, 40);
        assert_eq!(longest_wait(&healthy).await, Duration::ZERO);
        assert_fails(lost.query().await, ErrorKind::Unreachable);
    }
}

#[tokio::test(start_paused = true)]
async fn a_connect_that_hangs_gives_up_the_only_place_in_time() {
    let [lost, healthy] = pools(&group_of(1));
    lost.driver().script().never_answers = Some(Call::Connect);
    keep_busy(&lost, 40);
    assert!(longest_wait(&healthy).await <= millis(2500));
}

#[tokio::test(start_paused = true)]
async fn a_close_that_hangs_is_not_waited_for_while_another_connection_is_idle() {
    let group = group_of(2);
    let [silent, idle, wanting] = pools(&group);
    for pool in [&silent, &idle] {
        pool.query().await.unwrap();
        settle().await;
    }
    silent.driver().script().never_answers = Some(Call::Close);
    let started = Instant::now();
    wanting.query().await.unwrap();
    assert!(started.elapsed() <= millis(250));
    assert_eq!((silent.status().closing, group.status().size), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_names_the_cap() {
    let [holder, waiter] = pools(&group_of(1));
    scope(async {
        holder.query().await.unwrap();
        let started = Instant::now();
        assert_says(&assert_fails(waiter.query().await, ErrorKind::Busy), &["max_total of 1"]);
        assert_eq!(started.elapsed(), secs(5));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_handle_that_lies_unused_is_reclaimed_for_another_pool() {
    let settings = |_: &usize| Ok(builder(1).unused_timeout(secs(1)));
    let [leaky, waiter] = pools(&PoolGroup::new(1, settings).unwrap());
    let leaked = leaky.conn().await.unwrap();
    waiter.query().await.unwrap();
    assert_fails(leaked.query().await, ErrorKind::Revoked);
}

#[tokio::test(start_paused = true)]
async fn min_idle_takes_free_room_and_no_other_pools_connection() {
    let group = PoolGroup::new(3, |_: &usize| Ok(builder(4).min_idle(2))).unwrap();
    let [first, second] = pools(&group);
    first.ready().await.unwrap();
    second.query().await.unwrap();
    sleep(secs(60)).await;
    assert_eq!([&first, &second].map(|pool| pool.driver().count(Call::Connect)), [2, 1]);
    group.pool(&2).unwrap().query().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn ready_makes_room() {
    let [first, second] = pools(&group_of(1));
    first.ready().await.unwrap();
    second.ready().await.unwrap();
    assert_eq!([first, second].map(|pool| pool.status().size), [0, 1]);

    let server = Fake::default();
    server.script().connect_takes = millis(1);
    let own = server.clone();
    let group = PoolGroup::new(2, move |_: &usize| Ok(Pool::builder(own.clone()).min_idle(2)));
    let all = pools::<5>(&group.unwrap());
    try_join_all(all.iter().map(Pool::ready)).await.unwrap();
    assert!(server.count(Call::Connect) <= 10, "{}", server.count(Call::Connect));
}

#[tokio::test(start_paused = true)]
async fn a_thousand_idle_pools_share_one_task_and_end_by_themselves() {
    let (server, tasks) = (Fake::default(), || Handle::current().metrics().num_alive_tasks());
    let group = group_on(&server, 1000);
    join_all((0..1000).map(|key| group.pool(&key).unwrap().query())).await;
    settle().await;
    assert_eq!((server.open_connections(), group.status().pools, tasks()), (1000, 1000, 1));
    sleep(secs(11 * 60)).await;
    // Another test's reaper may have hold of a pool for a moment, as it looks through them all.
    let began = std::time::Instant::now();
    while group.status().pools > 0 && began.elapsed() < secs(30) {
        std::thread::yield_now();
    }
    assert_eq!((server.open_connections(), group.status().pools, tasks()), (0, 0, 0));
}

fn counting(max_total: usize) -> (Group, impl Fn() -> usize) {
    let made = Arc::new(AtomicUsize::new(0));
    let counter = made.clone();
    let factory = move |_: &usize| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(builder(2))
    };
    (PoolGroup::new(max_total, factory).unwrap(), move || made.load(Ordering::Relaxed))
}

#[tokio::test(start_paused = true)]
async fn a_pool_is_kept_while_it_has_a_connection_and_forgotten_after() {
    let (group, made) = counting(2);
    for key in [0, 0, 1, 0, 1] {
        group.pool(&key).unwrap().query().await.unwrap();
        settle().await;
    }
    assert_eq!(made(), 2);
    for key in 2..500 {
        group.pool(&key).unwrap().query().await.unwrap();
    }
    sleep(secs(1)).await;
    assert_eq!(group.status().pools, 2);
    group.pool(&0).unwrap().query().await.unwrap();
    assert_eq!(made(), 501);
}

#[tokio::test(start_paused = true)]
async fn a_declared_session_or_a_pause_keeps_its_pool() {
    let (group, made) = counting(2);
    let inside = async {
        sleep(secs(3600)).await;
        group.pool(&0).unwrap().session()
    };
    let declared = group.pool(&0).unwrap().with_session(Session::new().role("tenant"), inside);
    assert!(declared.await.is_some());
    group.pool(&1).unwrap().pause().await;
    sleep(secs(3600)).await;
    assert!(group.pool(&1).unwrap().status().paused);
    group.pool(&1).unwrap().resume();
    sleep(secs(1)).await;
    assert_eq!((made(), group.status().pools), (2, 0));
}

#[test]
fn threads_that_ask_at_once_get_one_pool() {
    let (group, made) = counting(2);
    let _pools: Vec<_> = std::thread::scope(|threads| {
        let all = [(); 8].map(|()| threads.spawn(|| pools::<50>(&group)));
        all.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(made(), 50);
}

#[tokio::test(start_paused = true)]
async fn a_closed_pool_is_replaced_and_a_closed_group_makes_none() {
    let server = Fake::default();
    let group = group_on(&server, 2);
    let [first, second] = pools(&group);
    first.close().await;
    group.pool(&0).unwrap().query().await.unwrap();
    second.query().await.unwrap();
    group.close().await;
    assert_eq!(server.open_connections(), 0);
    assert_fails(second.query().await, ErrorKind::Closed);
    assert_fails(group.pool(&1), ErrorKind::Closed);
}

#[tokio::test(start_paused = true)]
async fn the_last_drop_of_the_group_or_its_pools_closes_all() {
    let server = Fake::default();
    let [kept, other] = pools(&group_on(&server, 2));
    other.query().await.unwrap();
    drop(other);
    kept.query().await.unwrap();
    settle().await;
    assert_eq!(server.open_connections(), 2);
    drop(kept);
    settle().await;
    assert_eq!((server.open_connections(), Handle::current().metrics().num_alive_tasks()), (0, 0));
}

#[test]
fn a_group_outlives_its_runtime() {
    let server = Fake::default();
    let group = group_on(&server, 2);
    for _ in 0..3 {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
            let [first, second, third] = pools(&group);
            let _held = (first.conn().await.unwrap(), second.conn().await.unwrap());
            assert_fails(third.query().await, ErrorKind::Busy);
        });
        assert_eq!((server.open_connections(), group.status().size), (0, 0));
    }
}

#[test]
fn bad_settings_are_refused_by_name_and_leave_nothing() {
    let error = assert_fails(Group::new(0, |_| Ok(builder(1))), ErrorKind::Config);
    assert_says(&error, &["max_total"]);
    let group = Group::new(1, |key| match key {
        0 => Ok(builder(0)),
        1 => Ok(builder(1).sandboxed()),
        2 => Ok(builder(4).reserve(1)),
        _ => Err(Error::new(ErrorKind::Config, "no such tenant")),
    });
    let group = group.unwrap();
    for (key, words) in
        ["max_size", "sandboxed", "max_total", "no such tenant"].into_iter().enumerate()
    {
        assert_says(&assert_fails(group.pool(&key), ErrorKind::Config), &[words]);
    }
    assert_eq!(group.status().pools, 0);
}

#[tokio::test(start_paused = true)]
async fn a_slow_connect_goes_on_while_the_line_for_room_moves() {
    let [slow, first, second] = pools(&group_of(2));
    slow.driver().script().connect_takes = secs(4);
    keep_busy(&first, 4);
    keep_busy(&second, 4);
    slow.query().await.unwrap();
    assert_eq!(slow.driver().count(Call::Connect), 1);
}

#[tokio::test(start_paused = true)]
async fn a_silent_tenants_idle_connections_are_not_waited_for_one_by_one() {
    let [silent, idle, wanting] = pools(&PoolGroup::new(31, |_: &usize| Ok(builder(30))).unwrap());
    drop(try_join_all((0..30).map(|_| silent.conn())).await.unwrap());
    idle.query().await.unwrap();
    silent.driver().script().never_answers = Some(Call::Close);
    let started = Instant::now();
    wanting.query().await.unwrap();
    assert!(started.elapsed() <= millis(500));
}

#[tokio::test(start_paused = true)]
async fn a_loop_over_many_tenants_gets_past_its_own_unpolled_queries() {
    let group = group_of(4);
    let query = |key| group.pool(&key).unwrap().slow_query(millis(1));
    let mut answers = stream::iter(0..60).map(query).buffer_unordered(50);
    while let Some(answer) = answers.next().await {
        answer.and(query(100).await).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn min_idle_does_not_keep_an_unused_pool() {
    let group = PoolGroup::new(8, |_: &usize| Ok(builder(4).min_idle(2))).unwrap();
    let [healthy, gone] = pools(&group);
    healthy.query().await.and(gone.query().await).unwrap();
    gone.driver().script().connect_fails = Some(Failure::Refused);
    gone.retire_all();
    drop((healthy, gone));
    sleep(secs(11 * 60)).await;
    assert_eq!(group.status().pools, 0);
}

#[tokio::test(start_paused = true)]
async fn a_reserve_holds_against_its_own_pool_when_the_cap_is_below_max_size() {
    let [db] = pools(&PoolGroup::new(3, |_: &usize| Ok(builder(10).reserve(1))).unwrap());
    let _held = try_join_all([db.conn(), db.conn()]).await.unwrap();
    assert_fails(db.conn().await, ErrorKind::Busy);
    urgent(db.query()).await.unwrap();
}

#[test]
fn a_runtime_can_end_while_thousands_of_pools_wait() {
    let group = group_of(1);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let _waiters = runtime.block_on(async {
        tokio::spawn(group.pool(&0).unwrap().slow_query(secs(60)));
        settle().await;
        let mut waiters = Vec::from_iter((1..5000).map(|key| group.pool(&key).unwrap().query()));
        let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
        waiters.iter_mut().for_each(|waiter| assert!(waiter.as_mut().poll(&mut cx).is_pending()));
        waiters
    });
    drop(runtime);
    assert_eq!(group.status().size, 0);
}
