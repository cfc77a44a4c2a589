//! A drop, a timeout or a lost connection in mid-flight.

use crate::client::{Client, Told};
use crate::deferred_resets::{HIDDEN, SABOTAGE};
use crate::flights::{A, B, C, DIVIDES, READ, SHOWS, SLEEPS, Stage, on_both, outline};
use crate::{HASTY, until};
use futures::FutureExt;
use futures::future::join;
use scopepool::{ErrorKind, scope};
use server_tests::postgres::psql;
use std::time::Duration;

on_both!(
    a_dropped_statement_is_cancelled_and_the_rest_go_on,
    a_timeout_counts_from_when_the_server_comes_to_it,
    a_cancel_that_comes_late_costs_no_other_its_statement,
    nor_does_one_that_cannot_be_delivered,
    in_a_transaction_a_timeout_fails_those_behind_it,
    after_a_cut_each_has_its_own_outcome,
    answers_that_came_before_the_end_of_the_session_count,
    none_runs_behind_a_reset_that_has_failed,
    a_flight_that_is_dropped_whole_gives_its_connection_back,
    only_a_commit_that_missed_its_standby_is_in_doubt,
);

const IS_ASLEEP: &str = "count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'";

async fn a_dropped_statement_is_cancelled_and_the_rest_go_on<D: Client>() {
    let stage = Stage::<D>::new(&[A, SLEEPS, B]).await;
    let dropped = || async {
        tokio::select! {
            result = stage.it(SLEEPS) => result,
            () = until(&stage.url, IS_ASLEEP) => Ok("dropped".to_owned()),
        }
    };
    let leading = scope(async { tokio::join!(dropped(), stage.it(A), stage.it(B)) }).await;
    let following = scope(async { tokio::join!(stage.it(A), dropped(), stage.it(B)) }).await;
    assert_eq!(outline(&<[_; 3]>::from(leading)), "dropped a b");
    assert_eq!(outline(&<[_; 3]>::from(following)), "a dropped b");
    assert_eq!(stage.log(), "abab");
}

async fn a_timeout_counts_from_when_the_server_comes_to_it<D: Client>() {
    let stage = Stage::<D>::with(&[A, SLEEPS, B], "", |it| it.statement_timeout(2 * HASTY)).await;
    let results = scope(stage.all(&[SLEEPS, A, SLEEPS, SLEEPS, B])).await;
    assert_eq!(outline(&results), "StatementTimeout a StatementTimeout StatementTimeout b");
    assert_eq!(stage.log(), "ab");
}

async fn a_cancel_that_comes_late_costs_no_other_its_statement<D: Client>() {
    // It sleeps only the first time that it is run with the knob turned.
    const HIT: &str = "INSERT INTO log (what) SELECT 'h' FROM knobs \
                       WHERE pg_sleep(CASE WHEN knob * nextval('runs') = 2 THEN 60 ELSE 0 END)::text = '' \
                       RETURNING what AS it";
    let stage = Stage::<D>::with(&[READ, HIT, SHOWS], "CREATE SEQUENCE runs", |it| it).await;
    // The server is done with the first long before its answer is here.
    stage.proxy.set_delay(Duration::from_millis(100));
    let result = scope(async {
        stage.db.conn().await.unwrap();
        let (mut dropped, mut hit) = (Box::pin(stage.it(READ)), Box::pin(stage.all(&[HIT, SHOWS])));
        assert!(join(&mut dropped, &mut hit).now_or_never().is_none());
        drop(dropped);
        hit.await
    });
    assert_eq!(outline(&result.await), "h h");
    assert_eq!(psql(&stage.url, "SELECT last_value FROM runs"), "3", "it was hit, and sent again");
    assert_eq!(stage.log(), "h");
}

async fn nor_does_one_that_cannot_be_delivered<D: Client>() {
    const NAPS: &str = "SELECT pg_sleep(0.5 * knob)::text AS it FROM knobs";
    let stage = Stage::<D>::new(&[NAPS, A, B]).await;
    stage.proxy.refuse_new();
    scope(async {
        stage.db.conn().await.unwrap();
        let (mut dropped, mut rest) = (Box::pin(stage.it(NAPS)), Box::pin(stage.all(&[A, B])));
        assert!(join(&mut dropped, &mut rest).now_or_never().is_none());
        drop(dropped);
        assert_eq!(outline(&rest.await), "a b");
        // The cancel may yet arrive, so the next has another connection.
        stage.proxy.accept_new();
        assert_eq!(stage.it(C).await.unwrap(), "c");
    })
    .await;
    assert_eq!(stage.proxy.accepted(), 2);
    assert_eq!(stage.log(), "abc");
}

async fn in_a_transaction_a_timeout_fails_those_behind_it<D: Client>() {
    let stage = Stage::<D>::with(&[A, SLEEPS, B], "", |it| it.statement_timeout(2 * HASTY)).await;
    let body = || async {
        assert_eq!(outline(&stage.all(&[A, SLEEPS, B]).await), "a StatementTimeout RolledBack");
        Ok::<_, Told>(())
    };
    assert_eq!(stage.db.transaction(body).await.unwrap_err().kind, Some(ErrorKind::RolledBack));
    assert_eq!((stage.it(C).await.unwrap(), stage.log()), ("c".into(), "c".into()));
}

async fn after_a_cut_each_has_its_own_outcome<D: Client>() {
    let stage = Stage::<D>::new(&[A, DIVIDES, SLEEPS, B]).await;
    scope(async {
        let (first, rest) = (Box::pin(stage.all(&[DIVIDES, A])), Box::pin(stage.all(&[SLEEPS, B])));
        let cutting = first.inspect(|_| stage.proxy.cut_all());
        let (first, rest) = join(cutting, rest).await;
        assert_eq!([outline(&first), outline(&rest)], ["22012 a", "OutcomeUnknown OutcomeUnknown"]);
        assert_eq!(stage.it(C).await.unwrap(), "c");
    })
    .await;
}

async fn answers_that_came_before_the_end_of_the_session_count<D: Client>() {
    const ENDS: &str =
        "SELECT (knob = 1 AND pg_terminate_backend(pg_backend_pid()))::text AS it FROM knobs";
    let stage = Stage::<D>::new(&[A, DIVIDES, B, ENDS, C]).await;
    let results = scope(stage.all(&[DIVIDES, A, B, ENDS, C])).await;
    assert_eq!(outline(&results), "22012 a b OutcomeUnknown OutcomeUnknown");
    assert_eq!(stage.log(), "ab");
}

async fn none_runs_behind_a_reset_that_has_failed<D: Client>() {
    let stage = Stage::<D>::with(&[], HIDDEN, |it| it).await;
    for is_in_transaction in [false, true] {
        let all = || async {
            let (a, b, c) = tokio::join!(stage.it(A), stage.it(B), stage.it(C));
            Ok::<_, Told>(outline(&[a, b, c]))
        };
        scope(all()).await.unwrap();
        psql(&stage.url, "DELETE FROM log");
        D::batch(&stage.db, SABOTAGE).await.unwrap();
        let logins = stage.proxy.accepted();
        let results = match is_in_transaction {
            true => stage.db.transaction_with().run_once(all()).await,
            false => scope(all()).await,
        };
        assert_eq!((results.unwrap(), stage.log()), ("a b c".into(), "abc".into()));
        assert_eq!(stage.proxy.accepted(), logins + 1);
    }
}

async fn a_flight_that_is_dropped_whole_gives_its_connection_back<D: Client>() {
    let stage = Stage::<D>::new(&[SLEEPS, READ]).await;
    tokio::select! {
        results = scope(stage.all(&[READ, SLEEPS, SLEEPS, READ, SLEEPS])) => panic!("{results:?}"),
        () = until(&stage.url, IS_ASLEEP) => {}
    }
    assert_eq!(stage.it(READ).await.unwrap(), "one");
    assert_eq!(psql(&stage.url, &format!("SELECT {IS_ASLEEP}")), "f");
    assert_eq!(stage.db.status().leaks, 0);
}

async fn only_a_commit_that_missed_its_standby_is_in_doubt<D: Client>() {
    let stage = Stage::<D>::new(&[READ, A]).await;
    psql(&stage.url, "ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    psql(&stage.url, "SELECT pg_reload_conf()");
    until(&stage.url, "current_setting('synchronous_standby_names') <> ''").await;
    let waits = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    let cancel = async {
        until(&stage.url, &format!("count(*) = 1 {waits}")).await;
        psql(&stage.url, &format!("SELECT pg_cancel_backend(pid) {waits}"));
    };
    let (results, ()) = join(scope(stage.all(&[READ, A, READ])), cancel).await;
    assert_eq!(outline(&results), "one OutcomeUnknown one");
}
