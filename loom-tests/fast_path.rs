//! The fast path and its hint may miss a connection, but never lose one or jump the line.

use crate::handoff::queue::{Host, try_take};
use crate::harness::{Pool, explore, explore_outcomes};
use crate::machine::lending::Condition;
use loom::thread::spawn;

/// Whether the fast path alone found a connection.
fn probe(pool: &Pool) -> bool {
    let grant = try_take(pool, "probe");
    grant.map(|grant| pool.give_back(grant.stamp, grant.item, Condition::Clean)).is_some()
}

#[test]
fn a_try_against_a_release() {
    explore_outcomes([false, true], || {
        let pool = Pool::with_idle_connections(1);
        let held = pool.take("holder");
        let releaser = spawn(move || held.release());
        let found = probe(&pool);
        releaser.join().unwrap();
        assert_eq!(pool.at_rest(), [1]);
        found
    });
}

#[test]
fn a_stale_hint_does_not_let_a_newcomer_past_a_waiter() {
    explore(|| {
        let pool = Pool::with_idle_connections(1);
        let held = pool.take("holder");
        let waiter = pool.checkout("waiter");
        let waiter = spawn(move || waiter.use_once());
        held.release();
        assert_eq!(pool.checkout("newcomer").use_once(), Ok(1));
        assert_eq!(waiter.join().unwrap(), Ok(1));
        pool.assert_served_in_order();

        // Whatever the race left in the hint, one easy checkout reopens the fast path.
        pool.take("later").release();
        assert!(probe(&pool));
        assert_eq!(pool.at_rest(), [1]);
    });
}
