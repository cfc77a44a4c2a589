//! A call beside its scope's guard takes the first connection that comes free, and never deadlocks the pool.

use crate::support::*;
use std::time::Duration;

/// Long enough for the keeper to see that nothing moves.
fn lie_still() {
    for _ in 0..2 {
        advance(Duration::from_millis(350));
    }
}

/// A scope whose guard has its connection.
fn guarded(db: &Db) -> (Scope, Lent, Task<()>) {
    let (mut owner, conn) = db.owner();
    let lent = owner.lend();
    (owner, lent, guard(&conn))
}

fn beside(db: &Db, lent: &Lent) -> Task<Result<usize, crate::ErrorKind>> {
    Task::new(lent.run(db.query_at("beside", 0)))
}

#[test]
fn the_guards_end_against_a_second_checkout() {
    explore_outcomes([false, true], || {
        let db = Db::asked_twice();
        let ((owner, lent, guard), other) = (guarded(&db), db.take("other"));
        let others = id(&other);
        let statement = beside(&db, &lent).pending().spawn();
        let releaser = spawn(move || drop(other));
        drop(guard);
        let ran_on = statement.join().unwrap();
        releaser.join();
        drop(owner);
        assert_eq!(statements(), ["beside"]);
        assert_eq!(db.at_rest(), [1, 2]);
        ran_on == others
    });
}

#[test]
fn a_second_checkout_goes_ahead_of_a_first() {
    explore(|| {
        let db = Db::asked_twice();
        let ((owner, lent, guard), other) = (guarded(&db), db.take("other"));
        let others = id(&other);
        let first = db.checkout("first").pending();
        let statement = beside(&db, &lent).pending().spawn();
        drop(other);
        assert_eq!(statement.join(), Ok(others));
        drop((guard, owner));
        assert!(first.finish().is_ok());
        assert_eq!(db.at_rest(), [1, 2]);
    });
}

#[test]
fn the_room_comes_back_against_a_first_checkout() {
    explore(|| {
        let db = Db::asked_twice();
        let (owner, lent, guard) = guarded(&db);
        let second = db.branch(&lent).finish().unwrap();
        let releaser = spawn(move || drop(second));
        let first = db.checkout("first").pending();
        releaser.join();
        let first = first.pending();
        assert!(beside(&db, &lent).finish().is_ok());
        drop((guard, owner));
        assert!(first.finish().is_ok());
        assert_eq!(db.at_rest(), [1, 2]);
    });
}

#[test]
fn a_second_checkout_against_its_scopes_end() {
    explore_outcomes([false, true], || {
        let db = Db::asked_twice();
        let ((owner, lent, guard), other) = (guarded(&db), db.take("other"));
        let second = db.branch(&lent).pending();
        drop(other);
        let second = second.spawn();
        drop(owner);
        let conn = second.join();
        drop(guard);
        // The handle lives on, and must not keep its connection.
        assert_eq!(db.status().in_use, 0);
        assert_eq!(db.at_rest(), [1, 2]);
        conn.is_ok()
    });
}

#[test]
fn a_deadlock_is_broken_against_a_guards_end() {
    explore_outcomes([false, true], || {
        let db = Db::asked_twice();
        let [(older, lent, guard), (younger, youngers_loan, youngers_guard)] =
            [guarded(&db), guarded(&db)];
        let [one, two] = [&lent, &youngers_loan].map(|lent| beside(&db, lent).pending());
        let releaser = spawn(move || drop(youngers_guard));
        lie_still();
        let two = two.finish();
        releaser.join();
        drop(younger);
        assert!(one.finish().is_ok(), "only the younger may fail");
        drop((guard, older));
        assert_eq!(db.at_rest(), [1, 2]);
        two.is_ok()
    });
}

#[test]
fn of_two_holders_that_both_wait_the_younger_fails() {
    explore(|| {
        let db = Db::asked_twice();
        let [(older, lent, guard), (younger, youngers_loan, youngers_guard)] =
            [guarded(&db), guarded(&db)];
        let [one, two] = [&lent, &youngers_loan].map(|lent| beside(&db, lent).pending());
        let two = two.spawn();
        lie_still();
        assert_eq!(two.join(), Err(Busy));
        drop((youngers_guard, younger));
        assert!(one.finish().is_ok());
        drop((guard, older));
        assert_eq!(db.at_rest(), [1, 2]);
    });
}
