//! One connection as the engine sees it: its transaction, its reset and its end, by the server's own word.

use super::canceller::Canceller;
use super::dial::{CancelRequest, Dialled, Versions};
use super::error::{Cause, PostgresError};
use super::outside::Outside;
use super::task::{Mailbox, NoticeHook, Task, announce};
use super::wire::{Heard, OWN, Pooler, SharedWire, Status, Watch, Wire};
use crate::Position;
use crate::driver::{Step, Usage};
use crate::drivers::buffers;
use crate::drivers::pg::rules::{
    COMMITTED_UNSEEN, Generation, ISOLATE, Schema, Seen, ServerError, UNCONFIRMED,
};
use crate::drivers::sql::Reading;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::task::JoinHandle;
use tokio_postgres::Client;

pub(super) struct Io {
    task: JoinHandle<()>,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) wire: SharedWire,
    pub(super) heard: Arc<Heard>,
    /// The statements that reset the session.
    pub(super) reset: Vec<String>,
    pub(super) seen: Seen,
    cancel: CancelRequest,
    /// One of the pool's transactions is open, so any commit is somebody else's.
    pub(super) in_transaction: bool,
    pub(super) schema: Arc<Schema>,
    /// Others have had the client, and may have left requests in its queue.
    is_exposed: AtomicBool,
    /// The catalog is read between this owner and the next, if it is due. The statement methods read
    /// it for themselves, but only that of the pool's primary.
    wants_catalog: bool,
    is_writable: bool,
    /// What the server has said at the login of its make and version.
    #[cfg_attr(not(feature = "sqlx"), allow(dead_code))]
    pub(super) versions: Versions,
    /// How far the server had flushed its log when it was last asked.
    pub(super) flushed: Option<Position>,
    /// The current owner's.
    canceller: OnceLock<Canceller>,
}

impl Io {
    pub(super) fn start(dialled: Dialled, on_notice: Option<NoticeHook>) -> (Client, Self) {
        let Dialled {
            client, connection, cancel, wire, reset, notices, writable, versions, ..
        } = dialled;
        notices.iter().for_each(|notice| announce(notice, on_notice.as_ref()));
        let (mailbox, heard) = (Arc::<Mailbox>::default(), wire.lock().heard.clone());
        let schema = wire.lock().schema.clone();
        let task = Task::new(connection, wire.clone(), mailbox.clone(), on_notice);
        let io = Self {
            task: tokio::spawn(task.run()),
            mailbox,
            wire,
            heard,
            reset,
            seen: Seen::default(),
            cancel,
            in_transaction: false,
            schema,
            is_exposed: AtomicBool::new(false),
            wants_catalog: false,
            is_writable: writable,
            versions,
            flushed: None,
            canceller: OnceLock::new(),
        };
        (client, io)
    }

    /// Runs the rest of a connect, with a rehearsal of the reset in the same flight.
    pub(super) async fn setting_up<F: Future>(&self, work: F) -> F::Output {
        // A reset that cannot be rehearsed is never deferred.
        drop(self.wire.lock().rehearse(&self.reset));
        let output = self.aborting_if_dropped(work).await;
        self.wire.lock().mark_clean();
        output
    }

    /// Runs a part of a connect. If that is dropped, the task would wait for its answer for ever.
    pub(super) async fn aborting_if_dropped<F: Future>(&self, work: F) -> F::Output {
        let abort = scopeguard::guard(self.task.abort_handle(), |task| task.abort());
        let output = work.await;
        scopeguard::ScopeGuard::into_inner(abort);
        output
    }

    /// Waits for the goodbye that dropping the client sends.
    pub(super) async fn close(self) {
        // An error means that the task was aborted, which closed the socket as well.
        drop(self.task.await);
    }

    /// Closes the socket at once.
    #[cfg(feature = "sqlx")]
    pub(super) fn abort(&self) {
        self.wire.lock().is_spent = true;
        self.heard.end();
        self.task.abort();
    }

    pub(super) fn outside(&self) -> Outside {
        let (cancel, wire) = (self.cancel.clone(), self.wire.clone());
        Outside { cancel, wire, task: self.task.abort_handle() }
    }

    pub(super) fn canceller(&self) -> Canceller {
        self.canceller.get_or_init(|| Canceller::new(self.cancel.clone())).clone()
    }

    pub(super) fn on_return(&mut self) -> Option<Duration> {
        self.forget_warning();
        let may_be_cancelled = self.canceller.take().is_some_and(Canceller::revoke);
        if may_be_cancelled || self.heard.has_lost_statements() || self.wire.lock().is_spent {
            return Some(Duration::ZERO);
        }
        buffers::life_left(self.heard.largest_message())
    }

    /// Drops a warning that came for a call which nobody reviews, as under a guard.
    pub(super) fn forget_warning(&self) {
        self.heard.take_unconfirmed();
    }

    pub(super) fn close_reason(&self) -> Option<PostgresError> {
        let (reset_failure, watch, is_out_of_step) = {
            let wire = self.wire.lock();
            (wire.reset_failure(), wire.watch, wire.is_out_of_step())
        };
        if let Some(error) = reset_failure {
            return Some(Cause::NotReset(error.map(Box::new)).into());
        } else if watch == Watch::InDoubt {
            return Some(Cause::InDoubt(COMMITTED_UNSEEN).into());
        } else if is_out_of_step {
            return Some(Cause::OutOfStep { has_run: true }.into());
        }
        let error = self.heard.last_error().filter(|error| error.is_fatal)?;
        Some(Cause::Server(Box::new(error), self.mailbox.ending.get().cloned()).into())
    }

    /// The error of a call that the server has ended the pool's transaction in. After `lock()` or
    /// `run` the pool asks instead.
    pub(super) fn ended_unseen(&self) -> Option<PostgresError> {
        let is_watched = self.in_transaction && !self.is_exposed.load(Ordering::Relaxed);
        (is_watched && self.wire.lock().watch == Watch::InDoubt)
            .then(|| Cause::InDoubt(COMMITTED_UNSEEN).into())
    }

    pub(super) fn is_behind_pooler(&self) -> bool {
        self.wire.lock().pooler.is_some()
    }

    pub(super) fn may_have_state(&self) -> bool {
        let wire = self.wire.lock();
        wire.may_have_state() && wire.pooler != Some(Pooler::Transaction)
    }

    /// The same for its owner, who need not fear what has been ruled out since.
    pub(super) fn owner_may_miss_state(&self) -> bool {
        let wire = self.wire.lock();
        wire.owner_may_miss_state() && wire.pooler != Some(Pooler::Transaction)
    }

    pub(super) fn generation(&self) -> Generation {
        self.schema.generation()
    }

    /// Whether the caches must be emptied before the next statement.
    pub(super) fn take_outdated(&mut self) -> bool {
        self.seen.take_outdated() | self.heard.take_lost_statements()
    }

    /// The same, for caches that code under `lock()` and `run` uses too.
    #[cfg(any(feature = "diesel", feature = "sqlx"))]
    pub(super) fn take_outdated_if_shared(&mut self) -> bool {
        let are_outdated = std::mem::take(&mut self.wire.lock().statements.are_outdated);
        self.take_outdated() | self.heard.take_stale().is_some() | are_outdated
    }

    /// Why the success of the call that has just ended proves nothing.
    pub(super) fn doubt(&mut self, was_cancelled: bool) -> Option<PostgresError> {
        // The warning is not always there to see, since the statement itself may have turned it off.
        let is_suspect =
            self.seen.take_may_commit() && was_cancelled && self.heard.status() == Status::Idle;
        (self.heard.take_unconfirmed() || is_suspect).then(|| Cause::InDoubt(UNCONFIRMED).into())
    }

    /// Says that code other than the driver's gets the client.
    pub(super) fn expose(&self) {
        self.is_exposed.store(true, Ordering::Relaxed);
        let mut wire = self.wire.lock();
        wire.may_ask_again = false;
        wire.is_exposed = true;
    }

    /// Says that the next request is one of the driver's statements, which is sent again if it was
    /// not run.
    pub(super) fn expect_statement(&mut self, reading: Reading) {
        self.seen.note(reading);
        let mut wire = self.wire.lock();
        wire.may_ask_again = true;
        wire.is_exposed = false;
    }

    /// Whether the server has answered all that was asked, so that its last word still holds.
    pub(super) fn is_settled(&self) -> bool {
        !self.is_exposed.load(Ordering::Relaxed)
            && !self.heard.is_ended()
            && self.wire.lock().is_quiet()
    }

    /// Waits for the answers that are due. `false` if they will not come by themselves, as on a
    /// closed connection or in an unfinished COPY. The caller must then send an empty query.
    pub(super) async fn settle(&mut self) -> bool {
        if !self.is_settled() {
            self.mailbox.settled(&self.wire).await;
            self.wants_catalog |= std::mem::take(self.is_exposed.get_mut());
        }
        self.is_settled()
    }

    /// Takes a step that needs no call, if that can be told at once.
    pub(super) fn defer_step(&mut self, step: Step) -> bool {
        // Settled first, since the server's answers change the steps.
        let can_wait =
            || self.is_settled() && (step == Step::Verify || !self.wire.lock().steps.is_due(step));
        can_wait() && self.take_step(step).is_ok()
    }

    /// Takes a step on a connection that has settled, and says whether the caller must send it.
    pub(super) fn take_step(&mut self, step: Step) -> Result<bool, PostgresError> {
        let wire = &mut *self.wire.lock();
        match step {
            Step::Flush => return Ok(false),
            Step::ResetSession => {
                wire.forget_owner();
                return verify(wire).map(|()| true);
            }
            Step::Verify => return verify(wire).map(|()| false),
            // A second BEGIN only warns, and its COMMIT would end both.
            Step::Begin { .. } if self.heard.status() != Status::Idle => {
                return Err(Cause::RawTransactionOpen.into());
            }
            Step::Begin { .. } => {}
            Step::Savepoint { .. } | Step::Release { .. } | Step::Commit => verify(wire)?,
            // The server may have an earlier savepoint of that name, whose work must be kept.
            Step::RollbackTo { depth } if wire.steps.has_skipped(depth) => {
                return Err(failure("3B001", "the savepoint could not be made"));
            }
            Step::Rollback | Step::RollbackTo { .. } => {}
        }
        // A COMMIT that fails ends the transaction too.
        self.in_transaction = !matches!(step, Step::Commit | Step::Rollback);
        if !self.in_transaction {
            wire.watch = Watch::Off;
        }
        let is_absorbed = wire.steps.absorb(step);
        if !is_absorbed || !self.in_transaction {
            wire.refusal = None;
        }
        // With no transaction open, a ROLLBACK would write a warning to the server's log.
        if is_absorbed || (step == Step::Rollback && self.heard.status() == Status::Idle) {
            return Ok(false);
        }
        wire.is_rollback_next = matches!(step, Step::Rollback | Step::RollbackTo { .. });
        Ok(true)
    }

    pub(super) fn sql(&self, step: Step) -> String {
        if step == Step::ResetSession {
            format!("{OWN}{}", self.reset.join("; "))
        } else {
            step.sql()
        }
    }

    /// Has the reset go in front of the next request, if nothing more than that is needed.
    pub(super) fn defer_reset(&mut self, usage: Usage, timeout: Duration) -> bool {
        let is_known = usage.is_plain() || (self.is_settled() && !self.may_have_state());
        let reads_catalog = self.wants_catalog() && self.schema.is_due();
        if !is_known || reads_catalog || !self.wire.lock().defer_reset(timeout) {
            return false;
        }
        self.mailbox.start_ticking();
        self.end_ownership();
        true
    }

    /// The SQL of a reset that is sent at once, on a connection that has settled. It may be empty.
    pub(super) fn reset_sql(&mut self) -> String {
        let wire = &mut *self.wire.lock();
        let rollback = if self.heard.status() == Status::Idle { "" } else { "ROLLBACK; " };
        let sql = match wire.needs_reset() {
            true => format!("{OWN}{rollback}{ISOLATE}; {}", self.reset.join("; ")),
            false => rollback.to_owned(),
        };
        (wire.steps, wire.refusal, wire.watch) = Default::default();
        wire.forget_owner();
        wire.is_rollback_next = !sql.is_empty();
        wire.is_resetting = true;
        sql
    }

    /// Whether the catalog should be read now that the session has been reset.
    pub(super) fn wants_catalog(&self) -> bool {
        // Behind a pooler the wire must know which functions to refuse, also under `run`.
        self.wants_catalog
            || !self.is_writable
            || (self.is_behind_pooler() && self.schema.has_outdated(&self.schema.catalog()))
    }

    /// Call it once such a reset has worked.
    pub(super) fn end_reset(&mut self) {
        self.wire.lock().mark_clean();
        // Whatever the pool has sent since the owner's last call is no part of the next one's first.
        self.seen.take_may_commit();
        self.forget_warning();
        self.end_ownership();
    }

    fn end_ownership(&mut self) {
        self.in_transaction = false;
        self.wants_catalog = false;
        *self.is_exposed.get_mut() = false;
    }
}

/// Checks the pool's transaction.
fn verify(wire: &Wire) -> Result<(), PostgresError> {
    let is_replaced = matches!(wire.watch, Watch::RolledBack | Watch::Replaced);
    Err(match (if is_replaced { Status::Idle } else { wire.heard.status() }, &wire.refusal) {
        _ if wire.watch == Watch::InDoubt => Cause::InDoubt(COMMITTED_UNSEEN).into(),
        (_, Some(refusal)) => Cause::Server(Box::new(refusal.clone()), None).into(),
        (Status::InTransaction, _) => return Ok(()),
        (Status::Idle, _) if wire.steps.has_begin() => return Ok(()),
        (Status::Idle, _) => {
            failure("25P01", "the transaction was rolled back under lock() or run()")
        }
        (Status::Failed, _) => {
            failure("25P02", "a statement under lock() or run() has failed the transaction")
        }
    })
}

/// What the server would say, if it were asked.
fn failure(sqlstate: &str, message: &str) -> PostgresError {
    let (sqlstate, message) = (sqlstate.to_owned(), message.to_owned());
    Cause::Server(Box::new(ServerError { sqlstate, message, ..ServerError::default() }), None)
        .into()
}
