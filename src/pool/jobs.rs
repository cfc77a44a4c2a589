//! Connecting, checking, resetting, closing and cutting, each in a task and under a deadline.

use super::effects::Job;
use super::link::{Life, Link, Session};
use super::meter::{Stopwatch, Timing};
use super::shared::Shared;
use super::slots::Stamp;
use super::state::Condition;
use super::stop::stop;
use super::waiters::Place;
use crate::driver::{Driver, Fault, Remote};
use crate::error::{Error, ErrorKind};
use crate::rt;
use crate::shield::{bounded, shielded};
use crate::time::TICK;
use futures::FutureExt;
use futures::future::{Either, select};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

/// The share of `max_lifetime` over which connections that opened together are retired.
const LIFETIME_JITTER: f64 = 0.1;
/// A reset that takes this long after a `lock()` is taken to be stuck behind a statement.
const STUCK_AFTER: Duration = Duration::from_millis(200);

/// A job's duty to report back. If its task is dropped or panics, the slot is freed.
struct Duty<D: Driver> {
    shared: Arc<Shared<D>>,
    stamp: Stamp,
    owes: Owes,
}

enum Owes {
    Connect,
    Slot,
    Nothing,
}

impl<D: Driver> Drop for Duty<D> {
    fn drop(&mut self) {
        match self.owes {
            // As a failure, so that a runtime that drops every job does not make the pool spin.
            Owes::Connect => self.shared.update_now(|it| it.connect_failed(self.stamp, None, 0.0)),
            Owes::Slot => self.shared.detach(self.stamp),
            Owes::Nothing => {}
        }
    }
}

pub(super) fn start<D: Driver>(shared: &Arc<Shared<D>>, stamp: Stamp, job: Job<D>) {
    let owes = if matches!(job, Job::Connect) { Owes::Connect } else { Owes::Slot };
    let duty = Duty { shared: shared.clone(), stamp, owes };
    let executor = &shared.executor;
    match job {
        Job::Connect => executor.spawn(duty.connect()),
        Job::Check(link) => executor.spawn(duty.check(link)),
        Job::Reset(link) => executor.spawn(duty.reset(link)),
        // As at the end of `main`, where a thread started for this might never get to run.
        Job::Close(link)
            if !rt::is_in_runtime() && !link.session.unsettled && shared.lock().is_abandoned =>
        {
            shielded(|| drop(link));
        }
        Job::Close(link) => executor.spawn(duty.close(link)),
        Job::Cut(remote) => executor.spawn(async move { duty.cut(Some(&*remote)).await }),
    }
}

impl<D: Driver> Duty<D> {
    async fn connect(mut self) {
        let (shared, stamp) = (self.shared.clone(), self.stamp);
        let started = Stopwatch::start();
        let limit = shared.config.connect_timeout;
        let attempt = rt::timeout(limit, AssertUnwindSafe(open(&shared, stamp)).catch_unwind());
        let failure = |words: String| Err(Error::new(ErrorKind::Unreachable, words));
        let result = match select(pin!(attempt), pin!(shared.closed())).await {
            Either::Left((Ok(Ok(result)), _)) => result,
            Either::Left((Ok(Err(panic)), _)) => {
                // tokio's own says so if the runtime has no I/O.
                let words = panic.downcast_ref::<String>().map(String::as_str);
                let words = words.or(panic.downcast_ref().copied()).unwrap_or("no message");
                failure(format!("the driver or the on_connect hook panicked: {words}"))
            }
            Either::Left((Err(_), _)) => {
                failure(format!("no answer within connect_timeout ({limit:?})"))
            }
            Either::Right(_) => return,
        };
        self.owes = Owes::Nothing;
        let jitter = fastrand::f64();
        match result {
            Ok(link) => {
                let lifetime = shared.config.max_lifetime;
                let lifetime = lifetime.map(|it| it - it.mul_f64(LIFETIME_JITTER * jitter));
                shared.update_now(|state| state.connected(link, lifetime));
                shared.events.meter.time(Timing::Create, &started);
            }
            Err(error) => {
                shared.update_now(|state| state.connect_failed(stamp, Some(&error), jitter));
                shared.events.connect_failed(&error);
            }
        }
    }

    async fn check(self, mut link: Box<Link<D>>) {
        let shared = &self.shared;
        let ping = async { shared.driver.ping(&mut link.connection).await.is_ok() };
        let answer = bounded(shared.config.ping_timeout, ping).await;
        link.session.unsettled = answer.is_none();
        if answer != Some(true) {
            shared.lost_server(&link);
        }
        let shared = shared.clone();
        self.finish(link, answer == Some(true));
        shared.refresh_gauges();
    }

    async fn reset(self, mut link: Box<Link<D>>) {
        let shared = &self.shared;
        let remote = link.remote.clone().filter(|_| link.session.opaque);
        let work = async {
            stop(
                &shared.executor,
                pin!(clean(shared, &mut link)),
                remote.as_deref().map(|remote| || remote.cancel()),
                STUCK_AFTER,
            )
            .await
        };
        let answer = bounded(shared.config.cleanup_timeout, work).await.flatten();
        link.session = Session::default();
        link.session.unsettled = answer.is_none();
        let is_clean = matches!(answer, Some(Ok(())));
        if !is_clean {
            let cause = answer
                .and_then(Result::err)
                .map(|error| shared.driver_error(ErrorKind::Statement, "", error));
            shared.events.reset_failed(cause.as_ref());
        }
        self.finish(link, is_clean);
    }

    async fn close(self, link: Box<Link<D>>) {
        let Link { connection, remote, session, .. } = *link;
        if session.unsettled {
            // An orderly close would wait for the statement that is still running.
            self.cut(remote.as_deref()).await;
        }
        let close = async { self.shared.driver.close(connection).await };
        if bounded(self.shared.config.cleanup_timeout, close).await.is_none() && !session.unsettled
        {
            self.cut(remote.as_deref()).await;
        }
    }

    async fn cut(&self, remote: Option<&dyn Remote>) {
        if let Some(remote) = remote {
            bounded(self.shared.config.ping_timeout, async { remote.cut().await }).await;
        }
    }

    fn finish(mut self, mut link: Box<Link<D>>, is_good: bool) {
        if is_good {
            self.shared.has_answered(&mut link);
        }
        self.owes = Owes::Nothing;
        let condition = if is_good { Condition::Clean } else { Condition::Broken };
        self.shared.update(|state| state.give_back(link, condition));
    }
}

async fn open<D: Driver>(shared: &Shared<D>, stamp: Stamp) -> Result<Box<Link<D>>, Error> {
    let driver = &shared.driver;
    let rejected = format!("pool {:?} cannot connect", shared.config.name);
    let mut connection = driver.connect().await.map_err(|error| match shared.classify(&error) {
        Fault::Rejected => shared.driver_error(ErrorKind::Rejected, &rejected, error),
        _ => shared.driver_error(ErrorKind::Unreachable, "", error),
    })?;
    if let Some(hook) = &shared.hooks.on_connect
        && let Err(error) = hook(&mut connection).await
    {
        let is_passing = matches!(
            shared.classify(&error),
            Fault::Disconnected | Fault::Conflict | Fault::ReadOnly
        ) || driver.is_closed(&connection);
        let kind = if is_passing { ErrorKind::Unreachable } else { ErrorKind::Rejected };
        driver.close(connection).await;
        return Err(shared.driver_error(kind, "the on_connect hook failed", error));
    }
    // Short of the server's own limit, so as not to race it.
    let idle_limit = driver.idle_limit(&connection).map(|limit| (limit - limit / 4).max(TICK));
    let fresh_for = idle_limit.into_iter().chain(shared.config.ping_after).min();
    let fresh_for = fresh_for.unwrap_or(Duration::MAX).into();
    let untried_since = Some(shared.clock.now());
    let life =
        Life { opened: stamp.serial, untried_since, idle_limit, fresh_for, ..Life::default() };
    let link = Link {
        remote: driver.remote(&connection),
        connection,
        stamp,
        session: Session::default(),
        control: None,
        spare: None,
        life,
        place: Place::default(),
        lent: Stopwatch::start(),
    };
    if shared.is_closed(&link) {
        return Err(shared.hung_up(&link));
    }
    Ok(Box::new(link))
}

/// Rolls back what the pool left open, resets the session and sets it up again.
async fn clean<D: Driver>(shared: &Shared<D>, link: &mut Link<D>) -> Result<(), D::Error> {
    link.refresh_depth(&shared.driver);
    if let (Some(step), Some(control)) = (link.session.unwinding_step(0), &link.control) {
        (control.step)(&shared.driver, &mut link.connection, step).await?;
    }
    if !shared.resets(&link.session) {
        return Ok(());
    }
    match &shared.hooks.reset {
        Some(hook) => hook(&mut link.connection).await?,
        None => shared.driver.reset(&mut link.connection, link.session.usage).await?,
    }
    match &shared.hooks.on_connect {
        Some(hook) => hook(&mut link.connection).await,
        None => Ok(()),
    }
}
