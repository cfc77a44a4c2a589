//! Views of a pool for operators.

use super::Holder;
use super::report::place;
use std::fmt;
use std::panic::Location;
use std::time::Duration;

/// A pool's counts at one instant, with its peaks and totals so far.
///
/// With the `serde` feature, each duration here and in a [`Snapshot`] serializes as a number of seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Status {
    /// The current limit on `size`.
    pub max_size: usize,
    /// The sum of `idle`, `in_use`, `connecting`, `checking`, `resetting` and `closing`.
    pub size: usize,
    /// Ready to be lent.
    pub idle: usize,
    /// Lent, or set aside for a waiter.
    pub in_use: usize,
    /// Being opened.
    pub connecting: usize,
    /// Being pinged.
    pub checking: usize,
    /// Being cleaned for the next owner.
    pub resetting: usize,
    /// Being closed.
    pub closing: usize,
    /// Leaked in a guard, with no way to cut them. They no longer count toward `size`.
    pub written_off: usize,
    /// Checkouts in the queue.
    pub waiting: usize,
    /// Whether the pool is paused.
    pub paused: bool,
    /// Whether the pool is closed.
    pub closed: bool,
    /// The highest `in_use`, since the start or [`reset_peaks`](crate::Pool::reset_peaks).
    pub peak_in_use: usize,
    /// The highest `waiting`, likewise.
    pub peak_waiting: usize,
    /// The longest wait that ended with a connection, likewise. In a queue that serves over 10,000
    /// checkouts a second, it may be up to 0.3 s too short.
    #[cfg_attr(feature = "serde", serde(serialize_with = "super::report::as_seconds"))]
    pub peak_wait_time: Duration,
    /// Connections that have been lent so far.
    pub checkouts: u64,
    /// Checkouts so far that found no idle connection, and waited, however that ended.
    pub waits: u64,
    /// The time that those have waited, added up. In a queue as fast as that, it is sampled every 0.1 s.
    #[cfg_attr(feature = "serde", serde(serialize_with = "super::report::as_seconds"))]
    pub wait_time: Duration,
    /// Connections that have been opened so far.
    pub connects: u64,
    /// Checkouts that have timed out so far.
    pub timeouts: u64,
    /// Connections that the reaper has reclaimed so far.
    pub leaks: u64,
    /// Transactions and statements that have been run again so far.
    pub retries: u64,
    /// Checkouts that have been refused at once so far, for overload or by `max_waiters`.
    pub refusals: u64,
    /// For a [replica](crate::Pool::replica_status), whether it gets reads.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub replica: Option<ReplicaState>,
    /// For how long the primary has had something that this replica lacks, if that is known.
    #[cfg_attr(
        feature = "serde",
        serde(
            serialize_with = "super::report::as_optional_seconds",
            skip_serializing_if = "Option::is_none"
        )
    )]
    pub lag: Option<Duration>,
}

impl Status {
    pub(crate) const EMPTY: Self = Self {
        max_size: 0,
        size: 0,
        idle: 0,
        in_use: 0,
        connecting: 0,
        checking: 0,
        resetting: 0,
        closing: 0,
        written_off: 0,
        waiting: 0,
        paused: false,
        closed: false,
        peak_in_use: 0,
        peak_waiting: 0,
        peak_wait_time: Duration::ZERO,
        checkouts: 0,
        waits: 0,
        wait_time: Duration::ZERO,
        connects: 0,
        timeouts: 0,
        leaks: 0,
        retries: 0,
        refusals: 0,
        replica: None,
        lag: None,
    };
}

/// Whether a replica gets reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum ReplicaState {
    /// It has not been heard of yet.
    Unknown,
    /// It does.
    Serving,
    /// It is further behind than `max_replica_lag`.
    Lagging,
    /// It does not answer, refuses the login, or does not replicate the primary.
    Down,
}

/// A [`PoolGroup`](crate::PoolGroup)'s counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct GroupStatus {
    /// The cap on `size`.
    pub max_total: usize,
    /// The connections of all its pools, in any state.
    pub size: usize,
    /// The keys whose pools have not been forgotten.
    pub pools: usize,
    /// The pools that wait for room to open a connection.
    pub waiting_pools: usize,
}

/// The checkouts that wait at one call site.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Waiters {
    /// The call that waits.
    #[cfg_attr(feature = "serde", serde(serialize_with = "super::report::as_text"))]
    pub site: &'static Location<'static>,
    /// The oldest one's [label](Holder::label).
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Option::is_none"))]
    pub label: Option<String>,
    /// How many wait there.
    pub count: usize,
    /// How long the oldest has waited.
    #[cfg_attr(feature = "serde", serde(serialize_with = "super::report::as_seconds"))]
    pub age: Duration,
    /// The site is a driver's, and the label says more.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub(crate) hides_site: bool,
}

impl Waiters {
    pub(crate) fn place(&self) -> String {
        place(self.site, self.label.as_deref(), self.hides_site)
    }
}

/// Who holds and who waits, at one instant. It displays as a table.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Snapshot {
    /// The pool's name.
    pub name: String,
    /// Its counts.
    pub status: Status,
    /// Oldest first.
    pub holders: Vec<Holder>,
    /// Who leaked the connections that were written off.
    pub written_off: Vec<Holder>,
    /// Oldest first.
    pub waiters: Vec<Waiters>,
    /// The same for each replica, in the order in which they were added.
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Vec::is_empty"))]
    pub replicas: Vec<Self>,
}

impl Snapshot {
    /// One in which nobody holds or waits yet.
    pub(crate) fn new(name: String, status: Status) -> Self {
        Self {
            name,
            status,
            holders: Vec::new(),
            written_off: Vec::new(),
            waiters: Vec::new(),
            replicas: Vec::new(),
        }
    }
}

impl fmt::Display for ReplicaState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unknown => "unknown",
            Self::Serving => "serving",
            Self::Lagging => "lagging",
            Self::Down => "down",
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { in_use, max_size, waiting, .. } = self;
        if let Some(state) = self.replica {
            write!(f, "{state}, ")?;
        }
        if let Some(lag) = self.lag {
            write!(f, "lag {lag:.1?}, ")?;
        }
        write!(f, "{in_use} of {max_size} connections in use, {waiting} waiting")?;
        let others = [
            (self.idle, "idle"),
            (self.connecting, "connecting"),
            (self.checking, "being checked"),
            (self.resetting, "being reset"),
            (self.closing, "closing"),
            (self.written_off, "written off"),
        ];
        for (count, state) in others.into_iter().filter(|(count, _)| *count > 0) {
            write!(f, ", {count} {state}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "pool {:?}: {}", self.name, self.status)?;
        let mut row = |state: &str, count: &str, age: &str, task: &str, site: &str| {
            writeln!(f, "{state:<11} {count:>6} {age:>8} {task:>8}  {site}")
        };
        row("STATE", "COUNT", "AGE", "TASK", "CALL SITE")?;
        for (state, holders) in [("holds", &self.holders), ("written off", &self.written_off)] {
            for holder @ Holder { task, age, .. } in holders {
                let task = task.map_or("-".to_owned(), |task| task.to_string());
                row(
                    state,
                    "1",
                    &format!("{age:.1?}"),
                    &task,
                    &(holder.place() + &holder.activity()),
                )?;
            }
        }
        self.waiters.iter().try_for_each(|waiters @ Waiters { count, age, .. }| {
            row("waits", &count.to_string(), &format!("{age:.1?}"), "-", &waiters.place())
        })?;
        self.replicas.iter().try_for_each(|replica| replica.fmt(f))
    }
}
