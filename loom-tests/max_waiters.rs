//! The cap refuses exactly those beyond it, and counts a scope once.

use crate::support::*;
use std::task::Poll;

#[test]
fn two_newcomers_for_the_last_place() {
    explore_outcomes([false, true], || {
        let db = Db::with(|builder| builder.max_waiters(1));
        let held = db.take("holder");
        let ask = |db: Db| {
            move || {
                let mut waiter = db.checkout("waiter");
                (waiter.poll(), waiter)
            }
        };
        let rival = spawn(ask(db.clone()));
        let (mine, other) = (ask(db.clone())(), rival.join());
        let outcome = mine.0.is_pending();
        assert_eq!(if outcome { other.0 } else { mine.0 }, Poll::Ready(Err(QueueFull)));
        assert!(mine.0.is_pending() != other.0.is_pending());
        drop((mine, other, held));
        assert_eq!(db.at_rest(), [1]);
        outcome
    });
}

#[test]
fn a_newcomer_against_a_cancel() {
    explore_outcomes([false, true], || {
        let db = Db::with(|builder| builder.max_waiters(1));
        let held = db.take("holder");
        let cancelled = db.checkout("cancelled").pending();
        let canceller = spawn(move || drop(cancelled));
        let is_queued = db.checkout("newcomer").poll().is_pending();
        canceller.join();
        drop(held);
        assert_eq!(db.at_rest(), [1]);
        is_queued
    });
}

#[test]
fn branches_on_two_threads_take_one_place() {
    explore(|| {
        let db = Db::with(|builder| builder.max_waiters(1));
        let held = db.take("holder");
        let mut owner = Scope::new();
        let lent = owner.lend();
        let branches = [(); 2].map(|()| db.branch(&lent).spawn());
        drop(held);
        assert_eq!(branches.map(|branch| branch.join().err()), [None; 2]);
        drop(owner);
        assert_eq!(db.at_rest(), [1]);
    });
}
