//! A new maximum takes effect without stranding a waiter or a connection.

use crate::harness::{Pool, explore};
use loom::thread::spawn;

#[test]
fn growing_against_an_enqueue() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let resized = pool.clone();
        let resizer = spawn(move || resized.resize(2));
        assert_eq!(pool.checkout("waiter").use_once(), Ok(2));
        resizer.join().unwrap();
        held.release();
        assert_eq!(pool.at_rest(), [1, 2]);
    });
}

#[test]
fn shrinking_against_releases_with_a_waiter() {
    explore(|| {
        let pool = Pool::new(2);
        let held = [pool.take("one"), pool.take("two")];
        let waiter = pool.checkout("waiter").pending();
        let resized = pool.clone();
        let resizer = spawn(move || resized.resize(1));
        let releaser = spawn(move || held.map(|loan| loan.release()));
        assert!(matches!(waiter.use_once(), Ok(1 | 2)));
        resizer.join().unwrap();
        releaser.join().unwrap();
        assert!(matches!(pool.at_rest()[..], [1 | 2]));
    });
}
