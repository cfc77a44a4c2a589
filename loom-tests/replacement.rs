//! The room that a lost connection or a failed connect leaves is used for those who wait.

use crate::harness::{CHECKOUT_TIMEOUT, Pool, Why, explore, explore_outcomes};
use crate::machine::lending::Condition;
use loom::thread::spawn;

#[test]
fn a_discarded_connection_with_waiters() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let first = pool.checkout("first").pending();
        let discarder = spawn(move || held.give_back(Condition::Broken));
        let first = spawn(move || first.use_once());
        assert_eq!(pool.checkout("second").use_once(), Ok(2));
        assert_eq!(first.join().unwrap(), Ok(2));
        discarder.join().unwrap();
        assert_eq!(pool.served(), ["holder", "first", "second"]);
        assert_eq!(pool.at_rest(), [2]);
    });
}

#[test]
fn a_failed_connect_with_waiters() {
    explore(|| {
        let pool = Pool::new(1);
        pool.stall_next_connect();
        let first = pool.checkout("first").pending();
        let server = pool.clone();
        let connector = spawn(move || {
            server.fail_stalled_connect(None);
            // Longer than the first pause, and too short for anyone to time out.
            server.tick_after(CHECKOUT_TIMEOUT / 10);
        });
        let first = spawn(move || first.use_once());
        assert_eq!(pool.checkout("second").use_once(), Ok(1));
        assert_eq!(first.join().unwrap(), Ok(1));
        connector.join().unwrap();
        assert_eq!(pool.served(), ["first", "second"]);
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_rejected_connect_fails_only_those_who_were_waiting() {
    explore_outcomes([Ok(1), Err(Why::Rejected)], || {
        let pool = Pool::new(1);
        pool.stall_next_connect();
        let first = pool.checkout("first").pending();
        let server = pool.clone();
        let connector = spawn(move || {
            server.fail_stalled_connect(Some(Why::Rejected));
            server.tick_after(CHECKOUT_TIMEOUT / 10);
        });
        let outcome = pool.checkout("second").use_once();
        assert_eq!(first.use_once(), Err(Why::Rejected));
        connector.join().unwrap();
        assert_eq!(pool.at_rest(), Vec::from_iter(outcome));
        outcome
    });
}
