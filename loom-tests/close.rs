//! Closing answers every waiter and leaves no connection open.

use crate::harness::{Pool, Why, explore, explore_outcomes};
use loom::thread::spawn;

#[test]
fn a_hand_off_against_a_close() {
    explore_outcomes([Ok(1), Err(Why::Closed)], || {
        let (pool, held) = Pool::exhausted();
        let waiter = pool.checkout("waiter").pending();
        let releaser = spawn(move || held.release());
        let closing = pool.clone();
        let closer = spawn(move || closing.close());
        let outcome = waiter.use_once();
        releaser.join().unwrap();
        closer.join().unwrap();
        assert_eq!(pool.at_rest(), []);
        outcome
    });
}

#[test]
fn an_enqueue_and_its_connect_against_a_close() {
    explore_outcomes([Ok(1), Err(Why::Closed)], || {
        let pool = Pool::new(1);
        let closing = pool.clone();
        let closer = spawn(move || closing.close());
        let outcome = pool.checkout("waiter").use_once();
        closer.join().unwrap();
        assert_eq!(pool.at_rest(), []);
        outcome
    });
}

#[test]
fn nothing_is_claimed_after_a_close() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let waiter = pool.checkout("waiter").pending();
        let releaser = spawn(move || held.release());
        pool.close();
        assert_eq!(waiter.use_once(), Err(Why::Closed));
        releaser.join().unwrap();
        assert_eq!(pool.at_rest(), []);
    });
}
