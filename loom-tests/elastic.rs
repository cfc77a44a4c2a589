//! An elastic scope pins one connection for all its branches, and keeps none that it does not need.

use crate::Scope;
use crate::contract::Effect;
use crate::support::*;
use futures::FutureExt;

fn elastic_owner() -> (Scope, Lent) {
    let mut owner = Scope::new().elastic();
    let lent = owner.lend();
    (owner, lent)
}

/// A statement that leaves state. It answers with the number of its connection.
fn set(db: &Db, depth: usize) -> impl Future<Output = Result<usize, crate::Error>> + use<> {
    let mut operation = db.operation(Effect::Session);
    async move { operation.send(move |connection| connection.run("set", depth).boxed()).await }
}

fn set_in_transaction(db: &Db) -> impl Future<Output = Result<usize, crate::ErrorKind>> + use<> {
    let db = db.clone();
    async move { db.transaction_with().run_once(set(&db, 1)).await.map_err(|error| error.kind()) }
}

#[test]
fn a_pin_against_a_siblings_checkout() {
    explore_outcomes([["set", "sibling"], ["sibling", "set"]], || {
        let db = Db::with_idle_connections(1);
        let (owner, lent) = elastic_owner();
        let sibling = Task::new(lent.run(db.query_at("sibling", 0))).spawn();
        assert_eq!(Task::new(lent.run(set(&db, 0))).finish().unwrap(), 1);
        // The scope still has the only connection, so a sibling that waited for its own would hang.
        assert_eq!((sibling.join(), db.status().in_use), (Ok(1), 1));
        drop(owner);
        let order = statements().try_into().unwrap();
        assert_eq!(db.at_rest(), [1]);
        order
    });
}

#[test]
fn a_transactions_pin_against_a_siblings_checkout() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (owner, lent) = elastic_owner();
        let sibling = Task::new(lent.run(db.query_at("sibling", 0))).spawn();
        assert_eq!(Task::new(lent.run(set_in_transaction(&db))).finish(), Ok(1));
        assert_eq!((sibling.join(), db.status().in_use), (Ok(1), 1));
        drop(owner);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_transactions_pin_against_a_siblings_pin() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(2);
        let (owner, lent) = elastic_owner();
        let transaction = Task::new(lent.run(set_in_transaction(&db))).spawn();
        let pinned = Task::new(lent.run(set(&db, 0))).finish().unwrap();
        let outcome = transaction.join();
        assert!(outcome == Ok(pinned) || outcome == Err(Conflict), "state is on two connections");
        assert_eq!(Task::new(lent.run(db.query_at("later", 0))).finish(), Ok(pinned));
        drop(owner);
        assert_eq!(db.at_rest(), [1, 2]);
        outcome.is_ok()
    });
}

#[test]
fn a_pin_against_the_scopes_end() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (owner, lent) = elastic_owner();
        let branch = db.branch(&lent).spawn();
        drop(owner);
        let conn = branch.join();
        // The handle and the lent scope live on, and must not keep the connection.
        assert_eq!(db.checkout("next").finish(), Ok(1));
        assert_eq!(db.at_rest(), [1]);
        conn.is_ok()
    });
}

#[test]
fn a_transactions_pin_against_the_scopes_end() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (owner, lent) = elastic_owner();
        let transaction = Task::new(lent.run(set_in_transaction(&db))).spawn();
        drop(owner);
        let next = db.take("next");
        let before = statements().len();
        let outcome = transaction.join();
        assert_eq!(statements().len(), before, "it ran in the next owner's session");
        assert!(matches!(outcome, Ok(1) | Err(Revoked)), "{outcome:?}");
        drop(next);
        assert_eq!(db.at_rest(), [1]);
        outcome.is_ok()
    });
}

#[test]
fn a_waiting_branch_against_the_scopes_end() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let (owner, lent) = elastic_owner();
        let waiter = Task::new(lent.run(db.query_at("waiter", 0))).spawn();
        drop(owner);
        assert_eq!(waiter.join(), Err(Revoked));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn the_last_handles_drop_against_a_siblings_statement() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (owner, lent) = elastic_owner();
        let conn = db.branch(&lent).finish().unwrap();
        let sibling = Task::new(lent.run(db.query_at("sibling", 0))).spawn();
        drop(conn);
        assert_eq!((sibling.join(), db.status().in_use), (Ok(1), 0));
        drop(owner);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_transaction_does_not_outlive_the_scope() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let ((owner, lent), pool) = (elastic_owner(), db.clone());
        let never = std::future::pending::<Result<(), crate::Error>>();
        let transaction = async move { pool.transaction_with().run_once(never).await.is_ok() };
        let transaction = Task::new(lent.run(transaction)).pending();
        let next = db.checkout("next").spawn();
        drop(owner);
        assert_eq!(next.join(), Ok(1));
        drop(transaction);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_handle_from_before_a_release_does_not_unpin_the_next() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (mut owner, lent) = elastic_owner();
        let old = db.branch(&lent).finish().unwrap();
        assert!(owner.enter(|| db.release()).unwrap());
        let new = db.branch(&lent).spawn();
        drop(old);
        let new = new.join().unwrap();
        assert_eq!(turn(&new, "new").finish(), Ok(1));
        drop((new, owner));
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_nested_scope_keeps_its_connection_against_a_siblings_end() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (owner, lent) = elastic_owner();
        let mut nested = Scope::new();
        let first = lent.enter(|| nested.enter(|| db.query_at("nested", 0).now_or_never()));
        assert_eq!(first, Some(Ok(1)));
        let sibling = Task::new(lent.run(db.query_at("sibling", 0))).spawn();
        let other = db.checkout("other").pending();
        assert_eq!(sibling.join(), Ok(1));
        let other = other.pending();
        drop(nested);
        assert_eq!(other.finish(), Ok(1));
        drop(owner);
        assert_eq!(db.at_rest(), [1]);
    });
}
