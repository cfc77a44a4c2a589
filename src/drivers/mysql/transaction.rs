//! The steps of a transaction, as MySQL spells them.

use super::connection::MySqlConnection;
use super::error::{Cause, MySqlError};
use super::session::SetUp;
use crate::driver::Step;
use mysql_async::prelude::Queryable;

// In full, so that the server's `completion_type` cannot change what they mean.
const COMMIT: &str = "COMMIT AND NO CHAIN NO RELEASE";
const ROLLBACK: &str = "ROLLBACK AND NO CHAIN NO RELEASE";

pub(super) async fn step(
    connection: &mut MySqlConnection,
    step: Step,
    set_up: &SetUp,
) -> Result<(), MySqlError> {
    connection.reclaim().await?;
    let sql = match (step, connection.in_transaction()) {
        // The server would commit the open one without a word.
        (Step::Begin { .. }, Some(true)) => return Err(Cause::RawTransactionOpen.into()),
        (Step::Begin { isolation, read_only, .. }, _) => {
            let level = isolation.map(|level| format!("SET TRANSACTION ISOLATION LEVEL {level}; "));
            let mode = if read_only { " READ ONLY" } else { "" };
            connection.in_pools_transaction = false;
            connection
                .run_text(&format!("{}START TRANSACTION{mode}", level.unwrap_or_default()))
                .await?;
            connection.sent.begins += 1;
            connection.in_pools_transaction = true;
            return Ok(());
        }
        (Step::Commit, _) => {
            connection.sent.commits += 1;
            let result = connection.run_text(COMMIT).await;
            connection.in_pools_transaction = false;
            return result.map_err(MySqlError::while_committing);
        }
        (Step::ResetSession, _) => return connection.reset_in_transaction(set_up).await,
        (Step::Rollback, _) => return roll_back(connection).await,
        // The server has rolled back more already, which the pool learns from `in_transaction`.
        (Step::RollbackTo { .. }, Some(false)) => return Ok(()),
        (Step::Verify, Some(true)) | (Step::Flush, _) => return Ok(()),
        (Step::Verify, _) => return verify(connection).await,
        // An open transaction cannot be made read-only.
        (Step::Savepoint { depth, .. }, _) => format!("SAVEPOINT scopepool_{depth}"),
        (Step::Release { .. } | Step::RollbackTo { .. }, _) => step.sql(),
    };
    connection.run_text(&sql).await
}

async fn roll_back(connection: &mut MySqlConnection) -> Result<(), MySqlError> {
    connection.in_pools_transaction = false;
    match connection.run_text(ROLLBACK).await {
        // Galera reports a transaction that it has aborted at the next statement, whatever that is.
        Err(_) if !connection.is_unusable() && connection.in_transaction() == Some(false) => Ok(()),
        result => result,
    }
}

async fn verify(connection: &mut MySqlConnection) -> Result<(), MySqlError> {
    connection.exchange(async |raw| raw.ping().await).await?;
    match connection.in_transaction() {
        Some(true) => Ok(()),
        _ => connection.explain_ending().await.and(Err(Cause::TransactionEnded.into())),
    }
}
