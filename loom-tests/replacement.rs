//! The room that a lost connection or a failed connect leaves is used for those who wait.

use crate::support::*;

#[test]
fn a_discarded_connection_with_waiters() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = db.checkout("first").pending();
        db.retire_all();
        let releaser = spawn(move || drop(held));
        let first = first.spawn();
        assert_eq!(db.checkout("second").finish(), Ok(2));
        assert_eq!(first.join(), Ok(2));
        releaser.join();
        assert_eq!(db.served(), ["holder", "first", "second"]);
        assert_eq!(db.at_rest(), [2]);
    });
}

#[test]
fn a_failed_connect_with_waiters() {
    explore(|| {
        let db = Db::new(1);
        server(|server| server.stalls_next = true);
        let first = db.checkout("first").pending();
        let connector = spawn(|| {
            Failure::answer(Err(Failure::Refused));
            // Longer than the first pause, and too short for anyone to time out.
            advance(CHECKOUT_TIMEOUT / 10);
        });
        let first = first.spawn();
        assert_eq!(db.checkout("second").finish(), Ok(1));
        assert_eq!(first.join(), Ok(1));
        connector.join();
        assert_eq!(db.served(), ["first", "second"]);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_rejected_connect_fails_only_those_who_were_waiting() {
    explore_outcomes([false, true], || {
        let db = Db::new(1);
        server(|server| server.stalls_next = true);
        let first = db.checkout("first").pending();
        let connector = spawn(|| {
            Failure::answer(Err(Failure::WrongPassword));
            advance(CHECKOUT_TIMEOUT / 10);
        });
        let outcome = db.checkout("second").finish();
        assert_eq!(first.finish(), Err(Rejected));
        connector.join();
        assert!(matches!(outcome, Ok(1) | Err(Rejected)));
        assert_eq!(db.at_rest(), Vec::from_iter(outcome));
        outcome.is_ok()
    });
}
