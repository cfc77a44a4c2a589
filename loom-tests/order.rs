//! First come, first served.

use crate::harness::{Pool, explore, explore_outcomes};
use loom::thread::spawn;

#[test]
fn three_parties_are_served_as_they_arrived() {
    let orders = [vec!["holder", "one", "two"], vec!["holder", "two", "one"]];
    explore_outcomes(orders, || {
        let (pool, held) = Pool::exhausted();
        let waiters = ["one", "two"].map(|who| {
            let checkout = pool.checkout(who);
            spawn(move || checkout.use_once())
        });
        held.release();
        waiters.into_iter().for_each(|waiter| assert_eq!(waiter.join().unwrap(), Ok(1)));
        pool.assert_served_in_order();
        assert_eq!(pool.at_rest(), [1]);
        pool.served()
    });
}

#[test]
fn a_newcomer_never_barges() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let first = pool.checkout("first").pending();
        let second = pool.checkout("second").pending();
        let releaser = spawn(move || held.release());
        let waiters = spawn(move || [first.use_once(), second.use_once()]);
        assert_eq!(pool.checkout("newcomer").use_once(), Ok(1));
        assert_eq!(waiters.join().unwrap(), [Ok(1), Ok(1)]);
        releaser.join().unwrap();
        assert_eq!(pool.served(), ["holder", "first", "second", "newcomer"]);
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn one_who_gives_back_and_asks_again_goes_to_the_back() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let waiter = pool.checkout("waiter").pending();
        let waiter = spawn(move || waiter.use_once());
        held.release();
        assert_eq!(pool.checkout("holder").use_once(), Ok(1));
        assert_eq!(waiter.join().unwrap(), Ok(1));
        assert_eq!(pool.served(), ["holder", "waiter", "holder"]);
        assert_eq!(pool.at_rest(), [1]);
    });
}
