//! A group's cap holds, and no waiter of one pool sleeps while another has an idle connection.
//!
//! Time stands still here, so a waiter that only a timer would rescue shows as a deadlock.

use crate::support::*;

fn served() -> Vec<&'static str> {
    server(|server| server.served.clone())
}

#[test]
fn two_pools_race_for_the_last_place() {
    explore_outcomes([[1, 0, 0], [0, 1, 0]], || {
        let tenants = Tenants::new(1);
        let other = tenants.checkout("a").spawn();
        assert!(tenants.checkout("b").finish().is_ok());
        assert!(other.join().is_ok());
        tenants.at_rest()
    });
}

#[test]
fn a_release_against_another_pools_enqueue() {
    explore(|| {
        let tenants = Tenants::new(1);
        let held = tenants.take("a");
        let releaser = spawn(move || drop(held));
        assert_eq!(tenants.checkout("b").finish(), Ok(2));
        releaser.join();
        assert_eq!(tenants.at_rest(), [0, 1, 0]);
    });
}

#[test]
fn an_eviction_against_a_checkout_of_that_connection() {
    explore_outcomes([1, 3], || {
        let tenants = Tenants::new(1);
        drop(tenants.take("a"));
        let other = tenants.checkout("b").spawn();
        let own = tenants.checkout("a").finish().unwrap();
        assert!(other.join().is_ok());
        tenants.at_rest();
        own
    });
}

#[test]
fn only_the_longest_idle_connection_makes_room() {
    explore(|| {
        let tenants = Tenants::new(2);
        let [newer, older] = ["a", "b"].map(|key| tenants.take(key));
        drop(older);
        let releaser = spawn(move || drop(newer));
        assert_eq!(tenants.checkout("c").finish(), Ok(3));
        releaser.join();
        assert_eq!(tenants.at_rest(), [1, 0, 1]);
    });
}

#[test]
fn a_busy_pool_does_not_pass_an_earlier_waiter_of_another() {
    explore(|| {
        let tenants = Tenants::new(1);
        let held = tenants.take("a");
        let earlier = tenants.checkout("b").pending().spawn();
        let later = tenants.checkout("a").pending();
        drop(held);
        assert_eq!((later.finish(), earlier.join()), (Ok(3), Ok(2)));
        assert_eq!(served(), ["a", "b", "a"]);
        assert_eq!(tenants.at_rest(), [1, 0, 0]);
    });
}

#[test]
fn a_cancelled_waiter_passes_its_room_on() {
    explore(|| {
        let tenants = Tenants::new(1);
        let held = tenants.take("a");
        let [first, second] = ["b", "c"].map(|key| tenants.checkout(key).pending());
        let canceller = spawn(move || drop(first));
        drop(held);
        assert!(second.finish().is_ok());
        canceller.join();
        assert_eq!(tenants.at_rest(), [0, 0, 1]);
    });
}

#[test]
fn room_for_two_reaches_two_pools() {
    explore(|| {
        let tenants = Tenants::new(2);
        let [one, other] = [tenants.take("a"), tenants.take("a")];
        let hold = |key| {
            let pool = tenants.pool(key);
            Task::new(async move { pool.conn().await.unwrap() }).pending()
        };
        let waiters = ["b", "c"].map(hold);
        let releaser = spawn(move || drop(one));
        drop(other);
        releaser.join();
        drop(waiters.map(Task::finish));
        assert_eq!(tenants.at_rest(), [0, 1, 1]);
    });
}

#[test]
fn a_failed_connect_frees_its_place_for_another_pool() {
    explore(|| {
        let tenants = Tenants::new(1);
        server(|server| server.stalls_next = true);
        let unreachable = tenants.checkout("a").pending();
        let refuser = spawn(|| Failure::answer(Err(Failure::Refused)));
        assert_eq!(tenants.checkout("b").finish(), Ok(1));
        refuser.join();
        drop(unreachable);
        assert_eq!(tenants.at_rest(), [0, 1, 0]);
    });
}

#[test]
fn a_wake_up_during_the_keepers_round_is_not_lost() {
    explore(|| {
        let tenants = Tenants::new(1);
        // A paused pool keeps the keeper, and gives it no deadline that could rescue the waiter.
        drop(tenants.pool("a").pause());
        let clock = spawn(|| advance(GRACE));
        let waiter = tenants.checkout("a").pending();
        clock.join();
        advance(CHECKOUT_TIMEOUT);
        assert_eq!(waiter.finish(), Err(Paused));
        assert_eq!(tenants.at_rest(), [0, 0, 0]);
    });
}
