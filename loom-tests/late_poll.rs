//! A grant that nobody claims is taken back, and its waiter stays first if it returns.

use crate::support::*;

#[test]
fn a_taken_back_grant_against_its_late_poll() {
    let in_time = vec!["holder", "late", "second", "third"];
    let too_late = vec!["holder", "second", "late", "third"];
    explore_outcomes([in_time, too_late], || {
        let (db, held) = Db::exhausted();
        let mut late = db.hold("late").pending();
        let second = db.checkout("second").pending();
        let third = db.checkout("third").pending();
        drop(held);
        let keeper = spawn(|| advance(CLAIM_WITHIN));
        let polled = late.poll();
        keeper.join();
        let is_too_late = polled.is_pending();
        drop(polled);
        assert_eq!(second.finish(), Ok(1));
        if is_too_late {
            late.finish().unwrap();
        }
        assert_eq!(third.finish(), Ok(1));
        let served = db.served();
        assert_eq!(db.at_rest(), [1]);
        served
    });
}

#[test]
fn a_waiter_that_is_never_polled_again_blocks_nobody() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let forgotten = db.checkout("forgotten").pending();
        drop(held);
        let keeper = spawn(|| advance(CLAIM_WITHIN));
        assert_eq!(db.checkout("next").finish(), Ok(1));
        keeper.join();
        drop(forgotten);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_late_poll_against_a_close() {
    explore_outcomes([Some(1), None], || {
        let (db, held) = Db::exhausted();
        let late = db.checkout("late").pending();
        drop(held);
        let closing = db.clone();
        let closer = spawn(move || {
            advance(CLAIM_WITHIN);
            drop(closing.close());
        });
        let outcome = late.finish();
        closer.join();
        assert_eq!(db.at_rest(), [0; 0]);
        outcome.ok()
    });
}

#[test]
fn a_task_gets_past_its_own_sleeping_waiter_with_no_timer() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let asleep = db.checkout("asleep").pending();
        let awake = db.checkout("awake").beside(&asleep).pending();
        let releaser = spawn(move || drop(held));
        assert_eq!(awake.finish(), Ok(1));
        releaser.join();
        assert_eq!(asleep.finish(), Ok(1));
        assert_eq!(db.at_rest(), [1]);
    });
}
