//! A connection that is never used while it is out of step with its server.

use super::catalog::{Catalog, Reach};
use super::ending::{COUNTS, Counts};
use super::error::{Cause, MySqlError};
use super::galera;
use super::kill::Killer;
use super::session::{Baseline, SetUp, column, select, status_has};
use super::target::Target;
use super::transaction::Open;
use crate::Session;
use crate::driver::{Effect, Remote, Usage, Writes};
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
    pub(super) open: Option<Open>,
    /// The server's counts when they were last read or zeroed, plus the pool's own steps since.
    pub(super) counts: Counts,
    /// Other code may have begun or ended a transaction since then.
    pub(super) are_counts_stale: bool,
    /// How many statements the driver has prepared since the server last zeroed its counts.
    prepares: u64,
    pub(super) catalog: Arc<Catalog>,
    pub(super) owner: Owner,
    /// The call under way commits nothing.
    pub(super) only_reads: bool,
    /// The size of the largest row or request that the driver's own methods have carried.
    pub(super) largest_message: usize,
    pub(super) declared: Declared,
    /// Something other than a plain statement has run since the last reset in a sandbox.
    pub(super) may_have_state: bool,
    /// Its open transaction is a sandboxed pool's, and no owner's.
    pub(super) is_sandbox: bool,
    /// When the latest call began.
    pub(super) called_at: Instant,
}

/// What the present owner's statements have left for its next ones.
#[derive(Default)]
pub(super) struct Owner {
    has_run: bool,
    /// The server has been seen to have a last insert id.
    has_id: bool,
    /// A query of the driver's has replaced the counts and the warnings of the owner's last.
    pub(super) has_lost_diagnostics: bool,
    /// It has used a statement method, as the pool's hooks do not.
    pub(super) has_called: bool,
    /// It has sent a SET TRANSACTION that no transaction is known to have used up.
    pub(super) has_set_next_mode: bool,
    /// It has chosen, with USE, a database in which a rollback might not undo a write.
    keeps_writes: bool,
    /// The declared session that the server was last given.
    pub(super) applied: Session,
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
        // First, so that they show whether the server has run `init_connect`.
        let at_login = match Counts::read(&mut raw, COUNTS).await.map_err(MySqlError::from) {
            Err(error) if error.is_refusal() => Counts::default(),
            counts => counts?,
        };
        // Not last, since mysql_async mistakes the reply to a prepare for the session's status.
        let trip_wire = raw.prep("DO 0").await?;
        let killer = Killer::for_session(&mut raw, target).await?.map(Arc::new);
        let baseline = Baseline::establish(&mut raw, &target.set_up, &at_login).await?;
        target.catalog.refresh(&mut raw, baseline.database.as_deref()).await?;
        Ok(Self {
            raw,
            baseline,
            killer,
            newest_statement: trip_wire.id(),
            trip_wire,
            custody: Custody::Driver,
            name_changes: 0,
            open: None,
            counts: at_login,
            are_counts_stale: true,
            prepares: 1,
            catalog: target.catalog.clone(),
            owner: Owner::default(),
            only_reads: false,
            largest_message: 0,
            declared: Declared::default(),
            may_have_state: false,
            is_sandbox: false,
            called_at: Instant::now(),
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
        let (token, is_in_doubt) = (fastrand::u64(1..), self.is_in_doubt());
        let echo = format!("SELECT 'echo', {token} LIMIT 1");
        let sql = if is_in_doubt { self.questions(&echo) } else { echo };
        let answer = Counts::read(&mut self.raw, &sql).await?;
        if answer.get("echo") != token {
            return Err(Cause::OutOfStep.into());
        }
        self.custody = Custody::Driver;
        self.may_have_state = true;
        self.are_counts_stale = true;
        self.owner.has_lost_diagnostics = true;
        self.name_changes += 1;
        if is_in_doubt { self.judge(answer) } else { Ok(()) }
    }

    /// Runs the driver's own requests. The pool drives them to their end, or closes the connection.
    pub(super) async fn exchange<T, E: Into<MySqlError>>(
        &mut self,
        requests: impl AsyncFnOnce(&mut Conn) -> Result<T, E>,
    ) -> Result<T, MySqlError> {
        self.reclaim().await?;
        // The server's clock started as it answered the last call, which a busy client reads late.
        let idle = self.called_at.elapsed();
        self.called_at = Instant::now();
        let result = requests(&mut self.raw).await;
        let mut error = match result {
            Ok(value) => return Ok(value),
            Err(error) => error.into(),
        };
        if let Some(limit) = self.baseline.transaction_timeout
            && self.open.is_some()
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
        (reading, reach): (Reading, Reach),
        requests: impl AsyncFnOnce(&mut Conn) -> mysql_async::Result<T>,
    ) -> Result<T, MySqlError> {
        // The driver's questions would replace what it reads, so they wait for the next call.
        if reading.reads_counts {
            self.reclaim().await?
        } else {
            self.settle().await?
        }
        if let Some(open) = &mut self.open {
            if open.read_only_savepoint.is_some() && reading.access == Writes::Yes {
                return Err(Cause::WriteInReadOnly.into());
            }
            open.is_in_doubt |= reading.is_opaque;
            open.may_keep_writes |=
                !reading.only_reads && (reach.keeps_writes || self.owner.keeps_writes);
        }
        self.owner.keeps_writes |=
            reach.keeps_writes && reading.changes_names && reading.effect == Effect::Session;
        self.owner.has_set_next_mode =
            reading.shapes_next_transaction.unwrap_or(self.owner.has_set_next_mode);
        self.only_reads = reading.only_reads;
        self.may_have_state |= reading.effect != Effect::Plain || reach.leaves_state;
        self.are_counts_stale |= reading.is_opaque
            || reading.changes_names
            || reading.effect == Effect::TransactionControl;
        self.owner.has_run = true;
        self.owner.has_lost_diagnostics = false;
        self.set_in_batch(reading.is_batch && !reading.only_reads && self.open.is_none());
        let result = self.exchange(requests).await;
        self.set_in_batch(false);
        if let Some(killer) = &self.killer {
            // The pool knows of its own, and ends those by other calls.
            let is_raw = self.open.is_none() && self.in_transaction() == Some(true);
            killer.in_transaction.store(is_raw, Ordering::Relaxed);
        }
        // The type of a variable, and many settings, are fixed in a statement as it is prepared.
        self.name_changes += u64::from(reading.effect > Effect::Local || reading.changes_names);
        if reading.effect == Effect::TransactionControl && reading.changes_names {
            self.catalog.note_change();
        }
        if self.open.is_some() && !self.is_unusable() && self.in_transaction() == Some(false) {
            let called_at = self.called_at;
            self.explain_ending(reading, result.as_ref().err()).await?;
            self.called_at = called_at;
        }
        result
    }

    /// Fails unless the pool's transaction, which the server no longer has, was rolled back in full.
    async fn explain_ending(
        &mut self,
        reading: Reading,
        error: Option<&MySqlError>,
    ) -> Result<(), MySqlError> {
        let may_commit =
            reading.effect != Effect::Plain && !error.is_some_and(MySqlError::is_deadlock);
        if let Some(open) = &mut self.open {
            open.is_in_doubt |= may_commit || error.is_none();
        }
        if self.is_in_doubt() { self.settle().await } else { self.check_rollback().await }
    }

    /// Whether the driver has replaced the counts and the warnings of the owner's last statement, or
    /// is about to.
    pub(super) fn has_lost_diagnostics(&self) -> bool {
        self.owner.has_run && (self.owner.has_lost_diagnostics || self.custody != Custody::Driver)
    }

    /// Whether nothing on this connection has left the id or the counts that a statement reads.
    pub(super) async fn lacks_state(&mut self, reading: Reading) -> Result<bool, MySqlError> {
        if reading.reads_counts {
            // A question would replace them.
            let lacks_id =
                reading.reads_id && !self.owner.has_id && self.last_insert_id().is_none();
            return Ok(!self.owner.has_run || lacks_id);
        }
        if !self.owner.has_id {
            let id = self
                .exchange(async |raw| select(raw, "SELECT LAST_INSERT_ID() <> 0").await)
                .await?;
            self.owner.has_id = column(&id, 0) == Some(1);
        }
        Ok(!self.owner.has_id)
    }

    /// Counts a statement unless it came from the cache. The server numbers them in order.
    pub(super) fn count_prepared(&mut self, id: u32) {
        if id > self.newest_statement {
            self.newest_statement = id;
            self.prepares += 1;
        }
    }

    pub(super) async fn batch(
        &mut self,
        sql: &str,
        known: (Reading, Reach),
    ) -> Result<(), MySqlError> {
        self.largest_message = self.largest_message.max(sql.len());
        self.note_request(sql, sql.len());
        self.statement(known, async |raw| raw.query_drop(sql).await).await
    }

    /// For the watchdog and a snapshot. An empty text says that none is known.
    pub(super) fn note_request(&self, sql: &str, size: usize) {
        if let Some(killer) = &self.killer {
            killer.latest.note(sql);
            killer.request_size.store(size as u64, Ordering::Relaxed);
            killer.in_transaction.store(false, Ordering::Relaxed);
        }
    }

    fn set_in_batch(&self, is_in_batch: bool) {
        self.killer
            .iter()
            .for_each(|killer| killer.is_in_batch.store(is_in_batch, Ordering::Release));
    }

    pub(super) async fn reset_session(
        &mut self,
        set_up: &SetUp,
        usage: Usage,
    ) -> Result<(), MySqlError> {
        self.open = None;
        self.reclaim().await?;
        let _resetting = self.killer.clone().map(Killer::ignore_cancels);
        let has_role = std::mem::take(&mut self.declared).has_replaced(ROLE);
        match self.baseline.restore(&mut self.raw, set_up, usage, has_role).await? {
            None => (self.name_changes, self.prepares, self.counts) = Default::default(),
            Some(undone) => {
                let prepares = undone.counts.get("Com_stmt_prepare");
                // Under a plain owner, any other statement is the `on_connect` hook's. They stay in
                // mysql_async's cache, with the meaning that they had then.
                if undone.changed_settings && prepares != self.prepares && !usage.is_plain() {
                    return Err(Cause::CannotReset(galera::ONLY_A_LOGIN).into());
                }
                self.prepares = prepares;
                self.counts = undone.counts;
                self.name_changes += u64::from(undone.changed_settings);
            }
        }
        self.are_counts_stale = !set_up.is_empty() || self.baseline.init_connect.is_some();
        self.owner = Owner::default();
        self.read_catalog().await
    }

    /// Reads what is missing of the catalog, or old.
    pub(super) async fn read_catalog(&mut self) -> Result<(), MySqlError> {
        if !self.catalog.is_due() {
            return Ok(());
        }
        let (catalog, home) = (self.catalog.clone(), self.baseline.database.clone());
        self.exchange(async |raw| catalog.refresh(raw, home.as_deref()).await).await
    }

    /// The same, unless that could disturb the owner, or its session could change the answer.
    pub(super) async fn read_catalog_if_unused(&mut self) -> Result<(), MySqlError> {
        let has_role = self.owner.applied.get(ROLE).is_some();
        if self.owner.has_called || has_role || !self.catalog.is_due() {
            return Ok(());
        }
        self.reclaim().await?;
        let is_free = self.is_sandbox || self.in_transaction() == Some(false);
        if is_free { self.read_catalog().await } else { Ok(()) }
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
            self.custody = Custody::Borrower;
            self.note_request("", 0);
            self.called_at = Instant::now();
            self.owner.has_run = true;
            if let Some(open) = &mut self.open {
                let keeps_writes = self.owner.keeps_writes || !self.catalog.all_roll_back();
                open.is_in_doubt = true;
                open.may_keep_writes = open.may_keep_writes || keeps_writes;
            }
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
