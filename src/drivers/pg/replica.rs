//! What a connection does in a pool that has replicas.

use super::error::PostgresError;
use super::io::Io;
use super::rules::{FLUSH_LOG, PROGRESS, read_progress};
use super::wire::{OWN, Status};
use crate::driver::{Fault, Progress};
use tokio_postgres::Client;

/// The session stays read-only if its server is promoted. A standby refuses every serializable
/// statement, so that default becomes the strongest level that it has.
const ON_REPLICA: &str = "SELECT pg_catalog.set_config('default_transaction_read_only', 'on', false), \
    CASE WHEN pg_catalog.current_setting('default_transaction_isolation') OPERATOR(pg_catalog.=) 'serializable' \
    THEN pg_catalog.set_config('default_transaction_isolation', 'repeatable read', false) END";

/// Asks a server how far it has come.
pub(super) async fn progress(
    client: &mut impl super::Client,
) -> Result<Option<Progress>, PostgresError> {
    let Some(progress) = read_progress(&super::calls::text(client, PROGRESS).await?) else {
        return Ok(None);
    };
    let Progress { position, sendable, is_standby, .. } = progress;
    let has_stood_still = client.io_mut().flushed.replace(sendable) == Some(sendable);
    // A quiet primary keeps an uncommitted write to itself for up to 15 s, and no replica could reach its position.
    if has_stood_still
        && position > sendable
        && !is_standby
        && client.io().heard.status() == Status::Idle
    {
        match client.batch(&format!("{OWN}{FLUSH_LOG}")).await {
            Err(error) if error.fault(true) != Fault::Other => return Err(error),
            _ => {}
        }
    }
    Ok(Some(progress))
}

impl Io {
    /// Gives a replica's new connection its defaults, and has each reset give them again.
    pub(super) async fn set_up_replica(&mut self, client: &Client) -> Result<(), PostgresError> {
        if self.is_behind_pooler() {
            return Ok(());
        }
        self.reset.push(ON_REPLICA.to_owned());
        let sql = format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {ON_REPLICA}");
        Ok(self.aborting_if_dropped(client.batch_execute(&sql)).await?)
    }

    pub(super) fn watch_for_writes(&self) {
        self.wire.lock().witness.watch();
    }

    pub(super) fn has_written(&self) -> bool {
        self.wire.lock().witness.has_written()
    }
}
