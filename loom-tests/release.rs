//! A connection that comes back reaches whoever asks, however the two cross.

use crate::harness::{Pool, explore};
use crate::machine::lending::Condition;
use loom::thread::spawn;

fn against_enqueue(condition: Condition) {
    let (pool, held) = Pool::exhausted();
    let releaser = spawn(move || held.give_back(condition));
    assert_eq!(pool.checkout("waiter").use_once(), Ok(1));
    releaser.join().unwrap();
    assert_eq!(pool.at_rest(), [1]);
}

#[test]
fn a_release_against_an_enqueue() {
    explore(|| against_enqueue(Condition::Clean));
}

#[test]
fn a_reset_against_an_enqueue() {
    explore(|| against_enqueue(Condition::Dirty));
}

#[test]
fn two_releases_serve_two_waiters_at_once() {
    explore(|| {
        let pool = Pool::new(2);
        let held = [pool.take("one"), pool.take("two")];
        let first = pool.checkout("first").pending();
        let releasers = held.map(|loan| spawn(move || loan.release()));
        let second = pool.checkout("second").finish().unwrap();
        let first = first.finish().unwrap();
        assert_ne!(first.release(), second.release());
        releasers.into_iter().for_each(|releaser| _ = releaser.join().unwrap());
        assert_eq!(pool.at_rest(), [1, 2]);
    });
}
