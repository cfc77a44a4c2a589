//! The fast path and its hint may miss a connection, but never lose one or jump the line.

use crate::support::*;

#[test]
fn a_try_against_a_release() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let held = db.take("holder");
        let releaser = spawn(move || drop(held));
        let found = db.checkout("probe").poll().is_ready();
        releaser.join();
        assert_eq!(db.at_rest(), [1]);
        found
    });
}

#[test]
fn a_stale_hint_does_not_let_a_newcomer_past_a_waiter() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let held = db.take("holder");
        let waiter = db.checkout("waiter").spawn();
        drop(held);
        assert_eq!(db.checkout("newcomer").finish(), Ok(1));
        assert_eq!(waiter.join(), Ok(1));
        db.assert_served_in_order();

        // Whatever the race left in the hint, one easy checkout reopens the fast path.
        assert_eq!(db.checkout("later").finish(), Ok(1));
        assert!(db.primary().may_have_idle());
        assert_eq!(db.at_rest(), [1]);
    });
}
