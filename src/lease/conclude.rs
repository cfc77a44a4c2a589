//! Acting on how a call ended, before anyone else can have the turn.

use super::outcome::{Known, Outcome, Sent, decide};
use super::supervise::End;
use super::turn::Turn;
use super::{Purpose, frame};
use crate::driver::{Driver, Fault, optional};
use crate::error::{Error, ErrorKind};
use crate::pool::standby;
use crate::shield::shielded;

/// A call whose result does not go to its caller as it is.
pub(super) struct Trouble<E> {
    sent: Sent,
    cause: Cause<E>,
    timed_out: bool,
}

enum Cause<E> {
    Driver(E, Fault),
    /// The server answered nothing, not even the cancel.
    Silent,
    /// The call was not seen to end.
    Stuck,
    /// The same, after its caller had gone.
    Dropped,
}

impl<D: Driver> Turn<D> {
    /// What a statement that is sent now could make permanent.
    pub(crate) fn statement(&self) -> Sent {
        if self.frame.is_some() { Sent::Uncommitted } else { Sent::Statement }
    }

    pub(crate) async fn conclude<T>(
        &mut self,
        sent: Sent,
        end: End<T, D::Error>,
    ) -> Result<T, Error> {
        match self.sift(sent, end) {
            Ok(value) => Ok(value),
            Err(trouble) => Err(Box::pin(self.look_into(trouble)).await),
        }
    }

    /// For a stream, whose end cannot wait for I/O.
    pub(crate) fn conclude_now<T>(&mut self, result: Result<T, D::Error>) -> Result<T, Error> {
        self.sift(self.statement(), End::Finished(result)).map_err(|trouble| self.fail(trouble))
    }

    #[inline]
    pub(super) fn sift<T>(
        &mut self,
        sent: Sent,
        end: End<T, D::Error>,
    ) -> Result<T, Trouble<D::Error>> {
        let trouble = |cause, timed_out| Err(Trouble { sent, cause, timed_out });
        // The server may open a stream after a cancel, and only then send the error.
        let opened_late = self.timed_out && self.purpose == Purpose::Stream;
        let (result, timed_out, link) = match (end, &mut self.link) {
            (End::Finished(result), Some(link)) => (result, opened_late, link),
            (End::TimedOut(result), Some(link)) => (result, true, link),
            (End::Silent, _) => return trouble(Cause::Silent, true),
            (End::Stuck { timed_out: true }, _) => return trouble(Cause::Stuck, true),
            (End::Stuck { timed_out: false }, _) => return trouble(Cause::Dropped, false),
            (_, None) => return trouble(Cause::Stuck, false),
        };
        let pool = &self.lease.pool;
        let review = || pool.driver.review(&mut link.connection, result.as_ref().err(), timed_out);
        let error = match (shielded(review), result) {
            (Some(None), Ok(value)) => {
                debug_assert_eq!(decide(sent, Known::Success), Outcome::Done);
                (link.session.unsettled, self.must_finish) = (false, false);
                self.timed_out = timed_out;
                pool.has_answered(link);
                return Ok(value);
            }
            (Some(Some(error)), _) | (Some(None), Err(error)) => error,
            (None, _) => return trouble(Cause::Stuck, timed_out),
        };
        let fault = pool.classify(&error);
        trouble(Cause::Driver(error, fault), timed_out && fault != Fault::Harmless)
    }

    /// Asks the server what an error alone cannot tell, and then fails the call.
    pub(super) async fn look_into(&mut self, mut trouble: Trouble<D::Error>) -> Error {
        let asked_for_read_only = self.asked_for_read_only();
        let (Cause::Driver(error, fault), Some(link)) = (&mut trouble.cause, &mut self.link) else {
            return self.fail(trouble);
        };
        let pool = &self.lease.pool;
        if *fault == Fault::Standby && !asked_for_read_only {
            standby::look_again(pool).await;
            *fault = pool.classify(error);
        }
        // A proxy that gives up on a COMMIT sends an error like the server's, and only then closes.
        let is_refused = decide(trouble.sent, Known::Error(*fault)) == Outcome::NotDone;
        if trouble.sent == Sent::Commit && is_refused && *fault != Fault::IdleTooLong {
            let ping = optional::ping(&pool.driver, &mut link.connection);
            match pool.executor.timeout(pool.config.ping_timeout, ping).await {
                Some(Ok(_)) => {}
                Some(Err(_)) => *fault = Fault::Disconnected,
                None => trouble.cause = Cause::Stuck,
            }
        }
        self.fail(trouble)
    }

    pub(super) fn fail(&mut self, trouble: Trouble<D::Error>) -> Error {
        self.must_finish = false;
        let Trouble { sent, cause, timed_out } = trouble;
        let pool = self.lease.pool.clone();
        if !matches!(cause, Cause::Driver(..))
            && let Some(unknown) = self.committed_unseen()
        {
            return self.lose(unknown);
        }
        let too_slow = pool.config.statement_timeout.filter(|_| timed_out);
        let too_slow =
            too_slow.map(|limit| format!("the statement ran past statement_timeout ({limit:?})"));
        let (error, known) = match (cause, too_slow) {
            (Cause::Driver(error, fault), too_slow) => {
                let (error, fault) = self.weigh(error, fault);
                let (kind, context) = match &too_slow {
                    Some(too_slow) => (ErrorKind::StatementTimeout, too_slow.as_str()),
                    None => describe(fault),
                };
                (pool.driver_error(kind, context, error), Known::Error(fault))
            }
            (Cause::Silent, too_slow) => {
                let too_slow = too_slow.unwrap_or_default();
                let words = format!("{LOST}: {too_slow}, and the server answered nothing");
                (self.disconnected(Error::new(ErrorKind::Disconnected, words)), Known::Nothing)
            }
            (Cause::Stuck, Some(too_slow)) => {
                let words = format!("{too_slow}, and its connection was closed");
                (Error::new(ErrorKind::StatementTimeout, words), Known::Nothing)
            }
            (Cause::Stuck, None) => (Error::new(ErrorKind::Disconnected, LOST), Known::Nothing),
            (Cause::Dropped, _) => (frame::dropped(self.site), Known::Nothing),
        };
        let error = match decide(sent, known) {
            Outcome::Unknown => unknown(sent, error),
            Outcome::Done | Outcome::NotDone => error,
        };
        let Known::Error(fault) = known else { return self.lose(error) };
        match (fault, &self.frame) {
            (Fault::Disconnected | Fault::OutcomeUnknown, _) => return self.disconnected(error),
            (Fault::OverLimit | Fault::IdleTooLong, _) => return self.lose(error),
            (Fault::ReadOnly, _) => {
                pool.retire_all();
                return self.lose(error);
            }
            (Fault::Conflict, Some(frame)) => frame.fail_transaction(&error),
            (Fault::Harmless, _) | (_, None) => {}
            (_, Some(frame)) => frame.fail(&error),
        }
        error
    }

    /// Corrects a driver's error by what the connection shows.
    fn weigh(&mut self, error: D::Error, fault: Fault) -> (D::Error, Fault) {
        let asked_for_read_only = self.asked_for_read_only();
        let (pool, Some(link)) = (&self.lease.pool, &mut self.link) else {
            return (error, Fault::Disconnected);
        };
        link.session.unsettled = false;
        let (error, fault) = match fault {
            Fault::OutcomeUnknown | Fault::OverLimit | Fault::IdleTooLong => (error, fault),
            _ if fault == Fault::Disconnected || pool.is_closed(link) => {
                let is_servers = shielded(|| pool.driver.sqlstate(&error)).flatten().is_some();
                match pool.close_reason(link) {
                    Some((reason, fault)) => (if is_servers { error } else { reason }, fault),
                    None => (error, Fault::Disconnected),
                }
            }
            Fault::ReadOnly if asked_for_read_only => (error, Fault::Other),
            _ => {
                pool.has_answered(link);
                (error, fault)
            }
        };
        link.session.failed |= fault != Fault::Harmless;
        (error, fault)
    }

    /// The error for a connection that is going with a transaction which may have been committed.
    pub(super) fn committed_unseen(&self) -> Option<Error> {
        let pool = &self.lease.pool;
        let (reason, fault) = pool.close_reason(self.link.as_ref()?)?;
        let (kind, context) = describe(fault);
        (fault == Fault::OutcomeUnknown).then(|| pool.driver_error(kind, context, reason))
    }

    fn asked_for_read_only(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.session.is_stateful())
            || self.frame.as_ref().is_some_and(|frame| frame.read_only)
    }

    /// Loses the connection, and has its siblings checked.
    pub(super) fn disconnected(&mut self, error: Error) -> Error {
        if let Some(link) = &self.link {
            self.lease.pool.lost_server(link);
        }
        self.lose(error)
    }
}

impl<E> Trouble<E> {
    /// Whether the server has refused the call, and nothing else is wrong.
    pub(super) fn is_refusal(&self) -> bool {
        matches!(self.cause, Cause::Driver(_, Fault::Other | Fault::Harmless | Fault::Conflict))
    }
}

const LOST: &str = "the connection was lost";

fn describe(fault: Fault) -> (ErrorKind, &'static str) {
    match fault {
        Fault::Disconnected | Fault::OverLimit | Fault::IdleTooLong => {
            (ErrorKind::Disconnected, LOST)
        }
        Fault::OutcomeUnknown => (ErrorKind::OutcomeUnknown, "outcome unknown"),
        Fault::ReadOnly => (ErrorKind::ReadOnly, "the server no longer takes writes"),
        Fault::Conflict => (ErrorKind::Conflict, ""),
        Fault::Other | Fault::Harmless | Fault::Rejected | Fault::Standby => {
            (ErrorKind::Statement, "")
        }
    }
}

fn unknown(sent: Sent, error: Error) -> Error {
    let what = match (sent, error.kind()) {
        // `Disconnected` is how a lone statement says so, and `idempotent` retries on it.
        (_, ErrorKind::OutcomeUnknown) | (Sent::Statement, ErrorKind::Disconnected) => {
            return error;
        }
        (Sent::Commit, _) => "COMMIT",
        (Sent::Statement | Sent::Uncommitted, _) => "the statement",
    };
    let words = format!("outcome unknown: {what} was sent, and may or may not have taken effect");
    error.leads_to(ErrorKind::OutcomeUnknown, words)
}
