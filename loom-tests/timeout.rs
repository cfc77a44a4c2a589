//! A wait ends in a connection or a timeout, never both and never neither.

use crate::harness::{CHECKOUT_TIMEOUT, Pool, Why, explore, explore_outcomes};
use loom::thread::spawn;

#[test]
fn a_hand_off_against_a_timeout() {
    explore_outcomes([Ok(1), Err(Why::TimedOut)], || {
        let (pool, held) = Pool::exhausted();
        let waiter = pool.checkout("waiter").pending();
        let releaser = spawn(move || held.release());
        let timed = pool.clone();
        let keeper = spawn(move || timed.tick_after(CHECKOUT_TIMEOUT));
        let outcome = waiter.use_once();
        releaser.join().unwrap();
        keeper.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
        outcome
    });
}

#[test]
fn a_timeout_spares_a_younger_waiter() {
    explore_outcomes([Ok(1), Err(Why::TimedOut)], || {
        let (pool, held) = Pool::exhausted();
        let old = pool.checkout("old").pending();
        pool.tick_after(CHECKOUT_TIMEOUT / 2);
        let young = pool.checkout("young").pending();
        let timed = pool.clone();
        let keeper = spawn(move || timed.tick_after(CHECKOUT_TIMEOUT / 2));
        let young = spawn(move || young.use_once());
        held.release();
        let outcome = old.use_once();
        assert_eq!(young.join().unwrap(), Ok(1));
        keeper.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
        outcome
    });
}

#[test]
fn an_enqueue_rouses_a_keeper_that_is_falling_asleep() {
    explore(|| {
        let pool = Pool::new(1);
        pool.stall_next_connect();
        let keeper = spawn(pool.keeper(|elapsed| elapsed >= CHECKOUT_TIMEOUT));
        assert_eq!(pool.checkout("waiter").use_once(), Err(Why::TimedOut));
        keeper.join().unwrap();
        pool.finish_stalled_connect();
        assert_eq!(pool.at_rest(), [1]);
    });
}
