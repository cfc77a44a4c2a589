//! Each statement of a flight gets its own answer, and nothing else runs until the flight is over.

use crate::support::*;

const WORKS: Result<(), Failure> = Ok(());

fn followers() -> usize {
    server(|server| server.followers)
}

/// Resolves once so many statements have been sent, without having answered any.
fn until_sent(count: usize) {
    while statements().len() < count {
        loom::thread::yield_now();
    }
}

#[test]
fn a_boarder_against_the_leaders_first_poll() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let [one, other] = ["one", "other"].map(|name| held.pipelined(name).spawn());
        until_sent(2);
        Server::answer_queued(&[WORKS; 2]);
        assert_eq!((one.join(), other.join(), followers()), (Ok(1), Ok(1), 1));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_boarder_against_the_leaders_answer() {
    explore_outcomes([0, 1], || {
        let (db, held) = Db::exhausted();
        let leader = held.pipelined("leader").pending().spawn();
        let boarder = held.pipelined("boarder").spawn();
        Server::answer_queued(&[WORKS; 2]);
        assert_eq!((leader.join(), boarder.join()), (Ok(1), Ok(1)));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
        followers()
    });
}

#[test]
fn a_boarder_against_an_answer_that_a_task_of_the_pools_takes() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let [leader, follower] = ["leader", "follower"].map(|name| held.pipelined(name).pending());
        let boarder = held.pipelined("boarder").spawn();
        Server::answer_queued(&[WORKS; 3]);
        assert_eq!((leader.finish(), follower.finish(), boarder.join()), (Ok(1), Ok(1), Ok(1)));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn two_boarders_against_each_other() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let leader = held.pipelined("leader").pending();
        let [one, other] = ["one", "other"].map(|name| held.pipelined(name).spawn());
        until_sent(3);
        Server::answer_queued(&[WORKS; 3]);
        assert_eq!((leader.finish(), one.join(), other.join()), (Ok(1), Ok(1), Ok(1)));
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn followers_get_past_a_leader_that_nobody_polls() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let asleep = held.pipelined("asleep").pending();
        let follower = held.pipelined("follower").pending().spawn();
        let next = turn(&held, "next").spawn();
        Server::answer_queued(&[WORKS; 2]);
        assert_eq!((follower.join(), next.join(), asleep.finish()), (Ok(1), Ok(1), Ok(1)));
        assert_eq!(statements(), ["asleep", "follower", "next"]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_dropped_follower_against_its_answer() {
    explore(|| {
        let db = Db::with_idle_connections(1);
        let (mut owner, conn) = db.owner();
        let [leader, dropped] = ["leader", "dropped"].map(|name| conn.pipelined(name).pending());
        drop(conn);
        let answerer = spawn(|| Server::answer_queued(&[WORKS]));
        drop(dropped);
        assert_eq!(leader.finish(), Ok(1));
        answerer.join();
        assert_eq!(owner.enter(|| db.release()).map_err(|error| error.kind()), Ok(true));
        // Long enough for the cancel to be sent.
        advance(CLAIM_WITHIN);
        drop(owner);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_late_cancel_against_the_next_answer() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let [dropped, hit] = ["dropped", "hit"].map(|name| held.pipelined(name).pending());
        let hit = hit.spawn();
        drop(dropped);
        Server::answer_queued(&[WORKS, Err(Failure::Cancelled), WORKS]);
        assert_eq!(hit.join(), Ok(1));
        assert_eq!(statements(), ["dropped", "hit", "hit"]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}

#[test]
fn a_loss_against_a_boarder() {
    explore_outcomes([false, true], || {
        let (db, held) = Db::exhausted();
        let leader = held.pipelined("leader").pending().spawn();
        let boarder = held.pipelined("boarder").spawn();
        Server::answer_queued(&[Err(Failure::Lost), WORKS]);
        let (leader, boarder, has_boarded) = (leader.join(), boarder.join(), followers() == 1);
        assert_eq!(leader, Err(OutcomeUnknown));
        assert_eq!(boarder, if has_boarded { Err(OutcomeUnknown) } else { Ok(2) });
        drop(held);
        db.at_rest();
        has_boarded
    });
}

#[test]
fn the_end_of_the_scope_against_a_boarder() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (owner, conn) = db.owner();
        let leader = conn.pipelined("leader").pending();
        let boarder = conn.pipelined("boarder").spawn();
        drop((conn, owner));
        Server::answer_queued(&[WORKS; 2]);
        let (leader, boarder) = (leader.finish(), boarder.join());
        assert_eq!((leader, boarder), (Ok(1), if followers() == 1 { Ok(1) } else { Err(Revoked) }));
        assert_eq!(db.at_rest(), [1]);
        boarder.is_ok()
    });
}

#[test]
fn a_statement_that_is_sent_again_against_one_that_waits() {
    explore(|| {
        let (db, held) = Db::exhausted();
        let leader = held.pipelined("leader").pending();
        let again = held.pipelined("again").beside(&leader).pending();
        let waiter = turn(&held, "waiter").beside(&leader).pending();
        // One task polls them both, as `join!` does.
        let both = Task::new(futures::future::join(again.into_future(), waiter.into_future()));
        let both = both.beside(&leader).pending().spawn();
        Server::answer_queued(&[WORKS, Err(Failure::Refused), WORKS]);
        assert_eq!((leader.finish(), both.join()), (Ok(1), (Ok(1), Ok(1))));
        assert_eq!(statements(), ["leader", "again", "again", "waiter"]);
        drop(held);
        assert_eq!(db.at_rest(), [1]);
    });
}
