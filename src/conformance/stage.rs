//! What each check runs on.

use super::Probes;
use crate::{BoxError, Conn, Pool};
use futures::future::{Either, select};
use std::pin::pin;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// Generous for a busy machine, and well short of the minute that a slow statement takes.
pub(super) const DEADLINE: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Why a check did not pass.
#[derive(Debug)]
pub(super) enum Stop {
    Failed(BoxError),
    Skipped,
}

impl<E: Into<BoxError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub(super) fn ensure(holds: bool, otherwise: &str) -> Result<(), Stop> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

pub(super) struct Stage<'a, P: Probes> {
    pub(super) probes: &'a P,
    /// It has one connection, so that each owner gets what the last one left.
    pub(super) pool: Pool<P::Driver>,
    /// Another pool, to look at the server from outside.
    pub(super) outside: Pool<P::Driver>,
}

pub(super) async fn play<P: Probes>(
    probes: &P,
    check: impl AsyncFnOnce(&Stage<'_, P>) -> Result<(), Stop>,
) -> Result<(), Stop> {
    let pool = || {
        let builder = Pool::builder(probes.driver()).max_size(1).checkout_timeout(DEADLINE);
        builder.guard_grace(Duration::from_millis(50)).build()
    };
    let stage = Stage { probes, pool: pool()?, outside: pool()? };
    let result = timeout(DEADLINE, Box::pin(check(&stage))).await;
    result.map_err(|_| format!("it did not finish within {DEADLINE:?}"))??;
    let closing = futures::future::join(stage.pool.close(), stage.outside.close());
    ensure(timeout(DEADLINE, closing).await.is_ok(), "the pool did not close")
}

impl<P: Probes> Stage<'_, P> {
    /// The session of the current scope, or else of the next owner.
    pub(super) async fn session(&self) -> Result<String, Stop> {
        Ok(self.probes.session(&self.pool.conn().await?).await?)
    }

    /// Drops a slow statement once the server is seen to run it. Returns its session.
    pub(super) async fn abandon_statement(&self, conn: &Conn<P::Driver>) -> Result<String, Stop> {
        let session = self.probes.session(conn).await?;
        let slow = pin!(self.probes.run_slowly(conn));
        match select(slow, pin!(self.until_running_is(true, &session))).await {
            Either::Left((ended, _)) => Err(format!("run_slowly ended early: {ended:?}"))?,
            Either::Right((seen, _)) => seen?,
        }
        Ok(session)
    }

    pub(super) async fn until_running_is(&self, wanted: bool, session: &str) -> Result<(), Stop> {
        let observer = self.outside.conn().await?;
        while self.probes.is_running(&observer, session).await? != wanted {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    pub(super) async fn kill(&self, session: &str) -> Result<(), Stop> {
        let is_gone = self.probes.kill(&self.outside.conn().await?, session).await?;
        if is_gone { Ok(()) } else { Err(Stop::Skipped) }
    }
}
