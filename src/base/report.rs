//! What the reaper tells the application.

use std::fmt;
use std::panic::Location;
use std::time::Duration;

/// Who has a connection.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Holder {
    /// The call that checked it out. Where a library such as sqlx hides that, it is the line of the
    /// innermost scope or transaction, or else the driver's.
    #[cfg_attr(feature = "serde", serde(serialize_with = "as_text"))]
    pub site: &'static Location<'static>,
    /// The scope's [name](crate::Scope::named) and the `tracing` span at the checkout. It is kept only
    /// in a named scope, or where a library hides the call.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub label: Option<String>,
    /// `None` under `block_on`, as in the body of `#[tokio::main]`.
    #[cfg_attr(feature = "serde", serde(serialize_with = "as_optional_text"))]
    pub task: Option<tokio::task::Id>,
    /// How long ago that was. It may be up to 0.1 s too long.
    #[cfg_attr(feature = "serde", serde(serialize_with = "as_seconds"))]
    pub age: Duration,
    /// Whether a scope owns the connection, rather than a bare handle.
    pub scoped: bool,
    /// What its connection is doing. A [`Snapshot`](crate::Snapshot)'s holders have this and the next two,
    /// and so does the report of a long hold.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub state: Option<HolderState>,
    /// The server's id for the session: PostgreSQL's `pid`, or MySQL's `CONNECTION_ID()`.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub backend: Option<u64>,
    /// The statement that it runs, or else ran last, without its values. A long one is cut short.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub statement: Option<String>,
    /// The site is a driver's, and the label says more.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) hides_site: bool,
}

/// What a [`Holder`]'s connection is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum HolderState {
    /// A statement is under way, or a guard has a connection that the pool cannot see into.
    Running,
    /// The server has said so, which it is asked once a statement has been silent for 2 s.
    WaitingForLock,
    /// Nothing is under way, and a transaction is open.
    IdleInTransaction,
    /// Nothing is under way.
    Idle,
}

impl fmt::Display for HolderState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Running => "running",
            Self::WaitingForLock => "waiting for a lock",
            Self::IdleInTransaction => "idle in transaction",
            Self::Idle => "idle",
        })
    }
}

impl Holder {
    /// What is known of its connection, each part after a comma.
    pub(crate) fn activity(&self) -> String {
        let state = self.state.map(|state| format!(", {state}"));
        let backend = self.backend.map(|backend| format!(", backend {backend}"));
        let statement = self.statement.as_ref().map(|statement| format!(", {statement:?}"));
        [state, backend, statement].into_iter().flatten().collect()
    }

    pub(crate) fn place(&self) -> String {
        place(self.site, self.label.as_deref(), self.hides_site)
    }
}

/// The best that can be said of where a checkout was asked for.
pub(crate) fn place(
    site: &'static Location<'static>,
    label: Option<&str>,
    hides_site: bool,
) -> String {
    match label {
        Some(label) if hides_site => label.to_owned(),
        Some(label) => format!("{} in {label}", Site(site)),
        None => Site(site).to_string(),
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (", self.place())?;
        match self.task {
            Some(task) => write!(f, "task {task}")?,
            None => f.write_str("no task")?,
        }
        let unscoped = if self.scoped { "" } else { ", unscoped" };
        write!(f, ", held for {:.1?}{unscoped}{})", self.age, self.activity())
    }
}

/// What the reaper found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReportKind {
    /// A scope ended while a handle to its connection lived on.
    HandleLeaked,
    /// An owner ended while its connection was locked or streaming.
    GuardLeaked,
    /// A task finished without giving its connection back.
    TaskFinished,
    /// An unscoped handle lay unused while others waited.
    Unused,
    /// A connection has been held for long.
    LongHold,
    /// A loan was used outside a transaction that its lender had begun since, or one that was made in a
    /// transaction was dropped unused.
    LoanMissed,
    /// A guard or a stream waited for an answer that would never come, over a dead network or for a
    /// lock of its own caller's.
    ///
    /// The watchdog asks the server every 2 to 10 s. If it cannot, nothing is broken off: keepalive begins after 30 s, and
    /// `TCP_USER_TIMEOUT` is 75 s, unless the URL says otherwise.
    ///
    /// | Case | What is left |
    /// |---|---|
    /// | A transaction pooler, or a proxy that the URL does not describe | TCP, to that proxy. With `pgbouncer=false` the server is asked |
    /// | The address now leads to another server, or that has restarted | TCP |
    /// | MySQL | mysql_async sets only keepalive's start. The rest is the system's, which on Linux takes 11 minutes, or 15 with unsent data |
    /// | MySQL, under `lock()` or `run` | The driver cannot see a request there, so a lost one is left to TCP |
    /// | MySQL, without the `PROCESS` privilege, or `SELECT` on `performance_schema` where the server keeps lock waits there | Blockers are not shown. The server's own lock timeout ends the wait, as it does for MariaDB's metadata locks |
    /// | A lock of a transaction that the same task holds outside any scope | The pool cannot tell that from another task's. It waits, as on any pool |
    Stuck,
}

/// A leak or a long hold, as given to [`Builder::on_report`](crate::Builder::on_report).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// What was found.
    pub kind: ReportKind,
    /// Who had the connection.
    pub holder: Holder,
    /// Where the guard or the scope's latest handle was taken, or the loan was made.
    pub taken_at: Option<&'static Location<'static>>,
    /// Whether the pool took the connection back.
    pub revoked: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            ReportKind::HandleLeaked => "a handle outlived its scope",
            ReportKind::GuardLeaked => "a lock or a stream outlived its connection's owner",
            ReportKind::TaskFinished => "a task finished without giving its connection back",
            ReportKind::Unused => "an unscoped handle lay unused while others waited",
            ReportKind::LongHold => "a connection has been held for long",
            ReportKind::LoanMissed => "a loan did not carry its lender's transaction",
            ReportKind::Stuck => "a guard or a stream waited for an answer that could not come",
        })?;
        write!(f, ": checked out at {}", self.holder)?;
        if let Some(site) = self.taken_at.filter(|site| *site != self.holder.site) {
            let verb = if self.kind == ReportKind::LoanMissed { "lent" } else { "last taken" };
            write!(f, ", {verb} at {}", Site(site))?;
        }
        f.write_str(if self.revoked { "; the pool reclaims it" } else { "; it is left alone" })
    }
}

/// Where a call was made. It displays as `file:line`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site(pub(crate) &'static Location<'static>);

impl Site {
    #[track_caller]
    pub(crate) const fn caller() -> Self {
        Self(Location::caller())
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.file(), self.0.line())
    }
}

#[cfg(feature = "serde")]
pub(crate) fn as_text<S: serde::Serializer>(
    site: &&'static Location<'static>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&Site(site))
}

#[cfg(feature = "serde")]
fn as_optional_text<S: serde::Serializer>(
    task: &Option<tokio::task::Id>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&task.map(|id| id.to_string()), serializer)
}

#[cfg(feature = "serde")]
pub(crate) fn as_seconds<S: serde::Serializer>(
    duration: &Duration,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}

#[cfg(feature = "serde")]
pub(crate) fn as_optional_seconds<S: serde::Serializer>(
    duration: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&duration.map(|it| it.as_secs_f64()), serializer)
}
