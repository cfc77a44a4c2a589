//! First come, first served.

use crate::support::*;

#[test]
fn three_parties_are_served_as_they_arrived() {
    explore_outcomes([vec!["holder", "one", "two"], vec!["holder", "two", "one"]], || {
        let (db, held) = Db::exhausted();
        let waiters = ["one", "two"].map(|name| db.checkout(name).spawn());
        drop(held);
        assert_eq!(waiters.map(Thread::join), [Ok(1); 2]);
        db.assert_served_in_order();
        let served = db.served();
        assert_eq!(db.at_rest(), [1]);
        served
    });
}

#[test]
fn a_newcomer_never_barges() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = db.checkout("first").pending();
        let second = db.checkout("second").pending();
        let releaser = spawn(move || drop(held));
        let waiters = spawn(move || [first.finish(), second.finish()]);
        assert_eq!(db.checkout("newcomer").finish(), Ok(1));
        assert_eq!(waiters.join(), [Ok(1); 2]);
        releaser.join();
        assert_eq!(db.served(), ["holder", "first", "second", "newcomer"]);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn one_who_gives_back_and_asks_again_goes_to_the_back() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let waiter = db.checkout("waiter").pending().spawn();
        drop(held);
        assert_eq!(db.checkout("holder").finish(), Ok(1));
        assert_eq!(waiter.join(), Ok(1));
        assert_eq!(db.served(), ["holder", "waiter", "holder"]);
        assert_eq!(db.at_rest(), [1]);
    });
}
