//! When a scope ends, a handle that outlives it gets its turn or an error, and the connection
//! goes back exactly once.

use crate::rt::on_stalling_runtime;
use crate::support::*;
use std::time::Duration;

#[test]
fn against_a_handles_lock() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (owner, conn) = db.owner();
        let next = db.checkout("next").pending();
        let handle = turn(&conn, "handle").spawn();
        drop(owner);
        assert_eq!(turn(&conn, "stale").finish(), Err(Revoked));
        assert_eq!(next.finish(), Ok(1));
        let outcome = handle.join();
        assert!(matches!(outcome, Ok(1) | Err(Revoked)));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn against_a_hand_off_between_handles() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (owner, conn) = db.owner();
        let first = guard(&conn);
        let waiting = turn(&conn, "waiting").pending().spawn();
        let first = spawn(move || drop(first));
        drop(owner);
        first.join();
        let outcome = waiting.join();
        assert!(matches!(outcome, Ok(1) | Err(Revoked)));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn against_a_clone_of_its_handle() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (owner, conn) = db.owner();
        let user = spawn(move || {
            let clone = turn(&conn, "clone");
            drop(conn);
            clone.finish()
        });
        drop(owner);
        // If the lease were reused with a handle left, that handle would reach this owner.
        let next = db.take("next");
        let before = statements().len();
        let outcome = user.join();
        assert_eq!(statements().len(), before, "a handle ran in the next owner's session");
        drop(next);
        assert!(matches!(outcome, Ok(1) | Err(Revoked)));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn the_next_owner_does_not_count_on_the_timer_of_the_last_ones_waiters() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (owner, conn) = db.owner();
        let drive_again =
            on_stalling_runtime(&|| drop((guard(&conn), turn(&conn, "waiting").pending())));
        drop(conn);
        let next = db.hold("next").spawn();
        drop(owner);
        let next = next.join().unwrap();
        let holder = guard(&next);
        let waiting = turn(&next, "waiting").pending();
        advance(Duration::from_secs(5));
        assert_eq!(waiting.finish(), Err(LockTimeout));
        drop((holder, next));
        drive_again();
        assert_eq!(db.at_rest(), [1]);
    });
}
