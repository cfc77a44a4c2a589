//! One open transaction or savepoint, as everything inside it sees it.

use super::{AnyHandle, Level};
use crate::base::{Error, ErrorKind, Site};
use crate::contract::{BoxFuture, Isolation, Step};
use crate::rt::Mutex;
use std::sync::Arc;

#[derive(Default)]
pub(crate) struct Hooks {
    pub(crate) after_commit: Vec<BoxFuture<'static, ()>>,
    pub(crate) after_undo: Vec<BoxFuture<'static, ()>>,
}

pub(crate) struct Frame {
    pub(crate) pool: u64,
    pub(crate) level: Level,
    /// 1 for the server's transaction, and one more for each savepoint.
    pub(crate) depth: u8,
    pub(crate) parent: Option<Arc<Frame>>,
    pub(crate) isolation: Option<Isolation>,
    pub(crate) read_only: bool,
    pub(crate) read_write: bool,
    pub(crate) deferrable: bool,
    pub(crate) site: Site,
    /// `None` once it has ended.
    pub(crate) open: Mutex<Option<(Arc<dyn AnyHandle>, Hooks)>>,
    /// The first thing that went wrong in it.
    pub(crate) poison: Mutex<Option<Error>>,
}

impl Frame {
    /// This frame and those around it.
    pub(crate) fn outward(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |frame| frame.parent.as_deref())
    }

    pub(crate) fn opening_step(&self) -> Step {
        let Self { depth, isolation, read_only, read_write, deferrable, .. } = *self;
        if depth == 1 {
            Step::Begin { isolation, read_only, read_write, deferrable }
        } else {
            Step::Savepoint { depth: depth.into(), read_only }
        }
    }

    pub(crate) fn handle(&self) -> Result<Arc<dyn AnyHandle>, Error> {
        let handle = self.open.lock().as_ref().map(|(handle, _)| handle.clone());
        handle.ok_or_else(|| self.ended())
    }

    pub(crate) fn ended(&self) -> Error {
        let site = self.site;
        let message = format!("the transaction begun at {site} has ended, and its handles with it");
        Error::new(ErrorKind::Revoked, message)
    }

    /// Why nothing more may run in this frame, if that is so.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.outward().filter_map(|frame| frame.poison.lock().clone()).last()
    }

    /// Why some of its work may have been committed, if that is so.
    pub(crate) fn unknown_outcome(&self) -> Option<Error> {
        self.failure().filter(|cause| cause.kind() == ErrorKind::OutcomeUnknown)
    }

    /// Dooms this savepoint or transaction.
    pub(crate) fn fail(&self, cause: &Error) {
        let mut poison = self.poison.lock();
        // "Rolled back" would be untrue of a transaction that may have been committed.
        let earlier = poison.take_if(|_| cause.kind() == ErrorKind::OutcomeUnknown);
        poison.get_or_insert_with(|| cause.clone());
        drop((poison, earlier));
    }

    /// Dooms the whole transaction.
    pub(crate) fn fail_all(&self, cause: &Error) {
        for frame in self.outward() {
            frame.fail(cause);
        }
    }
}

/// The error of a call in a frame that `cause` has failed.
pub(crate) fn failed(cause: &Error, context: &str) -> Error {
    match cause.kind() {
        ErrorKind::OutcomeUnknown => cause.clone(),
        _ => cause.leads_to(ErrorKind::RolledBack, context),
    }
}

pub(crate) fn dropped(site: Site) -> Error {
    let message = format!("the statement at {site} was dropped before it finished");
    Error::new(ErrorKind::RolledBack, message)
}
