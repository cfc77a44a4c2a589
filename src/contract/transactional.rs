//! What a driver adds to take part in transactions.

use super::Driver;
use std::fmt;

/// A transaction's isolation level, from weakest to strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Isolation {
    /// Each statement sees what was committed before it began.
    ReadCommitted,
    /// The whole transaction sees one snapshot.
    RepeatableRead,
    /// As if transactions ran one at a time.
    Serializable,
}

/// The level's name in SQL.
impl fmt::Display for Isolation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReadCommitted => "READ COMMITTED",
            Self::RepeatableRead => "REPEATABLE READ",
            Self::Serializable => "SERIALIZABLE",
        })
    }
}

/// One step in the life of a transaction. A savepoint's `depth` is unique among those open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Opens a transaction.
    #[non_exhaustive]
    Begin {
        /// `None` leaves it to the server.
        isolation: Option<Isolation>,
        /// Whether writes must fail.
        read_only: bool,
        /// Whether writes must work, also where transactions are read-only by default.
        read_write: bool,
        /// Whether it should wait for a snapshot that is safe from conflicts, where the server can.
        deferrable: bool,
    },
    /// Commits it.
    Commit,
    /// Rolls it back.
    Rollback,
    /// Opens a savepoint.
    #[non_exhaustive]
    Savepoint {
        /// Names the savepoint.
        depth: usize,
        /// Whether writes should fail until it ends, where the server can do that.
        read_only: bool,
    },
    /// Keeps a savepoint's work and ends it.
    #[non_exhaustive]
    Release {
        /// Names the savepoint.
        depth: usize,
    },
    /// Undoes a savepoint's work and ends it.
    #[non_exhaustive]
    RollbackTo {
        /// Names the savepoint.
        depth: usize,
    },
    /// Fails unless the transaction is open and could still commit. If it may have been committed
    /// behind the pool's back, the error is a [`Fault::OutcomeUnknown`](super::Fault::OutcomeUnknown).
    Verify,
    /// Carries out the [steps](Transactional::defer_step) and the [reset](super::Return::defer_reset) that
    /// were deferred, since the connection is about to be used. A driver that defers nothing never
    /// gets it.
    Flush,
    /// Resets the session as far as that can be done without ending the open transaction. Only a
    /// [sandboxed](crate::Builder::sandboxed) pool takes it: just after its BEGIN, and between
    /// its owners.
    ResetSession,
}

impl Step {
    /// A transaction with no options.
    pub(crate) const BEGIN: Self =
        Self::Begin { isolation: None, read_only: false, read_write: false, deferrable: false };

    /// The step as PostgreSQL spells it. Other servers differ in `Begin` and in `read_only`.
    pub fn sql(self) -> String {
        match self {
            Self::Begin { isolation, read_only, read_write, deferrable } => {
                let level = isolation.map(|level| format!(" ISOLATION LEVEL {level}"));
                let access = match (read_only, read_write) {
                    (true, _) => " READ ONLY",
                    (false, true) => " READ WRITE",
                    (false, false) => "",
                };
                let wait = if deferrable { " DEFERRABLE" } else { "" };
                format!("BEGIN{}{access}{wait}", level.unwrap_or_default())
            }
            Self::Commit => "COMMIT".to_owned(),
            Self::Rollback => "ROLLBACK".to_owned(),
            Self::Savepoint { depth, read_only: false } => format!("SAVEPOINT scopepool_{depth}"),
            Self::Savepoint { depth, read_only: true } => {
                format!("SAVEPOINT scopepool_{depth}; SET TRANSACTION READ ONLY")
            }
            Self::Release { depth } => format!("RELEASE SAVEPOINT scopepool_{depth}"),
            Self::RollbackTo { depth } => format!(
                "ROLLBACK TO SAVEPOINT scopepool_{depth}; RELEASE SAVEPOINT scopepool_{depth}"
            ),
            Self::Verify => "SAVEPOINT scopepool_0; RELEASE SAVEPOINT scopepool_0".to_owned(),
            Self::Flush => String::new(),
            Self::ResetSession => "RESET ALL; RESET ROLE".to_owned(),
        }
    }
}

/// A driver whose pools have [`transaction`](crate::Pool::transaction).
pub trait Transactional: Driver {
    /// Carries out one step. Run [`Step::sql`] for any that needs nothing special.
    fn step(
        &self,
        connection: &mut Self::Connection,
        step: Step,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Offers each step before [`step`](Self::step) gets it. It must do no I/O.
    ///
    /// `true` says that the driver will send the step later, or that it undoes steps which were
    /// never sent. Defer [`Step::Flush`] only if those steps then go in front of the next call, and
    /// that call cannot run without them.
    fn defer_step(&self, connection: &mut Self::Connection, step: Step) -> bool {
        let _ = (connection, step);
        false
    }

    /// Whether the server has a transaction open, if the driver knows without asking it. One
    /// whose BEGIN is deferred counts as open.
    fn in_transaction(&self, connection: &Self::Connection) -> Option<bool> {
        let _ = connection;
        None
    }

    /// Whether a rollback would surely undo all that the open transaction has written. It is asked
    /// before COMMIT, and must do no I/O.
    ///
    /// After `false`, `exactly_once` does not run a transaction again whose COMMIT was lost.
    fn can_roll_back(&self, connection: &Self::Connection) -> bool {
        let _ = connection;
        true
    }

    /// Whether [`Step::ResetSession`] goes back to the session as it was at BEGIN. If not, the pool
    /// runs its `on_connect` hook again afterwards, inside the transaction.
    fn resets_to_begin(&self) -> bool {
        false
    }
}

/// A driver that can run the pool's own SQL: a custom reset, and the exactly-once ledger.
pub trait SqlDriver: Transactional {
    /// An SQL expression for the server's time, in whole seconds since 1970.
    const UNIX_TIME: &'static str;

    /// Runs statements that have no parameters, and ignores any rows.
    fn run_sql(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Runs a query that has no parameters and selects one `BIGINT`, or no row.
    fn query_integer(
        connection: &mut Self::Connection,
        sql: &str,
    ) -> impl Future<Output = Result<Option<i64>, Self::Error>> + Send;
}
