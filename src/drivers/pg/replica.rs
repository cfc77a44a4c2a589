//! What a connection does in a pool that has replicas.

use super::error::PostgresError;
use super::io::Io;
use tokio_postgres::Client;

/// The session stays read-only if its server is promoted. A standby refuses every serializable
/// statement, so that default becomes the strongest level that it has.
const ON_REPLICA: &str = "SELECT pg_catalog.set_config('default_transaction_read_only', 'on', false), \
    CASE WHEN pg_catalog.current_setting('default_transaction_isolation') OPERATOR(pg_catalog.=) 'serializable' \
    THEN pg_catalog.set_config('default_transaction_isolation', 'repeatable read', false) END";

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
