//! Branches of one scope share one checkout, even when all ask first and on different threads.

use crate::harness::{CHECKOUT_TIMEOUT, Pool, Scope, Why, explore, explore_outcomes};
use loom::thread::spawn;

fn both_get_the_same(pool: &Pool) {
    let scope = Scope::new(pool);
    let sibling = scope.branch();
    let sibling = spawn(move || sibling.finish());
    let lease = scope.branch().finish().unwrap();
    assert!(lease.is(&sibling.join().unwrap().unwrap()), "the scope has two connections");
    lease.end_at_rest();
}

#[test]
fn with_one_idle_connection() {
    explore(|| {
        let pool = Pool::with_idle_connections(1);
        both_get_the_same(&pool);
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn with_an_idle_connection_for_each() {
    explore(|| {
        let pool = Pool::with_idle_connections(2);
        both_get_the_same(&pool);
        assert_eq!(pool.at_rest(), [1, 2]);
    });
}

#[test]
fn with_a_dead_idle_connection() {
    explore(|| {
        let pool = Pool::with_idle_connections(1);
        pool.kill(1);
        both_get_the_same(&pool);
        assert_eq!(pool.at_rest(), [2]);
    });
}

#[test]
fn against_a_release() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let releaser = spawn(move || held.release());
        both_get_the_same(&pool);
        releaser.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn the_wait_keeps_its_place_when_the_branch_that_began_it_is_cancelled() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let scope = Scope::new(&pool);
        let cancelled = scope.branch().pending();
        let stranger = pool.checkout("stranger").pending();
        let survivor = scope.branch().pending();
        let canceller = spawn(move || drop(cancelled));
        let releaser = spawn(move || held.release());
        survivor.finish().unwrap().end_at_rest();
        assert_eq!(stranger.use_once(), Ok(1));
        canceller.join().unwrap();
        releaser.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_timeout_reaches_every_branch() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let scope = Scope::new(&pool);
        let branches = [scope.branch().pending(), scope.branch().pending()];
        let branches = branches.map(|branch| spawn(move || branch.finish().err()));
        pool.tick_after(CHECKOUT_TIMEOUT);
        assert_eq!(branches.map(|branch| branch.join().unwrap()), [Some(Why::TimedOut); 2]);
        held.release();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn against_the_end_of_the_scope() {
    explore_outcomes([None, Some(Why::ScopeEnded)], || {
        let pool = Pool::new(1);
        let scope = Scope::new(&pool);
        let branch = scope.branch();
        let owner = spawn(move || scope.end());
        let refusal = branch.finish().err();
        owner.join().unwrap();
        assert!(matches!(pool.at_rest()[..], [] | [1]));
        refusal
    });
}
