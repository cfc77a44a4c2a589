//! What a scope hands out: the right to take turns on a connection.

use super::{Tie, ambient, context};
use crate::base::{Error, ErrorKind, Site};
use crate::contract::Driver;
use crate::server::{AnyHandle, Frame, Handle, Lease};
use std::sync::Arc;

/// The inside of a `Conn`.
pub(crate) struct Ticket<D: Driver> {
    pub(crate) handle: Arc<Handle<D>>,
    /// The transaction that it was issued in.
    pub(crate) frame: Option<Arc<Frame>>,
    pub(crate) arrival: Arrived,
    /// Only in an elastic scope. Last, so that the scope does not take `handle` for a leak.
    pub(crate) tie: Option<Arc<Tie>>,
}

/// How its taker came to the connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arrived {
    /// It has checked it out.
    First,
    /// It has waited for that checkout too.
    Together,
    Later,
}

impl<D: Driver> Ticket<D> {
    pub(super) fn new(handle: Arc<Handle<D>>) -> Self {
        Self { handle, frame: None, arrival: Arrived::First, tie: None }
    }

    pub(super) fn tied(self, tie: Option<Arc<Tie>>) -> Self {
        Self { tie, ..self }
    }

    /// From what a scope or a frame keeps under the id of this driver's pool.
    pub(super) fn of(handle: Arc<dyn AnyHandle>, arrival: Arrived) -> Result<Self, Error> {
        let mixed_up = || Error::new(ErrorKind::Misuse, "the handle belongs to another pool");
        let handle = Handle::downcast(handle).ok_or_else(mixed_up)?;
        Ok(Self { handle, frame: None, arrival, tie: None })
    }

    /// For the calls inside a transaction that has been begun with this one.
    pub(crate) fn inside(&self, frame: Arc<Frame>) -> Self {
        let tie = self.tie.as_ref().map(|tie| tie.inside());
        Self { handle: self.handle.clone(), frame: Some(frame), arrival: Arrived::Later, tie }
    }

    pub(crate) fn lease(&self) -> &Arc<Lease<D>> {
        &self.handle.lease
    }

    /// Whether no scope, frame or other ticket has its checkout.
    pub(crate) fn is_alone(&self) -> bool {
        Arc::strong_count(&self.handle) == 1
    }

    /// Whether it is surely in no transaction and no elastic scope.
    #[inline]
    pub(crate) fn is_simple(&self) -> bool {
        self.frame.is_none() && self.tie.is_none() && !context::has_ambient()
    }

    /// Keeps the connection with its elastic scope, since `site` is about to leave state on it.
    pub(crate) fn pin_for_good(&self, frame: &Option<Arc<Frame>>, site: Site) -> Result<(), Error> {
        if self.tie.as_ref().is_none_or(|tie| tie.pin_for_good(|other| self.handle.is(other))) {
            return Ok(());
        }
        let message = format!(
            "{site} may leave state in its transaction's session, but another branch of the elastic scope has pinned another connection. \
             The transaction must run again on that one. Put the branches in scopepool::scope() to share one from the start"
        );
        let error = Error::new(ErrorKind::Conflict, message);
        if let Some(frame) = frame {
            frame.fail_all(&error);
        }
        Err(error)
    }

    /// The transaction that a call through this handle belongs to.
    pub(crate) fn frame(&self, site: Site) -> Result<Option<Arc<Frame>>, Error> {
        let ambient = ambient::frame(self.lease().pool.family);
        if let Some(frame) = &self.frame {
            frame.handle()?;
        }
        if let Some(frame) = &ambient
            && !self.handle.is(&frame.handle()?)
        {
            let there = frame.site;
            return Err(Error::misuse(format!(
                "{site} uses a handle of another checkout inside the transaction begun at {there}, and would run outside it. \
                 Ask the pool for a handle inside the transaction, or put both in one scope"
            )));
        }
        Ok(self.frame.iter().chain(&ambient).max_by_key(|frame| frame.depth).cloned())
    }
}

impl<D: Driver> Clone for Ticket<D> {
    fn clone(&self) -> Self {
        let Self { handle, frame, arrival, tie } = self;
        Self { handle: handle.clone(), frame: frame.clone(), arrival: *arrival, tie: tie.clone() }
    }
}
