//! Loops over buffered queries, which nobody polls while the loop's body needs a connection too.

use crate::fake::Answer;
use crate::support::*;
use futures::{StreamExt, stream};
use scopepool::{Error, lend};

const QUERY: Duration = millis(10);

#[derive(Clone, Copy, Debug)]
enum Buffer {
    Ordered(usize),
    Unordered(usize),
}

/// A loop that runs `body` after each of its items.
struct Loop {
    is_scoped: bool,
    items: usize,
    item: fn(&Db) -> Answer,
    body: fn(&Db) -> Answer,
}

const SCOPED: Loop = Loop { is_scoped: true, items: 30, item: query, body: query };
const UNSCOPED: Loop = Loop { is_scoped: false, items: 200, ..SCOPED };

impl Loop {
    async fn time(&self, pool_size: usize, buffer: Buffer) -> Result<Duration, Error> {
        let (db, started) = (pool_of(pool_size), Instant::now());
        let run = async {
            let items = stream::iter(0..self.items).map(|_| (self.item)(&db));
            let mut items = match buffer {
                Buffer::Ordered(width) => items.buffered(width).left_stream(),
                Buffer::Unordered(width) => items.buffer_unordered(width).right_stream(),
            };
            while let Some(item) = items.next().await {
                item?;
                (self.body)(&db).await?;
            }
            Ok(started.elapsed())
        };
        if self.is_scoped { scope(run).await } else { run.await }
    }

    async fn assert_keeps_up(&self, pool_size: usize, buffer: Buffer) {
        let sequential = self.time(pool_size, Buffer::Ordered(1)).await.unwrap();
        let buffered = self.time(pool_size, buffer).await;
        assert!(
            buffered.as_ref().is_ok_and(|time| *time <= sequential.mul_f64(1.25)),
            "{buffer:?} on a pool of {pool_size}: {buffered:?}, against {sequential:?} one by one"
        );
    }

    async fn assert_keeps_up_either_way(&self, pool_size: usize, width: usize) {
        self.assert_keeps_up(pool_size, Buffer::Unordered(width)).await;
        self.assert_keeps_up(pool_size, Buffer::Ordered(width)).await;
    }
}

fn query(db: &Db) -> Answer {
    db.slow_query(QUERY)
}

fn query_then_sleep(db: &Db) -> Answer {
    let query = query(db);
    Box::pin(async {
        let id = query.await;
        sleep(QUERY).await;
        id
    })
}

fn query_twice(db: &Db) -> Answer {
    let (first, second) = (query(db), query(db));
    Box::pin(async { first.await.and(second.await) })
}

fn query_in_a_borrower(db: &Db) -> Answer {
    let task = tokio::spawn(lend().run(query(db)));
    Box::pin(async { task.await.unwrap() })
}

fn query_in_a_task(db: &Db) -> Answer {
    let task = tokio::spawn(query(db));
    Box::pin(async { task.await.unwrap() })
}

#[tokio::test(start_paused = true)]
async fn a_scoped_loop_that_awaits_a_borrower_keeps_up() {
    Loop { body: query_in_a_borrower, ..SCOPED }.assert_keeps_up_either_way(1, 10).await;
}

#[tokio::test(start_paused = true)]
async fn a_scoped_loop_that_awaits_a_borrower_keeps_up_when_its_items_sleep_after_querying() {
    let sleepy = Loop { item: query_then_sleep, body: query_in_a_borrower, ..SCOPED };
    sleepy.assert_keeps_up_either_way(1, 10).await;
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_queries_keeps_up() {
    UNSCOPED.assert_keeps_up_either_way(10, 30).await;
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_queries_keeps_up_on_a_pool_of_one() {
    UNSCOPED.assert_keeps_up_either_way(1, 30).await;
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_queries_keeps_up_when_its_items_sleep_after_querying() {
    for pool_size in [10, 1] {
        Loop { item: query_then_sleep, ..UNSCOPED }.assert_keeps_up_either_way(pool_size, 30).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_awaits_a_task_keeps_up() {
    Loop { body: query_in_a_task, ..UNSCOPED }.assert_keeps_up_either_way(10, 30).await;
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_awaits_a_task_keeps_up_on_a_pool_of_one() {
    Loop { body: query_in_a_task, ..UNSCOPED }.assert_keeps_up_either_way(1, 30).await;
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_awaits_a_task_keeps_up_when_its_items_sleep_after_querying() {
    let sleepy = Loop { item: query_then_sleep, body: query_in_a_task, ..UNSCOPED };
    for pool_size in [10, 1] {
        sleepy.assert_keeps_up_either_way(pool_size, 30).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_awaits_a_task_keeps_up_when_its_items_never_queue() {
    // With so few under way, each item finds the connection idle.
    let sleepy = Loop { item: query_then_sleep, body: query_in_a_task, ..UNSCOPED };
    sleepy.assert_keeps_up_either_way(1, 2).await;
}

#[tokio::test(start_paused = true)]
async fn an_unscoped_loop_that_awaits_a_task_keeps_up_when_its_items_query_twice() {
    let twice = Loop { item: query_twice, body: query_in_a_task, ..UNSCOPED };
    twice.assert_keeps_up_either_way(1, 30).await;
}
