//! A borrower uses its owner's connection or fails, and keeps nothing once the owner has ended.

use crate::support::*;

#[test]
fn a_statement_against_the_owners_end() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (mut owner, _) = db.owner();
        let borrower = Task::new(owner.lend().run(db.query_at("borrower", 0))).spawn();
        drop(owner);
        let next = db.take("next");
        let before = statements().len();
        let outcome = borrower.join();
        assert_eq!(statements().len(), before, "the borrower ran in the next owner's session");
        drop(next);
        assert!(matches!(outcome, Ok(1) | Err(Revoked)));
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn a_first_checkout_against_the_owners_end() {
    explore_outcomes([false, true], || {
        let (db, held) = Db::exhausted();
        let mut owner = Scope::new();
        let lent = owner.lend();
        let borrower = db.branch(&lent).pending();
        drop(held);
        let borrower = borrower.spawn();
        drop(owner);
        let conn = borrower.join();
        // The handle and the lent scope live on, and must not keep the connection.
        assert_eq!(db.checkout("next").finish(), Ok(1));
        assert_eq!(db.at_rest(), [1]);
        conn.is_ok()
    });
}
