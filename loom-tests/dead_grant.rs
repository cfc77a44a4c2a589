//! A waiter whose connection proves dead keeps its place.

use crate::support::*;

#[test]
fn after_a_hand_off() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = db.checkout("first").pending();
        server(|server| server.dead.insert(1));
        let releaser = spawn(move || drop(held));
        let second = db.checkout("second").spawn();
        assert_eq!(first.finish(), Ok(2));
        assert_eq!(second.join(), Ok(2));
        releaser.join();
        assert_eq!(db.served(), ["holder", "first", "second"]);
        assert_eq!(db.at_rest(), [2]);
    });
}

#[test]
fn after_the_fast_path() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        server(|server| server.dead.insert(1));
        let rival = db.checkout("one").spawn();
        assert_eq!(db.checkout("two").finish(), Ok(2));
        assert_eq!(rival.join(), Ok(2));
        db.assert_served_in_order();
        assert_eq!(db.at_rest(), [2]);
    });
}
