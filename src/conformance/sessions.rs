//! The checks that every driver must pass.

use super::Probes;
use super::stage::{DEADLINE, Stage, Stop, ensure};
use crate::{Error, ErrorKind, Pool, isolated, scope};
use futures::future::try_join;
use std::time::Duration;

/// Long enough for an ordinary statement on a busy machine.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn a_scope_has_one_connection<P: Probes>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop> {
    scope(async {
        let (left, right) = try_join(stage.session(), stage.session()).await?;
        let _held = stage.pool.conn().await?;
        let nested = scope(stage.session()).await?;
        ensure(left == right && left == nested, "one scope saw several sessions")
    })
    .await
}

pub(super) async fn scopes_do_not_share<P: Probes>(stage: &Stage<'_, P>) -> Result<(), Stop> {
    stage.pool.resize(2)?;
    scope(async {
        let own = stage.session().await?;
        ensure(isolated(stage.session()).await? != own, "two scopes saw one session")
    })
    .await
}

pub(super) async fn a_connection_is_reused<P: Probes>(stage: &Stage<'_, P>) -> Result<(), Stop> {
    let first = scope(stage.session()).await?;
    ensure(scope(stage.session()).await? == first, "the next owner got a new session")
}

pub(super) async fn the_next_owner_gets_a_clean_session<P: Probes>(
    Stage { probes, pool, .. }: &Stage<'_, P>,
) -> Result<(), Stop> {
    // Twice, since a reset may break the one after it.
    for _ in 0..2 {
        let conn = pool.conn().await?;
        probes.leave_state(&conn).await?;
        ensure(probes.has_state(&conn).await?, "has_state does not see what leave_state left")?;
        drop(conn);
        let has_state = probes.has_state(&pool.conn().await?).await?;
        ensure(!has_state, "the next owner saw the last one's state")?;
    }
    Ok(())
}

pub(super) async fn an_abandoned_statement_stops<P: Probes>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop> {
    let session = stage.abandon_statement(&stage.pool.conn().await?).await?;
    // At once, so that a cancel which is still on its way would hit one of these.
    for _ in 0..20 {
        stage.session().await?;
    }
    stage.until_running_is(false, &session).await
}

pub(super) async fn a_timed_out_statement_fails_and_stops<P: Probes>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop> {
    let (probes, observer) = (stage.probes, stage.outside.conn().await?);
    let hasty = Pool::builder(probes.driver()).statement_timeout(STATEMENT_TIMEOUT);
    let hasty = hasty.checkout_timeout(DEADLINE).build()?;
    let conn = hasty.conn().await?;
    let session = probes.session(&conn).await?;
    let error = probes.run_slowly(&conn).await.err().ok_or("it reported success")?;
    let says_stopped =
        error.downcast_ref::<Error>().is_some_and(|it| it.kind() == ErrorKind::StatementTimeout);
    let is_running = probes.is_running(&observer, &session).await?;
    ensure(!(says_stopped && is_running), "it was reported as stopped, and runs on")?;
    drop((conn, observer));
    stage.until_running_is(false, &session).await
}

pub(super) async fn a_killed_connection_is_replaced<P: Probes>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop> {
    let killed = scope(async {
        let session = stage.session().await?;
        stage.kill(&session).await?;
        ensure(stage.session().await.is_err(), "a statement ran on a killed connection")?;
        Ok::<_, Stop>(session)
    })
    .await?;
    ensure(stage.session().await? != killed, "the next owner got the killed session")
}

pub(super) async fn a_lost_session_is_not_silent<P: Probes>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop> {
    let (probes, conn) = (stage.probes, stage.pool.conn().await?);
    let session = probes.session(&conn).await?;
    probes.leave_state(&conn).await?;
    stage.kill(&session).await?;
    for _ in 0..3 {
        ensure(probes.session(&conn).await.is_err(), "the owner went on without its state")?;
    }
    Ok(())
}

pub(super) async fn a_leaked_handle_is_revoked<P: Probes>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop> {
    let leaked = scope(async { stage.pool.conn().await }).await?;
    stage.session().await?;
    let is_revoked = leaked.lock().await.is_err_and(|error| error.kind() == ErrorKind::Revoked);
    ensure(is_revoked, "the handle still locks")?;
    ensure(stage.probes.session(&leaked).await.is_err(), "the handle still runs statements")
}

pub(super) async fn a_leaked_guard_is_reclaimed<P: Probes>(
    stage: &Stage<'_, P>,
) -> Result<(), Stop> {
    let mut kept = None;
    let (session, _guard) = scope(async {
        let conn = kept.insert(stage.pool.conn().await?);
        Ok::<_, Stop>((stage.probes.session(conn).await?, conn.lock().await?))
    })
    .await?;
    ensure(stage.session().await? != session, "the next owner shares the guard's session")?;
    ensure(stage.pool.status().leaks > 0, "the leak was not counted")
}
