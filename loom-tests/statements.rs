//! A statement runs to its end exactly once, whoever polls it, and the next waits for that.

use crate::support::*;

#[test]
fn a_takeover_against_its_callers_late_poll() {
    explore(|| {
        let (db, held) = Db::exhausted();
        server(|server| server.stalls_next = true);
        let late = held.query("late").pending();
        let mut next = turn(&held, "next").beside(&late).pending();
        Failure::answer(Ok(()));
        // Its next look is the one that takes over.
        for _ in 0..2 {
            assert!(next.poll().is_pending());
        }
        let next = next.spawn();
        assert_eq!(late.finish(), Ok(1));
        assert_eq!(next.join(), Ok(1));
        assert_eq!(statements(), ["late", "next"]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_takeover_that_has_to_wait_against_its_callers_late_poll() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let mut operation = held.start();
        let late = Task::new(async move {
            let sent = operation.send(|connection| {
                Box::pin(async {
                    for name in ["prepare", "execute"] {
                        server(|server| server.stalls_next = true);
                        connection.run(name, 0).await?;
                    }
                    Ok(())
                })
            });
            sent.await.is_ok()
        });
        let late = late.pending();
        let next = turn(&held, "next").beside(&late).pending();
        Failure::answer(Ok(()));
        // Its third look is the one that takes over.
        let next = next.pending().pending();
        let next = spawn(|| next.pending());
        let (late, next) = (late.pending(), next.join());
        Failure::answer(Ok(()));
        assert!(late.finish());
        assert_eq!(next.finish(), Ok(1));
        assert_eq!(statements(), ["prepare", "execute", "next"]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn one_that_nobody_polls_is_taken_over() {
    explore(|| {
        let (db, held) = Db::exhausted();
        server(|server| server.stalls_next = true);
        let asleep = held.query("asleep").pending();
        let next = turn(&held, "next").beside(&asleep).spawn();
        Failure::answer(Ok(()));
        assert_eq!(next.join(), Ok(1));
        assert_eq!(asleep.finish(), Ok(1));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn an_answer_against_the_poll_that_parks_it() {
    explore(|| {
        let (db, held) = Db::exhausted();
        server(|server| server.stalls_next = true);
        let statement = held.query("slow").spawn();
        // The lock makes this a point at which loom may switch.
        held.lease().rest();
        Failure::answer(Ok(()));
        assert_eq!(statement.join(), Ok(1));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_dropped_statement_against_the_next_turn() {
    explore(|| {
        let (db, held) = Db::exhausted();
        server(|server| server.stalls_next = true);
        let dropped = held.query("dropped").pending();
        let next = held.query("next").spawn();
        drop(dropped);
        // Long enough for the cancel to be sent.
        advance(CLAIM_WITHIN);
        assert_eq!(next.join(), Ok(1));
        assert_eq!(statements(), ["dropped", "next"]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_dropped_statement_against_its_answer() {
    explore(|| {
        let (db, held) = Db::exhausted();
        server(|server| server.stalls_next = true);
        let dropped = held.query("dropped").pending();
        let answerer = spawn(|| Failure::answer(Ok(())));
        drop(dropped);
        assert_eq!(held.query("next").finish(), Ok(1));
        answerer.join();
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_lone_statement_that_nobody_polls_gives_its_checkout_up() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        server(|server| server.stalls_next = true);
        let asleep = db.query("asleep").pending();
        let sibling = db.checkout("sibling").beside(&asleep).pending();
        let awake = db.checkout("awake").beside(&asleep).spawn();
        Failure::answer(Ok(()));
        assert_eq!(awake.join(), Ok(1));
        assert_eq!((asleep.finish(), sibling.finish()), (Ok(1), Ok(1)));
        assert_eq!(db.at_rest(), [1]);
    });
}
