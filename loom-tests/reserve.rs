//! Urgent work goes first, and ordinary work never has the reserve.

use crate::support::*;

#[test]
fn urgent_work_gets_the_next_hand_off() {
    let (before, after) = (["urgent", "first", "second"], ["first", "urgent", "second"]);
    explore_outcomes([before.to_vec(), after.to_vec()], || {
        let (db, held) = Db::exhausted();
        let [first, second] = ["first", "second"].map(|name| db.checkout(name).pending());
        let releaser = spawn(move || drop(held));
        let urgent = db.urgent_checkout("urgent").pending();
        releaser.join();
        let urgent = urgent.spawn();
        assert_eq!([first.finish(), second.finish(), urgent.join()], [Ok(1); 3]);
        let served = db.served()[1..].to_vec();
        assert_eq!(db.at_rest(), [1]);
        served
    });
}

#[test]
fn urgent_waiters_keep_their_own_order() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let ordinary = db.checkout("ordinary").pending();
        let [one, two] = ["one", "two"].map(|name| db.urgent_checkout(name).pending());
        let (one, two) = (one.spawn(), two.spawn());
        drop(held);
        assert_eq!([ordinary.finish(), one.join(), two.join()], [Ok(1); 3]);
        assert_eq!(db.served(), ["holder", "one", "two", "ordinary"]);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn the_reserve_comes_back_against_an_ordinary_enqueue() {
    explore(|| {
        let db = Db::with(|builder| builder.max_size(2).reserve(1));
        let held = db.take("holder");
        let urgent = db.urgent_checkout("urgent").spawn();
        let ordinary = db.checkout("ordinary").pending();
        assert_eq!(urgent.join(), Ok(2));
        let ordinary = ordinary.pending();
        assert_eq!(db.urgent_checkout("urgent").finish(), Ok(2));
        drop(held);
        assert!(ordinary.finish().is_ok());
        assert_eq!(db.at_rest(), [1, 2]);
    });
}

#[test]
fn an_urgent_holder_takes_nothing_from_ordinary_work() {
    explore(|| {
        let db = Db::with(|builder| builder.max_size(2).reserve(1));
        let pool = db.clone();
        let holder = Task::new(urgent(async move { pool.conn().await.unwrap() })).spawn();
        assert!(db.checkout("ordinary").finish().is_ok());
        let held = holder.join();
        assert!(db.checkout("ordinary").finish().is_ok());
        drop(held);
        assert_eq!(db.at_rest(), [1, 2]);
    });
}

#[test]
fn a_cancelled_urgent_grant_does_not_pass_to_ordinary_work() {
    explore(|| {
        let db = Db::with(|builder| builder.max_size(2).reserve(1));
        let held = db.take("holder");
        let urgent = db.urgent_checkout("urgent").pending();
        let canceller = spawn(move || drop(urgent));
        let ordinary = db.checkout("ordinary").pending();
        canceller.join();
        let ordinary = ordinary.pending();
        drop(held);
        assert!(ordinary.finish().is_ok());
        assert_eq!(db.at_rest(), [1, 2]);
    });
}
