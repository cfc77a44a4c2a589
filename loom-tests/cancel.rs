//! A cancelled waiter passes on what it was granted.

use crate::harness::{Pool, explore};
use loom::thread::spawn;

#[test]
fn a_hand_off_against_a_cancel() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let cancelled = pool.checkout("cancelled").pending();
        let next = pool.checkout("next").pending();
        let releaser = spawn(move || held.release());
        let canceller = spawn(move || drop(cancelled));
        assert_eq!(next.use_once(), Ok(1));
        releaser.join().unwrap();
        canceller.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_connect_outlives_the_waiter_that_began_it() {
    explore(|| {
        let pool = Pool::new(1);
        pool.stall_next_connect();
        let cancelled = pool.checkout("cancelled").pending();
        let server = pool.clone();
        let connector = spawn(move || server.finish_stalled_connect());
        drop(cancelled);
        assert_eq!(pool.checkout("next").use_once(), Ok(1));
        connector.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
    });
}
