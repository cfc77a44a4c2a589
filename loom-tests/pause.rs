//! A pause lends no old connection, opens no new one, and loses no waiter.

use crate::support::*;
use std::task::Poll;

#[test]
fn a_pause_against_a_checkout() {
    explore_outcomes([Some(1), Some(2)], || {
        let db = Db::with_idle_connections(1);
        let paused = db.clone();
        let pauser = spawn(move || drop(paused.pause()));
        let mut waiter = db.checkout("waiter");
        let early = waiter.poll();
        pauser.join();
        assert_eq!(db.status().size, 0);
        db.resume();
        let outcome = if let Poll::Ready(outcome) = early {
            drop(waiter);
            outcome
        } else {
            waiter.finish()
        };
        assert!(matches!(db.at_rest()[..], [] | [2]));
        outcome.ok()
    });
}

#[test]
fn a_resume_against_an_enqueue() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        drop(db.pause());
        let paused = db.clone();
        let resumer = spawn(move || paused.resume());
        assert_eq!(db.checkout("waiter").finish(), Ok(2));
        resumer.join();
        assert_eq!(db.at_rest(), [2]);
    });
}

#[test]
fn the_wait_for_a_pause_ends_with_the_last_connection() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let releaser = spawn(move || drop(held));
        let paused = db.clone();
        Task::new(async move { paused.pause().await }).finish();
        releaser.join();
        assert_eq!(db.at_rest(), [0; 0]);
    });
}
