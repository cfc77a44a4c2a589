//! A waiter whose connection proves dead keeps its place.

use crate::harness::{Pool, explore};
use loom::thread::spawn;

#[test]
fn after_a_hand_off() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let first = pool.checkout("first").pending();
        let second = pool.checkout("second");
        pool.kill(1);
        let releaser = spawn(move || held.release());
        let second = spawn(move || second.use_once());
        assert_eq!(first.use_once(), Ok(2));
        assert_eq!(second.join().unwrap(), Ok(2));
        releaser.join().unwrap();
        assert_eq!(pool.served(), ["holder", "first", "second"]);
        assert_eq!(pool.at_rest(), [2]);
    });
}

#[test]
fn after_the_fast_path() {
    explore(|| {
        let pool = Pool::with_idle_connections(1);
        pool.kill(1);
        let rival = pool.checkout("one");
        let rival = spawn(move || rival.use_once());
        assert_eq!(pool.checkout("two").use_once(), Ok(2));
        assert_eq!(rival.join().unwrap(), Ok(2));
        pool.assert_served_in_order();
        assert_eq!(pool.at_rest(), [2]);
    });
}
