//! Asking a server what one of its sessions is doing, for the watchdog.

use super::error::MySqlError;
use super::kill::leave;
use super::session::column;
use super::side_connection::SideTurn;
use crate::BoxError;
use crate::driver::{BoxFuture, Finding, Side};
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Row};

/// Each selects the sessions that block another, whose id follows. A server has only some of these
/// tables, and shows them only to an account with the privilege.
const BLOCKERS: [&str; 3] = [
    "SELECT holder.trx_mysql_thread_id FROM information_schema.innodb_lock_waits AS waits \
     JOIN information_schema.innodb_trx AS holder ON holder.trx_id = waits.blocking_trx_id \
     JOIN information_schema.innodb_trx AS waiter ON waiter.trx_id = waits.requesting_trx_id \
     WHERE waiter.trx_mysql_thread_id =",
    "SELECT holder.trx_mysql_thread_id FROM performance_schema.data_lock_waits AS waits \
     JOIN information_schema.innodb_trx AS holder ON holder.trx_id = waits.blocking_engine_transaction_id \
     JOIN information_schema.innodb_trx AS waiter ON waiter.trx_id = waits.requesting_engine_transaction_id \
     WHERE waiter.trx_mysql_thread_id =",
    "SELECT holder.processlist_id FROM performance_schema.metadata_locks AS wanted \
     JOIN performance_schema.metadata_locks AS held ON held.object_type = wanted.object_type \
         AND held.object_schema <=> wanted.object_schema AND held.object_name = wanted.object_name \
         AND held.owner_thread_id <> wanted.owner_thread_id \
     JOIN performance_schema.threads AS holder ON holder.thread_id = held.owner_thread_id \
     JOIN performance_schema.threads AS waiter ON waiter.thread_id = wanted.owner_thread_id \
     WHERE wanted.lock_status = 'PENDING' AND wanted.lock_type = 'EXCLUSIVE' AND held.lock_status = 'GRANTED' \
     AND waiter.processlist_id =",
];

pub(super) struct Inquirer {
    pub(super) side: Conn,
    pub(super) turn: SideTurn<Conn>,
}

impl Inquirer {
    async fn look(&mut self, id: u64) -> Result<Finding, MySqlError> {
        let sql = format!(
            "SELECT command, state FROM information_schema.processlist WHERE id = {id} LIMIT 1"
        );
        let row: Option<Row> = self.side.query_first(sql).await?;
        let Some([command, state]) =
            row.map(|row| [0, 1].map(|at| column::<String>(&row, at).unwrap_or_default()))
        else {
            return Ok(Finding::Idle);
        };
        if command == "Sleep" || matches!(&*state, "Writing to net" | "Sending to client") {
            return Ok(Finding::Idle);
        }
        let mut blockers = Vec::new();
        for question in BLOCKERS {
            match self
                .side
                .query::<Row, _>(format!("{question} {id} LIMIT 1000"))
                .await
                .map_err(MySqlError::from)
            {
                Ok(rows) => blockers.extend(rows.iter().filter_map(|row| column::<u64>(row, 0))),
                Err(error) if error.is_refusal() => {}
                Err(error) => return Err(error),
            }
        }
        let is_blocked = !blockers.is_empty()
            || state == "User lock"
            || (state.starts_with("Waiting for") && state.ends_with("lock"));
        Ok(if is_blocked { Finding::Blocked(blockers) } else { Finding::Working })
    }
}

impl Side for Inquirer {
    fn find(&mut self, backend: u64) -> BoxFuture<'_, Result<Finding, BoxError>> {
        Box::pin(async move { Ok(self.look(backend).await?) })
    }

    /// A cut ends the session on the server.
    fn close(self: Box<Self>, _: Vec<u64>) -> BoxFuture<'static, ()> {
        Box::pin(leave(self.turn, self.side))
    }
}
