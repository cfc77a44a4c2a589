//! What the sqlx and Diesel drivers share: each must show an error to the pool, and still hand the
//! library's own, which cannot be cloned, to its caller.

use super::postgres_rules;
use super::sql::Reading;
use crate::driver::Fault;
use crate::{Error, ErrorKind};
use parking_lot::Mutex;
use std::fmt;

/// What the pool needs to know of a library's error, and the error until its caller takes it.
pub(super) struct Failure<E> {
    message: String,
    pub(super) sqlstate: Option<String>,
    pub(super) verdict: Verdict,
    original: Mutex<Option<Box<E>>>,
}

#[derive(Clone, Copy)]
pub(super) enum Verdict {
    Known(Fault),
    /// The SQLSTATE decides.
    Server {
        is_fatal: bool,
        asked_read_only: bool,
    },
}

impl<E: fmt::Display> Failure<E> {
    pub(super) fn new(original: E, sqlstate: Option<String>, verdict: Verdict) -> Self {
        let message = original.to_string();
        Self { message, sqlstate, verdict, original: Mutex::new(Some(Box::new(original))) }
    }
}

impl<E> Failure<E> {
    pub(super) fn fault(&self, is_writer: bool) -> Fault {
        match self.verdict {
            Verdict::Known(fault) => fault,
            Verdict::Server { is_fatal, asked_read_only } => {
                let sqlstate = self.sqlstate.as_deref().unwrap_or_default();
                postgres_rules::fault(sqlstate, is_fatal, is_writer && !asked_read_only)
            }
        }
    }

    /// The library's error, unless `reported` says more than it does or it has been taken.
    pub(super) fn take(&self, reported: &Error) -> Option<E> {
        use ErrorKind::{Conflict, Disconnected, ReadOnly, Statement};
        if !matches!(reported.kind(), Statement | Conflict | ReadOnly | Disconnected) {
            return None;
        }
        self.original.lock().take().map(|error| *error)
    }
}

impl<E> fmt::Display for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E> fmt::Debug for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.message, f)
    }
}

/// What the owner's statements have asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct Seen {
    read_only: bool,
    /// Cached statements may mean something else to the next owner.
    pub(super) changed_names: bool,
}

impl Seen {
    pub(super) fn note(&mut self, reading: Reading) {
        self.read_only |= reading.asks_read_only;
        self.changed_names |= reading.changes_names;
    }

    /// A refused write says nothing about the server if the session asked to be read-only.
    pub(super) fn explain<E>(self, mut failure: Failure<E>) -> Failure<E> {
        if let Verdict::Server { asked_read_only, .. } = &mut failure.verdict {
            *asked_read_only = self.read_only;
        }
        failure
    }
}
