//! Sessions that are lost, statements that overrun, and the cleaning between owners.

use crate::fake::Session;
use crate::support::*;
use scopepool::Reset;
use scopepool::driver::BoxFuture;
use tokio::time::timeout;

fn push(
    setting: &'static str,
) -> impl for<'c> Fn(&'c mut Session) -> BoxFuture<'c, Result<(), Failure>> {
    move |session| {
        session.settings.push(setting);
        Box::pin(async { Ok(()) })
    }
}

async fn settings(db: &Db) -> Vec<&'static str> {
    db.run(async |session| Ok(session.settings.clone())).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_lost_plain_session_fails_one_statement_and_is_replaced() {
    // A statement is not sent on a connection that is known to be closed.
    let kills: [fn(&Fake); 2] = [Fake::kill_silently, Fake::hang_up];
    for (kill, kind) in kills.into_iter().zip([ErrorKind::OutcomeUnknown, ErrorKind::Disconnected])
    {
        let db = pool_of(1);
        scope(async {
            let conn = db.conn().await.unwrap();
            conn.query().await.unwrap();
            kill(db.driver());
            assert_fails(db.query().await, kind);
            assert_eq!((conn.query().await.unwrap(), db.query().await.unwrap()), (1, 1));
        })
        .await;
        assert_eq!((db.status().in_use, db.status().size), (0, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_session_with_state_keeps_failing_until_it_is_given_back() {
    for cause in ["a setting", "lock", "run"] {
        let db = pool_of(1);
        scope(async {
            let conn = db.conn().await.unwrap();
            match cause {
                "lock" => drop(conn.lock().await.unwrap()),
                "run" => conn.run(async |_| Ok(())).await.unwrap(),
                _ => drop(conn.set("role").await.unwrap()),
            }
            db.driver().kill_silently();
            assert_fails(db.query().await, ErrorKind::OutcomeUnknown);
            assert_says(&assert_fails(db.query().await, ErrorKind::SessionLost), &["release()"]);
            assert_fails(conn.lock().await, ErrorKind::SessionLost);
            assert!(db.release().unwrap());
            assert_eq!(db.query().await.unwrap(), 1, "{cause}");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_statement_keeps_the_session_and_the_drivers_error() {
    let conn = pool_of(1).conn().await.unwrap();
    let result = conn.run(async |_| Err::<(), _>(Failure::Syntax)).await;
    let error = assert_fails(result, ErrorKind::Statement);
    assert_eq!(error.driver_error(), Some(&Failure::Syntax));
    assert_eq!(conn.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn one_lost_connection_has_the_idle_ones_checked() {
    let db = builder(3).min_idle(3).build().unwrap();
    db.ready().await.unwrap();
    db.driver().kill_silently();
    assert_fails(db.query().await, ErrorKind::OutcomeUnknown);
    assert!(db.query().await.unwrap() >= 3);
}

#[tokio::test(start_paused = true)]
async fn statement_timeout_cancels_the_statement_and_keeps_the_session() {
    let db = builder(1).statement_timeout(secs(1)).build().unwrap();
    let (conn, started) = (db.conn().await.unwrap(), Instant::now());
    assert_fails(conn.slow_query(secs(60)).await, ErrorKind::StatementTimeout);
    assert!((secs(1)..millis(1100)).contains(&started.elapsed()));
    assert_eq!(conn.slow_query(millis(900)).await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn statement_timeout_gives_up_a_connection_whose_statement_cannot_be_stopped() {
    for has_no_remote in [true, false] {
        let db = builder(1).statement_timeout(secs(1)).build().unwrap();
        db.driver().script().has_no_remote = has_no_remote;
        db.driver().script().never_answers = Some(Call::Cancel);
        let conn = db.conn().await.unwrap();
        assert_fails(conn.slow_query(secs(60)).await, ErrorKind::OutcomeUnknown);
        assert_eq!(conn.query().await.unwrap(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_statement_is_stopped_before_the_next_owner_runs() {
    let db = pool_of(1);
    assert!(timeout(millis(100), scope(db.slow_query(secs(60)))).await.is_err());
    let started = Instant::now();
    assert_eq!(db.slow_query(millis(100)).await.unwrap(), 0);
    assert!(started.elapsed() < millis(200));
    assert_eq!((db.driver().count(Call::Cancel), db.status().leaks), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn each_reset_policy_cleans_what_it_says() {
    let policies =
        [(Reset::Always, [0, 1, 2]), (Reset::UnlessPlain, [0, 0, 1]), (Reset::Never, [0, 0, 0])];
    for (policy, expected) in policies {
        let db = builder(1).reset(policy).build().unwrap();
        let resets = async || {
            settle().await;
            db.driver().count(Call::Reset)
        };
        db.conn().await.unwrap();
        let unused = resets().await;
        db.query().await.unwrap();
        let plain = resets().await;
        db.set("role").await.unwrap();
        assert_eq!([unused, plain, resets().await], expected, "{policy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_owner_sees_what_on_connect_set_up_and_nothing_else() {
    let db = builder(1).on_connect(push("path")).build().unwrap();
    for _ in 0..100 {
        assert_eq!(settings(&db).await, ["path"]);
        assert_eq!(db.set("role").await.unwrap(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_hook_replaces_the_drivers_reset() {
    let db = builder(1).reset_with(push("hook")).build().unwrap();
    db.set("role").await.unwrap();
    assert_eq!(settings(&db).await, ["role", "hook"]);
    assert_eq!(db.driver().count(Call::Reset), 0);
}

#[tokio::test(start_paused = true)]
async fn a_connection_whose_reset_fails_is_never_lent_again() {
    let db = builder(1).reset_with(|_| Box::pin(async { Err(Failure::Syntax) })).build().unwrap();
    assert_eq!((db.query().await.unwrap(), db.query().await.unwrap()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_failing_on_connect_hook_fails_the_caller_at_once() {
    let db = builder(1).on_connect(|_| Box::pin(async { Err(Failure::Syntax) })).build().unwrap();
    let started = Instant::now();
    assert_says(&assert_fails(db.conn().await, ErrorKind::Rejected), &["on_connect", "Syntax"]);
    assert_eq!((started.elapsed(), db.driver().open_connections()), (Duration::ZERO, 0));
}

#[tokio::test(start_paused = true)]
async fn connections_that_die_before_their_first_answer_are_opened_at_a_falling_rate() {
    for kill in [Fake::kill_silently, Fake::hang_up] {
        let db = builder(4).checkout_timeout(secs(2)).build().unwrap();
        let victim = async {
            for _ in 0..1000 {
                if let Ok(conn) = db.conn().await {
                    kill(db.driver());
                    conn.query().await.unwrap_err();
                }
            }
        };
        assert!(timeout(secs(2), victim).await.is_err(), "nothing slowed it down");
        assert!(db.driver().count(Call::Connect) <= 20, "{}", db.driver().count(Call::Connect));
        db.query().await.unwrap();
    }
}
