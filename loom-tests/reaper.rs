//! The reaper acts on the loan that it saw, and on no later one.

use crate::harness::{Ending, GRACE, Lease, Pool, Refused, explore, explore_outcomes};
use crate::machine::turns::Level;
use loom::thread::spawn;

/// The grace runs out as a leaked guard is dropped. Returns the connection that a waiter gets.
fn against_a_late_release(can_cut: bool) -> usize {
    let pool = Pool::new(1);
    pool.set_can_cut(can_cut);
    let lease = Lease::new(pool.take("holder"));
    let guard = lease.try_turn("guard").unwrap();
    lease.end(Ending::ScopeEnded);
    let waiter = pool.checkout("waiter").pending();
    let timed = pool.clone();
    let keeper = spawn(move || timed.tick_after(GRACE));
    let guard = spawn(move || lease.put_back(guard));
    let loan = waiter.finish().unwrap();
    keeper.join().unwrap();
    guard.join().unwrap();
    let connection = loan.release();
    assert_eq!(pool.at_rest(), [connection]);
    connection
}

#[test]
fn a_cut_against_a_late_release() {
    explore_outcomes([1, 2], || against_a_late_release(true));
}

#[test]
fn a_write_off_against_a_late_release() {
    explore_outcomes([1, 2], || against_a_late_release(false));
}

#[test]
fn a_late_grace_does_not_fall_on_the_next_owner() {
    explore(|| {
        let (pool, held) = Pool::exhausted();
        let lease = Lease::new(held);
        let guard = lease.try_turn("guard").unwrap();
        let owner = lease.clone();
        let owner = spawn(move || owner.end(Ending::ScopeEnded));
        lease.put_back(guard);
        let next = pool.checkout("next").finish().unwrap();
        assert!(owner.join().unwrap());
        pool.tick_after(GRACE);
        next.release();
        assert_eq!(pool.at_rest(), [1]);
    });
}

#[test]
fn a_stale_stamp_against_a_reopened_gate() {
    explore_outcomes([false, true], || {
        let (pool, held) = Pool::exhausted();
        let stamp = held.stamp;
        let lease = Lease::new(held);
        let tether = lease.clone();
        let reaper = spawn(move || tether.revoke(stamp, None));
        let ended_by_owner = lease.end(Ending::ScopeEnded);
        lease.open(pool.checkout("next").finish().unwrap());
        assert_ne!(reaper.join().unwrap(), ended_by_owner, "exactly one of them ends the loan");
        lease.end_at_rest();
        assert_eq!(pool.at_rest(), [1]);
        ended_by_owner
    });
}

#[test]
fn an_unused_loan_is_spared_once_it_is_used() {
    explore_outcomes([Ok(()), Err(Refused::LoanEnded(Ending::Reclaimed))], || {
        let (pool, held) = Pool::exhausted();
        let stamp = held.stamp;
        let lease = Lease::new(held);
        let unused_at = lease.progress();
        let handle = spawn(lease.run_when_ready(lease.turn(Level::BASE, "handle"), "handle"));
        let revoked = lease.revoke(stamp, Some(unused_at));
        let outcome = handle.join().unwrap();
        assert_eq!(revoked, outcome.is_err());
        lease.end(Ending::ScopeEnded);
        assert_eq!(pool.at_rest(), [1]);
        outcome
    });
}
