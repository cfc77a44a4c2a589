//! Branches of one scope share one checkout, even when all ask first and on different threads.

use crate::support::*;

fn both_get_the_same(db: &Db) {
    let mut owner = Scope::new();
    let lent = owner.lend();
    let sibling = db.branch(&lent).spawn();
    let conn = db.branch(&lent).finish().unwrap();
    let other = sibling.join().unwrap();
    assert_eq!(id(&conn), id(&other), "the scope has two connections");
}

#[test]
fn with_one_idle_connection() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        both_get_the_same(&db);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn with_an_idle_connection_for_each() {
    explore(|| {
        let db = Db::with_idle_connections(2);
        both_get_the_same(&db);
        assert_eq!(db.at_rest(), [1, 2]);
    });
}

#[test]
fn with_a_dead_idle_connection() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        server(|server| server.dead.insert(1));
        both_get_the_same(&db);
        assert_eq!(db.at_rest(), [2]);
    });
}

#[test]
fn against_a_release() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let releaser = spawn(move || drop(held));
        both_get_the_same(&db);
        releaser.join();
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn the_wait_keeps_its_place_when_the_branch_that_began_it_is_cancelled() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let mut owner = Scope::new();
        let lent = owner.lend();
        let cancelled = db.branch(&lent).pending();
        let stranger = db.checkout("stranger").pending();
        let survivor = db.branch(&lent).pending();
        let canceller = spawn(move || drop(cancelled));
        let releaser = spawn(move || drop(held));
        survivor.finish().unwrap();
        drop(owner);
        assert_eq!(stranger.finish(), Ok(1));
        canceller.join();
        releaser.join();
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn the_wait_keeps_its_place_when_its_connection_proves_dead() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let mut owner = Scope::new();
        let lent = owner.lend();
        let first = db.branch(&lent).pending();
        let stranger = db.checkout("stranger").pending();
        server(|server| server.dead.insert(1));
        drop(held);
        let second = db.branch(&lent).spawn();
        assert_eq!(first.finish().map(drop), Ok(()));
        assert_eq!(second.join().map(drop), Ok(()));
        drop(owner);
        assert_eq!(stranger.finish(), Ok(2));
        assert_eq!(db.served(), ["holder", "branch", "branch", "stranger"]);
        assert_eq!(db.at_rest(), [2]);
    });
}

#[test]
fn a_timeout_reaches_every_branch() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let mut owner = Scope::new();
        let lent = owner.lend();
        let branches = [db.branch(&lent).pending(), db.branch(&lent).pending()].map(Task::spawn);
        advance(CHECKOUT_TIMEOUT);
        assert_eq!(branches.map(|branch| branch.join().err()), [Some(Busy); 2]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn against_the_end_of_the_scope() {
    explore_outcomes([false, true], || {
        let db = Db::new(1);
        let mut owner = Scope::new();
        let lent = owner.lend();
        let owner = spawn(move || drop(owner));
        let refusal = db.branch(&lent).finish().err();
        owner.join();
        assert!(matches!(refusal, None | Some(Revoked)));
        assert!(matches!(db.at_rest()[..], [] | [1]));
        refusal.is_some()
    });
}
