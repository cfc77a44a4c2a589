//! Acting on how a call ended, before anyone else can have the turn.

use super::outcome::{explain, is_unknown};
use super::{Call, End, Purpose, Sent, Trouble, Turn, Verdict, frame};
use crate::base::{Config, Error, ErrorKind, shielded};
use crate::contract::{Driver, Fault, NO_WRITES, is_beyond_standby};
use crate::server::Duty;
use futures::future::OptionFuture;

const LOST: &str = "the connection was lost";
/// The SQLSTATE of a write in a read-only transaction.
const READ_ONLY: &str = "25006";
pub(super) const NOT_RESET: &str = "nothing was run, because the session could not be reset";

impl<D: Driver> Turn<D> {
    /// What a statement that is sent now could make permanent.
    pub(crate) fn statement(&self) -> Sent {
        // The server refuses a read's writes, which lets that move to another.
        if self.frame.is_some() || (self.lease.pool.duty.is_shared() && self.forbids_writes()) {
            Sent::Uncommitted
        } else {
            Sent::Statement
        }
    }

    pub(super) async fn conclude<T>(
        &mut self,
        sent: Sent,
        end: End<T, D::Error>,
    ) -> Result<T, Error> {
        match self.sift(end) {
            Ok(value) => Ok(value),
            Err(trouble) => Err(Box::pin(self.look_into(sent, trouble)).await),
        }
    }

    /// For a stream, whose end cannot wait for I/O.
    pub(crate) fn conclude_now<T>(&mut self, result: Result<T, D::Error>) -> Result<T, Error> {
        self.call.timed_out &= self.purpose == Purpose::Stream;
        self.sift(Ok(result)).map_err(|trouble| self.fail(self.statement(), trouble))
    }

    /// Lets the driver review a call, and returns the value of one that surely worked.
    #[inline]
    pub(super) fn sift<T>(&mut self, end: End<T, D::Error>) -> Result<T, Trouble<D::Error>> {
        let result = end?;
        let link = self.link.as_mut().ok_or(Trouble::Stuck)?;
        let pool = &self.lease.pool;
        let timed_out = self.call.timed_out;
        let review = || pool.driver.review(&mut link.connection, result.as_ref().err(), timed_out);
        let error = match (shielded(review).ok_or(Trouble::Stuck)?, result) {
            (None, Ok(value)) => {
                link.session.end_call();
                self.call.must_finish = false;
                pool.has_answered(link);
                return Ok(value);
            }
            (Some(error), _) | (None, Err(error)) => error,
        };
        let fault = pool.classify(&error);
        self.call.timed_out &= fault != Fault::Harmless;
        Err(Trouble::Error(error, fault))
    }

    /// Asks the server what an error alone cannot tell, and then fails the call.
    pub(super) async fn look_into(&mut self, sent: Sent, mut trouble: Trouble<D::Error>) -> Error {
        let asked_for_read_only = self.asked_for_read_only();
        let pool = &self.lease.pool;
        let (Trouble::Error(error, fault), Some(link)) = (&mut trouble, &mut self.link) else {
            return self.fail(sent, trouble);
        };
        if *fault == Fault::Standby && !asked_for_read_only {
            pool.look_for_primary().await;
            *fault = pool.classify(error);
        }
        // A proxy that gives up on a COMMIT sends an error like the server's, and only then closes.
        if sent == Sent::Commit && !is_unknown(sent, Some(*fault)) && *fault != Fault::IdleTooLong {
            let ping = OptionFuture::from(pool.driver.ping(&mut link.connection));
            match pool.executor.timeout(pool.config.ping_timeout, ping).await {
                Some(None | Some(Ok(()))) => {}
                Some(Some(Err(_))) => *fault = Fault::Disconnected,
                None => trouble = Trouble::Stuck,
            }
        }
        self.fail(sent, trouble)
    }

    pub(super) fn fail(&mut self, sent: Sent, trouble: Trouble<D::Error>) -> Error {
        let pool = self.lease.pool.clone();
        let Call { timed_out, is_judged, .. } = std::mem::take(&mut self.call);
        let verdict = (timed_out && is_judged).then(|| self.lease.verdict()).flatten();
        let too_slow = || too_slow(&pool.config);
        let Trouble::Error(error, fault) = trouble else {
            if let Some(unknown) = self.committed_unseen() {
                return self.lose(unknown);
            }
            let error = match (trouble, verdict) {
                (_, Some(Verdict::Lost(error))) => {
                    return self.disconnected(explain(sent, None, error));
                }
                (_, Some(Verdict::Deadlock(error))) => error,
                (Trouble::Dropped, _) => frame::dropped(self.site),
                (Trouble::Silent, _) => {
                    let words = format!("{LOST}: {}, and the server answered nothing", too_slow());
                    self.disconnected(Error::new(ErrorKind::Disconnected, words))
                }
                _ if timed_out => {
                    let words = too_slow() + ", and its connection was closed";
                    Error::new(ErrorKind::StatementTimeout, words)
                }
                _ => Error::new(ErrorKind::Disconnected, LOST),
            };
            return self.lose(explain(sent, None, error));
        };
        let (error, fault) = self.weigh(error, fault);
        let sqlstate = self.forbids_writes().then(|| shielded(|| pool.driver.sqlstate(&error)));
        let sqlstate = sqlstate.flatten().flatten();
        let is_refused_write = sqlstate.as_deref() == Some(READ_ONLY);
        // As a conflict it runs again, and so comes to the primary.
        let is_for_primary = pool.duty == Duty::Reads && is_beyond_standby(sqlstate.as_deref());
        let fault = if is_for_primary && fault == Fault::Other { Fault::Conflict } else { fault };
        let (kind, context) = match (&verdict, timed_out, is_refused_write) {
            (Some(Verdict::Lost(it) | Verdict::Deadlock(it)), ..) => (it.kind(), &*it.to_string()),
            (None, true, _) => (ErrorKind::StatementTimeout, &*too_slow()),
            (None, false, true) => (ErrorKind::Misuse, NO_WRITES),
            (None, false, false) => describe(fault),
        };
        let fault = if kind == ErrorKind::Conflict && fault == Fault::Other {
            Fault::Conflict
        } else {
            fault
        };
        let error = explain(sent, Some(fault), pool.driver_error(kind, context, error));
        match (fault, &self.frame) {
            (Fault::Disconnected | Fault::OutcomeUnknown, _) => return self.disconnected(error),
            (Fault::OverLimit | Fault::IdleTooLong, _) => return self.lose(error),
            (Fault::NotReset, _) => return self.lose_unused(error),
            (Fault::ReadOnly, _) => {
                pool.retire_all();
                return self.lose(error);
            }
            (Fault::Conflict, Some(frame)) => frame.fail_all(&error),
            (Fault::Harmless, _) | (_, None) => {}
            (_, Some(frame)) => frame.fail(&error),
        }
        error
    }

    /// The error of a call that has `timed_out`, whatever it went on to answer.
    pub(super) fn overdue(&self) -> Error {
        match self.call.is_judged.then(|| self.lease.verdict()).flatten() {
            Some(Verdict::Lost(error) | Verdict::Deadlock(error)) => error,
            None => Error::new(ErrorKind::StatementTimeout, too_slow(&self.lease.pool.config)),
        }
    }

    /// Corrects a driver's error by what the connection shows.
    fn weigh(&mut self, error: D::Error, fault: Fault) -> (D::Error, Fault) {
        let asked_for_read_only = self.asked_for_read_only();
        let (pool, Some(link)) = (&self.lease.pool, &mut self.link) else {
            return (error, Fault::Disconnected);
        };
        link.session.end_call();
        let is_servers = shielded(|| pool.driver.sqlstate(&error)).flatten().is_some();
        // In a flight, the connection may have ended long after this answer.
        let is_final = self.keeps_link && (is_servers || fault == Fault::Harmless);
        let (error, fault) = match fault {
            Fault::OutcomeUnknown | Fault::OverLimit | Fault::IdleTooLong | Fault::NotReset => {
                (error, fault)
            }
            _ if fault == Fault::Disconnected || (pool.is_closed(link) && !is_final) => {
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
        if fault != Fault::Harmless {
            link.session.record_failure();
        }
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
        let session = self.link.as_ref().map(|link| link.session);
        session.is_some_and(|it| it.is_surely_stateful() || it.is_declared_read_only())
            || self.frame.as_ref().is_some_and(|frame| frame.read_only)
            || self.forbids_writes()
    }

    pub(super) fn forbids_writes(&self) -> bool {
        self.lease.pool.duty == Duty::Reads
            || self.link.as_ref().is_some_and(|link| link.session.is_turn_read_only())
    }

    /// Loses a connection whose reset has failed. The owner has run nothing on it, so its
    /// transaction can go on elsewhere.
    pub(super) fn lose_unused(&mut self, error: Error) -> Error {
        self.lease.pool.events.reset_failed(&error);
        if let Some(link) = &mut self.link {
            link.session = Default::default();
        }
        let frame = self.frame.take();
        let error = self.lose(error);
        self.frame = frame;
        self.call.may_move = true;
        error
    }

    /// Fails the transaction of a turn that could have gone on elsewhere, and will not.
    pub(super) fn stay(&mut self, cause: &Error) {
        if std::mem::take(&mut self.call.may_move)
            && let Some(frame) = &self.frame
        {
            frame.fail_all(cause);
        }
    }

    /// Loses the connection, and has its siblings checked.
    pub(super) fn disconnected(&mut self, error: Error) -> Error {
        if let Some(link) = &self.link {
            self.lease.pool.lost_server(link);
        }
        self.lose(error)
    }
}

fn too_slow(config: &Config) -> String {
    let limit = config.statement_timeout.unwrap_or_default();
    format!("the statement ran past statement_timeout ({limit:?})")
}

fn describe(fault: Fault) -> (ErrorKind, &'static str) {
    match fault {
        Fault::Disconnected | Fault::OverLimit | Fault::IdleTooLong => {
            (ErrorKind::Disconnected, LOST)
        }
        Fault::NotReset => (ErrorKind::Disconnected, NOT_RESET),
        Fault::OutcomeUnknown => (ErrorKind::OutcomeUnknown, "outcome unknown"),
        Fault::ReadOnly => (ErrorKind::ReadOnly, "the server no longer takes writes"),
        Fault::Conflict => (ErrorKind::Conflict, ""),
        Fault::Misuse => (ErrorKind::Misuse, ""),
        Fault::Other | Fault::Harmless | Fault::Rejected | Fault::Standby => {
            (ErrorKind::Statement, "")
        }
    }
}
