//! A grant that nobody claims is taken back, and its waiter stays first if it returns.

use crate::harness::{Pool, Why, explore, explore_outcomes};
use crate::machine::upkeep::CLAIM_WITHIN;
use loom::thread::spawn;
use std::task::Poll;

#[test]
fn a_taken_back_grant_against_its_late_poll() {
    let in_time = vec!["holder", "late", "second", "third"];
    let too_late = vec!["holder", "second", "late", "third"];
    explore_outcomes([in_time, too_late], || {
        let (pool, held) = Pool::exhausted();
        let mut late = pool.checkout("late").pending();
        let second = pool.checkout("second").pending();
        let third = pool.checkout("third").pending();
        held.release();
        let timed = pool.clone();
        let keeper = spawn(move || timed.tick_after(CLAIM_WITHIN));
        let polled = late.poll();
        keeper.join().unwrap();
        if let Poll::Ready(loan) = polled {
            loan.unwrap().release();
            assert_eq!(second.use_once(), Ok(1));
        } else {
            assert_eq!(second.use_once(), Ok(1));
            assert_eq!(late.use_once(), Ok(1));
        }
        assert_eq!(third.use_once(), Ok(1));
        assert_eq!(pool.at_rest(), [1]);
        pool.served()
    });
}

#[test]
fn a_waiter_that_is_never_polled_again_blocks_nobody() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let forgotten = pool.checkout("forgotten").pending();
        held.release();
        let timed = pool.clone();
        let keeper = spawn(move || timed.tick_after(CLAIM_WITHIN));
        assert_eq!(pool.checkout("next").use_once(), Ok(1));
        keeper.join().unwrap();
        drop(forgotten);
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_late_poll_against_a_close() {
    explore_outcomes([Ok(1), Err(Why::Closed)], || {
        let (pool, held) = Pool::exhausted();
        let late = pool.checkout("late").pending();
        held.release();
        let closing = pool.clone();
        let closer = spawn(move || {
            closing.tick_after(CLAIM_WITHIN);
            closing.close();
        });
        let outcome = late.use_once();
        closer.join().unwrap();
        assert_eq!(pool.at_rest(), []);
        outcome
    });
}
