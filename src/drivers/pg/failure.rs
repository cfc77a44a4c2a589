//! An error of sqlx's or Diesel's. The pool must see it, and its caller must still get the
//! library's own, which cannot be cloned.

use super::Client;
use super::error::{Cause, PostgresError};
use super::rules::{Cached, ServerError};
use crate::driver::Fault;
use crate::{Error, ErrorKind};
use parking_lot::Mutex;
use std::any::Any;
use std::collections::HashSet;
use std::fmt;
use std::hash::BuildHasher;

/// What the pool needs to know of the error, and the error until its caller takes it.
pub(super) struct Failure {
    message: String,
    pub(super) server: Option<Box<ServerError>>,
    pub(super) verdict: Verdict,
    original: Mutex<Option<Box<dyn Any + Send>>>,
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

impl Failure {
    /// `otherwise` is the fault of an error that is not the server's.
    pub(super) fn new(
        original: impl fmt::Display + Any + Send,
        server: Option<ServerError>,
        otherwise: Fault,
    ) -> Self {
        let verdict = match server {
            Some(_) => Verdict::Server { asked_read_only: false },
            None => Verdict::Known(otherwise),
        };
        let (message, server) = (original.to_string(), server.map(Box::new));
        Self { message, server, verdict, original: Mutex::new(Some(Box::new(original))) }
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

    pub(super) fn is_explained_by(&self, cached: Cached) -> bool {
        self.server.as_ref().is_some_and(|error| cached.explains(error))
    }

    pub(super) fn take_original<E: Any>(&self) -> Option<E> {
        Some(*self.original.lock().take()?.downcast().ok()?)
    }
}

/// The library's error, unless `reported` says more than it does or it has been taken.
pub(super) fn original<C: Client, E: Any>(reported: &Error) -> Option<E> {
    use ErrorKind::{Conflict, Disconnected, ReadOnly, Statement};
    match (reported.kind(), &C::cause(reported.driver_error()?).0) {
        (Statement | Conflict | ReadOnly | Disconnected, Cause::Library(it)) => it.take_original(),
        _ => None,
    }
}

impl From<Failure> for PostgresError {
    fn from(failure: Failure) -> Self {
        Cause::Library(failure).into()
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Failure {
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
