//! A lease that fetches another connection gives that one back too, whenever it ends.

use crate::support::*;

#[test]
fn against_the_end_of_the_scope() {
    explore_outcomes([false, true], || {
        let db = Db::with_idle_connections(1);
        let (owner, conn) = db.owner();
        server(|server| server.stalls_next = true);
        Failure::answer(Err(Failure::Lost));
        assert_eq!(conn.query("lost").finish(), Err(OutcomeUnknown));
        let again = conn.query("again").spawn();
        drop(owner);
        let outcome = again.join();
        assert!(matches!(outcome, Ok(2) | Err(Revoked)));
        assert!(matches!(db.at_rest()[..], [] | [2]));
        outcome.is_ok()
    });
}

#[test]
fn against_the_reaper() {
    explore(|| {
        let db = Db::with(|builder| builder.max_hold(GRACE));
        drop(db.take("opener"));
        let (owner, conn) = db.owner();
        server(|server| server.stalls_next = true);
        Failure::answer(Err(Failure::Lost));
        assert_eq!(conn.query("lost").finish(), Err(OutcomeUnknown));
        let again = conn.query("again").spawn();
        advance(2 * GRACE);
        let outcome = again.join();
        assert!(matches!(outcome, Ok(2) | Err(Revoked)));

        // Whatever it saw meanwhile, the reaper can now reach the new connection.
        advance(2 * GRACE);
        assert_eq!(conn.query("late").finish(), Err(Revoked));
        assert_eq!(db.status().leaks, 1);
        drop((conn, owner));
        assert!(matches!(db.at_rest()[..], [] | [2]));
    });
}
