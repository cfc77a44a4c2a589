//! Connecting, checking, resetting, closing and cutting, each in a task and under a deadline.

use super::checkin::HUNG_UP;
use super::link::Life;
use super::{Job, Link, Phase, Place, ServerPool, Stamp, State, Stopwatch, Timing, stop};
use crate::base::{Error, ErrorKind, Session, TICK, Time, shielded};
use crate::contract::{Driver, Effect, Fault, Opened, Remote};
use crate::rt;
use crate::server::SessionState;
use futures::FutureExt;
use futures::future::{Either, OptionFuture, select};
use scopeguard::guard;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

/// The share of `max_lifetime` over which connections that opened together are retired.
const LIFETIME_JITTER: f64 = 0.1;
/// A reset that takes this long after a `lock()` is taken to be stuck behind a statement.
const STUCK_AFTER: Duration = Duration::from_millis(200);
/// How long a close may take if the pool has left its socket's runtime, which may never run again.
const STRANDED_FOR: Duration = Duration::from_millis(250);
const CROWDED_OUT: &str =
    "no answer within half of checkout_timeout, and another pool of the group needed the room";

/// `None` if the work panicked or ran out of time. For the pool's own tasks, which have timers.
// Not an `async fn`, which would hold `work` twice.
pub(super) fn bounded<T>(
    limit: Duration,
    work: impl Future<Output = T>,
) -> impl Future<Output = Option<T>> {
    rt::timeout(limit, AssertUnwindSafe(work).catch_unwind()).map(|result| result.ok()?.ok())
}

pub(super) fn start<D: Driver>(pool: &Arc<ServerPool<D>>, stamp: Stamp, job: Job<D>) {
    // However the job ends, even unpolled, this frees a slot that it has not given back.
    let executor = &pool.executor;
    let pool = guard(pool.clone(), move |pool| pool.detach(stamp));
    match job {
        Job::Connect => executor.spawn_upkeep(async move { connect(&pool, stamp).await }),
        Job::Tend(link, Phase::Checking) => {
            executor.spawn_upkeep(async move { check(&pool, link).await })
        }
        Job::Tend(link, Phase::Resetting) => {
            executor.spawn_upkeep(async move { reset(&pool, link).await })
        }
        // As at the end of `main`, where a thread started for this might never get to run.
        Job::Tend(link, _)
            if !rt::is_in_runtime() && !link.session.is_unsettled() && pool.lock().is_abandoned =>
        {
            shielded(|| drop(link));
        }
        Job::Tend(link, _) => executor.spawn_upkeep(async move { close(&pool, link).await }),
        Job::Cut(remote) => executor.spawn_upkeep(async move { cut(&pool, Some(&*remote)).await }),
    }
}

async fn connect<D: Driver>(pool: &Arc<ServerPool<D>>, stamp: Stamp) {
    let started = Stopwatch::now();
    let limit = pool.config.connect_timeout;
    let attempt = rt::timeout(limit, AssertUnwindSafe(open(pool, stamp)).catch_unwind());
    let failure = |words: String| Err(Error::new(ErrorKind::Unreachable, words));
    let closed = pin!(pool.closed());
    let crowded_out = pin!(pool.crowded_out());
    let result = match select(pin!(attempt), select(closed, crowded_out)).await {
        Either::Left((Ok(Ok(result)), _)) => result,
        Either::Left((Ok(Err(panic)), _)) => {
            // tokio's own says so if the runtime has no I/O.
            let words = panic.downcast_ref::<String>().map(String::as_str);
            let words = words.or(panic.downcast_ref().copied()).unwrap_or("no message");
            failure(format!("the driver or the on_connect hook panicked: {words}"))
        }
        Either::Left(_) => failure(format!("no answer within connect_timeout ({limit:?})")),
        Either::Right((Either::Right(_), _)) => failure(CROWDED_OUT.to_owned()),
        Either::Right(_) => return,
    };
    match result {
        Ok(link) => {
            let shorten = |life: Duration| life - life.mul_f64(LIFETIME_JITTER * fastrand::f64());
            let lifetime = pool.config.max_lifetime.map(shorten);
            pool.update_now(|state| state.connected(link, lifetime));
            pool.events.meter.time(Timing::Create, &started);
        }
        Err(error) => {
            let has_none = pool.update_now(|state| {
                state.connect_failed(stamp, &error);
                state.open_connections() == 0
            });
            if has_none && let Some(observer) = &pool.observer {
                observer.refused();
            }
            pool.events.connect_failed(&error);
        }
    }
}

async fn check<D: Driver>(pool: &Arc<ServerPool<D>>, mut link: Box<Link<D>>) {
    let ping = async {
        OptionFuture::from(pool.driver.ping(&mut link.connection)).await.is_none_or(|it| it.is_ok())
    };
    let answer = bounded(pool.config.ping_timeout, ping).await;
    if answer != Some(true) {
        pool.lost_server(&link);
    }
    finish(pool, link, answer);
    pool.refresh_gauges();
}

async fn reset<D: Driver>(pool: &Arc<ServerPool<D>>, mut link: Box<Link<D>>) {
    let remote = link.remote.clone().filter(|_| link.session.has_run_raw_code());
    let cancel = remote.as_deref().map(|remote| || remote.cancel());
    let work = async {
        let cleaned = stop(&pool.executor, pin!(clean(pool, &mut link)), cancel, STUCK_AFTER).await;
        Some(match (cleaned?, &pool.on_connect) {
            (Ok(true), Some(hook)) => hook(&mut link.connection).await,
            (cleaned, _) => cleaned.map(drop),
        })
    };
    let answer = bounded(pool.config.cleanup_timeout, work).await.flatten();
    let is_clean = answer.as_ref().map(Result::is_ok);
    match answer {
        Some(Ok(())) => {}
        Some(Err(error)) => {
            pool.events.reset_failed(pool.driver_error(ErrorKind::Statement, "", error))
        }
        None => pool.events.reset_failed("it did not finish"),
    }
    link.session = SessionState::default();
    finish(pool, link, is_clean);
}

/// `worked` is `None` if the job was not seen to end.
fn finish<D: Driver>(pool: &Arc<ServerPool<D>>, mut link: Box<Link<D>>, worked: Option<bool>) {
    if worked.is_none() {
        link.session.begin_call();
    }
    if worked != Some(true) {
        return pool.discard(link);
    }
    pool.has_answered(&mut link);
    pool.update(|state| state.give_back(link, Phase::Ready));
}

async fn close<D: Driver>(pool: &ServerPool<D>, link: Box<Link<D>>) {
    let Link { connection, remote, session, life, .. } = *link;
    // An orderly close would wait for a statement that is still running.
    cut(pool, remote.as_deref().filter(|_| session.is_unsettled())).await;
    let is_stranded = life.may_stall && !pool.executor.may_stall();
    let limit = if is_stranded { STRANDED_FOR } else { pool.config.cleanup_timeout };
    let closed = bounded(limit, async { pool.driver.close(connection).await });
    if closed.await.is_none() && !session.is_unsettled() && !is_stranded {
        cut(pool, remote.as_deref()).await;
    }
}

pub(super) async fn cut<D: Driver>(pool: &ServerPool<D>, remote: Option<&dyn Remote>) {
    if let Some(remote) = remote {
        bounded(pool.config.ping_timeout, async { remote.cut().await }).await;
    }
}

async fn open<D: Driver>(pool: &Arc<ServerPool<D>>, stamp: Stamp) -> Result<Box<Link<D>>, Error> {
    if let Some(sandbox) = &pool.sandbox {
        sandbox.may_connect()?;
    }
    let driver = &pool.driver;
    let may_stall = pool.executor.may_stall();
    let rejected = format!("pool {:?} cannot connect", pool.config.name);
    let mut connection = driver.connect().await.map_err(|error| match pool.classify(&error) {
        Fault::Rejected => pool.driver_error(ErrorKind::Rejected, &rejected, error),
        _ => pool.driver_error(ErrorKind::Unreachable, "", error),
    })?;
    let login = match &pool.observer {
        Some(observer) => observer.connected(driver, &mut connection).await,
        None => Ok(None),
    };
    let login = login.map_err(|error| pool.driver_error(ErrorKind::Unreachable, "", error))?;
    if let Some(hook) = &pool.on_connect
        && let Err(error) = hook(&mut connection).await
    {
        let fault = pool.classify(&error);
        let is_passing = matches!(fault, Fault::Disconnected | Fault::Conflict | Fault::ReadOnly)
            || driver.is_closed(&connection);
        let kind = if is_passing { ErrorKind::Unreachable } else { ErrorKind::Rejected };
        driver.close(connection).await;
        return Err(pool.driver_error(kind, "the on_connect hook failed", error));
    }
    let has_ping = driver.ping(&mut connection).is_some();
    if !has_ping {
        pool.update(State::note_missing_ping);
    }
    let Opened { remote, idle_limit } = driver.opened(&connection);
    // Short of the server's own limit, so as not to race it.
    let idle_limit = idle_limit.map(|limit| (limit - limit / 4).max(TICK));
    let fresh_for = idle_limit.into_iter().chain(pool.config.ping_after.filter(|_| has_ping)).min();
    let fresh_for = Time(0).after(fresh_for).0;
    let untried_since = Some(pool.clock.now());
    let life = Life {
        opened: stamp.serial,
        may_stall,
        untried_since,
        idle_limit,
        fresh_for,
        ..Life::default()
    };
    let link = Link {
        remote,
        connection,
        stamp,
        login,
        reached: None,
        writers: Vec::new(),
        session: SessionState::default(),
        needs_flush: false,
        has_declared: false,
        is_in_flight: false,
        spare: None,
        marks: None,
        life,
        place: Place::default(),
        has_waited: false,
        lent: Stopwatch::now(),
    };
    if pool.is_closed(&link) {
        return Err(pool.loss_error(&link, ErrorKind::Unreachable, HUNG_UP));
    }
    let mut link = Box::new(link);
    if let Some(sandbox) = &pool.sandbox {
        sandbox.open(pool, &mut link).await?;
    }
    Ok(link)
}

/// Rolls back what the pool left open, and resets the session. Says whether it must be set up again.
async fn clean<D: Driver>(pool: &ServerPool<D>, link: &mut Link<D>) -> Result<bool, D::Error> {
    if let Some(sandbox) = &pool.sandbox {
        return sandbox.clean(pool, link).await.map(|()| false);
    }
    link.refresh_depth(pool);
    if let (Some(step), Some(calls)) = (link.session.unwinding_step(0), pool.step_calls.get()) {
        (calls.step)(&pool.driver, &mut link.connection, step).await?;
    }
    if !pool.needs_reset(link) {
        return Ok(false);
    }
    match &pool.reset {
        Some(hook) => {
            // It must not run in a declared session, and its rollback may bring one back.
            undeclare(pool, link, Effect::Unknown).await?;
            hook(&mut link.connection).await?;
            undeclare(pool, link, Effect::Plain).await?;
        }
        None => {
            if let Some(reset) = pool.driver.reset(&mut link.connection, link.session.usage()) {
                reset.await?;
            }
            link.has_declared = false;
        }
    }
    Ok(true)
}

async fn undeclare<D: Driver>(
    pool: &ServerPool<D>,
    link: &mut Link<D>,
    next: Effect,
) -> Result<(), D::Error> {
    if link.has_declared
        && let Some(calls) = pool.history.calls()
    {
        (calls.apply)(&pool.driver, &mut link.connection, &Session::new(), next).await?;
    }
    Ok(())
}
