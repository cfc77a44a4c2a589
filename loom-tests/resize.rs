//! A new maximum takes effect without stranding a waiter or a connection.

use crate::support::*;

#[test]
fn growing_against_an_enqueue() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let resized = db.clone();
        let resizer = spawn(move || resized.resize(2).unwrap());
        assert_eq!(db.checkout("waiter").finish(), Ok(2));
        resizer.join();
        drop(held);
        assert_eq!(db.at_rest(), [1, 2]);
    });
}

#[test]
fn shrinking_against_releases_with_a_waiter() {
    explore(|| {
        let db = Db::new(2);
        let held = [db.take("one"), db.take("two")];
        let waiter = db.checkout("waiter").pending();
        let resized = db.clone();
        let resizer = spawn(move || resized.resize(1).unwrap());
        let releaser = spawn(move || drop(held));
        assert!(matches!(waiter.finish(), Ok(1 | 2)));
        resizer.join();
        releaser.join();
        assert!(matches!(db.at_rest()[..], [1 | 2]));
    });
}
