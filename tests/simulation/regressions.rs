//! Sequences of events that once went wrong, each scripted so that it needs no seed.

use crate::chance::plant_panic;
use crate::driver::{Abilities, Faulty};
use crate::network::{Fate, Network};
use crate::server::{Request, Row, Statement, Verb};
use futures::FutureExt;
use scopepool::driver::{Effect, Step};
use scopepool::{Builder, Error, ErrorKind, Pool, scope};
use std::panic::AssertUnwindSafe;
use std::time::Duration;
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A pool of one connection. Requests that the script passes over are answered after 1 ms.
fn scripted(mut script: impl FnMut(&Request) -> Option<Fate> + Send + 'static) -> Builder<Faulty> {
    let network = Network::default();
    network.state().server.new_owner(false);
    network.state().script =
        Some(Box::new(move |request| script(request).or(Some(Fate::Answered(ms(1))))));
    let abilities = Abilities { has_remote: true, tracks_transactions: false, idle_limit: None };
    Pool::builder(Faulty { network, abilities }).max_size(1)
}

fn request(verb: Verb, row: Row, in_transaction: bool) -> Request {
    let (transaction, declared) = (in_transaction.then_some(0), [None; 2]);
    Request::Statement(Statement {
        verb,
        row,
        owner: 0,
        transaction,
        declared,
        is_pinned: false,
        is_lone: true,
    })
}

async fn insert(pool: &Pool<Faulty>, row: Row) -> Result<(), Error> {
    let insert = request(Verb::Insert, row, pool.in_transaction());
    pool.operation(Effect::Plain).send(|raw| Box::pin(raw.call(insert))).await.map(drop)
}

fn committed(pool: &Pool<Faulty>) -> Vec<Row> {
    pool.driver().network.state().server.rows.iter().copied().collect()
}

#[tokio::test(start_paused = true)]
async fn a_panic_while_ending_a_transaction_leaves_nobody_inside_it() {
    for (step, body) in [(Step::Commit, Ok(())), (Step::Rollback, Err(ErrorKind::Misuse))] {
        let script = move |request: &Request| {
            matches!(request, Request::Step(sent) if *sent == step).then_some(Fate::Panics)
        };
        let pool = scripted(script).build().unwrap();
        scope(async {
            let transaction = pool.transaction(|| async {
                insert(&pool, 1).await?;
                body.map_err(|kind| Error::new(kind, "the body gives up"))
            });
            assert!(AssertUnwindSafe(transaction).catch_unwind().await.is_err());
            insert(&pool, 2).await.unwrap();
        })
        .await;
        assert_eq!(committed(&pool), [2]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_statement_dropped_while_its_cancel_travels_spares_the_next() {
    let script = |request: &Request| {
        matches!(request, Request::Statement(_)).then_some(Fate::Answered(ms(40)))
    };
    let pool = scripted(script).statement_timeout(ms(30)).build().unwrap();
    pool.driver().network.state().cancel_latency = Some(ms(25));
    scope(async {
        pool.conn().await.unwrap();
        let mut first = pool.operation(Effect::Plain);
        let late = first.run(async |raw| raw.call(request(Verb::Insert, 1, false)).await);
        assert!(timeout(ms(39), late).await.is_err());
        drop(first);
        insert(&pool, 2).await.unwrap();
    })
    .await;
    assert!(committed(&pool).contains(&2));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_leaked_while_it_rolls_back_is_reclaimed() {
    let script = |request: &Request| {
        matches!(request, Request::Step(Step::Rollback)).then_some(Fate::Answered(ms(500)))
    };
    let pool = scripted(script).build().unwrap();
    let failure = async { Err::<(), _>(Error::new(ErrorKind::Misuse, "the body gives up")) };
    let mut leaked = Box::pin(pool.transaction_with().run_once(failure));
    assert!(scope(timeout(ms(200), &mut leaked)).await.is_err());

    insert(&pool, 1).await.unwrap();
    assert_eq!(committed(&pool), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_savepoint_cancelled_during_its_release_keeps_its_hooks_with_its_work() {
    let script = |request: &Request| {
        matches!(request, Request::Step(Step::Release { .. })).then_some(Fate::Answered(ms(50)))
    };
    let pool = scripted(script).build().unwrap();
    let (announce, mut announced) = tokio::sync::oneshot::channel();
    let outer = pool.transaction_with().run_once(async {
        let savepoint = pool.transaction_with().run_once(async {
            pool.after_commit(async { _ = announce.send(()) })?;
            insert(&pool, 1).await
        });
        assert!(timeout(ms(20), savepoint).await.is_err());
        Ok::<_, Error>(())
    });
    outer.await.unwrap();
    assert_eq!(committed(&pool), [1]);
    assert_eq!(announced.try_recv(), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn lock_timeout_still_holds_after_a_neglected_statement_panicked() {
    let script = |request: &Request| {
        matches!(request, Request::Statement(_)).then_some(Fate::PanicsAfter(ms(4)))
    };
    let pool = scripted(script).build().unwrap();
    scope(async {
        let conn = pool.conn().await.unwrap();
        let mut neglected = Box::pin(insert(&pool, 1));
        assert!(futures::poll!(&mut neglected).is_pending());
        sleep(ms(100)).await;
        let _guard = conn.lock().await.unwrap();
        let second = timeout(ms(60_000), conn.lock()).await.expect("the wait has a deadline");
        assert_eq!(second.unwrap_err().kind(), ErrorKind::LockTimeout);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_keeps_the_work_of_a_statement_that_merely_found_no_row() {
    let (record, rollbacks) = std::sync::mpsc::channel();
    let script = move |request: &Request| {
        if let Request::Step(step @ Step::RollbackTo { .. }) = request {
            _ = record.send(*step);
        }
        None
    };
    let pool = scripted(script).runtime(Handle::current()).sandboxed().build().unwrap();
    let send = async |verb| {
        let statement = request(verb, 1, true);
        pool.operation(Effect::Plain).send(|raw| Box::pin(raw.call(statement))).await
    };
    scope(async {
        send(Verb::SelectNothing).await.unwrap_err();
        send(Verb::Insert).await.unwrap();
    })
    .await;
    assert_eq!(rollbacks.try_recv().ok(), None);
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_panics_in_the_background_does_not_stop_the_next() {
    let pool = scripted(|_| None).build().unwrap();
    let (announce, announced) = tokio::sync::oneshot::channel();
    let transaction = pool.transaction_with().run_once(async {
        pool.after_undo(async { _ = announce.send(()) })?;
        pool.after_undo(async { plant_panic("the hook that runs first") })?;
        std::future::pending::<Result<(), Error>>().await
    });
    assert!(timeout(ms(200), transaction).await.is_err());
    assert_eq!(announced.await, Ok(()));
}
