//! Siblings take turns in order, and one that is cancelled or not polled blocks nobody.

use crate::harness::{Lease, Pool, explore, explore_outcomes};
use crate::machine::turns::Level;
use loom::thread::spawn;

#[test]
fn a_newcomer_never_takes_an_offered_turn() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let turn = lease.try_turn("first").unwrap();
        let second = lease.turn(Level::BASE, "second").pending();
        let siblings = [
            spawn(lease.run_when_ready(second, "second")),
            spawn(lease.run_when_ready(lease.turn(Level::BASE, "newcomer"), "newcomer")),
        ];
        lease.run(turn, 0, "first");
        assert_eq!(siblings.map(|sibling| sibling.join().unwrap()), [Ok(()); 2]);
        assert_eq!(lease.statements(), ["first", "second", "newcomer"]);
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_hand_off_against_a_cancelled_sibling() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let turn = lease.try_turn("first").unwrap();
        let cancelled = lease.turn(Level::BASE, "cancelled").pending();
        let next = spawn(lease.run_when_ready(lease.turn(Level::BASE, "next"), "next"));
        let canceller = spawn(move || drop(cancelled));
        lease.run(turn, 0, "first");
        assert_eq!(next.join().unwrap(), Ok(()));
        canceller.join().unwrap();
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_skip_against_the_late_poll_of_the_skipped() {
    explore_outcomes([vec!["late", "eager"], vec!["eager", "late"]], || {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let turn = lease.try_turn("first").unwrap();
        let late = lease.turn(Level::BASE, "late").pending();
        let eager = lease.turn(Level::BASE, "eager").pending();
        lease.put_back(turn);
        let late = spawn(lease.run_when_ready(late, "late"));
        lease.skip_for("eager");
        lease.run(eager.finish().unwrap(), 0, "eager");
        assert_eq!(late.join().unwrap(), Ok(()));
        let statements = lease.statements();
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
        statements
    });
}

#[test]
fn a_sibling_that_is_never_polled_is_skipped() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let turn = lease.try_turn("first").unwrap();
        let forgotten = lease.turn(Level::BASE, "forgotten").pending();
        let eager = lease.turn(Level::BASE, "eager").pending();
        let eager = spawn(lease.run_when_ready(eager, "eager"));
        lease.put_back(turn);
        lease.skip_for("eager");
        assert_eq!(eager.join().unwrap(), Ok(()));
        drop(forgotten);
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
    });
}
