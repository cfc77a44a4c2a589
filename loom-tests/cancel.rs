//! A cancelled waiter passes on what it was granted.

use crate::support::*;

#[test]
fn a_hand_off_against_a_cancel() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let cancelled = db.checkout("cancelled").pending();
        let next = db.checkout("next").pending();
        let releaser = spawn(move || drop(held));
        let canceller = spawn(move || drop(cancelled));
        assert_eq!(next.finish(), Ok(1));
        releaser.join();
        canceller.join();
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_connect_outlives_the_waiter_that_began_it() {
    explore(|| {
        let db = Db::new(1);
        server(|server| server.stalls_next = true);
        let cancelled = db.checkout("cancelled").pending();
        let connector = spawn(|| Failure::answer(Ok(())));
        drop(cancelled);
        assert_eq!(db.checkout("next").finish(), Ok(1));
        connector.join();
        assert_eq!(db.at_rest(), [1]);
    });
}
