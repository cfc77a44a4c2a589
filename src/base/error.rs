//! The one error type.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

/// Any error that can cross threads.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// What went wrong, for code to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or a connection string is wrong.
    Config,
    /// The checkout timed out because every connection was in use. Or it was a second checkout, and
    /// every holder was waiting for one.
    Busy,
    /// The checkout timed out because no connection could be opened.
    Unreachable,
    /// The checkout timed out because the pool is paused.
    Paused,
    /// The checkout was refused because `max_waiters` others were waiting.
    QueueFull,
    /// The checkout was refused because callers have been giving up before their turn, as this one would.
    Overloaded,
    /// Connecting failed in a way that waiting will not mend, such as a wrong password.
    Rejected,
    /// The pool has been closed.
    Closed,
    /// Another branch of the scope kept the connection for longer than `lock_timeout`.
    LockTimeout,
    /// The handle's scope or transaction has ended, or the reaper took its connection.
    Revoked,
    /// The call is not allowed where it was made. The message names the fix.
    Misuse,
    /// The driver or the server failed the statement.
    Statement,
    /// The statement ran past `statement_timeout` and was stopped.
    StatementTimeout,
    /// A serialization failure, a deadlock or a busy database. Running again may succeed.
    Conflict,
    /// The server no longer takes writes. Its connections have been retired.
    ReadOnly,
    /// The connection was lost, and nothing of the statement or the transaction is committed.
    Disconnected,
    /// The connection was lost with session state in it, so its owner gets no other. Or a statement
    /// needs state, such as the last insert id, that a loss or a retry has taken.
    SessionLost,
    /// The transaction had already failed, and nothing of it is committed.
    RolledBack,
    /// The work may or may not have committed, as when a COMMIT or a statement outside a transaction
    /// was sent and no answer came, or one past `statement_timeout` was not seen to stop.
    ///
    /// | What happened | Why it is not known |
    /// |---|---|
    /// | The answer to a COMMIT or to a lone statement was lost, or a proxy such as PgBouncer gave up on it | The server may have gone on |
    /// | A lone statement passed `statement_timeout`, and the cancel could not be sent or did not stop it | It may still be running |
    /// | PostgreSQL reported success after a cancel | A cancel ends the wait for a synchronous standby, so the commit may be on one node only |
    /// | MySQL reported success after a KILL | `SLEEP` and its kin take a KILL for success, so a part may have been skipped. A query that calls only well-known functions has simply timed out |
    /// | Something else ended the transaction: a COMMIT under `lock()`, `run` or `call`, a server that commits by itself, or a commit or DDL that MySQL ran by `EXECUTE` or in a procedure | What came before it may be committed. This error replaces the body's own, and no hook runs |
    /// | MySQL lost the connection after code that may commit, or could not undo a write to a table without transactions | A part may have been kept |
    ///
    /// On PostgreSQL a `client_min_messages` of `error` is raised to `warning`, since only a warning tells of
    /// another session's cancel of the wait for a standby.
    OutcomeUnknown,
}

/// An error from the pool, a driver or a server.
///
/// Its `Display` is complete: it includes the words of whatever caused it.
#[derive(Clone)]
pub struct Error(Arc<Inner>);

struct Inner {
    kind: ErrorKind,
    message: String,
    code: Option<String>,
    source: Option<BoxError>,
    /// Running again would end the same way, whatever the kind suggests.
    will_recur: bool,
}

impl Error {
    /// Makes an error, for drivers and for tests of code that handles one.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Inner { kind, message, code: None, source: None, will_recur: false }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The SQLSTATE of the server's error behind this one, if there is one.
    pub fn sqlstate(&self) -> Option<&str> {
        self.0.code.as_deref()
    }

    /// The driver's own error behind this one, such as `tokio_postgres::Error` or `rusqlite::Error`.
    pub fn driver_error<E: StdError + 'static>(&self) -> Option<&E> {
        causes(self.source()?).find_map(|cause| cause.downcast_ref())
    }

    /// Whether the pool had no connection to give in time. A service would answer 503.
    pub fn is_unavailable(&self) -> bool {
        use ErrorKind::{Busy, Closed, Overloaded, Paused, QueueFull, Unreachable};
        matches!(self.kind(), Busy | Unreachable | Paused | QueueFull | Overloaded | Closed)
    }

    pub(crate) fn misuse(message: String) -> Self {
        Self::new(ErrorKind::Misuse, message)
    }

    /// For a checkout that has failed so that others can go on.
    pub(crate) fn deadlock(message: String) -> Self {
        let source = Some(Deadlock.into());
        Self(Arc::new(Inner {
            kind: ErrorKind::Busy,
            message,
            code: None,
            source,
            will_recur: false,
        }))
    }

    pub(crate) fn is_deadlock(&self) -> bool {
        self.driver_error::<Deadlock>().is_some()
    }

    pub(crate) fn from_driver(
        kind: ErrorKind,
        context: &str,
        code: Option<String>,
        source: BoxError,
        will_recur: bool,
    ) -> Self {
        let mut message = context.to_owned();
        // Many drivers keep the server's words in the source alone.
        for cause in causes(&*source).map(ToString::to_string) {
            if !message.contains(&cause) {
                message += if message.is_empty() { "" } else { ": " };
                message += &cause;
            }
        }
        Self(Arc::new(Inner { kind, message, code, source: Some(source), will_recur }))
    }

    /// An error that follows from this one.
    pub(crate) fn leads_to(&self, kind: ErrorKind, context: impl fmt::Display) -> Self {
        self.restated(kind, format!("{context}: {self}"))
    }

    /// Like [`leads_to`](Self::leads_to), where this one's words no longer hold.
    pub(crate) fn restated(&self, kind: ErrorKind, message: String) -> Self {
        let code = self.0.code.clone();
        let source = Some(self.clone().into());
        Self(Arc::new(Inner { kind, message, code, source, will_recur: self.will_recur() }))
    }

    /// What this means for work that is safe to repeat: a lost reply is then just a lost connection.
    pub(crate) fn for_repeatable(self) -> Self {
        let cause = self.source().and_then(|cause| cause.downcast_ref::<Self>());
        match (self.kind(), cause) {
            (ErrorKind::OutcomeUnknown, Some(cause)) if cause.kind() == ErrorKind::Disconnected => {
                cause.clone()
            }
            _ => self,
        }
    }

    pub(crate) fn will_recur(&self) -> bool {
        self.0.will_recur
    }

    pub(crate) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Debug)]
struct Deadlock;

impl fmt::Display for Deadlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("every holder waits for another connection")
    }
}

impl StdError for Deadlock {}

fn causes<'a>(
    first: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(first), |&error| error.source())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// Readable, because `unwrap` and `main` print errors this way.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())?;
        self.sqlstate().map_or(Ok(()), |code| write!(f, " (SQLSTATE {code})"))
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

// An error is never changed once made, so a panic cannot leave one half built.
impl std::panic::UnwindSafe for Error {}
impl std::panic::RefUnwindSafe for Error {}
