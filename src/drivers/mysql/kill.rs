//! Stopping a statement or a session from a second connection.
//!
//! KILL takes an id, which means somebody else on another node, or on the same node after a
//! restart. So it is sent only on a connection that has shown it reached the same run of the same
//! server.

use super::error::{Cause, MySqlError};
use super::inquiry::Inquirer;
use super::session::{column, select};
use super::side_connection::SideTurn;
use super::target::Target;
use crate::BoxError;
use crate::driver::{Activity, BoxFuture, Remote, Side};
use crate::drivers::sql::Dialect;
use crate::drivers::sql::latest::Latest;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// `UUID_SHORT` holds the server's id and the second it started. The tail of `UUID` is its hardware
/// address and a number that it drew at random. If either moves on, the worst is a KILL not sent.
const IDENTIFY: &str = "SELECT CONNECTION_ID(), \
                        CONCAT_WS('/', @@hostname, @@port, UUID_SHORT() >> 24, RIGHT(UUID(), 17))";
/// How many connections to open in search of the right node.
const ATTEMPTS: usize = 8;
const NO_SUCH_THREAD: u16 = 1094;

pub(super) struct Killer {
    target: Target,
    /// What the session itself logged in with.
    login: Opts,
    server: String,
    id: u32,
    is_cut: AtomicBool,
    is_resetting: AtomicBool,
    /// Several statements are running outside a transaction. `KILL QUERY` ends only one of them, and
    /// if that one takes it as success, as `SLEEP` does, the rest run and commit.
    pub(super) is_in_batch: AtomicBool,
    pub(super) latest: Latest,
    /// The size of that statement, with its values.
    pub(super) request_size: AtomicU64,
    pub(super) in_transaction: AtomicBool,
}

impl Killer {
    pub(super) async fn for_session(
        raw: &mut Conn,
        target: &Target,
    ) -> Result<Option<Self>, MySqlError> {
        Ok(identify(raw).await?.map(|server| Self {
            target: target.clone(),
            login: raw.opts().clone(),
            server,
            id: raw.id(),
            is_cut: AtomicBool::new(false),
            is_resetting: AtomicBool::new(false),
            is_in_batch: AtomicBool::new(false),
            latest: Latest::default(),
            request_size: AtomicU64::new(0),
            in_transaction: AtomicBool::new(false),
        }))
    }

    pub(super) fn is_cut(&self) -> bool {
        self.is_cut.load(Ordering::Acquire)
    }

    /// Ignores cancels until the guard is dropped. The pool takes a slow reset for one that is stuck
    /// behind a statement.
    pub(super) fn ignore_cancels(self: Arc<Self>) -> impl Send {
        self.is_resetting.store(true, Ordering::Release);
        scopeguard::guard(self, |killer| killer.is_resetting.store(false, Ordering::Release))
    }

    /// A side connection to the session's own server.
    async fn reach(&self) -> Result<Inquirer, MySqlError> {
        let mut turn = self.target.side.turn().await;
        if let Some(mut side) = turn.inherit()
            && side.opts().user() == self.login.user()
            && identify(&mut side).await.is_ok_and(|server| server.as_ref() == Some(&self.server))
        {
            return Ok(Inquirer { side, turn });
        }
        // The password may have been rotated, but only the same user may kill without a privilege.
        let current = self.target.current_opts().await.ok();
        let opts = current.filter(|opts| opts.user() == self.login.user());
        let opts: Opts = OptsBuilder::from_opts(opts.unwrap_or_else(|| self.login.clone()))
            .db_name(None::<String>)
            .into();
        // Kept open, so that a balancer which picks the least busy node moves on to the next.
        let mut elsewhere = Vec::new();
        for _ in 0..ATTEMPTS {
            let mut side = self.target.connect(opts.clone()).await?;
            if identify(&mut side).await?.as_ref() == Some(&self.server) {
                return Ok(Inquirer { side, turn });
            }
            elsewhere.push(side);
        }
        Err(Cause::NodeNotReached.into())
    }

    async fn kill(&self) -> Result<(), MySqlError> {
        let Inquirer { mut side, turn } = self.reach().await?;
        self.is_cut.fetch_or(self.is_in_batch.load(Ordering::Acquire), Ordering::AcqRel);
        let what = if self.is_cut() { "CONNECTION" } else { "QUERY" };
        match side.query_drop(format!("KILL {what} {}", self.id)).await {
            Err(mysql_async::Error::Server(error)) if error.code == NO_SUCH_THREAD => {}
            result => result?,
        }
        leave(turn, side).await;
        Ok(())
    }
}

/// The turn lasts until the side connection is closed, or left to the next.
pub(super) async fn leave(mut turn: SideTurn<Conn>, side: Conn) {
    if let Some(side) = turn.pass_on(side) {
        drop(side.disconnect().await);
    }
}

/// Names this run of this server, if it can be told apart from others.
async fn identify(raw: &mut Conn) -> Result<Option<String>, MySqlError> {
    match select(raw, IDENTIFY).await {
        // The ids differ behind a proxy that shares the server's sessions among its clients.
        Ok(row) => Ok(column(&row, 1).filter(|_| column(&row, 0) == Some(raw.id()))),
        // A server that only speaks the protocol may lack these functions.
        Err(error) if error.is_refusal() => Ok(None),
        Err(error) => Err(error),
    }
}

impl Remote for Killer {
    /// The server marks the session before it answers, and an idle session drops the mark.
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        let is_wanted = !self.is_resetting.load(Ordering::Acquire);
        Box::pin(async move { if is_wanted { Ok(self.kill().await?) } else { Ok(()) } })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if !self.is_cut.swap(true, Ordering::AcqRel)
                && let Err(error) = self.kill().await
            {
                tracing::debug!(%error, id = self.id, "could not end a MySQL session");
            }
        })
    }

    /// mysql_async shows nothing of its socket, so the traffic is unknown.
    fn activity(&self) -> Activity {
        Activity {
            in_flight: self.request_size.load(Ordering::Relaxed),
            in_transaction: self.in_transaction.load(Ordering::Relaxed).then_some(true),
            backend: Some(self.id.into()),
            server: BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.server),
            ..Activity::default()
        }
    }

    fn statement(&self) -> Option<String> {
        self.latest.show(Dialect::MySql)
    }

    fn open_side(&self) -> BoxFuture<'_, Result<Box<dyn Side>, BoxError>> {
        Box::pin(async { Ok(Box::new(self.reach().await?) as _) })
    }
}
