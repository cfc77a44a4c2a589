//! Closing answers every waiter and leaves no connection open.

use crate::support::*;

#[test]
fn a_hand_off_against_a_close() {
    explore_outcomes([Some(1), None], || {
        let (db, held) = Db::exhausted();
        let waiter = db.checkout("waiter").pending();
        let releaser = spawn(move || drop(held));
        let closing = db.clone();
        let closer = spawn(move || drop(closing.close()));
        let outcome = waiter.finish();
        releaser.join();
        closer.join();
        assert_eq!(db.at_rest(), [0; 0]);
        outcome.ok()
    });
}

#[test]
fn an_enqueue_and_its_connect_against_a_close() {
    explore_outcomes([Some(1), None], || {
        let db = Db::new(1);
        let closing = db.clone();
        let closer = spawn(move || drop(closing.close()));
        let outcome = db.checkout("waiter").finish();
        closer.join();
        assert_eq!(db.at_rest(), [0; 0]);
        outcome.ok()
    });
}

#[test]
fn nothing_is_claimed_after_a_close() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let waiter = db.checkout("waiter").pending();
        let releaser = spawn(move || drop(held));
        drop(db.close());
        assert_eq!(waiter.finish(), Err(Closed));
        releaser.join();
        assert_eq!(db.at_rest(), [0; 0]);
    });
}

#[test]
fn the_wait_for_a_close_ends_with_the_last_connection() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let releaser = spawn(move || drop(held));
        let closing = db.clone();
        Task::new(async move { closing.close().await }).finish();
        releaser.join();
        assert_eq!(db.at_rest(), [0; 0]);
    });
}
