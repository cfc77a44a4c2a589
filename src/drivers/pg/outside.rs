//! Reaching a lent connection from outside: cancelling, cutting, and asking its server about it.

use super::dial::{CancelRequest, Dialled, Target, alongside};
use super::engine::login;
use super::rules::ISOLATE;
use super::wire::SharedWire;
use crate::BoxError;
use crate::driver::{Activity, BoxFuture, Finding, Remote, Side};
use crate::drivers::credentials::CredentialsHook;
use tokio::task::AbortHandle;
use tokio_postgres::SimpleQueryMessage;

#[derive(Clone)]
pub(super) struct Outside {
    pub(super) cancel: CancelRequest,
    pub(super) wire: SharedWire,
    pub(super) task: AbortHandle,
}

impl Outside {
    pub(super) async fn cancel(&self) -> Result<(), BoxError> {
        // The pool takes a slow reset for one that is stuck behind a statement.
        let is_wanted = !self.wire.lock().is_resetting;
        if is_wanted { Ok(self.cancel.send().await?) } else { Ok(()) }
    }
}

/// With what it takes to log in beside the connection.
pub(super) struct Watched {
    pub(super) outside: Outside,
    pub(super) target: Target,
    pub(super) credentials: Option<CredentialsHook>,
}

impl Remote for Watched {
    fn cancel(&self) -> BoxFuture<'_, Result<(), BoxError>> {
        Box::pin(self.outside.cancel())
    }

    fn cut(&self) -> BoxFuture<'_, ()> {
        self.outside.task.abort();
        // A busy backend does not notice the closed socket until its statement ends.
        Box::pin(async { drop(self.outside.cancel.send().await) })
    }

    fn activity(&self) -> Activity {
        self.outside.wire.lock().activity()
    }

    fn statement(&self) -> Option<String> {
        self.outside.wire.lock().statement()
    }

    fn open_side(&self) -> BoxFuture<'_, Result<Box<dyn Side>, BoxError>> {
        Box::pin(async {
            let login = login(self.credentials.as_ref()).await?;
            let mut side = Inquirer(self.target.dial_beside(&self.outside.cancel, login).await?);
            let server = side.0.wire.lock().pulse.server;
            if server != self.outside.wire.lock().pulse.server {
                Box::new(side).close(Vec::new()).await;
                return Err("the address now leads to another server".into());
            }
            // A role that the login has chosen would not see the sessions of its own user.
            let is_listed = "SET ROLE NONE; SELECT count(wait_event IS NULL) FROM pg_catalog.pg_stat_activity \
                             WHERE pid = pg_catalog.pg_backend_pid()";
            match side.ask(is_listed).await?.as_deref() {
                Some("1") => Ok(Box::new(side) as _),
                _ => Err("the server does not list its sessions".into()),
            }
        })
    }
}

struct Inquirer(Dialled);

impl Inquirer {
    /// The first column of the last row.
    async fn ask(&mut self, sql: &str) -> Result<Option<String>, BoxError> {
        let Dialled { client, connection, notices, .. } = &mut self.0;
        let sql = format!("{ISOLATE}; {sql}");
        let answer = alongside(connection, notices, client.simple_query(&sql)).await?;
        Ok(answer.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok()?.map(str::to_owned),
            _ => None,
        }))
    }
}

impl Side for Inquirer {
    fn find(&mut self, backend: u64) -> BoxFuture<'_, Result<Finding, BoxError>> {
        // Another user's wait is hidden, but not its blockers.
        let sql = format!(
            "SELECT CASE WHEN wait_event IN ('ClientRead', 'ClientWrite') THEN 'idle' \
                 WHEN wait_event_type = 'Lock' OR backend_start IS NULL \
                     THEN pg_catalog.array_to_string(pg_catalog.pg_blocking_pids(pid), ' ') \
                 ELSE '' END \
             FROM pg_catalog.pg_stat_activity WHERE pid = {backend}"
        );
        Box::pin(async move {
            Ok(match self.ask(&sql).await?.as_deref() {
                None | Some("idle") => Finding::Idle,
                Some("") => Finding::Working,
                Some(pids) => {
                    Finding::Blocked(pids.split(' ').map(str::parse).collect::<Result<_, _>>()?)
                }
            })
        })
    }

    fn close(mut self: Box<Self>, lost: Vec<u64>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            if !lost.is_empty() {
                // The conditions keep a process id that has been used again from being hit.
                let sql = format!(
                    "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity \
                     WHERE pid = ANY (ARRAY{lost:?}) AND usename = session_user \
                     AND datname = pg_catalog.current_database() \
                     AND backend_start < pg_catalog.clock_timestamp() - interval '2 s'"
                );
                drop(self.ask(&sql).await);
            }
            let Dialled { client, connection, .. } = self.0;
            drop(client);
            // The server counts it until it has closed its end.
            drop(connection.await);
        })
    }
}
