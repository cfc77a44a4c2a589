//! A wait ends in a connection or a timeout, never both and never neither.

use crate::support::*;

#[test]
fn a_hand_off_against_a_timeout() {
    explore_outcomes([false, true], || {
        let (db, held) = Db::exhausted();
        let waiter = db.checkout("waiter").pending();
        let releaser = spawn(move || drop(held));
        let keeper = spawn(|| advance(CHECKOUT_TIMEOUT));
        let outcome = waiter.finish();
        releaser.join();
        keeper.join();
        assert!(matches!(outcome, Ok(1) | Err(Busy)));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn a_timeout_spares_a_younger_waiter() {
    explore_outcomes([false, true], || {
        let (db, held) = Db::exhausted();
        let old = db.checkout("old").pending();
        advance(CHECKOUT_TIMEOUT / 2);
        let young = db.checkout("young").pending();
        let keeper = spawn(|| advance(CHECKOUT_TIMEOUT / 2));
        let young = young.spawn();
        drop(held);
        let outcome = old.finish();
        assert_eq!(young.join(), Ok(1));
        keeper.join();
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn an_enqueue_wakes_a_keeper_that_is_falling_asleep() {
    explore(|| {
        let db = Db::with(|builder| builder.idle_timeout(CLAIM_WITHIN));
        drop(db.take("opener"));
        advance(CLAIM_WITHIN / 2);
        drop(db.pause());
        // With nothing left to look after, this tick is the keeper's last.
        let keeper = spawn(|| advance(CLAIM_WITHIN));
        let waiter = db.checkout("waiter").pending();
        keeper.join();
        advance(CHECKOUT_TIMEOUT);
        assert_eq!(waiter.finish(), Err(Paused));
        assert_eq!(db.at_rest(), [0; 0]);
    });
}
