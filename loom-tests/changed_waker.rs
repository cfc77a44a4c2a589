//! A future that gets another waker is woken there.

use crate::support::*;

#[test]
fn in_the_queue() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let mut waiter = db.checkout("waiter").pending();
        let releaser = spawn(move || drop(held));
        waiter.change_waker();
        assert_eq!(waiter.finish(), Ok(1));
        releaser.join();
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn waiting_for_a_turn() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let first = guard(&held);
        let mut waiter = turn(&held, "second").pending();
        let first = spawn(move || drop(first));
        waiter.change_waker();
        assert_eq!(waiter.finish(), Ok(1));
        first.join();
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn in_a_statement() {
    explore(|| {
        let (db, held) = Db::exhausted();
        server(|server| server.stalls_next = true);
        let mut statement = held.query("slow").pending();
        let answerer = spawn(|| Failure::answer(Ok(())));
        statement.change_waker();
        assert_eq!(statement.finish(), Ok(1));
        answerer.join();
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}
