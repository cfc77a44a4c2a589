//! What an operation tells of itself: whose it is, and how it ends.

use super::{Operation, Source, failures};
use crate::pool::Label;
use crate::pool::trace::StatementTrace;
use crate::scope::context;
use crate::{Conn, Driver, Error};

impl<D: Driver> Operation<D> {
    /// Says that a library has made the call, so that its line tells the user nothing. The pool
    /// then names the scope's line and the current `tracing` span.
    pub fn for_library(mut self) -> Self {
        (self.is_for_library, self.is_special) = (true, true);
        self
    }

    /// Has the statement show in traces and in the slow-statement log. `text` is called only if the
    /// pool's settings ask for either, and must leave out every value.
    pub fn traced(mut self, text: impl FnOnce() -> String) -> Self {
        if let Some(trace) = StatementTrace::new(self.pool(), text) {
            (*self.trace, self.is_special) = (Some(trace), true);
        }
        self
    }

    /// Finds the user's line, and tells the trace that a step begins.
    pub(super) fn introduce(&mut self) {
        if self.is_for_library {
            let begun_at = match &self.source {
                Source::Conn(conn) => conn.frame.as_ref().map(|frame| frame.site),
                Source::Pool(_) => None,
            };
            self.site = context::site().or(begun_at).unwrap_or(self.site);
        }
        self.trace.iter_mut().for_each(|trace| trace.begin_step(self.site));
    }

    pub(super) fn label(&self, conn: &Conn<D>) {
        if let Some(label) = self.is_for_library.then(Label::for_library).flatten() {
            conn.lease().pool.label_holder(conn.lease().stamp(), label);
        }
    }

    /// Ends a step that never got to run.
    #[cold]
    pub(super) fn refused(&mut self, error: Error) -> Error {
        self.is_in_step = false;
        self.observe(Some(&error));
        error
    }

    /// Tells those who follow the statement how a step has ended.
    #[cold]
    pub(super) fn observe(&mut self, error: Option<&Error>) {
        self.trace.iter_mut().for_each(|trace| trace.end_step(error));
        if let Some(error) = error.filter(|_| self.frame.is_none()) {
            failures::note(self.pool().family, error);
        }
    }
}
