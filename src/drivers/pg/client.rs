//! What a client library adds to the engine, and the calls that the engine makes through it.

use super::Engine;
use super::error::{Cause, PostgresError};
use super::io::Io;
use super::rules::FIND_PREPARED;
use crate::driver::{Step, Usage};

/// The connection of one of the three libraries. No other crate can name this trait.
#[expect(private_interfaces, reason = "it is public only as the bound of a public type")]
pub trait Client: Sized + Send + 'static {
    /// The driver's name, for `Debug`.
    const NAME: &str;
    /// The library's own settings.
    type Options: Clone + Send + Sync;
    /// A [`PostgresError`] that converts from the library's.
    type Error: std::error::Error + Send + Sync + 'static;

    fn wrap(error: PostgresError) -> Self::Error;

    fn cause(error: &Self::Error) -> &PostgresError;

    fn open(engine: &Engine<Self>) -> impl Future<Output = Result<Self, PostgresError>> + Send;

    fn io(&self) -> &Io;

    fn io_mut(&mut self) -> &mut Io;

    /// Drops the library's part, which has the task say goodbye.
    fn into_io(self) -> Io;

    /// Sends a simple query, and ignores its rows.
    fn batch(&mut self, sql: &str) -> impl Future<Output = Result<(), PostgresError>> + Send;

    /// Runs a query that selects one column of texts.
    fn texts(
        &mut self,
        sql: &str,
    ) -> impl Future<Output = Result<Vec<String>, PostgresError>> + Send;

    /// Runs a query that selects one `BIGINT`, or no row.
    fn integer(
        &mut self,
        sql: &str,
    ) -> impl Future<Output = Result<Option<i64>, PostgresError>> + Send;

    /// Has the library send what it has queued, and read what it has left unread.
    fn catch_up(&mut self) -> impl Future<Output = Result<(), PostgresError>> + Send {
        async { Ok(()) }
    }

    /// Fits the library's caches to the session, and tells it of the pool's transaction. Its own
    /// `begin` then makes a savepoint, and cannot commit the pool's.
    fn prepare_for_lock(&mut self) -> impl Future<Output = Result<(), PostgresError>> + Send {
        async { Ok(()) }
    }

    /// Whether the library counts other transactions than it was told of.
    fn has_own_transaction(&mut self) -> bool {
        false
    }

    /// Has the library count none, and sends nothing to the server.
    fn forget_transactions(&mut self) {}

    /// The session is about to be reset.
    fn forget_owner(&mut self) {}

    /// Learns from a call's error. It may give a better one in its place.
    fn review(&mut self, _: &PostgresError) -> Option<PostgresError> {
        None
    }
}

/// Waits until the server has answered all that was asked.
pub(super) async fn settle(client: &mut impl Client) -> Result<(), PostgresError> {
    client.catch_up().await?;
    if client.io_mut().settle().await { Ok(()) } else { client.batch("").await }
}

pub(super) fn defer_step(client: &mut impl Client, step: Step) -> bool {
    let is_deferred = step == Step::Flush
        || (check_nesting(client, step).is_ok() && client.io_mut().defer_step(step));
    if is_deferred {
        follow(client, step);
    }
    is_deferred
}

pub(super) async fn step(client: &mut impl Client, step: Step) -> Result<(), PostgresError> {
    client.io_mut().seen.note_step(step);
    settle(client).await?;
    let nesting = check_nesting(client, step);
    // For Verify the server's word comes first, since it may tell of a commit.
    let is_due = (nesting.is_ok() || step == Step::Verify) && client.io_mut().take_step(step)?;
    nesting?;
    follow(client, step);
    if !is_due {
        return Ok(());
    }
    if step == Step::ResetSession {
        forget_owner(client);
    }
    let result = client.batch(&client.io().sql(step)).await;
    if result.is_err() && client.io().has_skipped_commit(step) {
        client.batch("ROLLBACK").await?;
    }
    result?;
    // The `on_connect` hook gets the connection next, inside the sandbox's transaction.
    if step == Step::ResetSession { client.prepare_for_lock().await } else { Ok(()) }
}

/// Fails if one of the library's own transactions is in the way. One that was leaked or cancelled
/// has done half of its work, which must not be kept.
fn check_nesting(client: &mut impl Client, step: Step) -> Result<(), PostgresError> {
    match step {
        Step::Rollback | Step::RollbackTo { .. } => Ok(()),
        _ if !client.has_own_transaction() => Ok(()),
        Step::Begin { .. } => Err(Cause::RawTransactionOpen.into()),
        _ => Err(Cause::Unbalanced.into()),
    }
}

fn follow(client: &mut impl Client, step: Step) {
    if matches!(step, Step::Commit | Step::Rollback | Step::RollbackTo { .. }) {
        client.forget_transactions();
    }
}

pub(super) fn forget_owner(client: &mut impl Client) {
    client.io_mut().seen.note_reset();
    client.forget_transactions();
    client.forget_owner();
}

pub(super) async fn reset(client: &mut impl Client, usage: Usage) -> Result<(), PostgresError> {
    settle(client).await?;
    let may_have_prepared = client.io().wire.lock().may_have_prepared(usage);
    forget_owner(client);
    let sql = client.io_mut().reset_sql();
    if !sql.is_empty() {
        client.batch(&sql).await?;
    }
    if !may_have_prepared {
        return Ok(());
    }
    let found = client.texts(FIND_PREPARED).await?;
    // The library hides statements of its own, which have then gone too.
    if client.io().wire.lock().has_script() && !found.iter().any(String::is_empty) {
        return Err(Cause::Deallocated.into());
    }
    let deallocate = found.concat();
    if deallocate.is_empty() { Ok(()) } else { client.batch(&deallocate).await }
}
