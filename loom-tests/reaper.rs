//! The reaper acts on the lease that it saw, and on no later one.

use crate::support::*;
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(2);

/// The grace runs out as a leaked guard is dropped. Returns the connection that a waiter gets.
fn against_a_late_release(can_cut: bool) -> usize {
    server(|server| server.has_no_remote = !can_cut);
    let db = Db::with_idle_connections(1);
    let (owner, conn) = db.owner();
    let leaked = guard(&conn);
    drop((conn, owner));
    let waiter = db.hold("waiter").pending();
    let keeper = spawn(|| advance(GRACE));
    let leaked = spawn(move || drop(leaked));
    let conn = waiter.finish().unwrap();
    keeper.join();
    leaked.join();
    let connection = id(&conn);
    drop(conn);
    assert_eq!(db.at_rest(), [connection]);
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
        let db = Db::with_idle_connections(1);
        let (owner, conn) = db.owner();
        let leaked = guard(&conn);
        drop(conn);
        let owner = spawn(move || drop(owner));
        drop(leaked);
        let next = db.take("next");
        owner.join();
        advance(GRACE);
        assert_eq!(turn(&next, "next").finish(), Ok(1));
        drop(next);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_stale_stamp_against_a_reopened_lease() {
    explore_outcomes([0, 1], || {
        let db = Db::with(|builder| builder.max_hold(LIMIT));
        drop(db.take("opener"));
        let (owner, conn) = db.owner();
        drop(conn);
        advance(LIMIT - CLAIM_WITHIN);
        let reaper = spawn(|| advance(2 * CLAIM_WITHIN));
        drop(owner);
        let next = db.take("next");
        reaper.join();
        assert_eq!(turn(&next, "next").finish(), Ok(1), "the reaper revoked the next owner");
        drop(next);
        let leaks = db.status().leaks;
        assert_eq!(db.at_rest(), [1]);
        leaks
    });
}

#[test]
fn an_unused_lease_is_spared_once_it_is_used() {
    explore_outcomes([false, true], || {
        let db = Db::with(|builder| builder.unused_timeout(LIMIT));
        let held = db.take("holder");
        let waiter = db.checkout("waiter").pending();
        advance(CLAIM_WITHIN);
        let user = held.query("user").spawn();
        advance(LIMIT);
        let outcome = user.join();
        assert_eq!(db.status().leaks, u64::from(outcome.is_err()));
        drop(held);
        assert_eq!(waiter.finish(), Ok(1));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}
