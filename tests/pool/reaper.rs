//! Taking back what its owner did not give back.

use crate::support::*;
use futures::poll;
use scopepool::{Conn, Report, ReportKind};
use std::mem::forget;
use std::sync::OnceLock;

/// Asserts that there was one report since the last look, and returns it.
#[track_caller]
fn assert_reported(reports: &Log<Report>, kind: ReportKind, site: &str, revoked: bool) -> Report {
    let [report] = reports.take().try_into().unwrap();
    assert_eq!((report.kind, &*line_of(report.holder.site), report.revoked), (kind, site, revoked));
    assert_says(&report, &[site]);
    report
}

#[tokio::test(start_paused = true)]
async fn a_handle_in_a_static_is_revoked_when_its_scope_ends() {
    static KEPT: OnceLock<Conn<Fake>> = OnceLock::new();
    let (db, reports) = reporting(builder(1));
    let pool = db.clone();
    let task = tokio::spawn(scope(async move {
        let (_, first_use) = (pool.query().await, here());
        let (_, kept_at) = (KEPT.set(pool.conn().await.unwrap()), here());
        (first_use, kept_at)
    }));
    let id = task.id();
    let (first_use, kept_at) = task.await.unwrap();
    let report = assert_reported(&reports, ReportKind::HandleLeaked, &first_use, true);
    assert_eq!((report.taken_at.map(line_of), report.holder.task), (Some(kept_at), Some(id)));

    let next_owner = db.conn().await.unwrap();
    assert_fails(KEPT.get().unwrap().query().await, ErrorKind::Revoked);
    assert_fails(KEPT.get().unwrap().lock().await, ErrorKind::Revoked);
    assert_eq!((next_owner.query().await.unwrap(), db.status().leaks), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_forgotten_guard_is_cut_after_the_grace() {
    let (db, reports) = reporting(builder(1));
    let (site, locked_at) = scope(async {
        let (conn, site) = (db.conn().await.unwrap(), here());
        let ((), locked_at) = (forget(conn.lock().await.unwrap()), here());
        (site, locked_at)
    })
    .await;
    let ended = Instant::now();
    let report = assert_reported(&reports, ReportKind::GuardLeaked, &site, true);
    assert_eq!(report.taken_at.map(line_of), Some(locked_at));
    assert_eq!(db.query().await.unwrap(), 1);
    assert_eq!(db.driver().times_of(Call::Cut), [ended + secs(1)]);
}

#[tokio::test(start_paused = true)]
async fn a_late_guard_is_reused_within_the_grace_and_closed_after_it() {
    for (delay, next_id) in [(millis(900), 0), (millis(1100), 1)] {
        let db = pool_of(1);
        let mut owner = scopepool::Scope::new();
        let conn = owner.lend().run(db.conn()).await.unwrap();
        let guard = conn.lock().await.unwrap();
        drop(owner);
        sleep(delay).await;
        drop(guard);
        assert_eq!(db.query().await.unwrap(), next_id);
        assert_eq!((db.driver().open_connections(), db.status().size), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_cannot_be_cut_is_written_off() {
    let db = pool_of(1);
    db.driver().script().has_no_remote = true;
    let (conn, site) = (db.conn().await.unwrap(), here());
    forget(conn.lock().await.unwrap());
    drop(conn);
    assert_eq!(db.query().await.unwrap(), 1);
    assert_eq!((db.status().written_off, db.status().size), (1, 1));
    assert_eq!(line_of(db.snapshot().written_off[0].site), site);
    db.close().await;
}

#[tokio::test(start_paused = true)]
async fn a_written_off_connection_that_comes_back_is_closed_and_never_counted() {
    let db = pool_of(1);
    db.driver().script().has_no_remote = true;
    let mut owner = scopepool::Scope::new();
    let conn = owner.lend().run(db.conn()).await.unwrap();
    let guard = conn.lock().await.unwrap();
    drop(owner);
    assert_eq!((db.query().await.unwrap(), db.status().written_off), (1, 1));

    // A close that lasts leaves time to see it counted.
    db.driver().script().never_answers = Some(Call::Close);
    drop(guard);
    for _ in 0..100 {
        assert_eq!(db.status().size, 1, "{}", db.status());
        assert_eq!(db.query().await.unwrap(), 1);
        sleep(millis(100)).await;
    }
    assert_eq!((db.driver().count(Call::Close), db.driver().open_connections()), (1, 1));
    assert_eq!(db.status().written_off, 0);
}

#[tokio::test(start_paused = true)]
async fn a_handle_that_outlives_a_watched_task_is_reclaimed() {
    for is_spawned_by_us in [true, false] {
        let (db, reports) = reporting(builder(1));
        let pool = db.clone();
        let leak = async move { (pool.conn().await.unwrap(), here()) };
        let task = if is_spawned_by_us {
            scopepool::spawn(leak)
        } else {
            let task = tokio::spawn(leak);
            scopepool::watch(&task);
            task
        };
        let (stale, site) = task.await.unwrap();
        sleep(secs(1)).await;
        assert_reported(&reports, ReportKind::TaskFinished, &site, true);
        assert_eq!(db.query().await.unwrap(), 0);
        assert_says(&assert_fails(stale.query().await, ErrorKind::Revoked), &["has finished"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_a_finished_task_never_dropped_is_reclaimed() {
    for (locks, next_id) in [(false, 0), (true, 1)] {
        let (db, reports) = reporting(builder(1));
        let (pool, sites) = (db.clone(), Log::default());
        let sink = sites.clone();
        let mut stuck = Box::pin(scope(async move {
            let (conn, ()) = (pool.conn().await.unwrap(), sink.push(here()));
            let _guard = if locks { conn.lock().await.ok() } else { None };
            std::future::pending::<()>().await
        }));
        let task = scopepool::spawn(async move {
            assert!(tokio::time::timeout(millis(10), &mut stuck).await.is_err());
            forget(stuck);
        });
        task.await.unwrap();
        assert_eq!(db.query().await.unwrap(), next_id);
        assert_reported(&reports, ReportKind::TaskFinished, &sites.take()[0], true);
    }
}

#[tokio::test(start_paused = true)]
async fn a_leak_is_still_found_after_many_other_spawns() {
    let db = pool_of(1);
    let pool = db.clone();
    scopepool::spawn(async move { forget(pool.conn().await) }).await.unwrap();
    for _ in 0..2000 {
        scopepool::spawn(async {}).await.unwrap();
    }
    assert_eq!(db.status().leaks, 0);
    assert_eq!(db.query().await.unwrap(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_leak_that_replaces_its_lost_connection_after_many_other_spawns_is_reclaimed() {
    let (db, reports) = reporting(builder(1));
    let pool = db.clone();
    let task = scopepool::spawn(async move {
        let (conn, site) = (pool.conn().await.unwrap(), here());
        pool.driver().kill_silently();
        assert_fails(conn.query().await, ErrorKind::OutcomeUnknown);
        (conn, site)
    });
    let (stale, site) = task.await.unwrap();
    // The more that other tests hold, the more spawns it takes until finished tasks are pruned.
    for _ in 0..20_000 {
        scopepool::spawn(async {}).await.unwrap();
    }
    assert_eq!(stale.query().await.unwrap(), 1);
    sleep(secs(1)).await;
    assert_eq!(db.status().in_use, 0);
    assert_reported(&reports, ReportKind::TaskFinished, &site, true);
    assert_says(&assert_fails(stale.query().await, ErrorKind::Revoked), &["has finished"]);
}

#[tokio::test(start_paused = true)]
async fn a_guests_late_checkout_for_a_leaked_scope_is_reclaimed() {
    for has_moved in [false, true] {
        let (db, reports) = reporting(builder(1));
        let mut owner = scopepool::Scope::new();
        let early_loan = has_moved.then(|| owner.lend());
        let task = scopepool::spawn(async move {
            let loan = owner.lend();
            forget(owner);
            early_loan.unwrap_or(loan)
        });
        let loan = task.await.unwrap();
        for _ in 0..20_000 {
            scopepool::spawn(async {}).await.unwrap();
        }
        let (checkout, site) = (db.conn(), here());
        drop(loan.run(checkout).await.unwrap());
        assert_eq!(db.query().await.unwrap(), 0);
        assert_reported(&reports, ReportKind::TaskFinished, &site, true);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unused_plain_handle_is_revoked_only_once_others_wait() {
    let (db, reports) = reporting(builder(1).report_hold_after(None));
    let (conn, site) = (db.conn().await.unwrap(), here());
    sleep(secs(100)).await;
    conn.query().await.unwrap();
    sleep(secs(24)).await;
    assert_fails(db.query().await, ErrorKind::Busy);
    assert_eq!(db.query().await.unwrap(), 0);
    assert_reported(&reports, ReportKind::Unused, &site, true);
    assert_says(&assert_fails(conn.query().await, ErrorKind::Revoked), &["lay unused"]);
}

#[tokio::test(start_paused = true)]
async fn an_unused_session_with_state_is_revoked_only_by_a_setting() {
    for revokes in [false, true] {
        let (db, reports) =
            reporting(builder(1).report_hold_after(None).revoke_unused_sessions(revokes));
        let (leader, site) = (db.conn().await.unwrap(), here());
        leader.set("advisory lock").await.unwrap();
        sleep(secs(31)).await;
        assert_eq!(db.query().await.is_ok(), revokes);
        assert_reported(&reports, ReportKind::Unused, &site, revokes);
        assert_eq!(leader.query().await.is_err(), revokes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_is_not_claimed_passes_on_and_its_waiter_stays_first() {
    let db = pool_of(1);
    let held = db.conn().await.unwrap();
    let mut stalled = Box::pin(db.conn());
    assert!(poll!(&mut stalled).is_pending());
    drop(held);
    let granted = Instant::now();
    let second = db.conn().await.unwrap();
    assert!(granted.elapsed() <= secs(1));

    let third = tokio::spawn(db.query());
    settle().await;
    assert!(poll!(&mut stalled).is_pending());
    drop(second);
    let _first = stalled.await.unwrap();
    settle().await;
    assert!(!third.is_finished());
}

#[tokio::test(start_paused = true)]
async fn a_long_hold_is_reported_once_and_left_alone() {
    let (db, reports) = reporting(builder(1));
    scope(async {
        let (_, site) = (db.query().await, here());
        sleep(secs(29)).await;
        assert!(reports.take().is_empty());
        assert_fails(scopepool::isolated(db.query()).await, ErrorKind::Busy);
        sleep(secs(300)).await;
        let report = assert_reported(&reports, ReportKind::LongHold, &site, false);
        assert!((secs(30)..secs(31)).contains(&report.holder.age));
        assert_eq!((db.query().await.unwrap(), db.status().leaks), (0, 0));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn max_hold_revokes_a_live_scope() {
    let (db, reports) = reporting(builder(1).max_hold(secs(10)));
    scope(async {
        let (_, site) = (db.query().await, here());
        sleep(millis(9990)).await;
        db.query().await.unwrap();
        sleep(secs(1)).await;
        assert_reported(&reports, ReportKind::LongHold, &site, true);
        assert_says(&assert_fails(db.query().await, ErrorKind::Revoked), &["max_hold"]);
        assert_eq!(db.status().in_use, 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_report_hook_that_panics_does_not_stop_the_reaper() {
    let db = builder(1).on_report(|_| std::panic::resume_unwind(Box::new(()))).build().unwrap();
    for _ in 0..2 {
        scope(async { forget(db.conn().await.unwrap()) }).await;
        let pool = db.clone();
        scopepool::spawn(async move { forget(pool.conn().await.unwrap()) }).await.unwrap();
    }
    assert_eq!((db.query().await.unwrap(), db.status().leaks), (0, 4));
}

/// Its sessions take five seconds to apply.
struct SlowToDeclare;

impl scopepool::Driver for SlowToDeclare {
    type Connection = ();
    type Error = Failure;

    async fn connect(&self) -> Result<(), Failure> {
        Ok(())
    }
}

impl scopepool::driver::Sessions for SlowToDeclare {
    async fn apply_session(
        &self,
        (): &mut (),
        _: &scopepool::Session,
        _: scopepool::driver::Effect,
    ) -> Result<(), Failure> {
        sleep(secs(5)).await;
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_statement_whose_connection_is_revoked_while_it_is_readied_does_not_run() {
    let pool = Pool::builder(SlowToDeclare).max_hold(secs(1)).build().unwrap();
    let session = scopepool::Session::new().role("tenant");
    let statement = pool.with_session(session, pool.run(async |()| Ok(())));
    assert_fails(scope(statement).await, ErrorKind::Revoked);
}
