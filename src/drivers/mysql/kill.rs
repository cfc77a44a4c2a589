//! Stopping a statement or a session from a second connection.
//!
//! KILL takes an id, which means somebody else on another node, or on the same node after a
//! restart. So it is sent only on a connection that has shown it reached the same run of the same
//! server.

use super::error::{Cause, MySqlError};
use super::session::{column, select};
use super::target::Target;
use crate::BoxError;
use crate::driver::{BoxFuture, Remote};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Opts, OptsBuilder};
use std::sync::atomic::{AtomicBool, Ordering};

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
        }))
    }

    async fn kill(&self, what: &str) -> Result<(), MySqlError> {
        // The password may have been rotated, but only the same user may kill without a privilege.
        let current = self.target.current_opts().await.ok();
        let opts = current.filter(|opts| opts.user() == self.login.user());
        let opts: Opts = OptsBuilder::from_opts(opts.unwrap_or_else(|| self.login.clone()))
            .db_name(None::<String>)
            .into();
        // Kept open, so that a balancer which picks the least busy node moves on to the next.
        let mut elsewhere = Vec::new();
        for _ in 0..ATTEMPTS {
            let mut side = Conn::new(opts.clone()).await?;
            if identify(&mut side).await?.as_ref() != Some(&self.server) {
                elsewhere.push(side);
                continue;
            }
            return match side.query_drop(format!("KILL {what} {}", self.id)).await {
                Err(mysql_async::Error::Server(error)) if error.code == NO_SUCH_THREAD => Ok(()),
                result => Ok(result?),
            };
        }
        Err(Cause::NodeNotReached.into())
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
        Box::pin(async { Ok(self.kill("QUERY").await?) })
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if !self.is_cut.swap(true, Ordering::Relaxed)
                && let Err(error) = self.kill("CONNECTION").await
            {
                tracing::debug!(%error, id = self.id, "could not end a MySQL session");
            }
        })
    }
}
