//! A connection that is never used while it is out of step with its server.

use super::ending::{self, Sent};
use super::error::{Cause, MySqlError};
use super::galera;
use super::kill::Killer;
use super::session::{Baseline, SetUp, column, select, status_has};
use super::target::Target;
use crate::driver::{Effect, Remote, Usage};
use crate::drivers::declared::{Declared, ROLE};
use crate::drivers::sql::Reading;
use futures::FutureExt;
use mysql_async::consts::StatusFlags;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Statement};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

/// One MySQL or MariaDB connection. It dereferences to a [`mysql_async::Conn`].
///
/// mysql_async's futures are not cancel-safe: after one is dropped, the next would read its reply.
/// So dropping one that has begun ends the connection. Later calls on it fail, and the pool stops
/// the statement and opens another. The check is made at each dereference, so do not go on using a
/// `&mut mysql_async::Conn` that you kept from before the drop.
pub struct MySqlConnection {
    raw: Conn,
    pub(super) baseline: Baseline,
    /// `None` behind a proxy that hides the session's id.
    pub(super) killer: Option<Arc<Killer>>,
    /// Has no parameters. See [`hang_up`](Self::hang_up).
    trip_wire: Statement,
    custody: Custody,
    /// The id of the latest statement that the driver's own methods have prepared.
    newest_statement: u32,
    /// How often a name in a cached statement may have changed its meaning since the cache was empty.
    pub(super) name_changes: u64,
    /// One of the pool's transactions has begun, and is not known to have been rolled back.
    pub(super) in_pools_transaction: bool,
    /// A statement in it that may be DDL has been sent, and its end has not been seen.
    pub(super) may_have_committed: bool,
    pub(super) sent: Sent,
    /// The call under way commits nothing.
    pub(super) only_reads: bool,
    /// The size of the largest row or request that the driver's own methods have carried.
    pub(super) largest_message: usize,
    pub(super) declared: Declared,
    /// Something other than a plain statement has run since the last reset in a sandbox.
    pub(super) may_have_state: bool,
    last_used: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Custody {
    /// The driver has seen every request answered.
    Driver,
    /// Other code has had the raw connection since then.
    Borrower,
    /// That code left a request unanswered.
    Spoiled,
}

impl MySqlConnection {
    pub(super) async fn open(target: &Target) -> Result<Self, MySqlError> {
        let mut raw = target.connect(target.current_opts().await?).await?;
        // Not last, since mysql_async mistakes the reply to a prepare for the session's status.
        let trip_wire = raw.prep("DO 0").await?;
        let killer = Killer::for_session(&mut raw, target).await?.map(Arc::new);
        let baseline = Baseline::establish(&mut raw, &target.set_up).await?;
        Ok(Self {
            raw,
            baseline,
            killer,
            newest_statement: trip_wire.id(),
            trip_wire,
            custody: Custody::Driver,
            name_changes: 0,
            in_pools_transaction: false,
            may_have_committed: false,
            sent: Sent::at_login(),
            only_reads: false,
            largest_message: 0,
            declared: Declared::default(),
            may_have_state: false,
            last_used: Instant::now(),
        })
    }

    pub(super) fn is_unusable(&self) -> bool {
        self.custody == Custody::Spoiled
            || self.raw.is_disconnected()
            || self.killer.as_ref().is_some_and(|killer| killer.is_cut())
    }

    pub(super) fn in_transaction(&self) -> Option<bool> {
        status_has(&self.raw, StatusFlags::SERVER_STATUS_IN_TRANS)
            .filter(|_| self.custody == Custody::Driver)
    }

    /// Makes sure that the next reply will belong to the next request.
    pub(super) async fn reclaim(&mut self) -> Result<(), MySqlError> {
        if self.is_unusable() {
            return Err(Cause::OutOfStep.into());
        }
        if self.custody == Custody::Driver {
            return Ok(());
        }
        // mysql_async forgets a dropped request once it sends another, so only an echo can tell.
        self.custody = Custody::Spoiled;
        let token = fastrand::u64(..);
        let echo = select(&mut self.raw, &format!("SELECT {token}")).await?;
        if column(&echo, 0) != Some(token) {
            return Err(Cause::OutOfStep.into());
        }
        (self.custody, self.may_have_state) = (Custody::Driver, true);
        self.name_changes += 1;
        Ok(())
    }

    /// Runs the driver's own requests. The pool drives them to their end, or closes the connection.
    pub(super) async fn exchange<T, E: Into<MySqlError>>(
        &mut self,
        requests: impl AsyncFnOnce(&mut Conn) -> Result<T, E>,
    ) -> Result<T, MySqlError> {
        self.reclaim().await?;
        let idle = self.last_used.elapsed();
        let result = requests(&mut self.raw).await;
        self.last_used = Instant::now();
        let mut error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error.into(),
        };
        if let Some(limit) = self.baseline.transaction_timeout
            && self.in_pools_transaction
            && idle >= limit
        {
            error = error.after_idling(limit);
        }
        if !self.raw.is_disconnected() {
            // Neither an error nor a prepare says whether the transaction is still open. This does.
            drop(self.raw.ping().await);
        }
        Err(error)
    }

    /// Runs a user's statements, which may end the pool's transaction in ways that no text shows.
    pub(super) async fn statement<T>(
        &mut self,
        reading: Reading,
        requests: impl AsyncFnOnce(&mut Conn) -> mysql_async::Result<T>,
    ) -> Result<T, MySqlError> {
        self.reclaim().await?;
        self.only_reads = reading.only_reads;
        self.may_have_state |= reading.effect != Effect::Plain;
        self.set_in_batch(reading.is_batch && !reading.only_reads && !self.in_pools_transaction);
        self.may_have_committed = reading.is_opaque && self.in_pools_transaction;
        let result = self.exchange(requests).await;
        self.may_have_committed &= self.in_transaction().is_none() || self.is_unusable();
        self.set_in_batch(false);
        self.name_changes += u64::from(reading.changes_names);
        if self.in_pools_transaction && self.in_transaction() == Some(false) {
            let may_commit = reading.effect != Effect::Plain || reading.is_opaque;
            match &result {
                Err(error) if error.is_deadlock() || !may_commit => {
                    self.in_pools_transaction = false
                }
                _ => self.explain_ending().await?,
            }
        }
        result
    }

    /// Counts a statement unless it came from the cache. The server numbers them in order.
    pub(super) fn count_prepared(&mut self, id: u32) {
        if id > self.newest_statement {
            self.newest_statement = id;
            self.sent.prepares += 1;
        }
    }

    pub(super) async fn batch(&mut self, sql: &str, reading: Reading) -> Result<(), MySqlError> {
        self.largest_message = self.largest_message.max(sql.len());
        self.statement(reading, async |raw| raw.query_drop(sql).await).await
    }

    fn set_in_batch(&self, is_in_batch: bool) {
        self.killer
            .iter()
            .for_each(|killer| killer.is_in_batch.store(is_in_batch, Ordering::Release));
    }

    /// Fails unless the pool's transaction, which the server no longer has, was rolled back.
    pub(super) async fn explain_ending(&mut self) -> Result<(), MySqlError> {
        if self.in_pools_transaction
            && !matches!(ending::was_rolled_back(&mut self.raw, self.sent).await, Ok(true))
        {
            return Err(Cause::CommittedEarly.into());
        }
        self.in_pools_transaction = false;
        Ok(())
    }

    pub(super) async fn run_text(&mut self, sql: &str) -> Result<(), MySqlError> {
        self.exchange(async |raw| raw.query_drop(sql).await).await
    }

    pub(super) async fn reset_session(
        &mut self,
        set_up: &SetUp,
        usage: Usage,
    ) -> Result<(), MySqlError> {
        self.reclaim().await?;
        self.in_pools_transaction = false;
        // Under a plain owner, any other statement is the `on_connect` hook's.
        let has_foreign_statements =
            |now: Sent| now.prepares != self.sent.prepares && !usage.is_plain();
        let has_role = std::mem::take(&mut self.declared).has_replaced(ROLE);
        match self.baseline.restore(&mut self.raw, set_up, usage, has_role).await? {
            None => (self.name_changes, self.sent) = Default::default(),
            // They stay in mysql_async's cache, with the meaning that they had then.
            Some(undone) if undone.changed_settings && has_foreign_statements(undone.sent) => {
                return Err(Cause::CannotReset(galera::ONLY_A_LOGIN).into());
            }
            Some(undone) => {
                self.sent = undone.sent;
                self.name_changes += u64::from(undone.changed_settings);
            }
        }
        Ok(())
    }

    pub(super) async fn quit(mut self) {
        if self.custody != Custody::Driver && self.is_unusable() {
            self.hang_up();
            // A busy server does not notice the closed socket until its statement ends.
            if let Some(killer) = &self.killer {
                killer.cut().await;
            }
        }
        // It fails only if the connection is already gone.
        drop(self.raw.disconnect().await);
    }

    /// Closes the socket through `&mut`. mysql_async has no call for that, but does it at once, and
    /// sends no request, when a statement is given the wrong number of parameters.
    fn hang_up(&mut self) {
        self.custody = Custody::Spoiled;
        drop(self.raw.exec_drop(&self.trip_wire, (0,)).now_or_never());
    }
}

impl Deref for MySqlConnection {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        &self.raw
    }
}

impl DerefMut for MySqlConnection {
    fn deref_mut(&mut self) -> &mut Conn {
        if self.is_unusable() {
            self.hang_up();
        } else {
            (self.custody, self.last_used) = (Custody::Borrower, Instant::now());
        }
        &mut self.raw
    }
}

/// By hand, because that of `Conn` shows the password.
impl fmt::Debug for MySqlConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MySqlConnection").field("id", &self.raw.id()).finish_non_exhaustive()
    }
}
