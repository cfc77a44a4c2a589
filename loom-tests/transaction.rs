//! A transaction has the connection to itself until it has been committed or rolled back.

use crate::harness::{Ending, Lease, Pool, Refused, explore, explore_outcomes};
use crate::machine::turns::Level;
use loom::thread::spawn;

/// Opens a level inside `parent`, and leaves the turn free.
fn begin(lease: &Lease, parent: Level) -> Level {
    let mut turn = lease.turn(parent, "begin").finish().unwrap();
    let level = lease.begin(&mut turn, parent).unwrap();
    lease.put_back(turn);
    level
}

fn commit(lease: &Lease, level: Level, depth: usize) -> Result<(), Refused> {
    let mut turn = lease.turn(level, "commit").finish()?;
    assert_eq!(turn.connection.depth, depth, "the commit would end another level");
    let is_committed = lease.commit(&mut turn, level);
    lease.put_back(turn);
    is_committed.then_some(()).ok_or(Refused::LevelEnded)
}

/// A thread's work: one statement inside an outermost transaction.
fn inside(lease: &Lease, level: Level) -> impl FnOnce() -> Result<(), Refused> + use<> {
    let lease = lease.clone();
    move || lease.turn(level, "inside").finish().map(|turn| lease.run(turn, 1, "inside"))
}

#[test]
fn a_sibling_runs_before_or_after_it() {
    explore_outcomes([vec!["sibling", "inside"], vec!["inside", "sibling"]], || {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let sibling = spawn(lease.run_when_ready(lease.turn(Level::BASE, "sibling"), "sibling"));
        let level = begin(&lease, Level::BASE);
        assert_eq!(inside(&lease, level)(), Ok(()));
        assert_eq!(commit(&lease, level, 1), Ok(()));
        assert_eq!(sibling.join().unwrap(), Ok(()));
        let statements = lease.statements();
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
        statements
    });
}

#[test]
fn a_handle_from_inside_dies_with_the_commit() {
    explore_outcomes([Ok(()), Err(Refused::LevelEnded)], || {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let level = begin(&lease, Level::BASE);
        let straggler = spawn(inside(&lease, level));
        assert_eq!(commit(&lease, level, 1), Ok(()));
        let outcome = straggler.join().unwrap();
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
        outcome
    });
}

#[test]
fn nobody_gets_a_turn_before_a_cancelled_one_is_rolled_back() {
    explore_outcomes([Ok(()), Err(Refused::LevelEnded)], || {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let level = begin(&lease, Level::BASE);
        let sibling = spawn(lease.run_when_ready(lease.turn(Level::BASE, "sibling"), "sibling"));
        let straggler = spawn(inside(&lease, level));
        lease.abandon(level);
        assert_eq!(sibling.join().unwrap(), Ok(()));
        let outcome = straggler.join().unwrap();
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
        outcome
    });
}

#[test]
fn a_cancellation_against_a_savepoint() {
    explore_outcomes([false, true], || {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let outer = begin(&lease, Level::BASE);
        let mut turn = lease.turn(outer, "savepoint").now().unwrap();
        let sibling = lease.turn(Level::BASE, "sibling").pending();
        let sibling = spawn(lease.run_when_ready(sibling, "sibling"));
        let owner = lease.clone();
        let canceller = spawn(move || owner.abandon(outer));
        let savepoint = lease.begin(&mut turn, outer);
        lease.put_back(turn);
        let is_released = savepoint.is_some_and(|level| commit(&lease, level, 2).is_ok());
        canceller.join().unwrap();
        assert_eq!(sibling.join().unwrap(), Ok(()));
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
        is_released
    });
}

#[test]
fn a_savepoint_and_its_transaction_are_cancelled_at_once() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let outer = begin(&lease, Level::BASE);
        let savepoint = begin(&lease, outer);
        let cancellers = [savepoint, outer].map(|level| {
            let lease = lease.clone();
            spawn(move || lease.abandon(level))
        });
        lease.run(lease.turn(Level::BASE, "sibling").finish().unwrap(), 0, "sibling");
        cancellers.into_iter().for_each(|canceller| canceller.join().unwrap());
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_cancellation_against_the_end_of_the_scope() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let level = begin(&lease, Level::BASE);
        let next = pool.checkout("next").pending();
        let owner = lease.clone();
        let canceller = spawn(move || owner.abandon(level));
        assert!(lease.end(Ending::ScopeEnded));
        assert_eq!(next.use_once(), Ok(1));
        canceller.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
    });
}
