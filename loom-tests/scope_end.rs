//! When a scope ends, a handle that outlives it gets its turn or an error, and the connection
//! goes back exactly once.

use crate::harness::{Ending, Lease, Pool, Refused, explore_outcomes};
use crate::machine::turns::Level;
use loom::thread::spawn;

const OUTCOMES: [Result<(), Refused>; 2] = [Ok(()), Err(Refused::LoanEnded(Ending::ScopeEnded))];

#[test]
fn against_a_handles_lock() {
    explore_outcomes(OUTCOMES, || {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let next = pool.checkout("next").pending();
        let handle = spawn(lease.run_when_ready(lease.turn(Level::BASE, "handle"), "handle"));
        assert!(lease.end(Ending::ScopeEnded));
        assert!(lease.try_turn("stale").is_none());
        assert_eq!(next.use_once(), Ok(1));
        let outcome = handle.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
        outcome
    });
}

#[test]
fn against_a_hand_off_between_handles() {
    explore_outcomes(OUTCOMES, || {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let guard = lease.try_turn("guard").unwrap();
        let waiting = lease.turn(Level::BASE, "waiting").pending();
        let waiting = spawn(lease.run_when_ready(waiting, "waiting"));
        let handle = lease.clone();
        let guard = spawn(move || handle.put_back(guard));
        assert!(lease.end(Ending::ScopeEnded));
        guard.join().unwrap();
        let outcome = waiting.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
        outcome
    });
}
