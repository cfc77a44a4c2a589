//! A future that moves to another task is woken there.

use crate::harness::{Lease, Pool, explore};
use crate::machine::turns::Level;
use loom::thread::spawn;

#[test]
fn in_the_queue() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let mut waiter = pool.checkout("waiter").pending();
        let releaser = spawn(move || held.release());
        waiter.change_waker();
        assert_eq!(waiter.use_once(), Ok(1));
        releaser.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn at_a_gate() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let turn = lease.try_turn("first").unwrap();
        let mut waiter = lease.turn(Level::BASE, "second").pending();
        let sibling = lease.clone();
        let first = spawn(move || sibling.run(turn, 0, "first"));
        waiter.change_waker();
        lease.run(waiter.finish().unwrap(), 0, "second");
        first.join().unwrap();
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
    });
}
