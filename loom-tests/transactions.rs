//! A transaction has the connection to itself until it has been committed or rolled back.

use crate::support::*;
use futures::channel::oneshot;

/// A transaction in the lent scope, left open. Also lends what is inside it.
fn begin(db: &Db, lent: &Lent) -> (Task<Result<(), crate::Error>>, Lent, oneshot::Sender<()>) {
    let (db, (commit, committed), (inside, mut lent_inside)) =
        (db.clone(), oneshot::channel(), oneshot::channel());
    let body = async {
        drop(inside.send(lend()));
        _ = committed.await;
        Ok(())
    };
    let open =
        Task::new(lent.run(async move { db.transaction_with().run_once(body).await })).pending();
    (open, lent_inside.try_recv().unwrap().unwrap(), commit)
}

fn inside(db: &Db, lent: &Lent) -> Task<Result<usize, crate::ErrorKind>> {
    Task::new(lent.run(db.query_at("inside", 1)))
}

#[test]
fn a_sibling_runs_before_or_after_it() {
    explore_outcomes([vec!["sibling", "inside"], vec!["inside", "sibling"]], || {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let sibling = turn(&conn, "sibling").spawn();
        let pool = db.clone();
        let transaction = async move {
            pool.transaction_with()
                .run_once(async {
                    pool.query_at("inside", 1).await.unwrap();
                    Ok::<_, crate::Error>(())
                })
                .await
        };
        Task::new(owner.lend().run(transaction)).finish().unwrap();
        assert_eq!(sibling.join(), Ok(1));
        drop((conn, owner));
        assert_eq!(db.at_rest(), [1]);
        statements()
    });
}

#[test]
fn a_handle_from_inside_dies_with_the_commit() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (open, within, commit) = begin(&db, &owner.lend());
        let straggler = inside(&db, &within).spawn();
        drop(commit);
        let committed = open.finish();
        let outcome = straggler.join();
        assert!(matches!(outcome, Ok(1) | Err(Revoked)));
        committed.unwrap();
        drop((conn, owner));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn nobody_gets_a_turn_before_a_cancelled_one_is_rolled_back() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (open, within, _commit) = begin(&db, &owner.lend());
        let sibling = turn(&conn, "sibling").pending().spawn();
        let straggler = inside(&db, &within).spawn();
        drop(open);
        assert_eq!(sibling.join(), Ok(1));
        let outcome = straggler.join();
        assert!(matches!(outcome, Ok(1) | Err(Revoked)));
        drop((conn, owner));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn a_cancellation_against_a_savepoint() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (open, within, _commit) = begin(&db, &owner.lend());
        let sibling = turn(&conn, "sibling").pending();
        let pool = db.clone();
        let savepoint = async move {
            pool.transaction_with().run_once(async { Ok::<_, crate::Error>(()) }).await
        };
        let savepoint = Task::new(within.run(savepoint)).spawn();
        drop(open);
        assert_eq!(sibling.finish(), Ok(1));
        let is_released = savepoint.join().is_ok();
        drop((conn, owner));
        assert_eq!(db.at_rest(), [1]);
        is_released
    });
}

#[test]
fn no_savepoint_outlives_a_cancellation() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (open, within, _commit) = begin(&db, &owner.lend());
        let (pool, endless) = (db.clone(), std::future::pending::<Result<(), crate::Error>>());
        let savepoint = async move { pool.transaction_with().run_once(endless).await };
        let mut savepoint = Task::new(within.run(savepoint));
        let opener = spawn(move || (savepoint.poll(), savepoint));
        drop(open);
        let savepoint = opener.join();
        assert_eq!(turn(&conn, "sibling").finish(), Ok(1));
        drop((savepoint, conn, owner));
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_savepoint_and_its_transaction_are_cancelled_at_once() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (outer, within, _commit) = begin(&db, &owner.lend());
        let (savepoint, _, _release) = begin(&db, &within);
        let cancellers = [savepoint, outer].map(|open| spawn(move || drop(open)));
        assert_eq!(turn(&conn, "sibling").finish(), Ok(1));
        cancellers.into_iter().for_each(Thread::join);
        drop((conn, owner));
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_cancellation_against_the_end_of_the_scope() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (open, _, _commit) = begin(&db, &owner.lend());
        let next = db.query("next").pending();
        let canceller = spawn(move || drop(open));
        drop((conn, owner));
        assert_eq!(next.finish(), Ok(1));
        canceller.join();
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_statement_that_runs_on_against_the_rollback() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (open, within, _commit) = begin(&db, &owner.lend());
        server(|server| server.stalls_next = true);
        let mut operation = db.start().running_on();
        let left = async move { operation.send(|it| Box::pin(it.run("left", 1))).await.is_ok() };
        let left = Task::new(within.run(left)).pending();
        let leaver = spawn(move || drop(left));
        drop(open);
        leaver.join();
        // Long enough for the cancel to be sent.
        advance(CLAIM_WITHIN);
        assert_eq!(turn(&conn, "sibling").finish(), Ok(1));
        drop((conn, owner));
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn an_undo_hook_runs_once_and_after_the_rollback() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let (open, within, _commit) = begin(&db, &owner.lend());
        let undo =
            |it: &mut Server| it.served.push(if it.has_rolled_back { "undo" } else { "early" });
        let pool = db.clone();
        Task::new(within.run(async move { pool.after_undo(async move { server(undo) }) }))
            .finish()
            .unwrap();
        server(|server| (server.stalls_next, server.served) = (true, Vec::new()));
        let left = inside(&db, &within).pending();
        let leaver = spawn(move || drop(left));
        drop((open, conn, owner));
        leaver.join();
        advance(CLAIM_WITHIN);
        assert_eq!(db.query("next").finish(), Ok(1));
        assert_eq!(db.at_rest(), [1]);
        let hooks = server(|it| Vec::from_iter(it.served.drain(..).filter(|it| *it != "next")));
        assert_eq!(hooks, ["undo"]);
    });
}
