//! Siblings take turns in order, and one that is cancelled or not polled blocks nobody.

use crate::support::*;

#[test]
fn a_newcomer_never_takes_an_offered_turn() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = guard(&held);
        let siblings = [turn(&held, "second").pending().spawn(), turn(&held, "newcomer").spawn()];
        drop(first);
        assert_eq!(siblings.map(Thread::join), [Ok(1); 2]);
        assert_eq!(statements(), ["second", "newcomer"]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_hand_off_against_a_cancelled_sibling() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = guard(&held);
        let cancelled = turn(&held, "cancelled").pending();
        let next = turn(&held, "next").spawn();
        let canceller = spawn(move || drop(cancelled));
        drop(first);
        assert_eq!(next.join(), Ok(1));
        canceller.join();
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_skip_against_the_late_poll_of_the_skipped() {
    explore_outcomes([vec!["late", "eager"], vec!["eager", "late"]], || {
        let (db, held) = Db::exhausted();
        let first = guard(&held);
        let late = turn(&held, "late").pending();
        let mut eager = turn(&held, "eager").beside(&late).pending();
        drop(first);
        // Its last look is the one that skips.
        for _ in 0..4 {
            assert!(eager.poll().is_pending());
        }
        let eager = eager.spawn();
        assert_eq!(late.finish(), Ok(1));
        assert_eq!(eager.join(), Ok(1));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
        statements()
    });
}

#[test]
fn a_sibling_that_is_never_polled_is_skipped() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = guard(&held);
        let forgotten = turn(&held, "forgotten").pending();
        let eager = turn(&held, "eager").beside(&forgotten).spawn();
        drop(first);
        assert_eq!(eager.join(), Ok(1));
        drop((forgotten, held));
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn one_that_was_skipped_is_served_once_it_wakes() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = guard(&held);
        let forgotten = turn(&held, "forgotten").pending();
        let slow = turn(&held, "slow").pending();
        let mut eager = guard(&held).beside(&forgotten);
        drop(first);
        // It looks, skips both, and takes the turn.
        advance(CLAIM_WITHIN);
        advance(CLAIM_WITHIN);
        for _ in 0..8 {
            eager = eager.pending();
        }
        let slow = slow.pending();
        let newcomer = turn(&held, "newcomer").pending().spawn();
        drop(eager);
        assert_eq!(slow.finish(), Ok(1));
        assert_eq!(newcomer.join(), Ok(1));
        assert_eq!(statements(), ["slow", "newcomer"]);
        drop((forgotten, held));
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn one_in_another_task_is_skipped_after_a_while() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = guard(&held);
        let forgotten = turn(&held, "forgotten").pending();
        let eager = turn(&held, "eager").pending().spawn();
        drop(first);
        for _ in 0..2 {
            advance(CLAIM_WITHIN);
        }
        assert_eq!(eager.join(), Ok(1));
        drop((forgotten, held));
        assert_eq!(db.at_rest(), [1]);
    });
}
