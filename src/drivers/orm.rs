//! What the sqlx and Diesel drivers share: each must show an error to the pool, and still hand the
//! library's own, which cannot be cloned, to its caller.

use super::postgres_rules::{Cached, ServerError, refusal};
use crate::driver::Fault;
use crate::{Error, ErrorKind};
use parking_lot::Mutex;
use std::collections::HashSet;
use std::fmt;
use std::hash::BuildHasher;

/// What the pool needs to know of a library's error, and the error until its caller takes it.
pub(super) struct Failure<E> {
    message: String,
    pub(super) server: Option<Box<ServerError>>,
    pub(super) verdict: Verdict,
    original: Mutex<Option<Box<E>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Known(Fault),
    Stale,
    /// The server's error decides.
    Server {
        asked_read_only: bool,
    },
}

impl<E: fmt::Display> Failure<E> {
    /// `otherwise` is the fault of an error that is not the server's.
    pub(super) fn new(original: E, server: Option<ServerError>, otherwise: Fault) -> Self {
        let verdict = match server {
            Some(_) => Verdict::Server { asked_read_only: false },
            None => Verdict::Known(otherwise),
        };
        let refusal = server.as_ref().and_then(refusal::found_in);
        let message = refusal.map_or_else(|| original.to_string(), str::to_owned);
        let server = server.map(Box::new);
        Self { message, server, verdict, original: Mutex::new(Some(Box::new(original))) }
    }
}

impl<E> Failure<E> {
    /// A failure of which the library knows nothing.
    #[cfg(feature = "sqlx")]
    pub(super) fn in_doubt(why: &str) -> Self {
        let verdict = Verdict::Known(Fault::OutcomeUnknown);
        Self { message: why.to_owned(), server: None, verdict, original: Mutex::new(None) }
    }

    pub(super) fn fault(&self, is_writer: bool) -> Fault {
        match (self.verdict, &self.server) {
            (Verdict::Known(fault), _) => fault,
            (Verdict::Stale, _) => Fault::Conflict,
            (Verdict::Server { asked_read_only }, server) => server
                .as_ref()
                .map_or(Fault::Other, |error| error.fault(is_writer, asked_read_only)),
        }
    }

    pub(super) fn sqlstate(&self) -> Option<&str> {
        let error = self.server.as_ref().filter(|error| refusal::found_in(error).is_none())?;
        Some(&error.sqlstate)
    }

    pub(super) fn is_explained_by(&self, cached: Cached) -> bool {
        self.server.as_ref().is_some_and(|error| cached.explains(error))
    }

    /// The library's error, unless `reported` says more than it does or it has been taken.
    pub(super) fn take(&self, reported: &Error) -> Option<E> {
        use ErrorKind::{Conflict, Disconnected, ReadOnly, Statement};
        if !matches!(reported.kind(), Statement | Conflict | ReadOnly | Disconnected) {
            return None;
        }
        self.take_original()
    }

    pub(super) fn take_original(&self) -> Option<E> {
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

/// The statements whose failure has been put down to a stale cache, until they succeed.
///
/// Neither library says whether it used its cache. So that a real mistake is not retried for ever,
/// each statement gets the benefit of the doubt once.
#[derive(Default)]
pub(super) struct Excused(HashSet<u64>);

impl Excused {
    const MOST: usize = 1024;

    /// Says whether this is the first time.
    pub(super) fn add(&mut self, sql: &str) -> bool {
        if self.0.len() == Self::MOST {
            self.0.clear();
        }
        self.0.insert(self.0.hasher().hash_one(sql))
    }

    pub(super) fn remove(&mut self, sql: &str) {
        if !self.0.is_empty() {
            self.0.remove(&self.0.hasher().hash_one(sql));
        }
    }
}
